"""Serve, over HTTP with `wrk` and through handles."""

from benchmarks.model import CASE_PROGRAMS, Case, Engine, Group
from benchmarks.units import duration, rate

_RAY = ("ray[serve]==2.61.0", "numpy")
_AT_ITS_FASTEST = ("env", "RAY_SERVE_THROUGHPUT_OPTIMIZED=1", "RAY_SERVE_ENABLE_HA_PROXY=1")


def _server(name: str, title: str, *requirements: str) -> Engine:
    program = (str(CASE_PROGRAMS / "serve_peers.py"), name)
    return Engine(name, title, None, (*requirements, "uvloop", "httptools"), own_program=program)


ENGINES = (
    Engine("ray_serve", "Ray Serve", "ray", _RAY),
    Engine("ray_serve_fastest", "Ray Serve at its fastest", "ray", _RAY, prefix=_AT_ITS_FASTEST),
    _server("litserve", "LitServe", "litserve"),
    _server("uvicorn", "bare uvicorn", "uvicorn"),
    _server("granian", "bare granian", "granian"),
)

# One has the default settings, and the other lets a replica take 1,000 requests at once.
DEFAULTS = Group("serve_defaults", CASE_PROGRAMS / "serve_defaults.py")
TUNED = Group("serve_tuned", CASE_PROGRAMS / "serve_tuned.py")
RAY_10 = {"ray_serve": 10}
FASTEST_2 = {"ray_serve_fastest": 2}
SERVERS = FASTEST_2 | {"litserve": 2, "uvicorn": None, "granian": None}

CASES = (
    Case("serve_first_answer", "`serve.run` to the first answer", DEFAULTS, duration, RAY_10),
    Case("serve_default_noop", "No-op HTTP, default settings", DEFAULTS, rate, {"ray_serve": 20}),
    Case("serve_handle_round_trip", "Handle call, round trip", DEFAULTS, duration, RAY_10),
    Case("serve_handle_many", "Handle calls, 32 at once", DEFAULTS, rate, RAY_10),
    Case("serve_noop", "No-op HTTP", TUNED, rate, SERVERS),
    Case("serve_noop_p99", "No-op HTTP, 99th percentile", TUNED, duration, SERVERS),
    Case("serve_noop_single", "No-op HTTP, one connection", TUNED, rate, dict.fromkeys(SERVERS)),
    Case("serve_fastapi", "FastAPI, a JSON body", TUNED, rate, FASTEST_2),
    Case("serve_batching", "Batches of 16", TUNED, rate, FASTEST_2),
    Case("serve_streaming", "Streams of 100 chunks", TUNED, rate, FASTEST_2),
    Case("serve_1mb", "1 MB each way, 8 connections", TUNED, rate, FASTEST_2 | {"uvicorn": None}),
)
