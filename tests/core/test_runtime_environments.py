"""Working folders, modules, packages, interpreters and hooks, per job, task and actor."""

import concurrent.futures
import functools
import http.server
import io
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest
from samples import Counter, call
from support import get

import skate as ray
from skate.api import packages
from skate.cluster_utils import Cluster
from skate.exceptions import RuntimeEnvSetupError
from skate.node.environments import archives, installer


def within(runtime_env, function, *args):
    return get(call.options(runtime_env=runtime_env).remote(function, *args))


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def zipped(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return path


def wheel(folder, name, version, requires=()):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {need}\n" for need in requires)
    files = {
        f"{name}.py": f"VERSION = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return zipped(folder / f"{name}-{version}-py3-none-any.whl", files)


def listing():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def attribute(module, name):
    return getattr(__import__(module), name)


@pytest.fixture
def index(tmp_path):
    """Turns requirements into a `pip` setting that finds only this test's own wheels."""
    folder = tmp_path / "wheels"
    folder.mkdir()
    wheel(folder, "gadget", "1.0")
    wheel(folder, "gadget", "2.0")
    wheel(folder, "widget", "1.0", ["gadget"])
    options = ["--no-index", f"--find-links {folder}"]
    return lambda requirements: {"packages": requirements, "pip_install_options": options}


def test_working_dir_is_a_snapshot_without_what_is_ignored(start_runtime, tmp_path):
    kept = ["helper.py", "data/keep.log", "data/rows.csv", "data/.gitignore", ".gitignore"]
    left_out = ["a.log", ".git/HEAD", "venv/x", "big/y", "data/secret", "scratch.tmp"]
    project = write(tmp_path / "project", dict.fromkeys(kept + left_out, ""))
    rules = {".gitignore": "\ufeff*.log\r\n\r\n", "data/.gitignore": "!keep.log\n/secret\n"}
    write(project, {"helper.py": "ANSWER = 42", ".rayignore": "*.tmp\n.rayignore", **rules})
    start_runtime(runtime_env={"working_dir": str(project), "excludes": ["/big"]})
    shutil.rmtree(project)
    assert get(call.remote(listing)) == sorted(kept)
    nested = call.remote(lambda: get(Counter.remote().call.remote(attribute, "helper", "ANSWER")))
    assert get(nested) == 42


def test_package_is_named_by_its_content(tmp_path):
    first, second = (write(tmp_path / name, {"a.py": "x = 1"}) for name in "ab")
    os.utime(second / "a.py", (0, 10**9))
    assert packages.pack(str(first), False, []) == packages.pack(str(second), False, [])
    write(second, {"a.py": "x = 2"})
    assert packages.pack(str(first), False, [])[0] != packages.pack(str(second), False, [])[0]


def test_modules_reach_another_node_as_folders_files_and_wheels(tmp_path):
    write(tmp_path / "source", {"bundle/__init__.py": "X = 1", "single.py": "X = 2"})
    modules = [tmp_path / "source/bundle", tmp_path / "source/single.py"]
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
    try:
        cluster.add_node()
        env = {"py_modules": [*modules, wheel(tmp_path, "gadget", "3.0")]}
        ray.init(cluster.address, runtime_env=env)
        shutil.rmtree(tmp_path / "source")
        names = [("bundle", "X"), ("single", "X"), ("gadget", "VERSION")]
        assert get([call.remote(attribute, *name) for name in names]) == [1, 2, "3.0"]
    finally:
        cluster.shutdown()


def test_task_takes_its_working_dir_from_a_url(start_runtime, tmp_path):
    zipped(tmp_path / "project.zip", {"project-main/tool.py": "X = 7"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        start_runtime()
        url = f"http://127.0.0.1:{server.server_port}"
        assert within({"working_dir": f"{url}/project.zip"}, attribute, "tool", "X") == 7
        with pytest.raises(RuntimeEnvSetupError, match=r"absent\.zip.*404"):
            within({"working_dir": f"{url}/absent.zip"}, listing)
        server.shutdown()


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_archive_cannot_write_outside_its_folder(tmp_path, kind):
    file = io.BytesIO()
    if kind == "zip":
        zipped(file, {"../escaped": "x"})
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            if kind == "link":
                link = tarfile.TarInfo("up")
                link.type, link.linkname = tarfile.SYMTYPE, ".."
                archive.addfile(link)
            archive.addfile(tarfile.TarInfo("up/escaped" if kind == "link" else "../escaped"))
    with pytest.raises((ValueError, tarfile.FilterError), match="outside"):
        archives.unpack(file, str(tmp_path / "folder"))
    assert not (tmp_path / "escaped").exists()


def test_oversized_packages_are_refused(tmp_path, monkeypatch):
    with open(write(tmp_path / "project", {"huge.bin": ""}) / "huge.bin", "wb") as file:
        file.truncate(packages.PACKAGE_LIMIT + 1)
    with pytest.raises(ValueError, match=r"excludes.*huge\.bin"):
        ray.init(runtime_env={"working_dir": str(tmp_path / "project")})
    assert not ray.is_initialized()
    monkeypatch.setattr(archives, "UNPACKED_LIMIT", 1000)
    with pytest.raises(ValueError, match="unpacks to over"):
        archives.unpack(zipped(io.BytesIO(), {"bomb": "0" * 1001}), str(tmp_path / "out"))
    assert not os.listdir(tmp_path / "out")


def test_packages_are_per_task_and_inherited(start_runtime, index):
    start_runtime()
    old, new = {"pip": index(["gadget==1.0"])}, {"pip": index(["widget"])}
    assert within(old, attribute, "gadget", "VERSION") == "1.0"
    assert within(new, lambda: get(call.remote(attribute, "gadget", "VERSION"))) == "2.0"
    command = [sys.executable, "-c", "import gadget; print(gadget.VERSION)"]
    assert within(old, subprocess.check_output, command) == b"1.0\n"
    with pytest.raises(ModuleNotFoundError):
        get(call.remote(attribute, "gadget", "VERSION"))


def test_requirements_file_works_as_people_save_it(start_runtime, index, tmp_path):
    files = {
        "r.txt": "\ufeff# tools\r\n\r\n-r more/base.txt\r\n",
        "more/base.txt": "gadget<2  # old",
    }
    write(tmp_path, files)
    start_runtime(runtime_env={"pip": index(str(tmp_path / "r.txt"))})
    assert get(call.remote(attribute, "gadget", "VERSION")) == "1.0"


def test_concurrent_runtimes_build_once_and_later_ones_not_at_all(index, tmp_path):
    log = tmp_path / "uv.log"
    real = shutil.which("uv") or __import__("uv").find_uv_bin()
    write(tmp_path, {"bin/uv": f'#!/bin/sh\necho "$2" >> {log}\nexec {real} "$@"\n'})
    (tmp_path / "bin/uv").chmod(0o755)
    program = f"""if True:
        import skate
        task = skate.remote(lambda: __import__("gadget").VERSION)
        task = task.options(runtime_env={{"pip": {index(["gadget"])!r}}})
        assert skate.get([task.remote() for _ in range(4)]) == ["2.0"] * 4"""
    env = {**os.environ, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    run = functools.partial(subprocess.check_call, [sys.executable, "-c", program], env=env)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: run(), range(3))) == [0, 0, 0]
    run()
    assert log.read_text().split() == ["install"] * 2, "one build: a dry run, and the real one"


def test_only_unused_environments_are_evicted(start_runtime, index, tmp_path):
    for version in ("1.0", "2.0"):
        ray.shutdown()
        start_runtime(_temp_dir=str(tmp_path))
        within({"pip": index([f"gadget=={version}"])}, os.getpid)
    (cache,) = tmp_path.glob("skate-user-*/environments")
    installer.evict(str(cache), most_bytes=0)
    assert [path.read_text() for path in cache.glob("*/gadget.py")] == ["VERSION = '2.0'"]


def test_failed_install_shows_the_installers_output_and_harms_nothing(start_runtime, index):
    start_runtime(num_cpus=1)
    env = {"pip": index(["no-such-gadget"])}
    actor = Counter.options(runtime_env=env).remote()
    for ref in (call.options(runtime_env=env).remote(int), actor.call.remote(int)):
        with pytest.raises(RuntimeEnvSetupError, match="no-such-gadget"):
            get(ref)
    assert get(call.remote(int)) == 0


def test_slow_set_up_holds_no_cpu_and_ends_at_its_timeout(start_runtime, tmp_path, monkeypatch):
    write(tmp_path, {"bin/uv": "#!/bin/sh\nsleep 600\n"})
    (tmp_path / "bin/uv").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    start_runtime(num_cpus=1)
    endless = call.options(runtime_env={"uv": ["a"]}).remote(int)
    with pytest.raises(RuntimeEnvSetupError, match="setup_timeout_seconds"):
        within({"uv": ["b"], "config": {"setup_timeout_seconds": 0.2}}, int)
    assert get(call.remote(int)) == 0
    assert ray.wait([endless], timeout=0)[0] == []


def test_py_executable_runs_the_workers(start_runtime, tmp_path):
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    start_runtime()
    python = str(tmp_path / "venv/bin/python")
    assert within({"py_executable": python}, attribute, "sys", "executable") == python
    with pytest.raises(RuntimeEnvSetupError, match="no-such-python"):
        within({"py_executable": "no-such-python"}, int)
    with pytest.raises(RuntimeEnvSetupError, match="out of order"):
        within({"py_executable": "sh -c 'echo out of order >&2'"}, int)


def test_setup_hook_runs_once_in_each_worker_and_its_failure_is_reported(start_runtime):
    def hook():
        os.environ["HOOKED"] = os.environ.get("HOOKED", "") + "x"

    start_runtime(runtime_env={"worker_process_setup_hook": hook})
    assert set(get([call.remote(os.getenv, "HOOKED") for _ in range(20)])) == {"x"}
    assert get(Counter.remote().call.remote(os.getenv, "HOOKED")) == "x"
    broken = {"worker_process_setup_hook": "os.no_such_hook"}
    actor = Counter.options(runtime_env=broken).remote()
    for ref in (call.options(runtime_env=broken).remote(int), actor.call.remote(int)):
        with pytest.raises(RuntimeEnvSetupError, match="no_such_hook"):
            get(ref)


@pytest.mark.parametrize(
    ("runtime_env", "error", "culprit"),
    [
        ({"working_dir": "."}, ValueError, "working_dir"),
        ({"py_modules": "one"}, TypeError, "py_modules"),
        ({"pip": ["a"], "uv": ["b"]}, ValueError, "pip and uv"),
        ({"pip": "absent.txt"}, ValueError, "absent.txt"),
        ({"pip": {"package": ["a"]}}, ValueError, "packages"),
        ({"config": {"timeout": 1}}, ValueError, "timeout"),
        ({"conda": "base"}, NotImplementedError, "conda"),
    ],
)
def test_mistake_is_named_where_it_is_made(runtime_env, error, culprit):
    with pytest.raises(error, match=culprit):
        call.options(runtime_env=runtime_env)


def test_worker_that_dies_in_its_hook_fails_the_task(start_runtime):
    start_runtime()
    with pytest.raises(RuntimeEnvSetupError, match="exited with code 9"):
        within({"worker_process_setup_hook": lambda: os._exit(9)}, int)


def test_constraints_hashes_and_what_the_node_has_are_respected(start_runtime, index, tmp_path):
    files = {"r.txt": "# see C:\\\nwidget\nnumpy\n--constraint=c.txt\n", "c.txt": "gadget<2"}
    start_runtime()
    env = {"pip": index(str(write(tmp_path, files) / "r.txt"))}
    assert within(env, attribute, "gadget", "VERSION") == "1.0"
    assert within(env, attribute, "numpy", "__file__") == attribute("numpy", "__file__")
    with pytest.raises(RuntimeEnvSetupError, match=r"(?i)hash mismatch"):
        within({"pip": index([f"gadget==1.0 --hash=sha256:{'0' * 64}"])}, int)


def test_local_project_is_built_again_after_a_change(start_runtime, index, tmp_path):
    backend = """import zipfile
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/own-1-py3-none-any.whl", "w") as wheel:
        wheel.write("src/own.py", "own.py")
        wheel.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: own\\nVersion: 1")
        wheel.writestr("own-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("own-1.dist-info/RECORD", "")
    return "own-1-py3-none-any.whl"
"""
    build = "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    project = write(tmp_path / "project", {"backend.py": backend, "pyproject.toml": build})
    for value in (1, 2):
        write(project, {"src/own.py": f"X = {value}"})
        ray.shutdown()
        start_runtime()
        assert within({"pip": index([f"-e {project}"])}, attribute, "own", "X") == value


def test_variables_expand_and_pythonpath_is_relative_to_the_working_dir(start_runtime, tmp_path):
    write(tmp_path, {"src/inner.py": "X = 5", ".gitignore": "build\\\n!\n[z-a]\n"})
    env_vars = {"PYTHONPATH": "src", "MORE": "/x:$PATH${NOT_SET}"}
    start_runtime(runtime_env={"working_dir": str(tmp_path), "env_vars": env_vars})
    assert get(call.remote(attribute, "inner", "X")) == 5
    assert get(call.remote(os.getenv, "MORE")) == "/x:" + os.environ["PATH"]
