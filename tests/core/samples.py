"""Small tasks and actors that many of the core's tests share."""

import os

import skate as ray


@ray.remote
def echo(value=None):
    return value


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
def gated(gate, value=None):
    """Run until the gate opens."""
    gate.pass_through()
    return value


@ray.remote
def fail(error):
    raise error


@ray.remote
class Counter:
    def __init__(self, start=0):
        self.value = start

    def add(self, amount=1):
        self.value += amount
        return self.value

    def pid(self):
        return os.getpid()

    def call(self, function, *args):
        return function(*args)

    def gated(self, gate):
        gate.pass_through()
        return self.value

    def crash(self, code=1):
        os._exit(code)


@ray.remote
class Holder:
    """Keeps whatever it is given, references included."""

    def __init__(self, kept=None):
        self.kept = kept

    def keep(self, kept):
        self.kept = kept

    def apply(self, function):
        return function(self.kept)

    def pid(self):
        return os.getpid()
