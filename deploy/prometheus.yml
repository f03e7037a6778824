# Prometheus 2.42 or later. Paths are relative to this file.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - ../rules/*.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  # Watchers that push OTLP to the Collector of collector.yaml.
  - job_name: collector
    honor_labels: true
    static_configs:
      - targets: [collector:8889]

  # Watchers that are scraped. Each writes its own target file when the job has
  # HANG_EXPORTER_FILE_SD_DIR set to this folder and OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0.
  - job_name: hang-exporter
    honor_labels: true
    file_sd_configs:
      - files: [targets/*.json]
        refresh_interval: 15s # a shared file system sends no change events
