"""`breakpoint()` in a worker: pdb, whose input and output travel in surveys. No port is opened."""

import io
import os
import pdb
import queue
import sys
import threading
from types import FrameType
from typing import Any

from skate.runtime import current
from skate.runtime.task_errors import is_own_code
from skate.wire.state_messages import Stop

_sessions: dict[int, "_Session"] = {}
_lock = threading.Lock()


class _Terminal(io.TextIOBase):
    def __init__(self) -> None:
        self.commands: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.output: list[str] = []
        self.at_prompt = False

    def write(self, text: str) -> int:
        with _lock:
            self.output.append(text)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        with _lock:
            self.at_prompt = self.commands.empty()
        return self.commands.get()


class _Session(pdb.Pdb):
    def __init__(self) -> None:
        self.terminal = _Terminal()
        terminal: Any = self.terminal
        super().__init__(
            stdin=terminal, stdout=terminal, skip=["skate.*"], nosigint=True, readrc=False
        )
        self.use_rawinput = False
        self.place = ""

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        assert frame is not None
        code = frame.f_code
        self.place = f"{code.co_name} at {code.co_filename}:{frame.f_lineno}"
        with _lock:
            is_new = threading.get_ident() not in _sessions
            _sessions[threading.get_ident()] = self
        if is_new:
            print(f"Stopped in {self.place}. To attach: skate debug", file=sys.stderr)
        super().interaction(frame, traceback)
        if self.quitting or not sys.gettrace() or self.stoplineno == -1:
            self._leave()

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        result = super().dispatch_return(frame, arg)
        # Stepping must end with the task, and not go on into the worker's next.
        caller = frame.f_back
        if not is_own_code(frame.f_code.co_filename) and (
            caller and is_own_code(caller.f_code.co_filename) and frame is self.outermost
        ):
            self.clear_all_breaks()
            self.set_continue()
            self._leave()
        return result

    def stop_in(self, frame: FrameType) -> None:
        self.outermost = frame
        while self.outermost.f_back and not is_own_code(self.outermost.f_back.f_code.co_filename):
            self.outermost = self.outermost.f_back
        self.set_trace(frame)

    def _leave(self) -> None:
        with _lock:
            _sessions.pop(threading.get_ident(), None)


def stop_here(frame: FrameType) -> None:
    if current.core and not current.core.closed:
        _Session().stop_in(frame)
    else:
        print(f"breakpoint() is skipped in the forked process {os.getpid()}", file=sys.stderr)


def exchange(thread: int, command: str) -> list[Stop]:
    """List the stops; or, given a thread, pass it any command and take its output."""
    with _lock:
        if not thread:
            return [Stop(id, s.place, "", s.terminal.at_prompt) for id, s in _sessions.items()]
        if (session := _sessions.get(thread)) is None:
            return []
        terminal = session.terminal
        if command:
            terminal.at_prompt = False
            terminal.commands.put(command)
        output, terminal.output = "".join(terminal.output), []
        return [Stop(thread, session.place, output, terminal.at_prompt)]
