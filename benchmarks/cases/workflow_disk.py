"""The disk's own limit on a chain: for each step, one page overwritten and synced."""

import os

from measure import run_cases
from workflow_timing import STEPS, seconds_per_step, storage_folder

PAGE = os.urandom(4096)


def chain(steps):
    for index in range(steps):
        os.pwrite(file.fileno(), PAGE, index * len(PAGE))
        os.fdatasync(file.fileno())


if __name__ == "__main__":
    with storage_folder() as folder, open(f"{folder}/pages", "wb") as file:
        chain(STEPS)
        run_cases(workflow_chain=lambda: seconds_per_step(chain))
