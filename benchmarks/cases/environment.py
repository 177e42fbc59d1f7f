"""The first task in a `pip` environment that has been built before and has no worker yet."""

import os
import tempfile
import time
import zipfile

import ray
from measure import run_cases
from process_tree import wait_until_quiet
from session import session


@ray.remote
def version():
    import gadget

    return gadget.VERSION


def make_wheel(folder):
    path, info = os.path.join(folder, "gadget-1-py3-none-any.whl"), "gadget-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("gadget.py", "VERSION = 1")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: gadget\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def cached_environment():
    with tempfile.TemporaryDirectory() as folder:
        pip, times = [make_wheel(folder)], []
        # Another variable each time calls for a new worker, on the packages built the first time.
        for attempt in range(4):
            task = version.options(runtime_env={"pip": pip, "env_vars": {"ATTEMPT": str(attempt)}})
            start = time.perf_counter()
            assert ray.get(task.remote()) == 1
            times.append(time.perf_counter() - start)
            wait_until_quiet()
    return sorted(times[1:])[1]


if __name__ == "__main__":
    with session():
        run_cases(cached_environment)
