"""Drivers that handle signals, or start and end their runtime in unusual ways."""

from support import wait_until


def test_signal_handlers_set_before_init_stay_and_can_use_the_runtime(start_driver):
    driver = start_driver("""
        import os, signal, sys, time, skate as ray

        def save_and_leave(number, frame):
            print("saved", ray.get(echo.remote(1), timeout=10), flush=True)
            ray.shutdown()
            sys.exit(3)

        signal.signal(signal.SIGTERM, save_and_leave)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        ray.init("local", num_cpus=2)
        echo = ray.remote(lambda n: n)
        ray.remote(lambda pid: time.sleep(0.05) or os.kill(pid, signal.SIGTERM)).remote(os.getpid())
        while True:
            ray.get([echo.remote(n) for n in range(50)])
    """).finish(3)
    assert (driver.stdout, driver.stderr) == ("saved 1\n", "")
    wait_until(lambda: not driver.processes(), "the runtime ends")


def test_runtime_can_be_ended_and_started_again_from_any_thread(start_driver):
    start_driver("""
        import concurrent.futures, signal, socket, skate as ray

        socket.setdefaulttimeout(0.001)
        echo = ray.remote(lambda n: n)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            for n in range(2):
                ray.init("local", num_cpus=1)
                assert thread.submit(lambda: ray.get(echo.remote(n))).result() == n
                thread.submit(ray.shutdown).result()
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass
        else:
            raise AssertionError("Ctrl-C was lost")
    """).finish()


def test_driver_with_no_standard_streams_runs_tasks(start_driver):
    start_driver("""
        import os, sys, skate as ray

        sys.stdin = sys.stdout = sys.stderr = None
        os.closerange(0, 3)
        ray.init("local", num_cpus=1)
        talk = ray.remote(lambda n: print(n) or n)
        assert ray.get([talk.remote(n) for n in range(50)], timeout=20) == list(range(50))
    """).finish()
