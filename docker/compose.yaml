# Three shards, each a container with a volume. See docs/cluster.md.
#
#   docker compose -f docker/compose.yaml up --detach --wait
name: apex-replay

x-image: &image
  image: ${REPLAY_IMAGE:-apex-replay}
  # The name is local. On a registry it could be anyone's.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-shard: &shard
  <<: *image
  environment:
    # As clients on the host reach them. A container gives all three: shard-0,shard-1,shard-2.
    APEX_REPLAY_PEERS: localhost:50051,localhost:50052,localhost:50053
    APEX_REPLAY_HTTP_PORT: 8080
    APEX_REPLAY_HTTP_HOSTS: shard-0,shard-1,shard-2  # as Prometheus calls them
    APEX_REPLAY_CAPACITY: ${APEX_REPLAY_CAPACITY:-}
    APEX_REPLAY_MIN_SIZE: ${APEX_REPLAY_MIN_SIZE:-}
  # Without a limit, each shard would plan on all of the machine's memory.
  mem_limit: ${REPLAY_SHARD_MEMORY:-2g}
  restart: unless-stopped
  stop_grace_period: 60s

services:
  shard-0:
    <<: *shard
    build: {context: .., dockerfile: docker/Dockerfile}  # for all three
    command: [serve, --shard-index=0]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    volumes: ["shard-0:/data"]

  shard-1:
    <<: *shard
    command: [serve, --shard-index=1]
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:8081:8080"]
    volumes: ["shard-1:/data"]

  shard-2:
    <<: *shard
    command: [serve, --shard-index=2]
    ports: ["127.0.0.1:50053:50051", "127.0.0.1:8082:8080"]
    volumes: ["shard-2:/data"]

  loadtest:
    <<: *image
    profiles: [loadtest]
    # So that flags can follow `run loadtest`.
    entrypoint: [apex-replay, loadtest, "shard-0,shard-1,shard-2"]
    command: []
    tmpfs: [/tmp]
    healthcheck: {disable: true}
    depends_on:
      shard-0: {condition: service_healthy}
      shard-1: {condition: service_healthy}
      shard-2: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro,z"]
    restart: unless-stopped

volumes:
  shard-0:
  shard-1:
  shard-2:
