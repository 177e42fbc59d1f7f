# Machines that you can reach with ssh. Fill in the capitals, then: skate up hosts.yaml
cluster_name: lab

provider:
  type: local
  head_ip: YOUR_HEAD_NODE_HOSTNAME
  worker_ips: [WORKER_NODE_1_HOSTNAME, WORKER_NODE_2_HOSTNAME]

auth:
  ssh_user: YOUR_USERNAME
  # The head gets a copy, to reach the workers with. Leave it out if the head already can.
  ssh_private_key: ~/.ssh/id_ed25519

# Both default to all the worker_ips. Between them, hosts join when there is work.
min_workers: 1
max_workers: 2

# Where on every machine: what on this one.
file_mounts:
  ~/project: .
rsync_exclude: [.git, .venv]
rsync_filter: [.gitignore]

# Skate itself needs no line here: every machine gets the build that runs `skate up`.
setup_commands:
  - python3 -m venv ~/project-env
  - ~/project-env/bin/pip install numpy

head_start_ray_commands:
  - source ~/project-env/bin/activate && ray start --head --port=6379
worker_start_ray_commands:
  - source ~/project-env/bin/activate && ray start --address=$RAY_HEAD_IP:6379
