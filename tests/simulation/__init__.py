"""A whole cluster in one thread, on a made-up operating system whose every choice follows a seed.

Control, the nodes and their connections run their real code. `machine.py` stands in for the clock,
sockets and event loops, `hosts.py` for forking and storage, and `programs.py` for what drivers and
workers do. No value is large enough for shared memory.
"""
