"""Starting a template's process. This imports little, so that a new node can do it first."""

import os
from collections.abc import Sequence

from skate import system


def plain_variables(threads: int) -> dict[str, str]:
    # Else importing pyarrow, as pandas and scikit-learn do, starts a thread, and a template with
    # a thread can preload nothing. Arrow no longer uses that allocator by default.
    no_arrow_thread = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
    return {"OMP_NUM_THREADS": str(threads), **no_arrow_thread, **os.environ}


def spawn_template(
    variables: dict[str, str],
    python: Sequence[str] = (),
    cwd: str = "",
    log_path: str | None = None,
) -> tuple[int, int]:
    # Unbuffered, so that what native code prints is not lost when a worker is killed.
    return system.spawn_python("skate.runtime.template", variables, ["-u"], log_path, python, cwd)
