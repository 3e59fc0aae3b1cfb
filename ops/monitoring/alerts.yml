groups:
  - name: baton
    rules:
      - alert: BatonCoordinatorDown
        expr: up{job="baton-coordinator"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Coordinator {{ $labels.instance }} cannot be scraped"

      - alert: BatonNotReady
        expr: max by (job) (baton_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator is ready; /health says why"

      - alert: BatonStageDown
        expr: up{job="baton-stage"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Stage {{ $labels.stage }} cannot be scraped"

      - alert: BatonStageUnusable
        expr: baton_stages{state=~"hung|faulty"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A stage is {{ $labels.state }}; baton status says which and why"

      - alert: BatonFailover
        expr: increase(baton_failovers_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The pipeline lost a stage or a link in the last 10 minutes"

      - alert: BatonFailingOverOften
        expr: increase(baton_failovers_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The pipeline failed over more than three times in 30 minutes"

      - alert: BatonRequestsFailing
        expr: |
          rate(baton_request_failure_total[5m])
            / (rate(baton_request_failure_total[5m]) + sum without (finished_reason) (rate(baton_request_success_total[5m])))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "More than 5% of requests fail"

      - alert: BatonRequestsQueueing
        expr: histogram_quantile(0.95, rate(baton_request_queue_time_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait more than 10 s to start; add stages or KV cache"

      - alert: BatonKvCacheFull
        expr: baton_kv_cache_usage_perc > 0.9 and rate(baton_num_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Sequences are being pre-empted; raise --kv-cache-tokens or lower --max-num-seqs"

      - alert: BatonLinkLosingPackets
        expr: rate(baton_link_lost_packets_total[5m]) / rate(baton_link_sent_packets_total[5m]) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stage {{ $labels.stage }} loses over 2% of its packets on its {{ $labels.link }} link; run baton doctor"
