# One server on the CPU, with Prometheus and Grafana, all on this machine's loopback:
#
#   docker compose -f deploy/compose/compose.yaml up --build
name: cistern

services:
  cistern:
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      target: cpu
    command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0]
    environment: [HF_TOKEN]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    mem_limit: ${MEMORY:-2g} # The server plans inside it.
    read_only: true
    tmpfs: [/tmp]
    volumes: ["models:/cache"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s # Longer than --drain-timeout.
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/cistern/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/cistern.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/cistern.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/cistern.yaml:ro
      - ../helm/cistern/files/dashboard.json:/etc/dashboards/cistern.json:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
