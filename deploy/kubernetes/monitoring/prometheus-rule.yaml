# Written by copy-alerts. Edit deploy/prometheus/alerts.yml instead.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: lossd
spec:
  groups:
    - name: lossd
      rules:
        - alert: LossdAbsent
          expr: absent(up{job="lossd"})
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: Prometheus knows of no lossd server.

        - alert: LossdDown
          expr: up{job="lossd"} == 0
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.instance }} does not answer scrapes."

        - alert: LossdRestarting
          expr: resets(lossd_uptime_seconds[30m]) >= 3
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} restarted {{ $value }} times in 30 minutes. Look for a memory kill or a lost GPU."

        # Refused and cancelled calls are the caller's doing, and overload has its own alert.
        - alert: LossdFailing
          expr: |
            sum by (instance) (rate(lossd_requests_total{code=~"INTERNAL|DATA_LOSS|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
              / sum by (instance) (rate(lossd_requests_total[5m])) > 0.01
          for: 5m
          labels:
            severity: critical
          annotations:
            summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls. Read its log."

        - alert: LossdOverloaded
          expr: sum by (instance) (rate(lossd_refusals_total{reason="overloaded"}[2m])) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} turns calls away for lack of memory. Add replicas or raise --memory-limit."

        - alert: LossdQueueing
          expr: histogram_quantile(0.99, sum by (instance, le) (rate(lossd_queue_seconds_bucket[5m]))) > 0.1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: "One call in 100 waits over 100 ms for its turn on {{ $labels.instance }}. Add replicas or CPUs."

        # On a GPU, parameters count against the device's limit.
        - alert: LossdMemoryNearlyFull
          expr: |
            ((avg_over_time(lossd_device_in_flight_bytes[5m]) + lossd_resident_bytes) / lossd_device_memory_limit_bytes
              or (avg_over_time(lossd_in_flight_bytes[5m]) + lossd_resident_bytes) / lossd_memory_limit_bytes) > 0.9
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: "{{ $labels.instance }} holds {{ $value | humanizePercentage }} of its memory limit."
