"""What must come to hold once the faults have stopped."""

import copy
from collections import Counter

from skate.control import packing
from skate.wire import control_messages as c
from skate.wire.records import Shape

from .invariants import require


def check_resolved(world):
    """Whatever still waits has no room anywhere, and control and the nodes agree."""
    control, hosts = world.control, world.living_nodes()
    members = control.members
    numbers = {host.info.number for host in world.nodes.values() if host.alive}
    require(numbers == members.books.keys() == members.usable.keys(), "all agree on who lives")
    for actor in control.actors.living.values():
        fine = actor.life.constructed or (
            not actor.life.started and _is_stuck(world, actor.spec.shape)
        )
        require(fine, "an actor that has room starts", actor.life)
    for group in control.groups.living.values():
        if group.state != "CREATED":
            nodes = list(members.books.values())
            plan = packing.plan(group.spec, group.nodes, nodes, lambda b, name: b.uncommitted[name])
            require(not plan, "a group that has room is created", group)
    for process in world.living_processes():
        _check_process(world, process)
    for killer, victim in world.kills:
        require(not (victim.alive and killer.alive), "a killed actor dies", victim)
    for host in hosts:
        _check_books(members.books[host.info.number], host.node, control)
        require(host.node.peers.dead == world.dead, "every node learns of every death", host)


def _is_stuck(world, shape):
    control = world.control
    candidates = control.members.feasible(shape)
    if shape.group and not control.groups.exists(shape.group):
        return False
    if shape.must_exist and not candidates:
        return False
    ways = [(books, way) for books in candidates for way in books.ways(shape).values()]
    return not any(_has_room(world.nodes[books.number].node, way) for books, way in ways)


def _has_room(node, amounts):
    """Ask the ledger, since free fractions of several GPUs do not make a whole one."""
    ledger = copy.deepcopy(node.scheduler.ledger)
    for lease in node.scheduler.task_leases.values():
        ledger.release(lease.amounts, lease.devices)
    return ledger.acquire(amounts) is not None


def _check_process(world, process):
    control = world.control
    require(not process.fetching, "every reference resolves", process, process.fetching)
    for request in process.requests.values():
        group = isinstance(request, c.AwaitGroup) and control.groups.living.get(request.group)
        require(group and group.state != "CREATED", "every request is answered", process, request)
    for target, line in process.lines.items():
        if line.calls and isinstance(target, Shape):
            require(_is_stuck(world, target), "a task that has room runs", process, line.id, target)
        elif line.calls:
            actor = control.actors.living.get(target)
            require(actor and not actor.life.started, "every actor call resolves", process, line.id)


def _check_books(books, node, control):
    hosted = {id: actor.incarnation for id, actor in node.hosting.actors.items()}
    placed = {id: control.actors.living[id].life.incarnation for id in books.actors}
    require(hosted == placed, "a node has the actors that control gave it", hosted, placed)
    ledger, rule = node.scheduler.ledger, "the books equal the node's ledger"
    free = Counter(ledger.free)
    for lease in node.scheduler.task_leases.values():
        free.update(dict(lease.amounts))
    # An actor may have a place in the books, and wait for fractions of GPUs to come together.
    for id, actor in node.hosting.actors.items():
        if not actor.worker:
            free.subtract(dict(control.actors.living[id].life.held))
    require(books.total == ledger.total, rule, node.info.id, books.total, ledger.total)
    require(books.uncommitted == free and not books.use, rule, node.info.id, books.use, free)


def check_nothing_left(world):
    check_resolved(world)
    control = world.control
    left = {
        "jobs": control.jobs.running,
        "actors": control.actors.living,
        "groups": control.groups.living,
        "demand": control.demand._wants,
        "searches": control.searches._open,
        "task rows": list(control.tasks._candidates(c.TaskFilter())),
        "stored records": [
            k for k in world.stored if k.startswith(("actor/", "life/", "group/", "job/"))
        ],
        "processes": world.living_processes(),
    }
    for host in world.living_nodes():
        node, sharing = host.node, host.node.objects.sharing
        left |= {
            f"objects on {host}": sharing.directory.entries,
            f"wards on {host}": sharing.wards,
            f"credits on {host}": sharing._credits,
            f"leases on {host}": node.scheduler.leases,
            f"lines on {host}": node.lines.owners,
            f"watched actors on {host}": node.actors.watched,
            f"jobs on {host}": node.jobs.known,
            f"unanswered requests on {host}": node.control._unanswered,
        }
    for what, things in left.items():
        require(not things, f"nothing leaks: {what.partition(' on ')[0]}", what, list(things))
