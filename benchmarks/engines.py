"""The runtimes that can be measured, and how each is installed and started."""

from dataclasses import dataclass
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parent
CASE_PROGRAMS = BENCHMARKS / "cases"
RAY_REQUIREMENT = "ray==2.61.0"
SKATE_RUN = ("-m", "skate", "run")

TLS = "tls"
# Skate uses TLS only off loopback addresses. This one is in a network namespace of its own.
_OTHER_IP = "10.0.0.1"
_OFF_LOOPBACK = (
    *("unshare", "--net", "--map-root-user", "sh", "-c"),
    f'ip link set lo up && ip address add {_OTHER_IP}/32 dev lo && exec "$@"',
    *("sh", "env", f"BENCHMARK_NODE_IP={_OTHER_IP}"),
)


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    package: str | None = None
    """What to compile to bytecode before timing."""
    requirements: tuple[str, ...] = ()
    """What its own virtual environment holds. With none, it shares the harness's interpreter."""
    plain_install: str | None = None
    """The argument to `pip install` whose size on disk is compared."""
    launcher: tuple[str, ...] = ()
    """Interpreter arguments that go before a Ray program."""
    own_program: tuple[str, ...] = ()
    """What runs in place of the Ray program, on an engine with another API."""
    prefix: tuple[str, ...] = ()
    """A command that it runs under. Where the machine refuses that, the engine is left out."""


def _peer(name: str, title: str, package: str | None = None, *requirements: str) -> Engine:
    program = (str(CASE_PROGRAMS / "peers.py"), name)
    return Engine(name, title, package, requirements, own_program=program)


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("skate", "skate", "skate", plain_install=str(BENCHMARKS.parent), launcher=SKATE_RUN),
        Engine(TLS, "skate with TLS", "skate", launcher=SKATE_RUN, prefix=_OFF_LOOPBACK),
        Engine(
            "ray",
            "Ray",
            "ray",
            requirements=(RAY_REQUIREMENT, "numpy", "pandas", "pyarrow", "joblib", "virtualenv"),
            plain_install=RAY_REQUIREMENT,
        ),
        _peer("executor", "ProcessPoolExecutor"),
        _peer("mpire", "mpire", "mpire", "mpire"),
        _peer("dask", "Dask", "distributed", "dask[distributed]"),
        _peer("xoscar", "xoscar", "xoscar", "xoscar", "uvloop"),
        _peer("monarch", "Monarch", "monarch", "torchmonarch"),
        _peer("pool", "multiprocessing.Pool"),
        _peer("pipe", "bare pipe"),
        Engine(
            "standard",
            "loky or multiprocessing",
            own_program=(str(CASE_PROGRAMS / "standard_maps.py"),),
        ),
        Engine("copy", "memory copy", own_program=(str(CASE_PROGRAMS / "memory_copy.py"),)),
    )
}
