global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: lossd # the dashboard and the alerts select this name
    static_configs:
      - targets: [lossd:9464]
