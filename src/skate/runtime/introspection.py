"""What a driver or worker says of itself when asked: its stacks, references and calls."""

import gc
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any, Final

from skate.runtime import current
from skate.runtime.core import Core
from skate.runtime.object_ref import ObjectRef
from skate.runtime.references import Ref
from skate.runtime.task_errors import is_own_code
from skate.wire.packets import FUNCTION_BIT, Packed, encode, size_of
from skate.wire.state_messages import HeldRef, Inquiry, Response

_MOST_COROUTINES: Final = 100
_MOST_SEARCHED: Final = 100_000
_STANDARD_PLUMBING: Final = ("threading", "asyncio", "selectors", "runpy")


def respond(core: Core, inquiry: Inquiry) -> None:
    question = inquiry.question
    finding: object
    if question.topic == "stacks":
        finding = _stacks()
    elif question.topic == "objects":
        finding = _references(core, question.about)
    elif question.topic == "calls":
        with core.lock:
            core.journal.flush()
            finding = sum(1 for _ in core.caller.unfinished())
    else:
        debugger = sys.modules.get("skate.runtime.debugger")
        finding = debugger.exchange(question.about, question.text) if debugger else []
    core.link.post(Response(inquiry.number, encode(finding)))


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [
        (f"Thread {names.get(ident, ident)}", list(traceback.walk_stack(frame))[::-1])
        for ident, frame in sys._current_frames().items()
    ]
    for loop in current.executor.loops if current.executor else ():
        tasks = sys.modules["asyncio"].all_tasks(loop)
        stacks += [
            (f"Coroutine {task.get_name()}", list(_awaited(task.get_coro())))
            for task in islice(tasks, _MOST_COROUTINES)
        ]
    shown = ((title, _users_part(frames)) for title, frames in stacks)
    return "".join(f"{title}:\n{text}" for title, text in shown if text)


def _awaited(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _users_part(frames: list[tuple[FrameType, int]]) -> str:
    """Leave out skate's frames, and the standard library's that lead to the user's first."""

    def is_plumbing(frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return package in _STANDARD_PLUMBING or frame.f_code.co_filename == "<string>"

    frames = [item for item in frames if not is_own_code(item[0].f_code.co_filename)]
    while frames and is_plumbing(frames[0][0]):
        del frames[0]
    if frames and frames[0][0].f_globals.get("__name__") in ("traceback", "linecache"):
        return ""
    return "".join(traceback.StackSummary.extract(iter(frames)).format())


def _references(core: Core, about: int) -> list[HeldRef]:
    # Keeping a list of them would cost every call, but each refers to its class. Not `get_objects`,
    # which would hold on to other threads' temporaries, such as the views that lock a bytearray.
    made = _refs_among(gc.get_referrers(ObjectRef))
    refs = [ref for ref in made if hasattr(ref, "_waiters") and ref._core is core]
    within, argument_of = defaultdict(list), defaultdict(list)
    blocks = set()
    with core.lock:
        for call in core.caller.unfinished():
            for ref in {*_refs_among(call.kept), *call.dependencies}:
                argument_of[ref._id].append(call.id)
            if isinstance(call.args, Packed):
                blocks.add(call.args.block)
    for ref in refs:
        for child in _refs_among(ref._kept):
            within[child._id].append(ref._id)
        if isinstance(ref._payload, Packed):
            blocks.add(ref._payload.block)
    return [
        HeldRef(
            ref._id,
            None if ref._payload is None else size_of(ref._payload),
            within.get(ref._id, []),
            argument_of.get(ref._id, []),
            list(_variables(ref)) if about else [],
        )
        for ref in refs
        if about in (0, ref._id) and ref._id not in blocks and not ref._id & FUNCTION_BIT
    ]


def _refs_among(kept: Iterable[object]) -> list[Ref]:
    return [item for item in kept if type(item) is ObjectRef]


def _variables(ref: Ref) -> Iterator[str]:
    """Look in the program's globals and the actor's attributes, and in the containers there.

    Not in locals: reading a frame's would keep their present values alive.
    """
    scopes = {"": vars(sys.modules["__main__"])}
    if current.executor:
        scopes["self."] = getattr(current.executor.instance, "__dict__", {})
    for prefix, scope in scopes.items():
        for name, value in list(scope.items()):
            if value is ref:
                yield f"{prefix}{name}"
            elif type(value) in (list, tuple, dict):
                items = value.items() if type(value) is dict else enumerate(value)
                for key, item in list(islice(items, _MOST_SEARCHED)):
                    if item is ref:
                        yield f"{prefix}{name}[{key!r}]"
