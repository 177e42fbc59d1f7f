"""A model of drivers and workers that do random things: all that they say to their node."""

import math

from msgspec.structs import replace

from skate.wire import control_messages as c
from skate.wire import messages as m
from skate.wire import state_messages as s
from skate.wire.framing import frame
from skate.wire.packets import (
    FUNCTION_BIT,
    NOTHING,
    Packed,
    Reply,
    Spec,
    decode_reply,
    decode_spec,
    encode,
    home_of,
    ids_of,
)
from skate.wire.records import FAILED, FINISHED, SUBMITTED, Shape, TaskKind, TaskRow

from .invariants import check_actor_start, check_held, require
from .machine import Host, packet_pair
from .samples import actor_spec, amounts, group_spec, new_job

NEEDS = [amounts(CPU=1), amounts(CPU=1), amounts(CPU=2), amounts(GPU=0.5), amounts(CPU=1, GPU=1)]
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
SELECTORS = [(), (), (), (("zone", "a"),)]
NAMES = ["", "", "one", "two"]


class Line:
    def __init__(self, id, target):
        self.id = id
        # A shape, or an actor's id.
        self.target = target
        self.sock, self.far_end = packet_pair()
        # The row and the arguments of each unanswered call, by ticket.
        self.calls = {}
        self.asked = 0


