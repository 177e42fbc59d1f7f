"""Submitted jobs: shell commands that run on the cluster, each under a supervising actor.

`client` speaks HTTP to the head's server, whose routes call `manager`. That starts a `supervisor`
for each job. All that is known about a job is in `records` and `logs`, in the cluster's key-value
store, so either process can die without losing any of it.
"""
