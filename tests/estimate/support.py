"""A model whose memory has a closed form."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from benchmarks.on_the_card import quick_estimate
from lightning_gpustats._format.units import MIB

WIDTH, DEPTH = 2048, 4
#: Of one layer's weight, and of one sample's features, in fp32.
WEIGHT, ROW = WIDTH * WIDTH * 4, WIDTH * 4
#: On an H100 cuBLAS keeps 32 MiB for forward's thread, and as much for backward's.
WORKSPACES = 64 * MIB


class Linear(nn.Linear):
    def reset_parameters(self):
        """Random values would take longer than most estimates here."""
        nn.init.constant_(self.weight, 1 / WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gelu = Linear(WIDTH, WIDTH, bias=False), nn.GELU()

    def forward(self, features):
        return self.gelu(self.linear(features))


class Stack(pl.LightningModule):
    """`finish(module, features)` turns the last features into a loss."""

    def __init__(self, finish=None, optimizer=torch.optim.Adam):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.finish, self.make_optimizer = finish, optimizer

    def training_step(self, batch, batch_idx):
        features = self.layers(batch)
        return self.finish(self, features) if self.finish else features.sum()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Validated(Stack):
    """`check(module, features)` gets the last features of each batch of validation."""

    def __init__(self, check=None):
        super().__init__()
        self.check, self.kept = check, []

    def validation_step(self, batch, batch_idx):
        features = self.layers(batch)
        self.log("spread", features.sum())
        if self.check:
            self.check(self, features)


class Averaging(pl.Callback):
    """Keeps a second copy of the weights on the card."""

    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.state_dict())


def with_hook(name, function, base=Stack):
    """A Stack that keeps what `function` returns from that hook."""
    return type("Hooked", (base,), {name: lambda self, *_, **__: setattr(self, "kept", [function(self)])})


def rows(count):
    return torch.empty(count, WIDTH)


def peak(module=Stack, batch=None, **settings):
    return quick_estimate(module, rows(2) if batch is None else batch, **{"gpu": "H100", **settings}).peak_bytes


def near(nbytes):
    return pytest.approx(nbytes, rel=0.005)
