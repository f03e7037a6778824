apiVersion: 1
providers:
  - name: hang-exporter
    folder: Training
    type: file
    options:
      path: /pack/dashboards
