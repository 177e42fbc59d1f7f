"""Control: what a whole cluster must agree on. It decides, and does no I/O."""
