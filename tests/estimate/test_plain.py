"""`estimate_memory` on models that are not LightningModules, against closed forms."""

import collections
import functools
import json
import pickle
import sys
import types
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from lightning_gpustats import estimate_memory
from lightning_gpustats._cli.main import main
from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import verdict_on
from tests.estimate.support import DEPTH, ROW, WEIGHT, WORKSPACES, Averaging, Block, near, peak, rows

MODEL = DEPTH * WEIGHT
BATCH = 65536
LIGHTNINGS_WORDS = ("Trainer", "accumulate_grad_batches", "precision=", "callbacks", "self.all_gather", "Strategy")


class Plain(nn.Module):
    """`pack(loss)` makes the output."""

    def __init__(self, pack=lambda loss: loss):
        super().__init__()
        self.layers, self.pack = nn.Sequential(*(Block() for _ in range(DEPTH))), pack

    def forward(self, features, scale=1.0):
        return self.pack(self.layers(features).sum() * scale)


class TakesPair(Plain):
    def forward(self, pair):
        return super().forward(*pair)


class TakesBatch(Plain):
    def forward(self, batch, reduction="sum"):
        return super().forward(batch["features"] if isinstance(batch, dict) else batch[0])


def peak_with(optimizer, module=Plain):
    settings = checked_settings(checked_card("H100", None), "32-true", "auto", 1, 1)
    runner = DryRunner(module, rows(2), settings.card, optimizer=optimizer)
    return verdict_on(runner.run_first(settings), settings).peak_bytes


@pytest.mark.parametrize(
    ("module", "batch"),
    [
        (Plain, rows(2)),
        (Plain, (rows(2), torch.tensor(2.0))),
        (Plain, [rows(2)]),
        (Plain, {"scale": 2.0, "features": rows(2)}),
        (Plain, collections.UserDict(features=rows(2))),
        (TakesPair, (rows(2), 2.0)),
        (TakesBatch, (rows(2), rows(2))),
        (TakesBatch, {"features": rows(2)}),
        (lambda: Plain(lambda loss: (loss, None)), rows(2)),
        (lambda: Plain(lambda loss: {"logits": None, "loss": loss}), rows(2)),
        (lambda: Plain(lambda loss: types.SimpleNamespace(loss=loss)), rows(2)),
    ],
)
def test_each_form_of_batch_and_of_loss_trains_with_adamw(module, batch):
    # Weights, gradients, two moments, and foreach's square roots.
    assert peak(module, batch) == near(5 * MODEL + WORKSPACES)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (torch.optim.SGD, 2),
        (functools.partial(torch.optim.SGD, momentum=0.9), 3),
        (lambda parameters: torch.optim.AdamW([{"params": parameters[:1]}, {"params": parameters[1:]}], fused=True), 4),
    ],
)
def test_another_optimizer(optimizer, copies):
    assert peak_with(optimizer) == near(copies * MODEL + WORKSPACES)


def test_only_the_trainable_parameters_reach_the_optimizer():
    module, counts = Plain(), set()
    module.layers[1:].requires_grad_(False)
    nbytes = peak_with(lambda parameters: counts.add(len(parameters)) or torch.optim.AdamW(parameters), module)
    assert (counts, nbytes) == ({1}, near(MODEL + 4 * WEIGHT + WORKSPACES))


def test_the_gradients_are_gone_during_forward():
    module = Plain(lambda loss: loss + torch.empty(16 * MODEL // 4)[0])
    assert peak(module) == near((3 + 16) * MODEL + WORKSPACES)


def test_validation_runs_only_on_a_batch_of_its_own():
    modes = set()

    class Watched(Plain):
        def forward(self, features):
            modes.add((len(features), self.training, torch.is_grad_enabled()))
            return super().forward(features)

    peak(Watched().eval())
    assert modes == {(2, True, True)}
    # The batch, a block's input, and the results of its two layers.
    assert peak(Watched, val_batch=rows(BATCH)) == near(3 * MODEL + 4 * BATCH * ROW + WORKSPACES)
    assert modes == {(2, True, True), (BATCH, False, False)}


def test_fsdp_keeps_the_dtype_of_the_weights():
    nbytes = peak(Plain().bfloat16(), rows(2).bfloat16(), strategy="fsdp", devices=8)
    assert nbytes == near((3 + 3 / 8) * MODEL / 2 + WORKSPACES)


@pytest.mark.slow
def test_the_answer_has_the_models_own_names_and_none_of_lightnings():
    result = estimate_memory(Plain, rows(BATCH), memory_gib=4)
    assert {block.name for block in result.modules} >= {"layers.*", "layers.*.linear"}
    assert list(dict.fromkeys(row.change for row in result.alternatives)) == [
        'torch.autocast("cuda", torch.bfloat16)',
        "activation checkpointing of each Block",
        "gradient accumulation over 2 batches",
        "DDP",
        "FSDP that wraps each Block",
    ]
    sharded = estimate_memory(Plain, rows(2), memory_gib=0.5, strategy="fsdp", devices=2)
    assert [word for word in LIGHTNINGS_WORDS if word in f"{result}{sharded}"] == []
    assert {block.name.partition(".")[0] for block in sharded.modules} <= {"layers"}


def mixed():
    module = Plain()
    module.extra = nn.Linear(1, 1).bfloat16()
    return module


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"module": Block}, ValueError, r"Block gave no loss, but a tensor of shape \(2, 2048\)"),
        ({"module": lambda: Plain(lambda loss: {"total": loss})}, ValueError, "gave no loss, but only total"),
        ({"module": lambda: Plain(lambda loss: None)}, ValueError, "gave no loss, but a NoneType"),
        ({"module": lambda: Plain(torch.detach)}, ValueError, "depends on no parameter"),
        ({"module": lambda: Plain().requires_grad_(False)}, ValueError, "No parameter of the model requires"),
        ({"batch": {"features": rows(2), "label": 1}}, ValueError, r"(?s)'label'.*called as model\(\*\*batch\)"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, TypeError, "optimizer must be.*not a SGD"),
        ({"optimizer": list}, ValueError, "must return a torch.optim.Optimizer, not a list"),
        ({"callbacks": [Averaging()]}, ValueError, "only for a LightningModule"),
        ({"module": mixed, "strategy": "fsdp", "devices": 2}, ValueError, "FSDP needs one dtype"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        estimate_memory(**{"module": Plain, "batch": rows(2), "gpu": "H100", **arguments})


def test_an_optimizer_of_the_original_is_refused_and_leaves_its_gradients():
    module = Plain()
    weight = module.layers[0].linear.weight
    weight.grad = gradient = torch.ones_like(weight)
    with pytest.raises(ValueError, match="must use the parameters that it is given"):
        peak_with(lambda _: torch.optim.AdamW(module.parameters()), module)
    assert weight.grad is gradient


@pytest.mark.slow
def test_the_command_takes_a_plain_model_and_its_optimizer(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    Path("plain_job.py").write_text(
        "from tests.estimate.test_plain import Plain, rows, torch\n"
        "def build():\n"
        "    return Plain(), {'features': rows(2)}, {'optimizer': torch.optim.SGD}\n"
    )
    assert main(["estimate", "plain_job.py:build", "--memory-gib", "0.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["peak_bytes"] == near(2 * MODEL + WORKSPACES)


HIDDEN, LAYERS, HEADS = 64, 3, 4


def llama(**more):
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=128, intermediate_size=256, **sizes, **more)
    )


def encoded(size, length, **more):
    tokens = torch.ones(size, length, dtype=torch.long)
    return transformers.BatchEncoding({"input_ids": tokens, "labels": tokens.clone(), **more})


@pytest.mark.slow
def test_a_hugging_face_model_gets_the_names_of_training_arguments_and_is_left_as_it_was():
    model, batch = llama().eval(), encoded(64, 512)
    before = pickle.dumps((model.config.to_dict(), model.state_dict(), batch))
    result = estimate_memory(model, batch, memory_gib=1.2)
    assert pickle.dumps((model.config.to_dict(), model.state_dict(), batch)) == before
    assert (model.training, model.model.layers[0].gradient_checkpointing) == (False, False)
    assert (result.batch_size, result.uncovered) == (64, [])
    assert result.kinds["optimizer"] == pytest.approx(2 * 4 * model.num_parameters(), rel=0.01)
    assert "model.layers.*.mlp" in {block.name for block in result.modules}
    assert [word for word in LIGHTNINGS_WORDS if word in str(result)] == []

    peaks = {row.change: row.peak_bytes for row in result.alternatives}
    halved = "per_device_train_batch_size=32, gradient_accumulation_steps=2"
    assert list(peaks)[:3] == ["bf16=True", "gradient_checkpointing=True", halved]
    # Without checkpointing, each layer keeps four tensors as wide as its MLP. With it, one layer does at a time.
    assert peaks["gradient_checkpointing=True"] < result.peak_bytes - (LAYERS - 1) * 4 * 64 * 512 * 256 * 4

    model.gradient_checkpointing_enable({"use_reentrant": False})
    checkpointed = estimate_memory(model, batch, memory_gib=0.5)
    assert checkpointed.peak_bytes == near(peaks["gradient_checkpointing=True"])
    assert not any("checkpointing" in row.change for row in checkpointed.alternatives)


@pytest.mark.slow
def test_a_peft_model_keeps_state_only_for_its_adapters():
    def build():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=8, target_modules=["q_proj"], task_type="CAUSAL_LM"))

    result = estimate_memory(build, encoded(8, 512), memory_gib=0.5)
    assert result.kinds["optimizer"] == 2 * 4 * LAYERS * 2 * 8 * HIDDEN
    assert "gradient_checkpointing=True" in [row.change for row in result.alternatives]


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"return_dict": False}])
def test_a_hugging_face_model_without_labels_is_told_so(more):
    with pytest.raises(ValueError, match=r"LlamaForCausalLM gave no loss.*Put labels in the batch"):
        peak(llama, {"input_ids": torch.ones(2, 8, dtype=torch.long), **more})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_hugging_faces_checks_see_the_batchs_values(name):
    if name == "position_ids" and torch.__version__ < "2.6":
        pytest.skip("Transformers looks for packed sequences only from torch 2.6")
    size, length = 2, 2048
    positions = torch.arange(length).repeat(size, 1)
    whole, parted = (positions >= 0, positions < 100) if name == "attention_mask" else (positions, positions % 100)
    model = llama(use_cache=False)
    simple, masked = (peak(model, encoded(size, length, **{name: one.long()})) for one in (whole, parted))
    # With padding or packing, attention needs a mask, of which each layer keeps a copy in fp32.
    assert masked - simple >= LAYERS * size * length * length * 4 * 0.95
