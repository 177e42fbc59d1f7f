"""Counting references between nodes, in the orders of arrival that are hard."""

import functools
from collections import defaultdict

import pytest

from skate.objects.sharing import Sharing
from skate.wire.messages import Fetch, Values
from skate.wire.packets import PROCESS_BITS, ids_of
from skate.wire.peer_messages import Audit, Audited, Entrust, Given, GivenBack, Missing

HOME, GIVER, RECEIVER = NODES = (1, 2, 3)
ID = ids_of(HOME << PROCESS_BITS | 1)[0]
HANDLERS = {
    Given: Sharing.on_given,
    GivenBack: Sharing.on_given_back,
    Audit: Sharing.on_audit,
    Audited: Sharing.on_audited,
    Entrust: Sharing.take_ward,
    Fetch: Sharing.on_fetch,
    Missing: Sharing.on_missing,
    Values: Sharing.on_values,
}


class Nodes(dict):
    """Three nodes, of which only the giver holds the object at first."""

    def __init__(self):
        self.dead, self.mail = set(), defaultdict(list)
        for number in NODES:
            send = functools.partial(self._post, number)
            self[number] = Sharing(number, NODES, self.dead, send, None, lambda *_: None)
        self[HOME].directory.share("user", [(ID, b"value")])
        self[HOME].give(GIVER, [ID])
        self[GIVER].receive(HOME, "user", [ID])
        self.drop(HOME)

    def _post(self, sender, to, message):
        self.mail[sender].append((to, message))

    def drop(self, number):
        self[number].directory.forget("user")

    def deliver(self, *senders):
        for sender in senders:
            self[sender].flush()
            for to, message in self.mail.pop(sender, ()):
                HANDLERS[type(message)](self[to], sender, message)

    def kill_giver(self):
        self.dead.add(GIVER)
        for number in (HOME, RECEIVER):
            self[number].node_died(GIVER)

    @property
    def is_freed(self):
        return ID not in self[HOME].directory.entries


@pytest.fixture
def nodes():
    nodes = Nodes()
    nodes[GIVER].give(RECEIVER, [ID])
    return nodes


def test_a_receiver_may_be_done_before_the_home_hears_of_the_gift(nodes):
    nodes[RECEIVER].receive(GIVER, "user", [ID])
    nodes.drop(RECEIVER)
    nodes.deliver(RECEIVER, GIVER)
    assert not nodes.is_freed
    nodes.drop(GIVER)
    nodes.deliver(GIVER)
    assert nodes.is_freed


def test_a_gift_is_kept_when_its_giver_dies_before_telling_the_home(nodes):
    nodes[RECEIVER].receive(GIVER, "user", [ID])
    nodes.kill_giver()
    nodes.deliver(HOME, RECEIVER, HOME)
    assert not nodes.is_freed
    nodes.drop(RECEIVER)
    nodes.deliver(RECEIVER)
    assert nodes.is_freed


def test_a_gift_that_never_arrived_is_freed_when_its_giver_dies(nodes):
    nodes.deliver(GIVER)
    nodes.kill_giver()
    nodes.deliver(HOME, RECEIVER)
    assert nodes.is_freed


def test_a_fetch_searches_again_if_the_node_that_was_found_has_let_go(nodes):
    found, values = iter([GIVER, RECEIVER]), []
    nodes[RECEIVER]._search = lambda _, done: done({ID: next(found)})
    nodes[RECEIVER].receive(GIVER, "user", [ID])
    nodes[HOME].entrust(RECEIVER, ID)
    nodes.deliver(HOME)
    nodes.dead.add(HOME)
    nodes.drop(GIVER)
    nodes[RECEIVER].when_ready(ID, lambda _, value: values.append(value))
    nodes.deliver(RECEIVER, GIVER, RECEIVER, RECEIVER, RECEIVER)
    assert values == [b"value"]
