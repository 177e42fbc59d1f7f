"""What workers print reaches the driver's own streams, and little else does."""

import json
import re

import pytest


def test_init_prints_at_most_one_line(start_driver):
    driver = start_driver("""
        import skate as ray

        ray.init(num_cpus=1)
        ray.get(ray.remote(lambda: None).remote())
    """).finish()
    assert len((driver.stdout + driver.stderr).splitlines()) <= 1


def test_every_kind_of_output_reaches_the_matching_stream(start_driver):
    driver = start_driver("""
        import logging, os, subprocess, sys

        import skate as ray

        @ray.remote
        def speak():
            print("by print ✓")
            print("by stderr", file=sys.stderr)
            logging.warning("by logging")
            os.write(1, b"by descriptor \\xff\\n")
            subprocess.run(["echo", "by subprocess"])

        @ray.remote
        class Speaker:
            def __init__(self):
                print("by constructor")

            def speak(self):
                print("by an unfinished line", end="")

        ray.init(num_cpus=1)
        speaker = Speaker.remote()
        ray.get([speak.remote(), speaker.speak.remote()])
    """).finish()
    for way in ("print ✓", "descriptor", "subprocess", "constructor", "an unfinished line"):
        assert driver.stdout.count(f"by {way}") == 1, way
    for way in ("stderr", "logging"):
        assert driver.stderr.count(f"by {way}") == 1, way
        assert f"by {way}" not in driver.stdout


@pytest.mark.parametrize("ending", ["pass", "ray.shutdown()", "sys.exit(0)"])
def test_no_line_is_lost_torn_or_reordered_at_exit(start_driver, ending):
    driver = start_driver(
        """
        import sys

        import skate as ray

        @ray.remote
        def count(name):
            for n in range(3000):
                print("line", name, n, "end")

        ray.init(num_cpus=3)
        ray.get([count.remote(name) for name in "abc"])
        exec(sys.argv[1])
        """,
        ending,
    ).finish()
    for name in "abc":
        numbers = re.findall(rf"line {name} (\d+) end$", driver.stdout, re.MULTILINE)
        assert numbers == [str(n) for n in range(3000)]


def test_print_arrives_while_the_task_runs_and_the_driver_sleeps(start_driver):
    driver = start_driver("""
        import time

        import skate as ray

        ray.init(num_cpus=1)
        ray.remote(lambda: print("under way") or time.sleep(600)).remote()
        time.sleep(600)
    """)
    driver.wait_for_output("under way")


def test_last_words_of_a_killed_worker_arrive(start_driver):
    driver = start_driver("""
        import os, signal

        import skate as ray

        @ray.remote(max_retries=0)
        def doomed():
            print("last words")
            os.kill(os.getpid(), signal.SIGKILL)

        ray.init(num_cpus=1)
        ray.wait([doomed.remote()])
    """).finish()
    assert "last words" in driver.stdout


def test_prints_follow_a_replaced_sys_stdout(start_driver):
    """Notebooks and test runners capture output in this way."""
    start_driver("""
        import contextlib, io

        import skate as ray
        from support import wait_until

        ray.init(num_cpus=1)
        with contextlib.redirect_stdout(io.StringIO()) as captured:
            ray.remote(lambda: print("captured")).remote()
            wait_until(lambda: "captured" in captured.getvalue(), "the print arrives")
    """).finish()


def test_prints_can_be_kept_from_the_driver(start_driver):
    driver = start_driver("""
        import sys

        import skate as ray

        @ray.remote
        def chatter():
            for stream in (sys.stdout, sys.stderr):
                print("chatter" * 100_000, file=stream)

        ray.init(num_cpus=1, log_to_driver=False)
        ray.get(chatter.remote())
    """).finish()
    assert "chatter" not in driver.stdout + driver.stderr


def test_logging_config_formats_the_workers_records(start_driver):
    driver = start_driver("""
        import logging

        import skate as ray

        ray.init(num_cpus=1, logging_config=ray.LoggingConfig(encoding="JSON", log_level="INFO"))
        ray.get(ray.remote(lambda: logging.getLogger("app").info("structured")).remote())
    """).finish()
    (line,) = [line for line in driver.stderr.splitlines() if "structured" in line]
    record = json.loads(line[line.index("{") :])
    assert (record["message"], record["levelname"]) == ("structured", "INFO")


def test_error_is_printed_only_if_nobody_kept_its_reference(start_driver):
    driver = start_driver("""
        import contextlib, pathlib

        import skate as ray
        from support import wait_until

        @ray.remote
        def fail(word):
            raise KeyError(word.upper())

        ray.init(num_cpus=1)
        with contextlib.suppress(KeyError):
            ray.get(fail.remote("caught"))
        fail.remote("overlooked")
        wait_until(lambda: "OVERLOOKED" in pathlib.Path("err").read_text(), "it is reported")
    """).finish()
    assert "CAUGHT" not in driver.stderr
