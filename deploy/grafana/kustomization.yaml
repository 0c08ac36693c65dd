apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: queue-service-grafana
    files: [queue-service.json]
    options:
      disableNameSuffixHash: true
      # Grafana's sidecar loads dashboards that have the first of these labels.
      labels: {grafana_dashboard: "1", app.kubernetes.io/component: monitoring}
