"""A small model and a plain loop for the tests of `monitor()`."""

import torch
from torch import nn

from lightning_gpustats import monitor
from tests.support import read_run_file

ROWS, WIDTH = 4, 16
#: Two layers, each with three matmuls of 2 x rows x width x width, but for the gradient of the input.
FLOPS = 5 * 2 * ROWS * WIDTH * WIDTH
PHASES = ("forward", "backward", "optimizer")


def network(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), *more)


def batches(count, device="cpu"):
    return list(torch.randn(count, ROWS, WIDTH, generator=torch.Generator().manual_seed(0)).to(device))


def loss_of(model, batch):
    return model(batch).float().square().mean()


def train_step(model, optimizer, batch):
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def train(folder, model, optimizer, data, step=train_step, **options):
    with monitor(model, optimizer, **{"log_dir": folder, "log_every_n_steps": 5, **options}) as run:
        for batch in data:
            with run.step(batch):
                step(model, optimizer, batch)


def curves(folder):
    """metrics.jsonl as {key: {step: value}}."""
    found = {}
    for row in read_run_file(folder, "metrics.jsonl"):
        for key, value in row["metrics"].items():
            found.setdefault(key, {})[row["step"]] = value
    return found


def windows(folder, stage="train"):
    """The step and the number of batches of each row."""
    rows = read_run_file(folder, "metrics.jsonl")
    return [(row["step"], row["batches"]) for row in rows if row["stage"] == stage and "batches" in row]


class Calls(nn.Module):
    """Passes its input on, calling one function in forward and another in backward."""

    def __init__(self, forward=lambda: None, backward=lambda: None):
        super().__init__()
        self.in_forward, self.in_backward = forward, backward

    def forward(self, x):
        self.in_forward()
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: self.in_backward())
        return x
