"""Runs random workflows, kills their processes at random moments, and checks what was promised.

    python tests/workflow/workflow_crashes.py --rounds 500 [--first SEED] [--postgres]

Each execution of a step draws a random stamp, returns it, and logs the stamps of its inputs. If a
step had started on a result that was not durable, two stamps of one step would be seen.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter as Tally
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import psutil
from support import PATIENCE, Journal, is_running, wait_until
from workflow_support import Counter, Postgres

from skate import workflow
from skate.engine import ray
from skate.workflow import history
from skate.workflow.records import Continued, Done, Forwarded
from skate.workflow.storage.store import Store


class Plan(NamedTuple):
    """A step. `inner` is the graph that it continues with, whose input 0 is its own first."""

    name: str
    direct: list[int]
    nested: list[int]
    writes: int
    ballast: int
    inner: list["Plan"]


def random_graph(rng, prefix="s", depth=0):
    """Steps refer to earlier ones by position, from 1 on; the last step takes all that are left."""
    plans, unused = [], set()
    size = rng.randint(1, 4) if depth else rng.randint(4, 12)
    for position in range(1, size + 1):
        inputs = rng.sample(range(position), min(position, rng.randint(1, 3)))
        if position == size:
            inputs += sorted(unused - set(inputs))
        unused = unused - set(inputs) | {position}
        cut, name = rng.randint(0, len(inputs)), f"{prefix}.{position}"
        inner = random_graph(rng, name, depth + 1) if depth < 3 and rng.random() < 0.2 else []
        ballast = rng.choices([0, 50_000, 1_100_000], [20, 2, 1])[0]
        plans.append(
            Plan(name, inputs[:cut], inputs[cut:], rng.choice([0, 0, 1, 2]), ballast, inner)
        )
    return plans


def flattened(plans):
    return [each for plan in plans for each in (plan, *flattened(plan.inner))]


def combine(plan, values):
    return sum((place + 2) * value for place, value in enumerate(values)) % 1_000_003 + 1


def expected(plans, given=1):
    values = [given]
    for plan in plans:
        inputs = [values[position] for position in plan.direct + plan.nested]
        own = combine(plan, inputs)
        values.append(expected(plan.inner, own + inputs[0]) if plan.inner else own)
    return values[-1]


def bound(plans, log, counters, given):
    nodes = [given]
    for plan in plans:
        direct, nested = ([nodes[at] for at in places] for places in (plan.direct, plan.nested))
        call = step.options(**workflow.options(task_id=plan.name))
        nodes.append(call.bind(plan, log, counters, {"inputs": nested}, *direct))
    return nodes[-1]


def add_one(counter):
    """A third of the tries fail, and not the same ones in a replay."""
    while True:
        with contextlib.suppress(workflow.WorkflowExecutionError):
            return counter.add.run(random.SystemRandom().choice([1, 1, None]))


@ray.remote(max_retries=-1)
def step(plan, log, counters, nested, *direct):
    inputs = [*direct, *ray.get(nested["inputs"])]
    stamp = os.urandom(8).hex()
    seen = {each["name"]: each["stamp"] for each in inputs}
    log.write(json.dumps({"name": plan.name, "key": workflow.idempotency_key(), "seen": seen}))
    for write in range(plan.writes):
        log.write(json.dumps({"write": f"{plan.name}#{write}", "count": add_one(counters[0])}))
        counters[1].add.run_async()
    value = combine(plan, [each["value"] for each in inputs])
    result = {"name": plan.name, "stamp": stamp, "value": value, "ballast": bytes(plan.ballast)}
    if not plan.inner:
        return result
    given = ray.put(result | {"value": value + inputs[0]["value"]})
    return workflow.continuation(bound(plan.inner, log, counters, given))


def drive(storage, name, plans, log, by_resume):
    """The program that is killed, and started again."""
    ray.init(address="local", num_cpus=3, include_dashboard=False, log_to_driver=False)
    workflow.init(storage)
    counters = Counter.get_or_create(name), Counter.get_or_create(f"{name} unawaited")
    graph = bound(plans, log, counters, ray.put({"name": "input", "stamp": "", "value": 1}))
    while True:
        try:
            if by_resume and name in dict(workflow.list_all()):
                result = workflow.resume(name)
            else:
                result = workflow.run(graph, workflow_id=name)
            break
        except workflow.WorkflowStillActiveError:
            time.sleep(0.01)  # The last program's manager has not died yet.
    totals = [counter.get.run() for counter in counters]
    log.write(json.dumps({"result": result["value"], "totals": totals}))
    ray.shutdown()


def recorded_steps(store, name):
    if not (found := store.find(name)):
        return set()
    steps = history.entries(store, found)
    return {s.task_id for s in steps if isinstance(s.progress, Done | Continued | Forwarded)}


def descendants(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


def strike(rng, driver):
    """Kill something, and return what it was and the processes that must now end."""
    others = descendants(driver)
    # Workers, the manager among them, are the children of a template, which is the node's.
    workers = [w for node in others[:1] for t in descendants(node)[:1] for w in descendants(t)]
    kind = rng.choice(["driver", "worker", "worker", "everything"] if workers else ["driver"])
    victims = {"driver": [driver], "everything": [*reversed(others), driver]}
    for victim in victims.get(kind) or [rng.choice(workers)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    return kind, others


def play(seed, storage, folder):
    """Run one round, and return a tally of what happened in it."""
    rng, tally = random.Random(seed), Tally()
    plans = random_graph(rng)
    name, log = f"round-{seed}-{os.urandom(4).hex()}", Journal(Path(folder, f"{seed}.log"))
    lines = sum(1 + plan.writes for plan in flattened(plans))
    # From which line of the log on each step is known to have been recorded.
    recorded_at, leftovers, program = {}, [], None

    def start():
        arguments = storage, name, plans, log, rng.random() < 0.5
        started = multiprocessing.get_context("forkserver").Process(target=drive, args=arguments)
        started.start()
        return started

    def has_finished():
        return any('"result"' in line for line in log.read()[-3:])

    with contextlib.closing(Store(storage)) as store:
        try:
            for moment in sorted(rng.choices(range(1, lines), k=rng.randint(1, 4))):
                program = program or start()
                deadline = time.monotonic() + 2 * PATIENCE
                while len(log.read()) < moment and program.is_alive():
                    assert time.monotonic() < deadline, "the workflow hangs"
                    time.sleep(0.004)
                time.sleep(rng.random() * 0.004)
                if has_finished() or not program.is_alive():
                    break
                kind, others = strike(rng, psutil.Process(program.pid))
                tally[f"kills of {kind}"] += 1
                leftovers += others
                if kind != "worker":
                    program.join()
                    program = None
                now_recorded = recorded_steps(store, name)
                recorded_at = dict.fromkeys(now_recorded, len(log.read())) | recorded_at
            program = program or start()
            program.join(2 * PATIENCE)
            assert program.exitcode == 0, f"the program's exit code is {program.exitcode}"
        finally:
            if program:
                program.kill()
        wait_until(lambda: not any(map(is_running, leftovers)), "the killed programs are gone")
        assert recorded_steps(store, name) == {plan.name for plan in flattened(plans)}
        store.delete(name)
    return tally + check(plans, list(map(json.loads, log.read())), recorded_at)


def check(plans, entries, recorded_at):
    stamps, keys, counts = defaultdict(set), defaultdict(set), defaultdict(set)
    writes = sum(plan.writes for plan in flattened(plans))
    for line, entry in enumerate(entries):
        if "name" in entry:
            assert line < recorded_at.get(entry["name"], len(entries)), (
                f"recorded, yet ran: {entry}"
            )
            keys[entry["name"]].add(entry["key"])
            for source, stamp in entry["seen"].items():
                stamps[source].add(stamp)
        elif "write" in entry:
            counts[entry["write"]].add(entry["count"])
        else:
            assert entry == {"result": expected(plans), "totals": [writes, writes]}
    assert any("result" in entry for entry in entries)
    for what, found in {"results": stamps, "keys": keys, "counts": counts}.items():
        assert all(len(each) == 1 for each in found.values()), f"a step had two {what}: {found}"
    assert sorted(count for (count,) in counts.values()) == list(range(1, writes + 1))
    repeats = sum("name" in entry for entry in entries) - len(keys)
    return Tally({"rounds": 1, "steps": len(keys), "writes": 2 * writes, "steps cut off": repeats})


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--storage", help="default: a temporary folder")
    parser.add_argument("--postgres", action="store_true", help="start a server to use")
    flags, tally = parser.parse_args(), Tally()
    multiprocessing.set_forkserver_preload(["psutil", "skate.workflow"])
    with contextlib.ExitStack() as stack:
        folder = os.environ["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        storage = flags.storage or os.path.join(folder, "storage")
        if flags.postgres:
            storage = stack.enter_context(contextlib.closing(Postgres())).new_database()
        for seed in range(flags.first, flags.first + flags.rounds):
            try:
                tally += play(seed, storage, folder)
            except AssertionError as error:
                error.add_note(f"The seed was {seed}.")
                raise
    print(json.dumps(tally, sort_keys=True))


if __name__ == "__main__":
    main()
