# A Job can't be changed, so delete the last one before you apply again.
apiVersion: batch/v1
kind: Job
metadata:
  name: queue-service-migrate
  labels: {app.kubernetes.io/component: migrate}
spec:
  backoffLimit: 6
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {app.kubernetes.io/component: migrate}
    spec:
      restartPolicy: Never
      containers:
        - name: service
          command: [queue-service, migrate]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
