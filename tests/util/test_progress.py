import contextlib
import os
import pty
import re
import subprocess
import sys
import textwrap

from support import PATIENCE

BARS = """
    import skate as ray
    from skate.experimental.tqdm_ray import tqdm

    @ray.remote
    def work(name):
        for n in tqdm(range(3), desc=name, flush_interval_s=0):
            print(name, "step", n)

    ray.init("local", num_cpus=2)
    with tqdm(total=2, desc="all") as bar:
        bar.refresh()
        for _ in ray.util.as_completed([work.remote("a"), work.remote("b")], progress=False):
            bar.update()
            print("done")
    ray.shutdown()
"""

LOOP = """
    import time
    import skate as ray

    ray.init("local", num_cpus=1)
    for value in ray.util.as_completed([ray.put(1), ray.put(2)], chunk_size=1):
        time.sleep(1.1 * (value == 1))
        print(value)
"""


def run_on_terminal(source):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", textwrap.dedent(source)]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # The last writer has gone.
            while data := os.read(ours, 4096):
                output += data
        os.close(ours)
        assert process.wait(PATIENCE) == 0, output
    return output.decode()


def visible_lines(output):
    """What a terminal shows in the end."""
    lines, row, column = {}, 0, 0
    for up, erase, character in re.findall(r"\x1b\[(\d+)A|(\x1b\[J)|(.)", output, re.DOTALL):
        line = lines.get(row, "")
        if up or character == "\n":
            row -= int(up or -1)
        elif erase:
            lines = {n: text for n, text in lines.items() if n < row} | {row: line[:column]}
        elif character == "\r":
            column = 0
        else:
            lines[row] = line[:column] + character + line[column + 1 :]
            column += 1
    return [lines[row] for row in sorted(lines) if lines[row]]


def without_details(lines):
    return sorted(re.sub(r"^\(work pid=\d+\) | \[[^]]*it/s\]$", "", line) for line in lines)


FULL = "100% |####################|"
FINISHED = [f"a: {FULL} 3/3", f"all: {FULL} 2/2", f"b: {FULL} 3/3"]
STEPS = [f"{name} step {n}" for name in "ab" for n in range(3)]


def test_bars_and_prints_share_a_terminal_without_garbling():
    output = run_on_terminal(BARS)
    assert "1/3" in output
    assert without_details(visible_lines(output)) == sorted([*FINISHED, *STEPS, "done", "done"])


def test_elsewhere_bars_are_plain_lines(start_driver):
    driver = start_driver(BARS).finish()
    assert set(FINISHED) <= set(without_details(driver.stderr.splitlines()))
    assert driver.stderr.replace("\n", "").isprintable()


def test_a_slow_loop_has_a_passing_bar_on_a_terminal_only(start_driver):
    piped = start_driver(LOOP)
    output = run_on_terminal(LOOP)
    assert "2/2" in output
    assert visible_lines(output) == ["1", "2"]
    assert (piped.finish().stdout, piped.stderr) == ("1\n2\n", "")
