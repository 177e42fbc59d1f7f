"""Under `skate run`, `ray` is skate: in the program, its Python children and its workers."""

import os
import shutil
import site
import subprocess
import textwrap
import venv
from pathlib import Path

import pytest

import skate
from skate.version import RAY_VERSION, __version__

PACKAGE = Path(skate.__file__).parent
WHO_IS_RAY = "import ray; print(ray.__name__)"


class Environment:
    """A virtual environment that has skate, and a stand-in for an installed Ray."""

    def __init__(self, folder, with_pth_file):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        self.python = str(folder / "venv/bin/python")
        [packages] = folder.glob("venv/lib/*/site-packages")
        paths = [str(PACKAGE.parent), *site.getsitepackages()]
        (packages / "_paths.pth").write_text("\n".join(paths))
        if with_pth_file:
            shutil.copy(PACKAGE / "alias/startup/skate_as_ray.pth", packages)
        for name in ["ray", "ray/data", "ray-1.0.dist-info"]:
            (packages / name).mkdir()
        (packages / "ray/__init__.py").touch()
        (packages / "ray/data/__init__.py").touch()
        (packages / "ray-1.0.dist-info/METADATA").write_text("Name: ray\nVersion: 1.0\n")

    def run(self, source, launcher=("-m", "skate", "run"), **variables):
        """Run a program that must succeed in silence on stderr, and return the words it prints."""
        (self.folder / "program.py").write_text(textwrap.dedent(source))
        inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "SKATE_AS_RAY")}
        done = subprocess.run(
            [self.python, "-Werror::ImportWarning", *launcher, "program.py"],
            cwd=self.folder,
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    def run_child(self, source, command="[sys.executable]", env="None", **variables):
        return self.run(
            f"""
            import os, subprocess, sys
            subprocess.run([*{command}, "-c", {source!r}], env={env}, check=True)
            """,
            **variables,
        )


@pytest.fixture
def installed(tmp_path):
    return Environment(tmp_path, with_pth_file=True)


@pytest.fixture(params=["pth", "sitecustomize"])
def either(tmp_path, request):
    """Each of the two ways in which children get the alias."""
    return Environment(tmp_path, with_pth_file=request.param == "pth")


@pytest.mark.parametrize("first", ["ray", "skate"])
def test_ray_modules_are_skates_own(installed, first):
    assert installed.run(f"""
        import {first}.util.queue
        import sys, ray.util.queue, skate.util.queue
        for name in ["", ".util", ".util.queue"]:
            module = sys.modules["ray" + name]
            assert module is sys.modules["skate" + name]
            print(module.__spec__.name)
    """) == ["skate", "skate.util", "skate.util.queue"]


@pytest.mark.parametrize("before", ["", "import skate.util", "import ray.util"])
@pytest.mark.parametrize("name", ["ray", "ray.util"])
def test_lazy_loader_gives_the_same_module(installed, before, name):
    own_name = name.replace("ray", "skate")
    assert installed.run(f"""
        import importlib.util, sys
        {before}
        for _ in range(2):
            spec = importlib.util.find_spec({name!r})
            spec.loader = importlib.util.LazyLoader(spec.loader)
            module = sys.modules[{name!r}] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            print(module.__name__, module is sys.modules[{own_name!r}])
    """) == 2 * [own_name, "True"]


def test_module_survives_pickling_and_reloading_and_has_its_files(installed):
    assert installed.run("""
        import cloudpickle, importlib.resources, ray.util, skate
        print(cloudpickle.loads(cloudpickle.dumps(ray)) is skate)
        print(importlib.resources.files("ray").joinpath("py.typed").is_file())
        print(importlib.reload(ray.util) is skate.util)
    """) == 3 * ["True"]


def test_versions_are_rays_only_under_the_alias(installed):
    source = """
        import importlib.metadata, skate
        print(skate.__version__, importlib.metadata.version("ray"))
    """
    assert installed.run(source) == [RAY_VERSION, RAY_VERSION]
    assert installed.run(source, launcher=()) == [__version__, "1.0"]


@pytest.mark.parametrize(
    ("statement", "error", "part"),
    [
        ("import ray.llm", "ModuleNotFoundError", "ray.llm"),
        ("from ray.data.block import Block", "ModuleNotFoundError", "ray.data.block"),
        ("from ray import llm", "ImportError", "ray.llm"),
        ("from ray.util import spark", "ImportError", "ray.util.spark"),
        ("ray.llm", "AttributeError", "ray.llm"),
        ("ray.util.foo", "AttributeError", "ray.util.foo"),
        ("from skate import llm", "ImportError", "ray.llm"),
    ],
)
def test_missing_part_is_named(installed, statement, error, part):
    words = installed.run(f"""
        import ray
        try:
            {statement}
        except {error} as error:
            print(error)
    """)
    assert " ".join(words).endswith(f"Ray {RAY_VERSION} here, does not provide {part}")


def test_missing_part_is_named_without_the_alias():
    with pytest.raises(AttributeError, match=r"does not provide ray\.llm"):
        _ = skate.llm
    with pytest.raises(ImportError, match=r"does not provide ray\.util\.spark"):
        from skate.util import spark  # noqa: F401


def test_feature_probes_say_no_without_raising(installed):
    assert installed.run("""
        from importlib.util import find_spec
        import ray
        print(find_spec("ray.llm"), find_spec("skate.llm"), hasattr(ray, "llm"))
        print(find_spec("ray.util.queue").name, find_spec("rayon"))
    """) == ["None", "None", "False", "ray.util.queue", "None"]


def test_children_and_grandchildren_get_the_alias(either):
    grandchild = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WHO_IS_RAY!r}])"
    assert either.run_child(f"{grandchild}; {WHO_IS_RAY}") == ["skate", "skate"]


def test_child_can_run_a_ray_module(either):
    assert either.run("""
        import subprocess, sys
        subprocess.run([sys.executable, "-m", "ray", "--version"], check=True)
    """)[:2] == ["skate", __version__]


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_multiprocessing_children_get_the_alias(either, method):
    assert either.run(f"""
        import multiprocessing, ray

        def who_is_ray():
            return ray.__name__

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                print(pool.apply(who_is_ray))
    """) == ["skate"]


def test_child_with_replaced_or_ignored_pythonpath_gets_the_alias(installed):
    assert installed.run_child(WHO_IS_RAY, env="os.environ | {'PYTHONPATH': 'lib'}") == ["skate"]
    assert installed.run_child(WHO_IS_RAY, command="[sys.executable, '-I']") == ["skate"]


def test_users_sitecustomize_still_runs(either, tmp_path):
    (tmp_path / "custom").mkdir()
    (tmp_path / "custom/sitecustomize.py").write_text("OWNER = 'user'")
    source = f"import sys; print(sys.modules['sitecustomize'].OWNER); {WHO_IS_RAY}"
    assert either.run_child(source, PYTHONPATH=str(tmp_path / "custom")) == ["user", "skate"]


def test_child_of_another_environment_is_left_alone(either, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    source = "import importlib.util as u, sys; print(u.find_spec('ray'), 'skate' in sys.modules)"
    assert either.run_child(source, command="['other/bin/python']") == ["None", "False"]


def test_child_that_never_imports_ray_does_not_load_the_core(either):
    loaded = either.run_child("import sys; print(*sys.modules)")
    parts = {name.split(".")[1] for name in loaded if name.startswith("skate.")}
    assert parts == {"alias", "version"}
    assert "typing" not in loaded


def test_python_outside_skate_run_keeps_its_own_ray(installed):
    assert installed.run(WHO_IS_RAY, launcher=()) == ["ray"]


def test_workers_get_the_alias(either):
    assert either.run("""
        import ray

        @ray.remote
        def describe():
            import importlib.metadata, ray.util as util
            return ray.__name__, util.__name__, importlib.metadata.version("ray")

        ray.init("local", num_cpus=1, logging_level="ERROR")
        print(*ray.get(describe.remote()))
    """) == ["skate", "skate.util", RAY_VERSION]
