# Three shards on this machine. See docs/cluster.md.
#
#   docker compose -f docker/compose.yaml up --detach --wait
name: apex-replay

x-image: &image
  image: apex-replay
  # The name is local. On a registry it could be anyone's.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  # One container, so that one address finds every shard from the host and from other containers
  # alike. Shards in containers of their own would name each other in a way that suits only one.
  replay:
    <<: *image
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [serve, --shards=3, --http-port=8080, --http-hosts=replay]
    environment:
      APEX_REPLAY_CAPACITY: ${APEX_REPLAY_CAPACITY:-}
      APEX_REPLAY_MIN_SIZE: ${APEX_REPLAY_MIN_SIZE:-}
      APEX_REPLAY_MAX_BYTES: ${APEX_REPLAY_MAX_BYTES:-}
    ports: ["127.0.0.1:50051-50053:50051-50053", "127.0.0.1:8080:8080"]
    volumes: ["data:/data"]
    restart: unless-stopped
    stop_grace_period: 60s

  loadtest:
    <<: *image
    profiles: [loadtest]
    # So that flags can follow `run loadtest`.
    entrypoint: [apex-replay, loadtest, replay]
    command: []
    tmpfs: [/tmp]
    healthcheck: {disable: true}
    depends_on:
      replay: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro,z"]
    restart: unless-stopped

volumes:
  data:
