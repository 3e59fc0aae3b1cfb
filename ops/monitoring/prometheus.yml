# Change `coordinator:8000` and the key's file to suit. The alerts expect these two job names.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: baton-coordinator
    authorization: &key
      # Prometheus 2.42 leaves out this default when it asks for targets.
      type: Bearer
      credentials_file: /run/secrets/api-key
    static_configs:
      - targets: ["coordinator:8000"]

  - job_name: baton-stage
    # A stage without --metrics is scraped through the coordinator, which wants its key.
    authorization: *key
    http_sd_configs:
      - url: http://coordinator:8000/metrics/targets
        authorization: *key
        refresh_interval: 10s
