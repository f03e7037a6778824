apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hang-exporter
  labels:
    app.kubernetes.io/name: hang-exporter
    release: kube-prometheus-stack
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      hang-exporter/scrape: "true"
  podMetricsEndpoints:
    - interval: 5s
      honorLabels: true # a target label such as `host` must not displace the watcher's own
      relabelings:
        # Port names are unique in a pod, so with a container a rank they are numbered.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_container_port_name]
          regex: hang-metrics(-[0-9]+)?
