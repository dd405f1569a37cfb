# One server with Prometheus and Grafana, for one machine:
#   docker compose --file deploy/compose.yaml up --build
name: lossd

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  lossd:
    <<: *confined
    image: lossd:cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    environment:
      LOSSD_INSECURE: "true" # safe only while the ports below are published on 127.0.0.1
      LOSSD_NAME: lossd # so that parameters outlast a restart
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    read_only: true
    tmpfs: [/tmp]
    volumes:
      - state:/var/lib/lossd
    stop_grace_period: 5m # for the drain, and then the checkpoint

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      # Visitors can look and no more, and there is no account with a known password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lossd.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/lossd.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/lossd.yaml:ro
      - ./grafana/lossd.json:/etc/grafana/dashboards/lossd.json:ro

volumes:
  prometheus:
  state:
