"""`skate run` must be hard to tell from `python`, so most tests compare the two."""

import signal
import subprocess
import sys
import textwrap
import zipapp

import pytest

from skate.version import RAY_VERSION, __version__

SKATE = ["-m", "skate"]

DESCRIBE = """
    import os, sys, __main__
    assert vars(__main__) is globals()
    print(sorted(globals()), sys.argv, sys.path, sep="\\n")
    print(__name__, __file__, __package__, __spec__ and __spec__.name, __doc__)
    print(type(__loader__), type(__builtins__))
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, input="in", capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))

    return write


@pytest.mark.parametrize(
    "target",
    ["app/tool.py", "./app/tool.py", "link.py", "app", "app.pyz", "-m app", "-m app.tool"],
)
@pytest.mark.parametrize("options", [[], ["-P"]])
def test_program_sees_what_it_would_under_python(python, write, tmp_path, target, options):
    write("app/tool.py", DESCRIBE)
    write("app/__main__.py", DESCRIBE)
    (tmp_path / "link.py").symlink_to("app/tool.py")
    zipapp.create_archive(tmp_path / "app")
    arguments = [*target.split(), "-m", "--help", "two words"]

    status, output, _ = python(*options, *arguments)
    assert status == 0 or (options and target.startswith("-m"))
    assert python(*options, *SKATE, "run", *arguments)[:2] == (status, output)


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("print(input())", 0),
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('goodbye')", 1),
        ("def fail(): raise KeyError(1)\nfail()", 1),
        ("try: 1 / 0\nexcept Exception as e: raise ValueError from e", 1),
        ("def broken(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import sys\nsys.excepthook = lambda k, e, t: print(k, t.tb_lineno)\n1 / 0", 1),
        ("import atexit\nword = 'still here'\natexit.register(lambda: print(word))", 0),
        ("def f(x: int): pass\nprint(f.__annotations__)", 0),
    ],
)
@pytest.mark.parametrize("target", ["program.py", "-m program"])
def test_program_ends_as_it_would_under_python(python, write, source, status, target):
    write("program.py", source + "\n")
    expected = python(*target.split())
    assert expected[0] == status
    assert python(*SKATE, "run", *target.split()) == expected


def test_source_encoding_is_honoured(python, tmp_path):
    (tmp_path / "program.py").write_bytes(b"# coding: latin-1\nprint(ord('\xe9'))\n")
    assert python(*SKATE, "run", "program.py") == (0, "233\n", "")


def test_run_imports_nothing_slow(python, write):
    write("program.py", "import sys; print(*sys.modules)")
    added = set(python(*SKATE, "run", "program.py")[1].split())
    added -= set(python("-m", "program")[1].split())
    assert not added & {"argparse", "click", "cloudpickle", "msgspec", "skate.api", "typing"}


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("", 2, "a command is needed"),
        ("fly", 2, "unknown command: fly"),
        ("run", 2, "needs a script"),
        ("run -m", 2, "needs a script"),
        ("run -u program.py", 2, "no option -u"),
        ("run absent.py", 2, "absent.py': No such file"),
        ("run -m absent", 1, "No module named absent"),
    ],
)
def test_bad_command_line_is_explained(python, arguments, status, complaint):
    actual, output, errors = python(*SKATE, *arguments.split())
    assert (actual, output) == (status, "")
    assert complaint in errors
    assert "Traceback" not in errors


def test_version_names_both_versions(python):
    assert python(*SKATE, "--version") == (
        0,
        f"skate {__version__} (follows Ray {RAY_VERSION})\n",
        "",
    )


@pytest.mark.parametrize("arguments", ["--help", "-h", "run --help"])
def test_help_shows_usage(python, arguments):
    status, output, _ = python(*SKATE, *arguments.split())
    assert status == 0
    assert "skate run SCRIPT" in output


@pytest.mark.parametrize(
    "call", ["os.system('ray --version')", "subprocess.run(['ray', '--version'], cwd='other')"]
)
def test_ray_command_of_a_child_is_skate(python, write, tmp_path, monkeypatch, call):
    write("other/ray", "#!/bin/sh\necho the installed Ray")
    write("other/skate.py", "print('a file of the same name')")
    (tmp_path / "other/ray").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "other"), prepend=":")
    write("program.py", f"import os, subprocess; {call}")
    assert python(*SKATE, "run", "program.py") == python(*SKATE, "--version")
