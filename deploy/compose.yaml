# The whole monitoring stack on one host: `docker compose up -d`, then http://localhost:3000.
# Nothing but Grafana has a login, so every port is on loopback. To take OTLP from other hosts,
# set OTLP_ADDRESS to this host's address on the training network.
name: hang-exporter

services:
  prometheus:
    image: prom/prometheus:v3.16.0
    restart: unless-stopped
    command:
      - --config.file=/pack/deploy/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://localhost:9090
    volumes:
      - ../rules:/pack/rules:ro
      - .:/pack/deploy:ro
      - ${HANG_EXPORTER_FILE_SD_DIR:-./targets}:/pack/deploy/targets:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    command:
      - --config.file=/pack/deploy/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes:
      - .:/pack/deploy:ro
      - alertmanager:/alertmanager
    ports: ["127.0.0.1:9093:9093"]

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    restart: unless-stopped
    command: [--config=/pack/deploy/collector.yaml]
    volumes:
      - .:/pack/deploy:ro
    ports:
      - ${OTLP_ADDRESS:-127.0.0.1}:4317:4317
      - ${OTLP_ADDRESS:-127.0.0.1}:4318:4318

  jaeger:
    image: jaegertracing/all-in-one:1.75.0
    restart: unless-stopped
    command:
      - --collector.otlp.grpc.host-port=0.0.0.0:4317
      - --memory.max-traces=10000 # stack dumps are held in memory, and lost at a restart
    ports: ["127.0.0.1:16686:16686"]

  grafana:
    image: grafana/grafana:12.2.0
    restart: unless-stopped
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /pack/dashboards/fleet.json
    volumes:
      - ../dashboards:/pack/dashboards:ro
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/hang-exporter.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/hang-exporter.yaml:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  alertmanager:
  grafana:
