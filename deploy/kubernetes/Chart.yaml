# helm upgrade --install hang-exporter . --namespace monitoring
apiVersion: v2
name: hang-exporter
description: Rules, a PodMonitor and dashboards that detect hung PyTorch training
version: 0.1.0
