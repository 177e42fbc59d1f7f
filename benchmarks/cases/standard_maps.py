"""The cases of `maps.py` on `multiprocessing.Pool` and joblib's default backend."""

from multiprocessing import Pool

from map_rounds import run_maps


def square(number):
    return number * number


if __name__ == "__main__":
    run_maps(square, Pool, "loky")
