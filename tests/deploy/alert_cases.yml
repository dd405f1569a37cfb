# For `promtool test rules`. In each case the server "bad" must raise the alert, and "good" must not.
rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="lossd", instance="bad"}', values: 1 0x5 stale }
      - { series: 'up{job="lossd", instance="good"}', values: 1 0 1x4 stale }
    alert_rule_test:
      - { alertname: LossdDown, eval_time: 2m }
      - alertname: LossdDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: lossd, instance: bad }
            exp_annotations: { summary: bad does not answer scrapes. }
      - { alertname: LossdAbsent, eval_time: 10m }
      - alertname: LossdAbsent
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: critical, job: lossd }
            exp_annotations: { summary: Prometheus knows of no lossd server. }

  - interval: 1m
    input_series:
      - { series: 'lossd_uptime_seconds{instance="bad"}', values: 70 10 70 10 70 10 }
      - { series: 'lossd_uptime_seconds{instance="good"}', values: 70 10+60x4 }
    alert_rule_test:
      - alertname: LossdRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations:
              summary: bad restarted 3 times in 30 minutes. Look for a memory kill or a lost GPU.

  - interval: 1m
    input_series:
      - { series: 'lossd_requests_total{instance="bad", code="OK"}', values: 0+95x10 }
      - { series: 'lossd_requests_total{instance="bad", code="INTERNAL"}', values: 0+5x10 }
      - { series: 'lossd_requests_total{instance="good", code="OK"}', values: 0+500x10 }
      - { series: 'lossd_requests_total{instance="good", code="INVALID_ARGUMENT"}', values: 0+500x10 }
      - { series: 'lossd_requests_total{instance="good", code="DEADLINE_EXCEEDED"}', values: 0+5x10 }
    alert_rule_test:
      - alertname: LossdFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, instance: bad }
            exp_annotations: { summary: bad fails 5% of its calls. Read its log. }

  - interval: 1m
    input_series:
      - { series: 'lossd_refusals_total{instance="bad", reason="overloaded"}', values: 0+9x10 }
      - { series: 'lossd_refusals_total{instance="good", reason="overloaded"}', values: 0x7 900x2 }
      - { series: 'lossd_refusals_total{instance="good", reason="too_large"}', values: 0+9x10 }
    alert_rule_test:
      - alertname: LossdOverloaded
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations:
              summary: bad turns calls away for lack of memory. Add replicas or raise --memory-limit.

  - interval: 1m
    input_series:
      - { series: 'lossd_queue_seconds_bucket{instance="bad", le="0.1"}', values: 0+980x15 }
      - { series: 'lossd_queue_seconds_bucket{instance="good", le="0.1"}', values: 0+995x15 }
      - { series: 'lossd_queue_seconds_bucket{instance="bad", le="1.0"}', values: 0+1000x15 }
      - { series: 'lossd_queue_seconds_bucket{instance="good", le="1.0"}', values: 0+1000x15 }
      - { series: 'lossd_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+1000x15 }
      - { series: 'lossd_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+1000x15 }
    alert_rule_test:
      - alertname: LossdQueueing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations:
              summary: One call in 100 waits over 100 ms for its turn on bad. Add replicas or CPUs.

  - interval: 1m
    input_series:
      - { series: 'lossd_in_flight_bytes{instance="bad"}', values: 45x10 }
      - { series: 'lossd_resident_bytes{instance="bad"}', values: 50x10 }
      - { series: 'lossd_resident_bytes{instance="good"}', values: 0x10 }
      - { series: 'lossd_in_flight_bytes{instance="good"}', values: 50x8 100 100 }
      - { series: 'lossd_memory_limit_bytes{instance="bad"}', values: 100x10 }
      - { series: 'lossd_memory_limit_bytes{instance="good"}', values: 100x10 }
    alert_rule_test:
      - alertname: LossdMemoryNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: bad holds 95% of its memory limit. }

  - interval: 1m
    input_series:
      - { series: 'lossd_resident_bytes{instance="bad"}', values: 95x10 }
      - { series: 'lossd_device_in_flight_bytes{instance="bad"}', values: 0x10 }
      - { series: 'lossd_device_memory_limit_bytes{instance="bad"}', values: 100x10 }
      - { series: 'lossd_resident_bytes{instance="good"}', values: 500x10 }
      - { series: 'lossd_device_in_flight_bytes{instance="good"}', values: 0x10 }
      - { series: 'lossd_device_memory_limit_bytes{instance="good"}', values: 1000x10 }
      - { series: 'lossd_in_flight_bytes{instance="good"}', values: 0x10 }
      - { series: 'lossd_memory_limit_bytes{instance="good"}', values: 100x10 }
    alert_rule_test:
      - alertname: LossdMemoryNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: bad }
            exp_annotations: { summary: bad holds 95% of its memory limit. }
