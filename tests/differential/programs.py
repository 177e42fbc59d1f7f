"""Seeded random programs, and a model that runs them one step at a time with no runtime.

A step leaves its results in *slots*, which later steps take as inputs. An *outcome* is a number, or
a string that names an error. The model gives each slot the set of outcomes that are right, since a
step with several failed inputs may report any of them, and a cancel may lose its race.
"""

import random
from dataclasses import dataclass

CANCELLED, ACTOR_DIED = "cancelled", "actor died"
ACTORS = 2

# Steps that compute the same thing by different ways, with their weights.
PURE = {"task": 8, "delegate": 2, "hand_back": 2, "closure": 1, "async_call": 2, "via_handle": 1}
SEVERAL = {"multiple": 2, "stream": 2, "actor_stream": 1}
OTHERS = {"put": 3, "call": 5, "endless": 1, "race": 1, "read": 2, "restart": 0.3, "kill": 0.1}
KINDS = PURE | SEVERAL | OTHERS
# The driver waits in these, so no endless task may be left to hold them up.
BLOCKING = {"stream", "actor_stream", "read", "restart", "kill"}


@dataclass(frozen=True)
class Step:
    kind: str
    salt: int = 0
    # Slots passed as arguments, and slots passed inside a container.
    direct: tuple[int, ...] = ()
    nested: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    size: int = 0
    fails: bool = False
    actor: int = 0


def combine(*numbers):
    return hash(numbers) % 10**9


def generate(seed, length, without=()):
    """Return a program that drops references as it goes, and ends by reading all that are left."""
    rng = random.Random(seed)
    weights = KINDS | dict.fromkeys(without, 0)
    program, live, endless, raced = [], [], [], []

    def pick(most):
        # Recent slots are the ones most likely to be unfinished.
        return tuple(rng.choices(live[-8:], k=rng.randint(0, most))) if live else ()

    def cancel_endless():
        program.extend(Step("cancel", direct=(slot,)) for slot in endless)
        endless.clear()

    for salt in range(0, 10 * length, 10):
        [kind] = rng.choices(list(weights), list(weights.values()))
        if kind in BLOCKING or rng.random() < 0.3:
            cancel_endless()
        count = rng.randint(2, 4) if kind in SEVERAL else kind not in BLOCKING
        results = tuple(range(salt, salt + count))
        direct, nested = ((), ()) if kind in ("put", "endless") else (pick(2), pick(1))
        size, fails = rng.choice([0, 0, 60_000, 200_000]), kind != "put" and rng.random() < 0.04
        program.append(
            Step(kind, salt, direct, nested, results, size, fails, rng.randrange(ACTORS))
        )
        (raced if kind == "race" else live).extend(results)
        if kind == "endless":
            endless += results
        # Errors spread to all that depends on them, so start nearly afresh now and then.
        if rng.random() < 0.15:
            cancel_endless()
            program.append(Step("read", direct=tuple(live)))
            program.append(Step("drop", direct=tuple(live[:-1])))
            del live[:-1]
        elif live and rng.random() < 0.3 and (slot := rng.choice(live)) not in endless:
            live.remove(slot)
            program.append(Step("drop", direct=(slot,)))
    cancel_endless()
    return [*program, Step("read", direct=(*live, *raced))]


def model(program):
    """Return the set of right outcomes for each slot."""
    slots = {}
    states = [0] * ACTORS  # None once the actor is dead.
    for step in program:
        inputs = [slots[slot] for slot in step.direct + step.nested]
        # The function does not start if an argument has failed, and so never reads the rest.
        errors = _errors(inputs[: len(step.direct)])
        if step.kind in ("call", "actor_stream") and states[step.actor] is None:
            errors.add(ACTOR_DIED)
        errors = errors or _errors(inputs)
        number = None if errors else combine(step.salt, *(min(outcomes) for outcomes in inputs))
        result = errors or {f"step {step.salt} failed" if step.fails else number}
        match step.kind:
            case "restart" if states[step.actor] is not None:
                states[step.actor] = 0
            case "kill":
                states[step.actor] = None
            case "call" if result == {number}:
                states[step.actor] = combine(states[step.actor], number)
                result = {states[step.actor]}
            case "endless":
                result = {CANCELLED}
            case "race":
                result = result | {CANCELLED}
        slots |= dict.fromkeys(step.results, result)
        if step.kind in SEVERAL and not errors:
            # A stream that fails does so in place of its last item; other returns all fail.
            good = step.results[: None if not step.fails else 0 if step.kind == "multiple" else -1]
            slots |= {slot: {combine(number, slot)} for slot in good}
    return slots


def _errors(inputs):
    return {outcome for outcomes in inputs for outcome in outcomes if isinstance(outcome, str)}
