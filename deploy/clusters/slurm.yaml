# A head on the login node, and a Slurm job for each worker. On the login node: skate up slurm.yaml
cluster_name: batch

provider:
  type: slurm
  # head_ip: 10.0.0.1                     # if compute nodes cannot reach this node by its name
  # external_head_ip: login.example.org   # to run `skate up` elsewhere, and log in with ssh

max_workers: 20
idle_timeout_minutes: 2

# With no head_node_type, the head runs no tasks.
available_node_types:
  cpu:
    resources: {CPU: 16}
    # Options of sbatch. --cpus-per-task and --gres follow from the resources.
    node_config: {partition: YOUR_PARTITION, time: "4:00:00", mem: 64G}
  gpu:
    resources: {CPU: 8, GPU: 1}
    node_config: {partition: YOUR_GPU_PARTITION, time: "4:00:00", mem: 64G}
    max_workers: 4
