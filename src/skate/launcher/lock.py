"""Lets one `up` or `down` at a time work on a cluster, from whichever machines they are run.

A shell on the head holds the lock for as long as it hears from us. So the lock ends with our
process, and soon after our machine sleeps or loses its network.
"""

import contextlib
import os
import shlex
import subprocess
import threading
from collections.abc import Iterator
from typing import Final

from skate.autoscaler.remote.hosts import CommandError
from skate.autoscaler.remote.installation import Installation

_SILENCE_SECONDS: Final = 60
_HELD: Final = "The lock is held"
# A holder removes the file, so one who has waited may find that it has locked what is gone.
_HOLD: Final = f"""
    umask 077
    until [ "$lock" -ef /dev/fd/9 ]; do
        mkdir -p "${{lock%/*}}" || exit
        exec 9>>"$lock" || {{ [ -d "${{lock%/*}}" ] && exit || continue; }}
        flock -n 9 || {{ echo 'Waiting for another `skate up` or `down`.'; flock 9; }} || exit
    done
    trap 'rm -f "$lock"; exec 9>&-; rmdir -p "${{lock%/*}}" 2>/dev/null' EXIT
    echo {_HELD}
    while read -t {_SILENCE_SECONDS}; do :; done
"""


@contextlib.contextmanager
def locked(head: Installation) -> Iterator[None]:
    script = f"lock={shlex.quote(head.folder)}.lock\n{_HOLD}"
    with head.host.start(script, subprocess.PIPE) as holder:
        assert holder.stdin and holder.stdout
        said: list[str] = []
        while _HELD not in (line := holder.stdout.readline().decode(errors="replace")):
            if not line:
                raise CommandError(
                    f"On {head.host.name}, logging in to lock failed:\n{''.join(said)}"
                )
            if "Waiting for another" in line:
                print(line, end="", flush=True)
            said.append(line)
        is_done = threading.Event()
        speaker = threading.Thread(target=_keep_speaking, args=(holder.stdin.fileno(), is_done))
        speaker.start()
        try:
            yield
        finally:
            is_done.set()
            speaker.join()


def _keep_speaking(pipe: int, is_done: threading.Event) -> None:
    with contextlib.suppress(BrokenPipeError):
        while not is_done.wait(_SILENCE_SECONDS / 6):
            os.write(pipe, b"\n")
