"""The head's HTTP server: the dashboard, the Jobs API, the state API and metrics.

It is a process of its own, so that no request can slow control or a node. `launch` and `lookup`
are for other processes, and import none of the HTTP libraries.
"""
