"""A notebook's cells, in a real Jupyter kernel."""

import contextlib
import re
import sys
import textwrap

import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from support import PATIENCE, is_running, wait_until


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(
            transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json")
        )
        self.manager._kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("IPYTHONDIR", str(folder))
            patch.delenv("PYTEST_CURRENT_TEST")  # The kernel would leave its descriptors alone.
            self.manager.start_kernel(cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.run("import asyncio, os, sys, time, skate as ray; ray.init('local', num_cpus=2)")

    def start(self, source):
        return self.client.execute(textwrap.dedent(source), stop_on_error=False)

    def output(self, cell, until=None):
        """What a cell shows until it ends, or until it has shown the given text."""
        shown = ""
        while not until or until not in shown:
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            content = message["content"]
            if message["parent_header"].get("msg_id") == cell:
                if content.get("execution_state") == "idle" and not until:
                    break
                shown += content.get("text", "") + content.get("data", {}).get("text/plain", "")
                shown += "\n".join(content.get("traceback", ()))
        return re.sub(r"\x1b\[[\d;]*m", "", shown)

    def run(self, source):
        return self.output(self.start(source))

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("kernel"))) as notebook:
        yield notebook


def test_references_and_streams_can_be_awaited_at_top_level(notebook):
    notebook.run("""
        @ray.remote
        def count(n):
            yield from range(n)
    """)
    assert notebook.run("await ray.remote(lambda: 7).remote()") == "7"
    assert notebook.run("await asyncio.gather(*[r async for r in count.remote(3)])") == "[0, 1, 2]"


def test_definitions_of_a_cell_that_ran_again_replace_the_old_ones(notebook):
    cell = """
        def helper(): return {0}
        class Value:
            def number(self): return {0}
        @ray.remote
        def task(value): return helper(), value.number(), Value()
        @ray.remote
        class Actor:
            def number(self): return {0}
        actors = [*globals().get("actors", ()), Actor.remote()]
        *numbers, value = ray.get(task.remote(Value()))
        numbers, type(value) is Value, ray.get([actor.number.remote() for actor in actors])
    """
    assert notebook.run(cell.format(1)) == "([1, 1], True, [1])"
    assert notebook.run(cell.format(2)) == "([2, 2], True, [1, 2])"


@pytest.mark.parametrize("wait", ["ray.get(ref)", "ray.wait([ref])"])
def test_interrupt_ends_the_wait_and_spares_the_work(notebook, tmp_path, wait):
    cell = notebook.start(f"""
        @ray.remote
        def held():
            print("running")
            while not os.path.exists({str(tmp_path / "open")!r}):
                time.sleep(0.005)
            return os.getpid()
        pids = ray.remote(type("Pids", (), dict(pid=lambda self: os.getpid()))).remote()
        before = ray.get(pids.pid.remote())
        ref = held.options(max_retries=0).remote()
        {wait}
    """)
    notebook.output(cell, until="running")
    notebook.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in notebook.output(cell)
    (tmp_path / "open").touch()
    assert notebook.run("ray.get(ref) > 0, ray.get(pids.pid.remote()) == before") == "(True, True)"


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_workers_print_under_the_cell_that_is_running(notebook, stream):
    cell = notebook.start(f"ray.get(ray.remote(lambda: print(6 * 7, file=sys.{stream})).remote())")
    assert "<lambda>" in notebook.output(cell, until=" 42\n")


def test_remote_traceback_shows_the_lines_of_the_cells(notebook):
    notebook.run("def divide(n):\n    return n / (n - n)")
    notebook.run("@ray.remote\ndef apply(function):\n    return function(3) + 1")
    shown = notebook.run("ray.get(apply.remote(divide))")
    assert "ZeroDivisionError" in shown
    assert "return function(3) + 1" in shown
    assert "return n / (n - n)" in shown


@pytest.mark.parametrize("by_force", [False, True])
def test_kernel_that_ends_leaves_no_process(tmp_path_factory, by_force):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("kernel"))) as notebook:
        cell = "ref = ray.remote(lambda: print('running') or time.sleep(600)).remote()"
        notebook.output(notebook.start(cell), until="running")
        started = psutil.Process(notebook.manager.provisioner.pid).children(recursive=True)
        notebook.manager.shutdown_kernel(now=by_force)
    assert started
    wait_until(lambda: not any(map(is_running, started)), "the runtime's processes end")
