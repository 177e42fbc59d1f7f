"""What the workflow cases share on every engine."""

import tempfile

from measure import SECONDS, mean_round_seconds
from process_tree import wait_until_quiet

STEPS = 200
WARM_UP_STEPS = 20


def storage_folder():
    # Not /tmp, which is often in memory, where a sync costs nothing.
    return tempfile.TemporaryDirectory(dir="/var/tmp")


def seconds_per_step(run, steps=STEPS):
    """`run(n)` builds and runs a new workflow of `n` steps, and checks its result."""
    run(WARM_UP_STEPS)
    wait_until_quiet()
    return mean_round_seconds(lambda: run(steps), SECONDS) / steps
