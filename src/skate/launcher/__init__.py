"""What `skate up` and its kin do to a cluster's head, whose autoscaler launches the workers."""
