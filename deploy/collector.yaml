# OpenTelemetry Collector (contrib, v0.165): OTLP in, metrics for Prometheus to scrape, traces to
# a trace store.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 4096
    spike_limit_mib: 512
  batch:
    timeout: 200ms # every page waits this long

exporters:
  prometheus:
    endpoint: 0.0.0.0:8889
    without_scope_info: true
    # Keep this above the watchers' OTEL_METRIC_EXPORT_INTERVAL.
    metric_expiration: 2m
  otlp_grpc:
    endpoint: ${env:TRACE_STORE:-jaeger:4317}
    tls:
      insecure: true
    retry_on_failure:
      max_elapsed_time: 30m
    sending_queue:
      queue_size: 5000

service:
  pipelines:
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus]
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc]
