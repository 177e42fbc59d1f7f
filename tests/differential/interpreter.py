"""Runs a random program on whatever `ray` is."""

import asyncio
import os
import random
import signal
import time

import ray
from ray.exceptions import RayActorError, TaskCancelledError

from .programs import ACTOR_DIED, ACTORS, CANCELLED, combine

PATIENCE = 30


class StepError(Exception):
    pass


def padded(number, size):
    """A value that is large enough for the store if need be, and shows if it is overwritten."""
    return number, bytes([number % 256]) * size


def unpadded(value):
    number, padding = value
    assert value == padded(number, len(padding)), "a value was overwritten"
    return number


def mix(step, values):
    return combine(step.salt, *map(unpadded, values))


def finish(step, number):
    if step.fails:
        raise StepError(f"step {step.salt} failed")
    return padded(number, step.size)


def compute(step, nested, *direct):
    return finish(step, mix(step, [*direct, *ray.get(nested["refs"])]))


def stream(step, nested, *direct):
    number = mix(step, [*direct, *ray.get(nested["refs"])])
    for slot in step.results[:-1]:
        yield padded(combine(number, slot), step.size)
    yield finish(step, combine(number, step.results[-1]))


remote = ray.remote(max_retries=-1)
remote_compute, remote_stream = remote(compute), remote(stream)


@remote
def doomed_compute(*arguments):
    """Sometimes light a fuse that ends this worker in this task, a later one, or between two."""
    if random.random() < 0.3:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
    return compute(*arguments)


@remote
def multiple(*arguments):
    return list(stream(*arguments))


@remote
def delegate(target, *arguments):
    return ray.get(target.remote(*arguments))


@remote
def via_handle(actor, *arguments):
    return ray.get(actor.compute.remote(*arguments))


@remote
def submit(may_die, *arguments):
    """Return the reference of a task that this worker owns, unfinished if that is safe."""
    ref = remote_compute.remote(*arguments)
    if may_die:
        ray.wait([ref])
    return [ref]


@remote
def apply(function, *arguments):
    return function(*arguments)


@remote
def endless():
    while True:
        time.sleep(0.01)


@ray.remote(max_restarts=-1)
class Accumulator:
    state = 0

    def call(self, step, *inputs):
        self.state = combine(self.state, unpadded(compute(step, *inputs)))
        return padded(self.state, step.size)

    def stream(self, *arguments):
        yield from stream(*arguments)

    def crash(self):
        os._exit(1)

    def pid(self):
        return os.getpid()


@ray.remote
class Awaiter:
    async def compute(self, step, nested, *direct):
        return finish(step, mix(step, [*direct, *await asyncio.gather(*nested["refs"])]))


def outcome(ref):
    try:
        return unpadded(ray.get(ref, timeout=PATIENCE))
    except StepError as error:
        return error.cause.args[0]
    except TaskCancelledError:
        return CANCELLED
    except RayActorError:
        return ACTOR_DIED
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def pid_of(actor):
    try:
        return ray.get(actor.pid.remote(), timeout=PATIENCE)
    except RayActorError:
        return None


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.005)


class Run:
    """One program's references and actors. With `crashes`, workers die at random moments."""

    def __init__(self, crashes):
        self.crashes = crashes
        self.slots = {}
        self.actors = [Accumulator.remote() for _ in range(ACTORS)]
        self.awaiter = Awaiter.remote()

    def observations(self, program):
        """Yield each slot that the program reads, with its outcome."""
        for step in program:
            if step.kind == "read":
                for slot in step.direct:
                    yield slot, outcome(self.slots[slot])
            else:
                self.slots.update(zip(step.results, self.perform(step), strict=True))

    def perform(self, step):
        """Take a step, and return the references for its results."""
        direct = [self.slots[slot] for slot in step.direct]
        nested = {"refs": [self.slots[slot] for slot in step.nested]}
        arguments = (step, nested, *direct)
        task = doomed_compute if self.crashes else remote_compute
        actor = self.actors[step.actor]
        match step.kind:
            case "put":
                return [ray.put(compute(*arguments))]
            case "task":
                return [task.remote(*arguments)]
            case "delegate":
                return [delegate.remote(task, *arguments)]
            case "hand_back":
                inner = submit.remote(self.crashes, *arguments)
                return [apply.remote(lambda refs: ray.get(refs[0]), inner)]
            case "closure":
                return [apply.remote(lambda *values: compute(step, nested, *values), *direct)]
            case "async_call":
                return [self.awaiter.compute.remote(*arguments)]
            case "via_handle":
                return [via_handle.remote(self.awaiter, *arguments)]
            case "call":
                return [actor.call.remote(*arguments)]
            case "multiple":
                return multiple.options(num_returns=len(step.results)).remote(*arguments)
            case "stream" | "actor_stream":
                refs = list(
                    (remote_stream if step.kind == "stream" else actor.stream).remote(*arguments)
                )
                # A stream whose input failed has one reference, which stands for every item.
                return refs * len(step.results) if len(refs) == 1 else refs
            case "endless":
                return [endless.remote()]
            case "race":
                ref = remote_compute.remote(*arguments)
                ray.cancel(ref)
                return [ref]
            case "cancel":
                ray.cancel(direct[0], force=self.crashes and step.direct[0] % 20 == 0)
            case "restart":
                if before := pid_of(actor):
                    ray.wait([actor.crash.remote()], timeout=PATIENCE)
                    wait_until(lambda: pid_of(actor) not in (None, before), "the actor restarts")
            case "kill":
                pid_of(actor)  # Earlier calls finish first.
                ray.kill(actor)
                wait_until(lambda: not pid_of(actor), "the actor dies")
            case "drop":
                for slot in step.direct:
                    del self.slots[slot]
        return []
