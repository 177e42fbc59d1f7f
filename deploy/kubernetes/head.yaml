apiVersion: v1
kind: Service
metadata:
  name: skate-head
spec:
  selector: {app.kubernetes.io/name: skate-head}
  ports:
    - {name: control, port: 6379}
    - {name: dashboard, port: 8265}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: skate-head
spec:
  strategy: {type: Recreate} # A cluster has one head at a time.
  selector:
    matchLabels: {app.kubernetes.io/name: skate-head}
  template:
    metadata:
      labels: {app.kubernetes.io/name: skate-head}
    spec:
      serviceAccountName: skate-head
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: head
          image: skate # Built from deploy/Dockerfile. cluster.yaml names it too.
          imagePullPolicy: IfNotPresent
          args:
            - skate
            - start
            - --head
            - --block
            - --num-cpus=0
            - --node-ip-address=$(POD_IP)
            - --include-dashboard=true
            - --dashboard-host=0.0.0.0
            - --dashboard-port=8265
            - --autoscaling-config=/etc/skate/cluster.yaml
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: RAY_AUTH_TOKEN
              valueFrom: {secretKeyRef: {name: skate, key: token}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: skate, key: redis-password}}
            - name: RAY_REDIS_ADDRESS
              value: redis://:$(REDIS_PASSWORD)@skate-redis:6379
          lifecycle:
            # An orderly stop would end the whole cluster. After this one, the next head goes on.
            preStop:
              exec: {command: [skate, stop, --force]}
          startupProbe:
            httpGet: {path: /api/healthz, port: 8265}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /api/healthz, port: 8265}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/skate}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: skate}
