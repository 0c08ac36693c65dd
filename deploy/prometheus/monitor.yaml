# Its job is named NAMESPACE/queue-service, which tells two services apart.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: queue-service
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: queue-service, app.kubernetes.io/component: api}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 30s
      # Only an admin key is shown the tenants, which QueueServiceTenantFull needs:
      # authorization:
      #   credentials: {name: queue-service-metrics, key: key}
