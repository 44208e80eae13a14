# For the prometheus profile of compose.yaml.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: apex-replay
    static_configs:
      - targets: ["shard-0:8080", "shard-1:8080", "shard-2:8080"]
