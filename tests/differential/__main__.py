"""Compare random programs with their sequential model. From the root of the repository:

skate run -m tests.differential --seeds 200               # on skate
python -m tests.differential --seeds 20 --without race    # on Ray, where that is installed

With `race` steps, which cancel a task straight after submitting it, Ray 2.61 aborts its driver.
"""

import argparse
import contextlib
import gc
import os
import sys

import ray
from ray.cluster_utils import Cluster

from .interpreter import Run, wait_until
from .programs import KINDS, generate, model

CPUS = 4


@contextlib.contextmanager
def runtime(nodes):
    with contextlib.ExitStack() as stack:
        if nodes > 1:
            cluster = Cluster()
            stack.callback(cluster.shutdown)
            for _ in range(nodes):
                cluster.add_node(num_cpus=max(1, CPUS // nodes))
            cluster.wait_for_nodes()
            ray.init(cluster.address)
        else:
            ray.init("local", num_cpus=CPUS, include_dashboard=False)
        stack.callback(ray.shutdown)
        yield


def is_idle():
    gc.collect()
    total, free = ray.cluster_resources(), ray.available_resources()
    stored = total["object_store_memory"] - free["object_store_memory"]
    return free.get("CPU") == total["CPU"] and stored < 100_000


def compare(seed, options):
    """Print the first read that differs from the model, if any, and say whether all agree."""
    program = generate(seed, options.steps, options.without)
    right = model(program)
    seen = Run(options.crashes).observations(program)
    wrong = {slot: outcome for slot, outcome in seen if outcome not in right[slot]}
    if wrong:
        slot, outcome = min(wrong.items())
        [step] = (step for step in program if slot in step.results)
        print(f"seed {seed}: slot {slot} is {outcome!r}, not in {right[slot]}, after {step}")
    return not wrong


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=20, help="how many programs to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=60, help="the length of a program")
    parser.add_argument("--nodes", type=int, default=1, help="run on a cluster of this size")
    parser.add_argument("--crashes", action="store_true", help="end workers at random moments")
    parser.add_argument("--without", nargs="+", choices=KINDS, default=(), help="steps to omit")
    options = parser.parse_args()
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
    with runtime(options.nodes):
        seeds = range(options.first, options.first + options.seeds)
        agreed = sum(compare(seed, options) for seed in seeds)
        print(f"{agreed} of {options.seeds} programs agree with the model", flush=True)
        wait_until(is_idle, "the CPUs and the store are free")
    sys.exit(agreed < options.seeds)


if __name__ == "__main__":
    main()
