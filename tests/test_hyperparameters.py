"""What run.json records of a user's hyperparameters."""

import argparse
import dataclasses
import enum
import functools
import json
import math
from collections import UserDict
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import yaml

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._format.hyperparameters import HIDDEN, flattened
from tests.support import Task, loader, make_trainer, read_run_file


class Data(pl.LightningDataModule):
    def __init__(self, batch_size, is_logged):
        super().__init__()
        self.save_hyperparameters("batch_size", logger=is_logged)

    def train_dataloader(self):
        return loader(2)


@pytest.mark.parametrize("module_logs", [True, False])
@pytest.mark.parametrize("data_logs", [True, False])
def test_run_json_has_what_lightning_gives_its_logger(tmp_path, module_logs, data_logs):
    model = Task()
    model.save_hyperparameters({"lr": 0.1, "layers": [8, 4], "_class_path": "a.B"}, logger=module_logs)
    model.hparams.lr = 5
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(model, datamodule=Data(4, data_logs))

    file = tmp_path / "hparams.yaml"
    logged = yaml.safe_load(file.read_text()) if file.exists() else {}
    logged.pop("_class_path", None)  # Older releases of Lightning log it.
    assert read_run_file(tmp_path)["hyperparameters"] == logged
    assert len(logged) == 2 * module_logs + data_logs


class Untouchable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *_, **__):
        pytest.fail(f"{function} was called on a hyperparameter.")


def test_a_tensor_is_named_and_never_read_or_copied(tmp_path):
    model = Task()
    model.save_hyperparameters({"lr": 0.1})
    model._hparams_initial.update(weight=(weight := torch.ones(2).as_subclass(Untouchable)), weights=[weight])
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=False).fit(model, loader(2))

    recorded = read_run_file(next((tmp_path / "gpustats").iterdir()))["hyperparameters"]
    assert recorded == {"lr": 0.1, "weight": "<Untouchable>", "weights": ["<Untouchable>"]}


def test_groups_are_flattened_and_every_value_is_plain():
    class Missing(UserDict):
        def __getitem__(self, key):
            return {"known": 1}[key]

    given = {
        "args": argparse.Namespace(model={"depth": np.int64(3)}, on=np.bool_(True)),
        "config": dataclasses.make_dataclass("Config", ["dropout"])(np.float32(0.5)),
        "optimizer": functools.partial(torch.optim.Adam, lr=1e-3),
        "stages": [{"width": 8}],
        "hydra": Missing(unset="???", known=1),
        "others": (enum.Enum("Mode", "FAST").FAST, Path("a/b"), torch.bfloat16, math.inf, None, torch.nn.ReLU()),
        "vocabulary": list(range(1000)),
    }

    assert json.loads(json.dumps(flattened(given), allow_nan=False)) == {
        "args.model.depth": 3,
        "args.on": True,
        "config.dropout": 0.5,
        "optimizer.func": "Adam",
        "optimizer.lr": 1e-3,
        "stages.0.width": 8,
        "hydra.known": 1,
        "others": ["FAST", "a/b", "torch.bfloat16", "inf", None, "<ReLU>"],
        "vocabulary": "<1000 items>",
    }


def test_the_size_is_bounded_and_shallow_names_survive():
    cycle = {}
    cycle.update(dict.fromkeys(range(200), cycle), text="a b" * 10**5)
    flat = flattened({"cycle": cycle, "a": "x " * 500 + "a", "b": "x " * 500 + "b", "lr": 0.1})

    assert flat["lr"] == 0.1
    assert flat["a"] != flat["b"]
    assert len(json.dumps(flat)) < 2000


@pytest.mark.parametrize(
    "given",
    [
        {"hf_token": "hunter2"},
        {"wandbApiKey": "hunter2"},
        {"AWS_SECRET_ACCESS_KEY": "hunter2"},
        {"db": {"password": 20242}},
        {"credentials": {"user": "hunter2"}},
        {"headers": {"Authorization": "hunter2"}},
        {"storage": "postgresql://me:hunter2@db/optuna"},
        {"data": "https://example.com/set.tar?X-Amz-Signature=hunter2"},
        {"hub": "hf_hunter2" + "x" * 20},
        {"login": "20242" + "a" * 35},
        {"argv": ["--token", "hunter2"]},
        {"api_keys": ["hunter2"]},
        {"wandb_api": "local-hunter2"},
        {"comet_key": "hunter2"},
    ],
    ids=lambda given: next(iter(given)),
)
def test_what_looks_like_a_credential_is_hidden(given):
    text = json.dumps(flattened(given))

    assert HIDDEN in text
    assert "hunter2" not in text
    assert "20242" not in text


def test_ordinary_settings_with_similar_names_are_kept():
    given = {"max_tokens": 512, "tokenizer": "gpt2", "pad_token": "<pad>", "pad_token_id": 0, "author": "me"}
    given |= {"token_mixer": "pooling", "image_key": "rgb", "monitor_key": "val/loss", "forward_pass": "fused"}
    given |= {"use_auth_token": True, "key_dim": 64, "data": "s3://bucket/2024/train", "task": "sk-learn"}

    assert flattened(given) == given
