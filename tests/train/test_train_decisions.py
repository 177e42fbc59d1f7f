"""Ranks, devices, files, settings and data loaders, with no processes."""

import collections
import pickle
import random

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler

from skate import train
from skate.train import RunConfig, ScalingConfig
from skate.train.data_parallel_trainer import DataParallelTrainer
from skate.train.ranks import Host, assign_ranks, divide_files
from skate.train.torch import TorchConfig, TorchTrainer, loaders
from skate.train.torch.config import choose_backend


@pytest.mark.parametrize("seed", range(20))
def test_a_nodes_ranks_are_consecutive_and_follow_its_gpus(seed):
    choose = random.Random(seed)
    hosts = choose.sample([Host(node, (str(gpu),)) for node in "abc" for gpu in range(12)], 20)
    assigned = assign_ranks(hosts, share_gpus=True)
    assert all(rank.host == hosts[index] for index, rank in assigned.items())
    ranks = list(assigned.values())
    assert [rank.world_rank for rank in ranks] == list(range(20))
    assert ranks == sorted(ranks, key=lambda rank: (rank.node_rank, int(rank.host.gpus[0])))
    for rank in ranks:
        neighbours = [other for other in ranks if other.host.node_id == rank.host.node_id]
        assert (rank.local_rank, rank.local_world_size) == (neighbours.index(rank), len(neighbours))
        assert rank.cuda_indices == [rank.local_rank]
        assert rank.visible_gpus[rank.local_rank] == rank.host.gpus[0]


def test_the_backend_is_one_that_allows_the_placement():
    shared, apart = [Host("a", ("0",))] * 2, [Host("a", ("0",)), Host("b", ("0",))]
    assert choose_backend(None, [Host("a", ())] * 2) == "gloo"
    assert choose_backend(None, shared) == "gloo"
    assert choose_backend(None, apart) == "nccl"
    assert choose_backend("gloo", apart) == "gloo"
    for asked in ("nccl", "cpu:gloo,cuda:nccl"):
        with pytest.raises(ValueError, match="two workers on one GPU"):
            choose_backend(asked, shared)


def test_each_file_has_one_writer():
    assert divide_files([["a", "b"], None, ["b", "c"], ["a"]]) == [["a", "b"], None, ["c"], None]
    assert divide_files([None, [], []]) == [None, [], None]


def test_a_worker_takes_a_cpu_or_a_gpu():
    assert ScalingConfig().bundle == {"CPU": 1}
    assert ScalingConfig(use_gpu=True).bundle == {"GPU": 1}
    scaling = ScalingConfig(3, True, {"CPU": 2})
    assert scaling.total_resources == {"CPU": 6, "GPU": 3}


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: ScalingConfig(0), ValueError, "num_workers is 0"),
        (lambda: ScalingConfig((1, 4)), NotImplementedError, "elastic"),
        (lambda: ScalingConfig(resources_per_worker={"GPU": 1}), ValueError, "use_gpu is False"),
        (lambda: ScalingConfig(1, True, {"GPU": 0}), ValueError, "use_gpu is True"),
        (lambda: ScalingConfig(resources_per_worker={"cpu": 1}), ValueError, "write 'CPU'"),
        (lambda: ScalingConfig(resources_per_worker={"CPU": 0}), ValueError, "positive amount"),
        (lambda: ScalingConfig(2, label_selector=[{}]), ValueError, "1 entries for 2"),
        (lambda: RunConfig(name="../up"), ValueError, "inside storage_path"),
        (lambda: RunConfig(callbacks=[print]), ValueError, "UserCallback"),
        (lambda: TorchConfig(init_method="file"), ValueError, "init_method"),
        (lambda: TorchTrainer(lambda a, b: 0), ValueError, "its config, or nothing"),
        (lambda: TorchTrainer(lambda: 0, datasets={"a": []}), NotImplementedError, "datasets"),
        (lambda: TorchTrainer(lambda: 0, scaling_config={"a": 1}), ValueError, "ScalingConfig"),
        (lambda: DataParallelTrainer.can_restore("x"), DeprecationWarning, "same storage_path"),
        (lambda: train.report({}), RuntimeError, "only in the loop"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(make, error, words):
    with pytest.raises(error, match=words):
        make()


def test_errors_survive_pickling():
    for error in (
        train.WorkerGroupError("x", {1: KeyError()}),
        train.ControllerError(OSError("y")),
    ):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), list(vars(copy))) == (
            type(error),
            str(error),
            [*vars(error)],
        )


def samples(loader):
    return [int(sample) for batch in loader for sample in batch]


def test_loaders_are_split_evenly_and_keep_their_settings():
    loader = DataLoader(range(10), batch_size=2, num_workers=1, persistent_workers=True)
    assert loaders.split(loader, 2, 0).persistent_workers
    loader = DataLoader(range(10), batch_size=2, drop_last=True)
    assert [samples(loaders.split(loader, 2, r)) for r in (0, 1)] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert samples(loader) == list(range(10))
    assert list(loaders.split(DataLoader(range(3), batch_size=None), 2, 1)) == [1, 0]
    with pytest.raises(ValueError, match="add_dist_sampler=False"):
        loaders.split(DataLoader(range(4), batch_sampler=BatchSampler(range(4), 2, False)), 2, 0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"shuffle": True}, range(100)), ({"sampler": SubsetRandomSampler(range(40))}, range(40))],
)
def test_shuffled_shares_cover_what_the_sampler_chose_and_no_more(settings, expected):
    shares = [loaders.split(DataLoader(range(100), 5, **settings), 4, rank) for rank in range(4)]
    epochs = []
    for epoch in range(2):
        for share in shares:
            share.sampler.set_epoch(epoch)
        epochs.append([sample for share in shares for sample in samples(share)])
        assert sorted(epochs[-1]) == list(expected)
    assert epochs[0] != epochs[1]


def test_batches_of_any_shape_are_moved_to_the_device():
    Pair = collections.namedtuple("Pair", "x name")
    data = [{"pair": Pair(torch.ones(2), "a"), "more": [torch.ones(1)]}] * 4
    loader = loaders.on_device(DataLoader(data, batch_size=2), torch.device("meta"), True)
    assert isinstance(loader, DataLoader)
    assert len(loader) == len(batches := list(loader)) == 2
    assert batches[0]["pair"].x.is_meta
    assert batches[0]["more"][0].is_meta
    assert list(batches[0]["pair"].name) == ["a", "a"]


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    loader = DataLoader([torch.ones(2), torch.ones(1)], 2, collate_fn=pack_sequence)
    [packed] = loaders.on_device(loader, torch.device("meta"), True)
    assert packed.data.is_meta
    assert packed.batch_sizes.tolist() == [2, 1]
