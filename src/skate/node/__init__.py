"""The node: one machine's workers, resources and shared memory. It runs no user code."""
