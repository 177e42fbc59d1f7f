"""The network and the steps that every engine trains, on two workers with a thread each."""

import time

import torch
import torch.distributed as dist
from torch import nn

WORKERS = 2
_WARM_UP_STEPS = 20
_TIMED_STEPS = 300


def stepper(wrap):
    """Return a function that takes one step, and returns its loss."""
    torch.manual_seed(0)
    layers = (nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    model = wrap(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(dist.get_rank())
    inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def seconds_per_step(wrap):
    assert (dist.get_world_size(), torch.get_num_threads()) == (WORKERS, 1)
    step = stepper(wrap)
    first, *_ = [step() for _ in range(_WARM_UP_STEPS)]
    start = time.perf_counter()
    *_, last = [step() for _ in range(_TIMED_STEPS)]
    seconds = (time.perf_counter() - start) / _TIMED_STEPS
    assert last < first / 2
    return seconds
