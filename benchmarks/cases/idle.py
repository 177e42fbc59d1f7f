"""Memory of a runtime that has run one task and now rests, the driver included."""

import time

from measure import run_cases
from process_tree import adopt_orphans, pss_bytes
from session import session


def idle_memory():
    time.sleep(1)
    return pss_bytes()


if __name__ == "__main__":
    adopt_orphans()
    with session():
        run_cases(idle_memory)
