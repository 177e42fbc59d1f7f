"""One small regression, trained by one process and by several on the same batches."""

import tempfile

import torch
from torch.utils.data import DataLoader, TensorDataset

from skate import train
from skate.train.torch import prepare_data_loader, prepare_model

EPOCHS = 4
BATCH = 16


def problem():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    inputs = torch.randn(64, 5)
    return model, TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def loop(config):
    """`config["before_step"]` is where a test does its damage."""
    context, (bare, data), first = train.get_context(), problem(), 0
    model = prepare_model(bare)
    optimizer = optimizer_of(model)
    loader = prepare_data_loader(DataLoader(data, BATCH // context.get_world_size()))
    if checkpoint := train.get_checkpoint():
        state = load(checkpoint)
        bare.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["epoch"] + 1
    for epoch in range(first, EPOCHS):
        for index, batch in enumerate(loader):
            config.get("before_step", lambda *_: None)(context.get_world_rank(), epoch, index)
            loss = step(model, optimizer, batch)
        state = {"model": bare.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, f"{folder}/state.pt")
            metrics = {"loss": loss, "device": str(loss.device), "first": first}
            train.report(metrics, train.Checkpoint.from_directory(folder))


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(f"{folder}/state.pt", map_location="cpu")


def assert_weights_of_one_process(checkpoint):
    model, data = problem()
    optimizer = optimizer_of(model)
    for _ in range(EPOCHS):
        for batch in DataLoader(data, BATCH):
            step(model, optimizer, batch)
    torch.testing.assert_close(load(checkpoint)["model"], model.state_dict(), rtol=0, atol=1e-4)
