"""What must hold at every moment."""

from skate.wire import control_messages as c
from skate.wire.packets import encode, home_of
from skate.wire.shapes import bundle_resources, selects


class Broken(Exception):
    """Its first argument is the rule."""


def require(condition, rule, *details):
    if not condition:
        raise Broken(rule, *details)


def check_control(control):
    books, actors, groups = control.members.books, control.actors, control.groups
    # Worked out from the records, and not from the running sums that control keeps.
    left = {number: dict(node.info.resources) for number, node in books.items()}

    def take(node, amounts):
        require(node in left, "nothing is placed on a dead node", node)
        for name, amount in amounts:
            left[node][name] = remaining = left[node].get(name, 0) - amount
            require(remaining >= 0, "control overdraws nothing", node, name)

    for id, group in groups.living.items():
        attempt = groups._attempts.get(id)
        nodes = group.nodes | attempt.plan if attempt else group.nodes
        _check_group(group, nodes, bool(attempt), books)
        for index, node in nodes.items():
            take(node, group.spec.bundles[index])
        for index, node in group.nodes.items():
            left[node].update(bundle_resources(group.spec.bundles[index], id, index))
    for actor in actors.living.values():
        spec, life = actor.spec, actor.life
        require(not 0 <= spec.max_restarts < life.restarts, "restarts stay within the limit")
        if life.node:
            take(life.node, life.held)
    for number, node in books.items():
        require(dict(node.uncommitted) == left[number], "the books add up", number)
    for table in (actors.living, groups.living):
        names = [(e.spec.namespace, e.spec.name) for e in table.values() if e.spec.name]
        require(len(names) == len(set(names)), "names are unique", names)


def _check_group(group, nodes, is_being_tried, books):
    spec, distinct = group.spec, len(set(nodes.values()))
    if group.state == "CREATED" or is_being_tried:
        require(len(nodes) == len(spec.bundles), "a group gets all its bundles", spec.id)
    elif group.state == "PENDING":
        require(not nodes, "a pending group holds nothing", spec.id)
    expected = {"STRICT_PACK": min(len(nodes), 1), "STRICT_SPREAD": len(nodes)}
    require(distinct == expected.get(spec.strategy, distinct), "strategies are respected", spec.id)
    for index, node in nodes.items():
        chosen = node in books and selects(spec.selectors[index], books[node].info)
        require(chosen, "a bundle is on a living node that its selector allows", spec.id)


def check_node(node):
    """Compare the ledger with who holds what. No simulated task lends its CPU."""
    ledger, used, devices = node.scheduler.ledger, {}, {}
    shares = [(lease.amounts, lease.devices) for lease in node.scheduler.leases.values()]
    for bundles in node.bundles.reserved.values():
        shares += bundles.values()
    for amounts, indices in shares:
        for name, amount in amounts:
            used[name] = used.get(name, 0) + amount
            for index in indices if name == "GPU" else ():
                devices[index] = devices.get(index, 0) + amount // len(indices)
                require(devices[index] <= 10_000, "no GPU is overdrawn", index)
    for name, total in ledger.total.items():
        free = total - used.get(name, 0)
        require(free >= 0, "a node overdraws nothing", name)
        require(free == ledger.free[name], "the ledger adds up", name)


def check_write(world, key, value):
    if key.partition("/")[0] in ("actor", "group", "job"):
        if value is None:
            world.ended.add(key)
        else:
            require(key not in world.ended, "what has ended does not come back", key)


def check_actor_start(world, process, order):
    require(not 0 <= order.spec.max_restarts < order.restarts, "restarts stay within the limit")
    if world.is_living(process.host):
        incarnations = [p for p in world.living_processes() if p.actor == process.actor]
        require(incarnations == [process], "an actor has one live incarnation", incarnations)


def check_held(world, process, ids):
    if world.is_living(process.host):
        for id in ids:
            lost = id in world.freed and home_of(id) not in world.dead
            require(not lost, "a held object is never freed", id, process)


def check_drained(world, host):
    """At the moment when control stores that a node was drained."""
    for process in world.living_processes():
        if process.host is host:
            calls = [ticket for line in process.lines.values() for ticket in line.calls]
            require(not process.busy and not calls, "a drain stops no work", process, calls)
            actor = world.control.actors.living.get(process.actor)
            require(not actor and not process.is_driver, "a drain ends no actor or job", process)
        else:
            made = {i for i in _reachable(world, process.holds()) if home_of(i) == host.info.number}
            lost = made.difference(*(h.node.objects.sharing.wards for h in world.nodes.values()))
            require(not lost, "a drain loses no object", process, lost)


def watch_freeing(world, node):
    sharing = node.objects.sharing
    free = sharing._freed

    def checked(id, payload):
        if id in world.values and home_of(id) == node.info.number and world.is_living(node.loop):
            world.freed.add(id)
            for process in world.living_processes():
                check_held(world, process, _reachable(world, process.holds()))
        free(id, payload)

    sharing._freed = checked


def _reachable(world, ids):
    for id in ids:
        yield id
        # What a lost value contained is no longer held through it.
        if world.is_living(world.nodes[home_of(id)]):
            yield from _reachable(world, world.values[id].children)


def watch_messages(control):
    """Return `control.handle`, with checks of what single messages may change."""
    handle = control.handle

    def checked(node, message):
        if node > 0 and (node not in control.members.books or _is_late(control, node, message)):
            before = _snapshot(control)
            handle(node, message)
            require(_snapshot(control) == before, "a late message changes nothing", message)
        elif isinstance(message, c.UpdateTask):
            before = control.tasks.get(message.task)
            handle(node, message)
            after = control.tasks.get(message.task)
            if before and (before.state, before.attempt) == (message.if_state, message.if_attempt):
                require(after.state == message.state, "an update that matches applies", message)
            else:
                require(after == before, "an update is conditional", message)
        else:
            handle(node, message)

    return checked


def _is_late(control, node, message):
    if isinstance(message, c.ActorStarted | c.ActorExited):
        actor = control.actors.living.get(message.actor)
        return not actor or (actor.life.node, actor.life.incarnation) != (node, message.incarnation)
    if isinstance(message, c.Reserved):
        attempt = control.groups._attempts.get(message.group)
        return not attempt or attempt.number != message.attempt
    return False


def _snapshot(control):
    lives = [actor.life for actor in control.actors.living.values()]
    books = [(dict(b.uncommitted), b.use) for b in control.members.books.values()]
    tables = (control.groups.living, control.jobs.running, control.members.infos)
    return encode([lives, books, tables, [*control.tasks._candidates(c.TaskFilter())]])
