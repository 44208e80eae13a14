# For the prometheus profile of compose.yaml.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: apex-replay
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["replay:8080"]
