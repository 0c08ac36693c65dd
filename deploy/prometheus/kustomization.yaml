apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [monitor.yaml, rule.yaml]
# Add the labels by which your Prometheus selects these, such as `release: NAME`.
labels:
  - pairs: {app.kubernetes.io/component: monitoring}
