"""One thread copying between pages that are already mapped: the yardstick for a large `put`."""

import numpy as np
from large_arrays import seconds_per_byte
from measure import run_cases


def plain_copy(size):
    destination = np.empty(size, dtype=np.uint8)
    return seconds_per_byte(
        size, lambda source: np.copyto(destination, source), lambda _: destination
    )


def put_100mb():
    return plain_copy(10**8)


def put_1gb():
    return plain_copy(10**9)


if __name__ == "__main__":
    run_cases(put_100mb, put_1gb)
