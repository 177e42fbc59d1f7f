# Workers as processes on this machine, to watch the autoscaler at work: skate up trial.yaml
cluster_name: trial

provider:
  type: fake_multinode

idle_timeout_minutes: 0.5

available_node_types:
  small:
    resources: {CPU: 2}
    min_workers: 1
    max_workers: 4
