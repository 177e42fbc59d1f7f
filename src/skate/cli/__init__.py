"""The `skate` command.

`skate run` starts every program, so it is parsed by hand: importing an argument parser would take
longer than all the rest of it. The other commands load theirs when they are chosen.
"""

import sys

from skate.cli.run import run_module, run_script
from skate.version import RAY_VERSION, __version__

# Each is a module of this package, with `_` for `-`.
COMMANDS = {
    "Run a cluster": "start stop status get-auth-token dashboard",
    "Launch one": "up down exec submit attach rsync-up rsync-down get-head-ip get-worker-ips",
    "Run jobs": "job",
    "Look inside": "list get summary explain logs memory stack debug timeline",
    "Libraries": "serve workflow",
}

USAGE = """\
usage: skate run SCRIPT [ARG...]
       skate run -m MODULE [ARG...]
       skate COMMAND [OPTION...]
       skate --version
       skate --help"""

HELP = f"""\
{USAGE}

`skate run` runs a program as `python` does, except that `import ray` gives skate:
in the program, in its workers and in the Python processes that it starts.

For the options of the other commands, use `skate COMMAND --help`.
""" + "".join(f"\n  {purpose:15}{names}" for purpose, names in COMMANDS.items())


def main() -> int:
    match sys.argv[1:]:
        case ["-h" | "--help"] | ["run", "-h" | "--help", *_]:
            print(HELP)
        case ["--version"]:
            print(f"skate {__version__} (follows Ray {RAY_VERSION})")
        case ["run", "-m", module, *arguments]:
            run_module(module, arguments)
        case ["run", "--", script, *arguments]:
            run_script(script, arguments)
        case ["run"] | ["run", "-m" | "--"]:
            return _usage_error("run needs a script, or -m and a module")
        case ["run", option, *_] if option.startswith("-"):
            return _usage_error(
                f"run has no option {option}; for Python's own, use `python OPTION -m skate run`"
            )
        case ["run", script, *arguments]:
            run_script(script, arguments)
        case [command, *arguments] if command in " ".join(COMMANDS.values()).split():
            from skate.cli.commands import execute

            return execute(command, arguments)
        case []:
            return _usage_error("a command is needed")
        case unknown:
            return _usage_error(f"unknown command: {' '.join(unknown)}")
    return 0


def _usage_error(message: str) -> int:
    print(f"skate: {message}\n{USAGE}", file=sys.stderr)
    return 2
