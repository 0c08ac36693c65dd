apiVersion: apps/v1
kind: Deployment
metadata:
  name: queue-service-api
  labels: {app.kubernetes.io/component: api}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &api {app.kubernetes.io/name: queue-service, app.kubernetes.io/component: api}
  template:
    metadata:
      labels: *api
    spec:
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *api}
      containers:
        - name: service
          command: [queue-service, api, --host=0.0.0.0, --port=8000]
          ports:
            - {name: http, containerPort: 8000}
          # A new pod gets no calls until the ledger is migrated, and it has read the keys from it.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 900
          # From then on it accepts work while Postgres is down, and serves results while Kafka is.
          # /readyz would take every pod out of the Service in either case.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Proxies go on sending calls for a moment after a pod is told to end.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: queue-service
  labels: {app.kubernetes.io/component: api}
spec:
  selector: {app.kubernetes.io/name: queue-service, app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: queue-service-api
  labels: {app.kubernetes.io/component: api}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: queue-service, app.kubernetes.io/component: api}
