"""Sets up a cluster's machines from its YAML, and runs the user's commands there.

`hosts` reaches a machine, `installation` is skate's folder on it, and `cluster` is what the
commands do. The files in `kit`, and `on_host`, run on the far side.
"""
