# What the head's autoscaler follows. It is not a manifest: kustomization.yaml makes it a ConfigMap.
cluster_name: skate
provider:
  type: kubernetes
  head_address: skate-head:6379
  token_secret: skate
max_workers: 10
idle_timeout_minutes: 5
available_node_types:
  cpu:
    # CPUs and GPUs are taken from the container, unless `resources` declares them.
    node_config:
      spec:
        securityContext: &pod-security
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - &worker
            name: worker
            image: skate
            imagePullPolicy: IfNotPresent
            resources:
              limits: {cpu: 2, memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
  gpu:
    max_workers: 2
    node_config:
      spec:
        securityContext: *pod-security
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists}
        containers:
          - <<: *worker
            resources:
              limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
