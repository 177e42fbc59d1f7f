"""Sets up a machine from a cluster's YAML: for the providers a worker, for the launcher a head.

`hosts` reaches a machine, and `installation` is skate's folder on it. The files in `kit`, and
`on_host`, run on the far side.
"""