class Process(Host):
    def __init__(self, host):
        world = self.world = host.machine
        self.pid = len(world.processes) + 1
        super().__init__(world, f"{host}/{self.pid}")
        world.processes[self.pid] = self
        host.processes.append(self)
        self.host = host
        self.random = world.random
        self.exit, self._exit_writer = packet_pair()
        self.number = self.actor = self.ticket = 0
        self.is_driver = self.busy = False
        self.marks = {}
        # One entry for each hold that its node counts.
        self.held = []
        self.fetching = set()
        self.requests = {}
        self.lines = {}
        self._serving = {}
        self._leave_at = None
        self._retiring = False

    def become_driver(self, events):
        self.is_driver = True
        self._listen(events)
        events.send(m.Hello(new_job()))

    def become_worker(self, events, orders):
        def on_order(order):
            while not self.number:
                events.deliver()
            self._on_message(order, orders.fds)

        self._listen(events)
        self.receive(orders, on_order, self.kill)

    def kill(self):
        if self.alive:
            super().kill()
            self._exit_writer.send(b"")

    def is_at_work(self):
        """Whether a worker may act on what it holds. Once asked about a drain, it has no task."""
        return self.held and not self.host.node.draining.under_way

    def tell(self, message, *fds):
        self.machine.note("says", data := frame(message))
        self._inbox.send((self.number, data, list(fds)))

    def ask(self, kind, *fields):
        request = kind(next(self._ids), *fields)
        self.requests[request.request] = request
        self.tell(request)

    def _listen(self, events):
        self.receive(events, lambda message: self._on_message(message, events.fds), self.kill)

    def _on_message(self, message, fds):
        match message:
            case m.Welcome():
                self.number, self.job, self._inbox = message.process, message.job, fds.popleft()
                fds.popleft()
                self._ids, self._code = iter(ids_of(self.number)), 0
            case m.Answer():
                require(self.requests.pop(message.request, None), "a request is answered once")
            case m.Values():
                for id, payload in message.objects:
                    self._on_value(id, payload)
            case m.Grant():
                self._serve(message.line, fds.popleft(), None)
            case m.Attach():
                self._serve(message.line, fds.popleft(), message.mark)
            case m.Recall() if self._serving:
                self._leave_at = message.deadline
                self._go_on()
            case m.BecomeActor():
                self.actor = message.spec.id
                check_actor_start(self.world, self, message)
                self.busy = True
                self._take_time(self._construct)
            case s.Inquiry():
                calls = sum(len(line.calls) for line in self.lines.values())
                self.tell(s.Response(message.number, encode(calls)))
            case m.Retire():
                self._retiring = True
                self._go_on()
            case m.Deliver() | m.Covered() | m.Returned() | m.AttemptLost() | m.LineBroken():
                self._on_line_news(message)

    # ---- Running calls

    def _take_time(self, then):
        if self.world.chance(0.5 if self.world.is_elastic else 0.15):
            self.call_later(0.3, then)
        else:
            self.post(then)

    def _construct(self):
        self.busy = False
        failed = self.world.chance(0.05)
        self.tell(m.Leaving("failed to start", True) if failed else m.Constructed())
        self._go_on()

    def _serve(self, line, sock, mark):
        self._serving[line] = (sock, mark)
        self._go_on()

    def _go_on(self):
        if self.busy:
            return
        if self._retiring:
            self.kill()
            return
        for line, (sock, mark) in list(self._serving.items()):
            leave_at = math.inf if self._leave_at is None else self._leave_at
            if self._leave_at is not None and (not sock.inbound or self.world.now >= leave_at):
                self.unwatch(sock)
                self._serving, self._leave_at = {}, None
                self.tell(m.Released())
            elif sock.inbound:
                self._start_call(line, sock, mark)
                return
            else:
                self.watch(sock, self._go_on)

    def _start_call(self, line, sock, mark):
        for served, _ in self._serving.values():
            self.unwatch(served)
        spec = decode_spec(sock.inbound.popleft())
        self.world.note("starts", spec.ticket)
        self.busy, self.ticket = True, spec.ticket
        self.world.started.add(spec.ticket)
        if mark is not None:
            self.marks[mark] = spec.ticket
            require(spec.task not in self.world.actor_calls, "an actor call runs at most once")
            self.world.actor_calls.add(spec.task)
        self._take_time(lambda: self._finish_call(line, sock, spec))

    def _finish_call(self, line, sock, spec):
        caller = self.world.callers[spec.ticket]
        # A dead caller's arguments are not protected.
        if spec.children and caller.alive and self.world.is_living(caller.host):
            self._hold(spec.children)
        if self.world.is_elastic:
            self.put()
        reply, gifts = encode(Reply(spec.ticket, (NOTHING,))), self._some_refs()
        if gifts:
            self.tell(m.Deliver(line, [reply], gifts))
        else:
            sock.send(reply)
        self.busy = False
        self._go_on()

    # ---- Making calls

    def submit_tasks(self):
        shape = self._shape()
        for _ in range(self.random.randint(1, 4)):
            self._submit(shape)

    def call_actor(self):
        if self.world.actors:
            self._submit(self.random.choice(self.world.actors))

    def _submit(self, target):
        refs = self._some_refs()
        self._hold(refs, in_hand=False)
        kind = encode(TaskKind(self.job.id, self.number, "NORMAL_TASK", "f", "f"))
        row = TaskRow(next(self._ids), kind, NOTHING, 0, 0, SUBMITTED)
        self.world.tasks.append(row.id)
        self._send(target, row, refs)

    def _send(self, target, row, refs):
        line = self.lines.get(target) or self._open(target)
        ticket = next(self._ids)
        row = replace(row, ticket=ticket)
        line.calls[ticket], self.world.callers[ticket] = (row, refs), self
        callee = self._publish() if isinstance(target, Shape) else "method"
        self.world.note("calls", ticket, "on", line.id, "with", refs)
        line.sock.send(encode(Spec(ticket, callee, Packed(b"", refs=tuple(refs)), task=row.id)))
        self._report(row)
        self._ask_for_workers(line)

    def _open(self, target):
        line = self.lines[target] = Line(next(self._ids), target)
        if isinstance(target, Shape):
            self.tell(m.OpenTaskLine(line.id, target), line.far_end)
        else:
            self.tell(m.OpenActorLine(line.id, target, ""), line.far_end)
        self.watch(line.sock, lambda: self._read_replies(line))
        return line

    def _ask_for_workers(self, line):
        if isinstance(line.target, Shape) and len(line.calls) > line.asked:
            line.asked = len(line.calls)
            self.tell(m.Demand(line.id, line.asked, 0, line.asked))

    def _read_replies(self, line):
        while line.sock.inbound:
            self._end_call(line, decode_reply(line.sock.inbound.popleft()).ticket, FINISHED)

    def _end_call(self, line, ticket, state):
        if call := line.calls.pop(ticket, None):
            self._report(replace(call[0], state=state))
            if call[1]:
                self.tell(m.Drop(call[1]))

    def _report(self, row):
        self.tell(c.TaskRows(self.job.id, encode([row])))

    def _on_line_news(self, news):
        line = next((line for line in self.lines.values() if line.id == news.line), None)
        if isinstance(news, m.Deliver):
            self.held += news.gifts
            check_held(self.world, self, news.gifts)
        if line is None:
            return
        self._read_replies(line)
        match news:
            case m.Deliver():
                for packet in news.packets:
                    self._end_call(line, decode_reply(packet).ticket, FINISHED)
            case m.Covered():
                line.asked = news.workers
                self._ask_for_workers(line)
            case m.Returned():
                for ticket in news.tickets:
                    ran = ticket in self.world.started and ticket in line.calls
                    require(
                        not ran or self._is_cut_off(),
                        "a task that comes back never started",
                        ticket,
                    )
                    self._send_again(line, ticket)
            case m.AttemptLost():
                crashed = news.cause is not m.Cause.NODE or self.world.dead - self.world.drained
                require(crashed, "a drain costs no retry", news)
                self._send_again(line, news.ticket, attempts=1)
            case m.LineBroken():
                del self.lines[line.target]
                self.unwatch(line.sock)
                self.tell(m.CloseLine(line.id))
                for ticket in list(line.calls):
                    if news.reopen and ticket > news.started:
                        self._send_again(line, ticket)
                    else:
                        self._end_call(line, ticket, FAILED)

    def _is_cut_off(self):
        return not self.world.is_living(self.host)

    def _send_again(self, line, ticket, attempts=0):
        if call := line.calls.pop(ticket, None):
            self._send(line.target, replace(call[0], attempt=call[0].attempt + attempts), call[1])

    def _shape(self):
        choice, chance = self.random.choice, self.world.chance
        if self.world.is_elastic:
            return Shape(choice([(), amounts(CPU=1)]), spread=True)
        if self.world.groups and chance(0.3):
            group = choice(self.world.groups)
            index = self.random.randrange(len(group.bundles))
            return Shape(group.bundles[index], group=group.id, bundle=choice([-1, index]))
        selectors = (selector,) if (selector := choice(SELECTORS)) else ()
        needs = choice([(), *NEEDS])
        return Shape(needs, selectors=selectors, must_exist=chance(0.1), spread=chance(0.2))

    def _publish(self):
        if not self._code:
            self._code = FUNCTION_BIT | self.number
            self.tell(m.Share([(self._code, b"code")]))
        return self._code

    # ---- Objects

    def put(self):
        self._share(next(self._ids), Packed(b"value", refs=tuple(self._some_refs())))

    def get(self):
        for id in self._some_refs():
            if id not in self.fetching:
                self.fetching.add(id)
                self._hold([id], in_hand=False)
                self.tell(m.Fetch([id]))

    def drop(self):
        if self.held:
            self.tell(m.Drop([self.held.pop(self.random.randrange(len(self.held)))]))

    def holds(self):
        arguments = [id for ln in self.lines.values() for _, ids in ln.calls.values() for id in ids]
        return [*self.held, *self.fetching, *arguments]

    def _share(self, id, payload):
        self.world.values[id] = payload
        self.held.append(id)
        self.tell(m.Share([(id, payload)]))

    def _hold(self, ids, in_hand=True):
        if ids:
            check_held(self.world, self, ids)
            self.held += ids if in_hand else ()
            self.tell(m.Hold(list(ids)))

    def _some_refs(self):
        # An actor's handle on itself is not counted, so the model leaves it out.
        ids = [id for id in self.held if id not in self.world.actors]
        return [self.random.choice(ids)] if ids and self.world.chance(0.7) else []

    def _on_value(self, id, payload):
        world = self.world
        if payload == world.values[id]:
            self._hold(payload.children)
        elif world.is_living(self.host):
            may_be_lost = home_of(id) in world.dead and world.dead - world.drained
            require(may_be_lost, "a held object is readable", id, payload.error)
        self.fetching.remove(id)
        self.tell(m.Drop([id]))

    # ---- Requests to control

    def create_actor(self):
        id, choice = next(self._ids), self.random.choice
        name, args = choice(NAMES), Packed(b"", refs=tuple(self._some_refs()))
        detached = bool(name) and self.world.chance(0.5)
        spec = actor_spec(
            id, self.job, self.number, self._shape(), self._publish(), args, name=name
        )
        spec.detached = spec.outlives_job = detached
        spec.max_restarts, spec.dependencies = choice([0, 1, 2, -1]), self._some_refs()
        self.world.actors.append(id)
        self._share(id, Packed(b"handle"))
        if name:
            self.ask(c.CreateActor, spec)
        else:
            self.tell(c.CreateActor(next(self._ids), spec))

    def kill_actor(self):
        if self.world.actors:
            actor = self.random.choice(self.world.actors)
            self.world.kills += [
                (self, p) for p in self.world.living_processes() if p.actor == actor
            ]
            self.ask(c.KillActor, actor, self.world.chance(0.3))

    def create_group(self):
        choice, size = self.random.choice, range(self.random.randint(1, 3))
        bundles, selectors = [choice(NEEDS) for _ in size], [choice(SELECTORS) for _ in size]
        spec = group_spec(next(self._ids), self.job.id, bundles, choice(STRATEGIES), selectors)
        spec.owner_actor, spec.name, spec.detached = (
            self.actor,
            choice(NAMES),
            self.world.chance(0.2),
        )
        self.world.groups.append(spec)
        self.ask(c.CreateGroup, spec)
        self.ask(c.AwaitGroup, spec.id)

    def remove_group(self):
        if self.world.groups:
            self.ask(c.RemoveGroup, self.random.choice(self.world.groups).id)

    def update_task(self):
        if self.world.tasks:
            state, attempt = self.random.choice([SUBMITTED, FINISHED]), self.random.randrange(2)
            self.ask(
                c.UpdateTask, self.random.choice(self.world.tasks), state, attempt, FAILED, None
            )


# How often a program does each thing.
ACTIONS = {
    Process.submit_tasks: 4,
    Process.call_actor: 5,
    Process.create_actor: 4,
    Process.kill_actor: 1,
    Process.create_group: 2,
    Process.remove_group: 1,
    Process.put: 3,
    Process.get: 2,
    Process.drop: 3,
    Process.update_task: 1,
}
ELASTIC_ACTIONS = {Process.submit_tasks, Process.put, Process.get, Process.drop}
