"""Runs a user's own command or shell on the head: `exec`, `submit` and `attach`."""

import os
import shlex
from collections.abc import Sequence
from typing import Final

from skate.launcher.cluster import Cluster

# A program that finds no cluster must fail, and not quietly start a runtime of its own.
_VARIABLES: Final = {"RAY_ADDRESS": "auto"}
# Sessions of the cluster's own, since `down` ends them. The user's others are left alone.
_MULTIPLEXERS: Final = {
    "tmux": 'tmux -S "$RAY_TMPDIR/tmux"',
    # Detached, it would say nothing if its socket's path were over the system's 107 bytes.
    "screen": """
        ((${#RAY_TMPDIR} < 90)) || { echo "$RAY_TMPDIR is too long a path for screen" >&2; exit 1; }
        SCREENDIR="$RAY_TMPDIR/screen" screen -S s""",
}


def execute(cluster: Cluster, command: str, ports: Sequence[int] = ()) -> int:
    return cluster.host.interact(cluster.head.script(command, _VARIABLES), ports)


def execute_detached(cluster: Cluster, command: str, multiplexer: str, then_down: bool) -> int:
    """Start a command in tmux or screen, whose window stays when it ends."""
    after = "exec bash"
    if then_down:
        # Out of the session, and without the mark, so that it does not end itself.
        apart = "env -u SKATE_FOLDER -u RAY_TMPDIR setsid -w bash -c"
        after = f"{apart} {shlex.quote(cluster.taking_down())} </dev/null &>/dev/null"
    inner = shlex.join(["bash", "-c", f"{cluster.head.script(command, _VARIABLES)}\n{after}"])
    detach = "new-session -d" if multiplexer == "tmux" else "-dm"
    return execute(cluster, f"{_MULTIPLEXERS[multiplexer]} {detach} {inner}")


def attach(cluster: Cluster, multiplexer: str, new: bool, ports: Sequence[int]) -> int:
    if not multiplexer:
        return execute(cluster, "bash", ports)
    program = _MULTIPLEXERS[multiplexer]
    resume = f"{program} -xRR" if multiplexer == "screen" else f"{program} attach || {program}"
    return execute(cluster, program if new else resume, ports)


def send_script(cluster: Cluster, script: str, arguments: Sequence[str]) -> str:
    """Copy a program to the head, and return the command that runs it."""
    # Ray puts it in the home folder, over any file of that name. It can still import from there.
    target = f"scripts/{os.path.basename(script)}"
    with open(script, "rb") as file:
        cluster.head.put({target: file.read()})
    python = 'PYTHONPATH="$PYTHONPATH:$HOME" "$(<"$SKATE_FOLDER/python")"'
    return f'{python} "$SKATE_FOLDER"/{shlex.join([target, *arguments])}'
