import importlib.util
import os

import numpy as np
import psutil
import pytest
from support import get, require

import skate as ray
from skate.util import collective as col
from skate.util.collective.types import ReduceOp


@ray.remote
class Member:
    def run(self, function, *args):
        return function(*args)


def on_each(members, function):
    return get([member.run.remote(function, rank) for rank, member in enumerate(members)])


@pytest.fixture(scope="module")
def members(runtime):
    require(importlib.util.find_spec("torch"), "PyTorch")
    members = [Member.remote() for _ in range(3)]
    on_each(members, lambda rank: col.init_collective_group(3, rank, "gloo"))
    return members


def test_reductions_change_arrays_in_place(members):
    def work(rank):
        total, largest, product = (np.array([rank + 1.0, 1]) for _ in range(3))
        col.allreduce(total)
        col.allreduce(largest, op=ReduceOp.MAX)
        col.reduce(product, dst_rank=1, op=ReduceOp.PRODUCT)
        parts = [np.array([10 * place + rank]) for place in range(3)]
        col.reducescatter(parts[0], parts)
        return total.tolist(), largest.tolist(), product.tolist(), parts[0].item()

    assert on_each(members, work) == [
        ([6, 3], [3, 1], [1, 1], 3),
        ([6, 3], [3, 1], [6, 1], 33),
        ([6, 3], [3, 1], [3, 1], 63),
    ]


def test_tensors_and_strided_views_are_copied_between_ranks(members):
    def work(rank):
        import torch

        weights = torch.full((2, 2), float(rank), requires_grad=True)
        col.broadcast(weights[:, 0], src_rank=2)
        table = np.zeros((2, 3))
        col.allgather(list(table.T), ray.get(ray.put(np.full(2, float(rank)))))
        letter = torch.tensor([rank + 7])
        if rank == 0:
            col.send(letter, 2)
        elif rank == 2:
            col.recv(letter, 0)
        col.barrier()
        return weights[0].tolist(), table.tolist(), letter.item()

    table = [[0, 1, 2]] * 2
    assert on_each(members, work) == [([2, 0], table, 7), ([2, 1], table, 8), ([2, 2], table, 7)]


def test_groups_coexist_and_a_name_can_be_used_again(members):
    def work(_):
        value = np.array([os.getpid()])
        col.broadcast(value, group_name="pair")
        facts = col.get_rank("pair"), col.get_collective_group_size("pair"), col.get_rank()
        col.destroy_collective_group("pair")
        return *facts, value.item(), col.is_group_initialized("pair"), col.get_rank("pair")

    pids = on_each(members, lambda _: os.getpid())
    col.create_collective_group(members[:2], 2, [1, 0], "gloo", "pair")
    assert on_each(members[:2], work) == [(1 - n, 2, n, pids[1], False, -1) for n in (0, 1)]
    # This time by one of the members.
    get(members[1].run.remote(col.create_collective_group, members[1:], 2, [1, 0], "gloo", "pair"))
    assert on_each(members[1:], work) == [(2 - n, 2, n, pids[2], False, -1) for n in (1, 2)]


def test_ranks_listen_only_on_the_address_of_their_node(members):
    for pid in on_each(members, lambda _: os.getpid()):
        sockets = psutil.Process(pid).net_connections()
        assert {s.laddr.ip for s in sockets} == {ray.util.get_node_ip_address()}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: col.allreduce(ray.get(ray.put(np.ones(2)))), ValueError, "read-only"),
        (lambda: col.allreduce([1]), RuntimeError, "not a list"),
        (lambda: col.barrier("other"), RuntimeError, "not in the collective group 'other'"),
        (lambda: col.send(np.ones(1), 0), RuntimeError, "itself"),
        (lambda: col.broadcast(np.ones(1), 3), ValueError, "no rank 3"),
        (lambda: col.allgather([np.ones(1)], np.ones(1)), RuntimeError, "list of 3"),
        (lambda: col.allgather([np.ones(2)] * 3, np.ones(1)), RuntimeError, "one shape"),
        (lambda: col.init_collective_group(1, 0, "gloo"), RuntimeError, "already"),
        (lambda: col.init_collective_group(1, 0, "mpi", "x"), ValueError, "'mpi'"),
        (lambda: col.init_collective_group(2, 0, "gloo", "x", 50), TimeoutError, r"ranks \[1\]"),
        (lambda: col.create_collective_group([1, 2], 2, [0, 0]), RuntimeError, "each rank"),
    ],
)
def test_mistakes_are_named(members, mistake, error, message):
    with pytest.raises(error, match=message):
        get(members[0].run.remote(mistake))
