# kubectl apply --server-side -k deploy/kubernetes. See docs/how-to/deploy.md for what must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: queue-service

resources:
  - migrate.yaml
  - api.yaml
  - workers.yaml
  - ray.yaml
  - redis.yaml
  - network.yaml
  # These two need prometheus-operator and Grafana's sidecar. Nothing else needs them.
  - ../prometheus
  - ../grafana

patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}

# Its name stays the same, so the API and `workers` follow a change without a restart. Each actor
# gets its settings from `workers`.
configMapGenerator:
  - name: queue-service-settings
    files: [settings.yaml]
    options:
      disableNameSuffixHash: true
      labels: {app.kubernetes.io/component: settings}

# The Dockerfile's targets `service`, `gpu` and `tpu`. Give each a `newName` in your registry.
images:
  - {name: queue-service, newTag: 0.1.0}
  - {name: queue-service-gpu, newTag: 0.1.0}
  - {name: queue-service-tpu, newTag: 0.1.0}

# An overlay that sets the images must repeat this, since it sees only the images above.
replacements:
  - source:
      kind: RayCluster
      fieldPath: spec.headGroupSpec.template.spec.containers.0.image
      # Ray allows no @ in a namespace, so a digest is left out.
      options: {delimiter: "@", index: 0}
    targets:
      - select: {kind: RayCluster}
        fieldPaths: ["spec.headGroupSpec.template.spec.containers.0.env.[name=RELEASE].value"]

labels:
  - pairs: {app.kubernetes.io/part-of: queue-service}
    includeTemplates: true
