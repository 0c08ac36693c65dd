# What the pods of migrate, the API and `workers` share.
apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: queue-service
          env:
            - {name: QS_CONFIG, value: /etc/queue-service/settings/settings.yaml}
          envFrom:
            - secretRef: {name: queue-service}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/queue-service/settings, readOnly: true}
            - {name: tls, mountPath: /etc/queue-service/tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: queue-service-settings}
        - name: tls
          secret: {secretName: queue-service-tls, optional: true, defaultMode: 288} # 0440
        - name: tmp
          emptyDir: {}
