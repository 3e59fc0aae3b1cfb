# Each alert is quiet while all is well, and fires once it is not. Run with `promtool test rules`.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="baton-coordinator", instance="c"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: BatonCoordinatorDown, eval_time: 11m}
      - alertname: BatonCoordinatorDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton-coordinator, instance: c}
            exp_annotations: {summary: "Coordinator c cannot be scraped"}

  - interval: 1m
    input_series:
      - {series: 'baton_ready{job="baton-coordinator", instance="c"}', values: 1x10 0x10}
      - {series: 'baton_ready{job="baton-coordinator", instance="standby"}', values: 0x21}
    alert_rule_test:
      - {alertname: BatonNotReady, eval_time: 12m}
      - alertname: BatonNotReady
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: baton-coordinator}
            exp_annotations: {summary: "No coordinator is ready; /health says why"}

  - interval: 1m
    input_series:
      - {series: 'up{job="baton-stage", stage="a"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: BatonStageDown, eval_time: 12m}
      - alertname: BatonStageDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, job: baton-stage, stage: a}
            exp_annotations: {summary: "Stage a cannot be scraped"}

  - interval: 1m
    input_series:
      - {series: 'baton_stages{state="hung"}', values: 0x10 1x10}
      - {series: 'baton_stages{state="idle"}', values: 1x21}
    alert_rule_test:
      - {alertname: BatonStageUnusable, eval_time: 12m}
      - alertname: BatonStageUnusable
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, state: hung}
            exp_annotations: {summary: "A stage is hung; baton status says which and why"}

  - interval: 1m
    input_series:
      - {series: 'baton_failovers_total', values: 4x10 5x10}
    alert_rule_test:
      - {alertname: BatonFailover, eval_time: 10m}
      - alertname: BatonFailover
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: "The pipeline lost a stage or a link in the last 10 minutes"}

  - interval: 1m
    input_series:
      - {series: 'baton_failovers_total', values: 0x10 1x10 2+1x5}
    alert_rule_test:
      - {alertname: BatonFailingOverOften, eval_time: 21m}
      - alertname: BatonFailingOverOften
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The pipeline failed over more than three times in 30 minutes"}

  - interval: 1m
    input_series:
      - {series: 'baton_request_failure_total', values: 0+4x10 60+20x15}
      - {series: 'baton_request_success_total{finished_reason="stop"}', values: 0+50x26}
      - {series: 'baton_request_success_total{finished_reason="length"}', values: 0+50x26}
    alert_rule_test:
      - {alertname: BatonRequestsFailing, eval_time: 10m}
      - alertname: BatonRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "More than 5% of requests fail"}

  - interval: 1m
    input_series:
      - {series: 'baton_request_queue_time_seconds_bucket{le="10"}', values: 0+100x15 1550+50x20}
      - {series: 'baton_request_queue_time_seconds_bucket{le="30"}', values: 0+100x36}
      - {series: 'baton_request_queue_time_seconds_bucket{le="+Inf"}', values: 0+100x36}
    alert_rule_test:
      - {alertname: BatonRequestsQueueing, eval_time: 15m}
      - alertname: BatonRequestsQueueing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Requests wait more than 10 s to start; add stages or KV cache"}

  - interval: 1m
    input_series:
      - {series: 'baton_kv_cache_usage_perc', values: 0.95x36}
      - {series: 'baton_num_preemptions_total', values: 0x15 1+1x20}
    alert_rule_test:
      - {alertname: BatonKvCacheFull, eval_time: 15m}
      - alertname: BatonKvCacheFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Sequences are being pre-empted; raise --kv-cache-tokens or lower --max-num-seqs"}

  - interval: 1m
    input_series:
      - {series: 'baton_link_lost_packets_total{stage="a", link="next"}', values: 0+10x10 150+50x15}
      - {series: 'baton_link_sent_packets_total{stage="a", link="next"}', values: 0+1000x26}
    alert_rule_test:
      - {alertname: BatonLinkLosingPackets, eval_time: 10m}
      - alertname: BatonLinkLosingPackets
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, stage: a, link: next}
            exp_annotations: {summary: "Stage a loses over 2% of its packets on its next link; run baton doctor"}
