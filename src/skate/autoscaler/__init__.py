"""Grows and shrinks a cluster: `plan` decides, `loop` acts, and a provider has the machines."""
