"""A driver that starts processes of its own, which may start runtimes of their own."""

import pytest
from support import wait_until

PROGRAM = """
    import multiprocessing, os, sys
    import numpy as np
    import skate as ray

    @ray.remote
    def double(n):
        return 2 * n

    @ray.remote
    class Tally:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    def child():
        assert not ray.is_initialized()
        ray.init("local", num_cpus=1)
        tally = Tally.options(name="tally").remote()
        assert ray.get([double.remote(2), tally.add.remote()]) == [4, 1]
        ray.put(np.zeros(100_000))

    def run_child(method):
        if method == "os.fork":
            if not (pid := os.fork()):
                sys.exit(child())
            return os.waitpid(pid, 0)[1]
        process = multiprocessing.get_context(method).Process(target=child)
        process.start()
        process.join()
        return process.exitcode

    if __name__ == "__main__":
        assert run_child(sys.argv[1]) == 0
        ray.init("local", num_cpus=1)
        tally, ones = Tally.options(name="tally").remote(), ray.put(np.ones(100_000))
        in_flight = [double.remote(n) for n in range(200)], tally.add.remote()
        assert run_child(sys.argv[1]) == 0
        assert ray.get(in_flight[0]) == list(range(0, 400, 2))
        assert ray.get(tally.add.remote()) == 2
        assert ray.get(double.remote(ones)).sum() == 200_000
"""


@pytest.mark.parametrize("method", ["os.fork", "fork", "spawn"])
def test_child_has_a_runtime_of_its_own_before_and_after_the_parent(start_driver, method):
    driver = start_driver(PROGRAM, method).finish()
    assert "Traceback" not in driver.stderr
    wait_until(lambda: not driver.processes(), "every runtime ends")


def test_forked_child_gets_an_error_from_what_belongs_to_its_parent(start_driver):
    start_driver("""
        import multiprocessing, time, skate as ray

        def refuses(use):
            try:
                use()
            except ray.exceptions.RayError as error:
                return not isinstance(error, TimeoutError)

        def child():
            assert refuses(lambda: ray.get(pending, timeout=10))
            assert refuses(lambda: ray.get(actor.__ray_ready__.remote(), timeout=10))
            assert refuses(lambda: ray.get(ray.remote(lambda x: x).remote(pending), timeout=10))
            assert refuses(lambda: pending.future().result(10))
            assert refuses(lambda: ray.get(next(stream), timeout=10))

        ray.init("local", num_cpus=2)
        actor = ray.remote(type("Idle", (), {})).remote()
        pending = ray.remote(lambda: time.sleep(600)).remote()
        stream = ray.remote(lambda: (yield time.sleep(600))).remote()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(20)
        assert process.exitcode == 0
        assert ray.get(actor.__ray_ready__.remote())
    """).finish()


def test_forks_beside_a_thread_that_submits_neither_hang_nor_disturb_it(start_driver):
    start_driver("""
        import concurrent.futures, os, skate as ray

        def submit():
            while not done:
                assert ray.get(ray.remote(lambda n: -n).remote(1), timeout=30) == -1

        ray.init("local", num_cpus=1)
        done = False
        submitting = concurrent.futures.ThreadPoolExecutor().submit(submit)
        try:
            for n in range(40):
                if not (pid := os.fork()):
                    os._exit(n % 20 == 19 and ray.get(ray.remote(lambda: 0).remote()))
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            done = True
        submitting.result()
    """).finish()


def test_array_that_a_forked_child_inherits_stays_as_it_was_until_the_child_ends(start_driver):
    start_driver("""
        import os, numpy as np, skate as ray
        from support import available, wait_until

        ray.init("local", num_cpus=1)
        empty = available("object_store_memory")
        ones = ray.get(ray.put(np.ones(500_000)))
        refilled, tell = os.pipe()
        if not (pid := os.fork()):
            os.read(refilled, 1)
            os._exit(not ones.all())
        del ones
        for _ in range(20):
            ray.get(ray.remote(lambda zeros: zeros).remote(np.zeros(500_000)))
        os.write(tell, b".")
        assert os.waitpid(pid, 0)[1] == 0
        wait_until(lambda: available("object_store_memory") == empty, "the array is freed")
    """).finish()
