# Change `coordinator:8000` and the key's file to suit. The alerts expect the jobs baton-coordinator and baton-stage.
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

  # A stage without --metrics is scraped through the coordinator, which wants its key.
  - job_name: baton-stage
    authorization: *key
    http_sd_configs: &stages
      - url: http://coordinator:8000/metrics/targets
        authorization: *key
        refresh_interval: 10s
    relabel_configs:
      - {source_labels: [__meta_baton_metrics_address], regex: .+, action: drop}

  # A stage with --metrics is scraped there, and is not sent the key.
  - job_name: baton-stage-direct
    http_sd_configs: *stages
    relabel_configs:
      - {source_labels: [__meta_baton_metrics_address], regex: .+, action: keep}
      - {source_labels: [__meta_baton_metrics_address], target_label: __address__}
      - {target_label: __metrics_path__, replacement: /metrics}
      - {regex: __param_address, action: labeldrop}
      - {target_label: job, replacement: baton-stage}
