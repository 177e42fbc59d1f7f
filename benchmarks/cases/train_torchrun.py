"""The same steps under plain `torchrun`, which this program starts on itself."""

import os
import socket
import sys

if "RANK" not in os.environ:
    with socket.create_server(("127.0.0.1", 0)) as server:
        master = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *master]
    os.execve(sys.executable, [*command, __file__], {**os.environ, "GLOO_SOCKET_IFNAME": "lo"})

import torch
from measure import report
from train_network import seconds_per_step

torch.distributed.init_process_group("gloo")
seconds = seconds_per_step(torch.nn.parallel.DistributedDataParallel)
if torch.distributed.get_rank() == 0:
    report("train_step", seconds)
torch.distributed.barrier()
os._exit(0)  # Gloo's threads may abort an interpreter that is shutting down.
