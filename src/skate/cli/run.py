"""`skate run`: start a program as `python` would, with `ray` standing for skate.

The program runs in this interpreter, because starting a second one would double the start-up time.
"""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader

from skate import alias
from skate.alias.children import pass_to_children

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any


def run_module(module: str, arguments: list[str]) -> None:
    _prepare_main(["-m", *arguments], os.getcwd())
    _run(_module_runner(), module)


def run_script(script: str, arguments: list[str]) -> None:
    """Run a source file, or a folder or zip file that has a `__main__.py`."""
    argv = [script, *arguments]
    path = script if os.path.isabs(script) else os.path.join(os.getcwd(), script)
    source = None if os.path.isdir(path) else _read(path)
    if source is None or _is_zip_file(path, source):
        _prepare_main(argv, None)
        sys.path.insert(0, path)
        _run(_module_runner(), "__main__", False)
        return
    namespace = _prepare_main(argv, os.path.dirname(os.path.realpath(path)))
    namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    _run(lambda: exec(compile(source, path, "exec", dont_inherit=True), namespace))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        print(f"skate: can't open file {path!r}: {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None


def _is_zip_file(path: str, content: bytes) -> bool:
    if b"\0" not in content:  # As in all source code; this saves a slow import.
        return False
    import zipfile

    return zipfile.is_zipfile(path)


def _module_runner() -> Any:
    """The function behind `python -m`. The public ones run in a `__main__` that does not last."""
    import runpy

    return runpy._run_module_as_main  # type: ignore[attr-defined]


def _prepare_main(argv: list[str], first_on_path: str | None) -> dict[str, Any]:
    """Put the program in this command's place, and return its empty global namespace."""
    alias.install()
    pass_to_children()
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[:1] = [first_on_path] if first_on_path else []
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    return vars(main)


def _run(program: Callable[..., object], *arguments: object) -> None:
    try:
        program(*arguments)
    except SystemExit:
        raise
    except BaseException as error:
        # The interpreter still gets the error, since only it can end the process in the usual way:
        # by SIGINT after a Ctrl-C, for one.
        _report_from(_first_frame_of_program(error.__traceback__))
        raise


def _first_frame_of_program(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    return traceback


def _report_from(traceback: TracebackType | None) -> None:
    """Have the uncaught error reported with this traceback, by the hook that the program left."""
    program_hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = program_hook
        sys.last_traceback = traceback
        program_hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = report
