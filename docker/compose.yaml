# Three shards on this machine. See docs/cluster.md.
#
#   export APEX_REPLAY_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --detach --wait
name: apex-replay

x-image: &image
  image: apex-replay
  # The name is local. On a registry it could be anyone's.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-token: &token
  APEX_REPLAY_TOKEN: ${APEX_REPLAY_TOKEN:?set it to a secret, which your clients need too}

services:
  # One container, so that one address finds every shard from the host and from other containers
  # alike. Shards in containers of their own would name each other in a way that suits only one.
  replay:
    <<: *image
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [serve, --shards=3, --http-port=8080]
    environment:
      <<: *token
      APEX_REPLAY_CAPACITY: ${APEX_REPLAY_CAPACITY:-}
      APEX_REPLAY_MIN_SIZE: ${APEX_REPLAY_MIN_SIZE:-}
      APEX_REPLAY_MAX_BYTES: ${APEX_REPLAY_MAX_BYTES:-}
      APEX_REPLAY_ALLOW_DROP: ${APEX_REPLAY_ALLOW_DROP:-}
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
    environment: *token
    tmpfs: [/tmp]
    healthcheck: {disable: true}
    depends_on:
      replay: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yml:/etc/prometheus/prometheus.yml:ro,z"]
    secrets: [token]
    restart: unless-stopped

secrets:
  token: {environment: APEX_REPLAY_TOKEN}

volumes:
  data:
