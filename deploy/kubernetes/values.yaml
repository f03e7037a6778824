# The name of kube-prometheus-stack's Helm release: its Prometheus ignores objects labelled with any
# other. If empty, it is read from the cluster or, under `helm template`, is kube-prometheus-stack.
release: ""
# More labels for all three objects, for a Prometheus or a Grafana with selectors of your own.
labels: {}

rules:
  enabled: true # thresholds are options of `hang-exporter pack`

podMonitor:
  enabled: true
  interval: 5s
  namespaces: [] # of the jobs; all, if empty

dashboards:
  enabled: true
  annotations: {} # such as the one from which Grafana's sidecar takes a folder
