"""`python -m skate`, the same as the `skate` command."""

from skate.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
