"""Reference counting between nodes. It does no I/O.

An object's *home*, the node where its id was made, counts other nodes among its holders. Each of
those keeps an entry of its own, for its own holders, and fetches the payload when one asks.

A node that sends an id to another *gives* it: it tells the home to count one more hold for the
receiver, on the connection on which it will later give back its own. So the giver's hold protects
the object until the receiver's is counted, and nobody waits for an acknowledgement. The receiver
may be done before the home has heard of the gift; the home then notes a debt.

A giver that dies may have reached the receiver and not the home, or the reverse. So holds are
counted by giver, and a dead node's own holds last until the home has *audited* every living node
for what it got from the dead.

A home that is drained *entrusts* its values to the head, where a search finds them as *wards*.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from skate.exceptions import OwnerDiedError
from skate.objects.directory import Directory, Entry, Waiter
from skate.wire.messages import Fetch, Message, Values
from skate.wire.packets import FUNCTION_BIT, Packed, Payload, failure, home_of
from skate.wire.peer_messages import Audit, Audited, Entrust, Given, GivenBack, Missing

Search = Callable[[list[int], Callable[[dict[int, int]], None]], None]
# Another node as a holder, and the node that gave it those holds.
Account = tuple[int, int]


class Sharing:
    def __init__(
        self,
        number: int,
        members: Iterable[int],
        dead: set[int],
        send: Callable[[int, Message], None],
        search: Search,
        on_free: Callable[[int, Payload | None], None],
    ) -> None:
        self.directory = Directory(self._on_free, self._borrow)
        self.wards: dict[int, Payload] = {}
        self._number = number
        self._members = members
        self._dead = dead
        self._send = send
        self._search = search
        self._freed = on_free
        # How many times this node has been given each object of another home, by giver.
        self._credits: dict[int, dict[int, int]] = {}
        self._debts: dict[int, Counter[Account]] = {}
        # For each node that has had objects of this home, who gave them.
        self._givers: defaultdict[int, set[int]] = defaultdict(set)
        self._audit_due = False
        self._audit = Audit(0, [])
        self._unaudited: set[int] = set()
        # Other homes' audits, which wait until this node too knows of the deaths.
        self._audits: dict[int, Audit] = {}
        # The node that each missing payload was asked of; 0 during a search.
        self._fetching: dict[int, int] = {}
        # What `flush` will send, by home.
        self._given: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._given_back: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        self._to_fetch: defaultdict[int, list[int]] = defaultdict(list)
        self._to_send: defaultdict[int, list[tuple[int, Payload]]] = defaultdict(list)

    def give(self, node: int, ids: Iterable[int]) -> None:
        """Call this for the ids in a message that is about to go to another node."""
        for id in ids:
            home = home_of(id)
            if home == self._number != node:
                self._count_for(node, home, id)
            elif home != node:
                self._given[home, node].append(id)

    def receive(self, giver: int, holder: Hashable, ids: list[int]) -> None:
        """Take ids that another node has given, and hold them."""
        for id in ids:
            if home_of(id) != self._number:
                credits = self._credits.setdefault(id, {})
                credits[giver] = credits.get(giver, 0) + 1
                self.directory.entries.setdefault(id, Entry())
        self.directory.hold(holder, ids)

    def when_ready(self, id: int, waiter: Waiter) -> None:
        entry = self.directory.entries.get(id)
        if entry and entry.payload is None and id in self._credits and id not in self._fetching:
            self._fetching[id] = home_of(id)
            self._to_fetch[home_of(id)].append(id)
        self.directory.when_ready(id, waiter)

    def flush(self) -> None:
        """Send what has built up. Gifts go before anything is given back."""
        while self._to_send:
            node, objects = self._to_send.popitem()
            self.give(node, _children(objects))
            self._send(node, Values(objects))
            self.directory.forget(("sending", node))
        while self._given:
            (home, node), ids = self._given.popitem()
            self._send(home, Given(node, ids))
        while self._to_fetch:
            node, ids = self._to_fetch.popitem()
            if node in self._dead:
                self._fetching.update(dict.fromkeys(ids, 0))
                self._search(ids, functools.partial(self._on_found, ids, node))
            else:
                self._send(node, Fetch(ids))
        while self._given_back:
            (home, giver), counts = self._given_back.popitem()
            self._send(home, GivenBack(giver, counts))
        if self._audits:
            self._answer_audits()
        if self._audit_due:
            self._start_audit()

    def node_died(self, node: int) -> None:
        self._audit_due |= bool(self._unaudited) or node in self._givers
        for id, asked in self._fetching.items():
            if asked == node:
                self._to_fetch[node].append(id)

    def on_given(self, giver: int, message: Given) -> None:
        self._givers.setdefault(giver, set())
        for id in message.ids:
            self._count_for(message.node, giver, id)

    def on_given_back(self, node: int, message: GivenBack) -> None:
        account = (node, message.giver)
        for id, count in message.counts.items():
            held = self.directory.count(account, id)
            if count > held and id in self.directory.entries:
                self._debts.setdefault(id, Counter())[account] += count - held
            self.directory.drop(account, [id] * min(count, held))

    def on_audit(self, home: int, audit: Audit) -> None:
        self._audits[home] = audit

    def on_audited(self, node: int, answer: Audited) -> None:
        if answer.number != self._audit.number or self._audit_due:
            return
        self.directory.hold("auditing", [id for ids in answer.gifts.values() for id in ids])
        for giver in self._givers.get(node, set()).intersection(self._audit.dead):
            self.directory.forget((node, giver))
        for giver, ids in answer.gifts.items():
            self._givers[node].add(giver)
            self.directory.hold((node, giver), ids)
        self.directory.forget("auditing")
        self._unaudited.discard(node)
        self._end_audit_if_done()

    def on_fetch(self, node: int, message: Fetch) -> None:
        missing = []
        for id in message.ids:
            if home_of(id) == self._number:
                self.directory.when_ready(id, functools.partial(self._queue_value, node))
            elif payload := self.payload_of(id):
                self._queue_value(node, id, payload)
            else:
                missing.append(id)
        if missing:
            self._send(node, Missing(missing))

    def on_missing(self, sender: int, message: Missing) -> None:
        for id in message.ids:
            if self._fetching.get(id) == sender:
                self._to_fetch[home_of(id)].append(id)

    def payload_of(self, id: int) -> Payload | None:
        entry = self.directory.entries.get(id)
        return self.wards.get(id) or (entry.payload if entry else None)

    def entrust(self, node: int, id: int) -> None:
        if payload := self.payload_of(id):
            self.give(node, _children([(id, payload)]))
            self._send(node, Entrust(id, payload))

    def take_ward(self, sender: int, message: Entrust) -> None:
        self.receive(sender, ("ward", message.id), _children([(message.id, message.payload)]))
        self.wards[message.id] = message.payload

    def release_ward(self, id: int) -> None:
        if self.wards.pop(id, None):
            self.directory.forget(("ward", id))

    def on_values(self, sender: int, message: Values) -> None:
        self.receive(sender, "arriving", _children(message.objects))
        for id, payload in message.objects:
            self._fetching.pop(id, None)
            self.directory.fulfil(id, payload)
        self.directory.forget("arriving")

    def _queue_value(self, node: int, id: int, payload: Payload) -> None:
        self._to_send[node].append((id, payload))
        self.directory.hold(("sending", node), _children([(id, payload)]))

    def _count_for(self, node: int, giver: int, id: int) -> None:
        self._givers[node].add(giver)
        if (debts := self._debts.get(id)) and debts[node, giver]:
            debts[node, giver] -= 1
        elif node not in self._dead or giver != self._number:
            # Even a dead node may have had the gift, and passed it on.
            self.directory.hold((node, giver), [id])
        self._audit_due |= node in self._dead

    def _start_audit(self) -> None:
        self._audit_due = False
        self._audit = Audit(self._audit.number + 1, sorted(self._dead))
        self._unaudited = set(self._members) - self._dead - {self._number}
        for node in self._unaudited:
            self._send(node, self._audit)
        if not self._unaudited:
            self._end_audit_if_done()
            self.flush()

    def _answer_audits(self) -> None:
        for home, audit in list(self._audits.items()):
            if self._dead.issuperset(audit.dead):
                del self._audits[home]
                gifts: dict[int, list[int]] = {}
                for id, credits in self._credits.items():
                    for giver in credits.keys() & audit.dead if home_of(id) == home else ():
                        gifts.setdefault(giver, []).extend([id] * credits[giver])
                self._send(home, Audited(audit.number, gifts))

    def _end_audit_if_done(self) -> None:
        if not self._unaudited:
            for node in self._givers.keys() & self._dead:
                for giver in self._givers.pop(node):
                    self.directory.forget((node, giver))

    def _borrow(self, id: int) -> Entry | None:
        """Give this node an id that came by some uncounted way, such as a user's own pickle."""
        if id & FUNCTION_BIT or home_of(id) == self._number:
            return None
        self._credits[id] = {self._number: 1}
        self._given[home_of(id), self._number].append(id)
        return self.directory.entries.setdefault(id, Entry())

    def _on_found(self, ids: list[int], dead: int, nodes: dict[int, int]) -> None:
        for id in ids:
            if self._fetching.get(id) != 0:
                continue
            if id in nodes:
                self._fetching[id] = nodes[id]
                self._to_fetch[nodes[id]].append(id)
            else:
                del self._fetching[id]
                text = "The node of this object's owner has died, and no other has the value."
                self.directory.fulfil(id, failure(OwnerDiedError(text)))

    def _on_free(self, id: int, payload: Payload | None) -> None:
        self._debts.pop(id, None)
        if credits := self._credits.pop(id, None):
            self._fetching.pop(id, None)
            for giver, count in credits.items():
                self._given_back[home_of(id), giver][id] += count
        self._freed(id, payload)


def _children(objects: list[tuple[int, Payload]]) -> list[int]:
    return [id for _, payload in objects if type(payload) is Packed for id in payload.children]
