# kubectl apply --namespace monitoring --kustomize .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - prometheusrule.yaml
  - dashboards.yaml
labels:
  - pairs:
      # The name of your Helm release. Prometheus silently ignores objects with any other.
      release: kube-prometheus-stack
