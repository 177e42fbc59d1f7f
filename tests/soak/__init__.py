"""Long-running tests. `python -m tests.soak --help` says how to run one."""
