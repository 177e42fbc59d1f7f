"""Loops and helpers that the tests of training share."""

import os
import signal
import tempfile
from pathlib import Path

from skate import train
from skate.train.data_parallel_trainer import DataParallelTrainer


def fit(loop, folder, workers=2, trainer=DataParallelTrainer, config=None, scaling=None, **run):
    run_config = train.RunConfig(**{"name": "run", "storage_path": folder, **run})
    scaling_config = train.ScalingConfig(workers, **scaling or {})
    return trainer(
        loop, train_loop_config=config, scaling_config=scaling_config, run_config=run_config
    ).fit()


def rank():
    return train.get_context().get_world_rank()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def report_files(metrics, files, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(str(text))
        train.report(metrics, train.Checkpoint.from_directory(folder), **options)


def files_of(checkpoint):
    with checkpoint.as_directory() as folder:
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {str(path.relative_to(folder)): path.read_text() for path in paths}


def next_step():
    checkpoint = train.get_checkpoint()
    return int(files_of(checkpoint)["step"]) + 1 if checkpoint else 0


def own_gpu():
    """The device that `get_device` means, by the name that the node knows it under."""
    [index] = train.get_context().rank.cuda_indices
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index]
