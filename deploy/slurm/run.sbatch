#!/bin/bash
# Runs one program on a cluster of all the job's nodes, and exits as the program does:
#
#     sbatch --nodes=4 --cpus-per-task=16 deploy/slurm/run.sbatch program.py ARG...
#
# Submit it where `skate` is on PATH, in an environment and a folder that the nodes share.
#SBATCH --job-name=skate
#SBATCH --ntasks-per-node=1
set -euo pipefail

# The job's own token. It is in the environment of its steps, and in no file or command line.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

# With a temp folder of its own, `skate stop` leaves other jobs on the same machine alone.
start_node() {
    RAY_TMPDIR=$(mktemp -d -t "skate-job-$SLURM_JOB_ID-XXXXXX") || return
    export RAY_TMPDIR
    trap 'trap "" TERM; skate stop >/dev/null; rm -rf "$RAY_TMPDIR"' EXIT
    skate start --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "$@" >/dev/null
}
export -f start_node

# The address by which Slurm knows this node, unless HEAD_IP names one on a faster network.
head_ip=${HEAD_IP:-$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')}
unset RAY_ADDRESS
start_node --head --node-ip-address="$head_ip" --port=0 --include-dashboard=false
RAY_ADDRESS=$(skate status --format=json | grep -oP '^  "address": "\K[^"]+')
export RAY_ADDRESS

# The other nodes stay until their input ends.
others=$((SLURM_JOB_NUM_NODES - 1))
exec 3> >(
    ((others == 0)) || srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit --export=ALL \
        bash -c 'start_node --address="$RAY_ADDRESS" && cat'
)
workers=$!
until (($(skate status --format=json | grep -c '"alive": true') == SLURM_JOB_NUM_NODES)); do
    kill -0 $workers 2>/dev/null || { echo "Not all of the job's nodes could join" >&2; exit 1; }
    sleep 0.2
done

status=0
skate run "$@" 3>&- || status=$?
exec 3>&-
wait $workers || true
exit $status
