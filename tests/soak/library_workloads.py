"""Workloads of the libraries."""

WORKLOADS = ()
