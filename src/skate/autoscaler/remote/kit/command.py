"""Stands for pip's `skate` script. `-m` would import from the current folder, and with `-P` a
program under `skate run` could not import from its own.
"""

from skate.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
