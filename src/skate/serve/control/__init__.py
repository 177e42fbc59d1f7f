"""Which replicas and proxies exist.

`rollout`, `scaling` and `application` decide, with no I/O. `controller` feeds them events and has
`replicas` and `proxies` carry out their actions.
"""
