# Control's state, so that the workers and their actors outlive the head's pod.
apiVersion: v1
kind: Service
metadata:
  name: skate-redis
spec:
  selector: {app.kubernetes.io/name: skate-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: skate-redis
spec:
  serviceName: skate-redis
  selector:
    matchLabels: {app.kubernetes.io/name: skate-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: skate-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7
          # The password goes through standard input, to stay out of the list of processes.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              bind $POD_IP
              dir /data
              appendonly yes
              requirepass $REDIS_PASSWORD
              END
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: skate, key: redis-password}}
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
