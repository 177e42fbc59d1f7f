"""Maps over small items, the same on any `Pool` class and joblib backend."""

import joblib
from measure import CPUS, run_cases, seconds_each


def run_maps(function, pool_class, backend):
    """`function` is defined in the main program, which decides how each engine ships it."""

    def timed(map_all, count):
        items = list(range(count))
        expected = list(map(function, items))

        def one_round():
            assert map_all(items) == expected

        return seconds_each(one_round, 1)

    def with_joblib(count):
        def map_all(items):
            return joblib.Parallel(CPUS)(joblib.delayed(function)(item) for item in items)

        with joblib.parallel_config(backend=backend):
            return timed(map_all, count)

    def with_pool(count, chunksize=None):
        with pool_class(CPUS) as pool:
            return timed(lambda items: pool.map(function, items, chunksize), count)

    run_cases(
        pool_map_1000=lambda: with_pool(1000),
        pool_map_100000=lambda: with_pool(100_000),
        pool_map_singly=lambda: with_pool(1000, chunksize=1),
        joblib_1000=lambda: with_joblib(1000),
        joblib_20000=lambda: with_joblib(20_000),
    )
