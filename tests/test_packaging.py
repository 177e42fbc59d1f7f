"""Skate installs from a wheel and from a git URL, and works away from the checkout.

These tests fetch the build backend and the dependencies from the configured package index.
"""

import email
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from skate.extras import import_from_extra
from skate.version import RAY_VERSION

CHECKOUT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]

PROGRAM = """
import subprocess, sys
import ray

@ray.remote
def square(x):
    return x * x

ray.init("local", num_cpus=2)
print(sum(ray.get([square.remote(x) for x in range(4)])), ray.__file__.startswith(sys.prefix))
sys.stdout.flush()
subprocess.run([sys.executable, "-I", "-c", "import ray; print(ray.__version__)"])
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(CHECKOUT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["pyproject.toml", "README.md", ".gitignore"]:
        shutil.copy(CHECKOUT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=repository)
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_fresh_install_runs_a_ray_program(source, wheel, repository, tmp_path):
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(*UV, "pip", "install", "--python", "venv/bin/python", requirement, cwd=tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)

    output = run("venv/bin/skate", "run", "program.py", cwd=tmp_path)

    assert output.split() == ["14", "True", RAY_VERSION]
    installed = tmp_path.glob("venv/lib/*/site-packages/*.dist-info")
    assert {path.name.split("-")[0] for path in installed} == {
        "cloudpickle",
        "msgspec",
        "pathspec",
        "skate",
    }


def test_wheel_is_typed_and_has_rays_extras(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        [metadata_file] = [name for name in names if name.endswith("/METADATA")]
        metadata = email.message_from_bytes(archive.read(metadata_file))
    assert "skate/py.typed" in names
    extras = {"all", "default", "rllib", "serve", "train", "tune", "workflow"}
    assert extras <= set(metadata.get_all("Provides-Extra"))
    # An installer could look for such a requirement on PyPI, where the name is not ours.
    assert not [line for line in metadata.get_all("Requires-Dist") if line.startswith("skate")]


def test_missing_extra_is_named_with_its_install_command():
    assert import_from_extra("email.message", "serve") is email.message
    with pytest.raises(ModuleNotFoundError, match=r'no_such_library .*pip install "\.\[serve\]"'):
        import_from_extra("no_such_library.part", "serve")


def test_broken_library_is_not_blamed_on_its_extra(tmp_path, monkeypatch):
    (tmp_path / "broken_library.py").write_text("import its_lost_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'its_lost_dependency'$"):
        import_from_extra("broken_library", "serve")
