"""Maps over small items, through Ray's `Pool` and its joblib backend."""

from map_rounds import run_maps
from ray.util.joblib import register_ray
from ray.util.multiprocessing import Pool
from session import session


def square(number):
    return number * number


if __name__ == "__main__":
    register_ray()
    with session():
        run_maps(square, Pool, "ray")
