"""Estimates against the allocator's own figures. benchmarks/estimate_*.py have the long versions."""

import gc

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks import estimate_accuracy, estimate_plain, estimate_sweep
from benchmarks.architectures import PLAIN, Task
from benchmarks.estimate_accuracy import TOLERANCE, Case
from benchmarks.on_the_card import measured_peak, precision_without_overflow, quick_estimate
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.fit import CUDA_CONTEXT_MIB
from tests.estimate.support import WIDTH, Averaging, Linear, Stack, Validated, rows
from tests.support import Repeat, in_new_process, make_trainer


def with_a_frozen_heap(function):
    gc.freeze()  # Each measured run starts with a collection, which would otherwise walk all that has been imported.
    return function()


@pytest.mark.simulator
@pytest.mark.parametrize(
    "cases",
    [
        [
            Case(name, precision, PLAIN[name].batch_size)
            for name, precision in zip(PLAIN, 2 * estimate_accuracy.PRECISIONS, strict=False)
        ],
        [Case("encoder", "bf16-mixed", 4, "ddp", 2), Case("encoder", "32-true", 4, "fsdp", 2, "blocks")],
    ],
    ids=["one card", "two cards"],
)
def test_estimates_made_without_a_card_match_the_allocator(cases):
    pairs, _ = in_new_process(estimate_accuracy.compare, cases, "H100", SIMGPU_COUNT=2)
    assert [estimate for estimate, _ in pairs] == pytest.approx(
        [truth for _, truth in pairs], rel=TOLERANCE[cases[0].strategy]
    )


@pytest.mark.simulator
def test_plain_models_match_a_plain_loop_and_hugging_face_models_their_trainer():
    names = ["mlp", "packed lstm", "graph", "lora, checkpointed", "bert"]
    pairs, _ = in_new_process(estimate_plain.compare, names)
    assert [pairs[name][0] for name in names] == pytest.approx([pairs[name][1] for name in names], rel=0.01)


#: Each of these takes memory, as large as its input, that its result does not show.
LOSSES = {
    "mse": lambda x: functional.mse_loss(x, -x.detach()),
    "smooth l1": lambda x: functional.smooth_l1_loss(x, -x.detach()),
    "probabilities": lambda x: functional.binary_cross_entropy(x.sigmoid(), -x.detach()),
    "logits": lambda x: functional.binary_cross_entropy_with_logits(x, -x.detach()),
    "unreduced logits": lambda x: functional.binary_cross_entropy_with_logits(x, -x.detach(), reduction="none").sum(),
    "spread": lambda x: x.std(0).sum(),
}


def estimated_and_measured_losses():
    def build(loss):
        return Task(Linear(WIDTH, WIDTH, bias=False), lambda layer, batch: loss(layer(batch)), torch.optim.Adam)

    estimated = {name: quick_estimate(build(loss), rows(8192)).peak_bytes for name, loss in LOSSES.items()}
    return estimated, {name: measured_peak(build(loss), rows(8192), steps=3) for name, loss in LOSSES.items()}


@pytest.mark.simulator
def test_losses_take_what_their_kernels_take():
    (estimated, measured), _ = in_new_process(with_a_frozen_heap, estimated_and_measured_losses)
    assert estimated == pytest.approx(measured, rel=0.01)


class OwnAverage(Stack):
    def configure_callbacks(self):
        return pl.callbacks.WeightAveraging() if hasattr(pl.callbacks, "WeightAveraging") else Averaging()


class Masked(Task):
    def __init__(self, *masks):
        layer = nn.TransformerEncoderLayer(64, 8, 64, batch_first=True)
        super().__init__(layer, self.attend, torch.optim.SGD)
        self.masks = masks

    def attend(self, layer, batch):
        shapes = {"src_mask": (2048, 2048), "src_key_padding_mask": (4, 2048)}
        return layer(batch, **{name: batch.new_zeros(shapes[name]) for name in self.masks}).sum()

    def validation_step(self, batch, batch_idx):
        self.training_step(batch, batch_idx)


def callbacks_and_validation():
    cases = [(OwnAverage, {}), (Stack, {"callbacks": [Averaging()]}), (Validated, {"val_batch": rows(65536)})]
    peaks = [
        (quick_estimate(build, rows(2), **more).peak_bytes, measured_peak(build(), rows(2), steps=3, **more))
        for build, more in cases
    ]
    batch, spare = torch.empty(4, 2048, 64), []
    for masks in (["src_mask"], ["src_key_padding_mask"], ["src_mask", "src_key_padding_mask"]):
        most = quick_estimate(Masked(*masks), batch).needed_bytes[1] - CUDA_CONTEXT_MIB * MIB
        spare.append(most / measured_peak(Masked(*masks), batch, steps=1, val_batch=batch))
    return peaks, spare


@pytest.mark.simulator
def test_callbacks_and_validation_take_what_they_take_on_the_card():
    (peaks, spare), _ = in_new_process(with_a_frozen_heap, callbacks_and_validation)
    assert [estimate for estimate, _ in peaks] == pytest.approx([truth for _, truth in peaks], rel=0.01)
    assert min(spare) >= 1, spare


@pytest.mark.parametrize("is_mended", [False, True])
def test_the_measured_runs_take_every_optimizer_step_in_fp16(tmp_path, is_mended):
    """The CPU computes the real values that the simulator lacks."""
    architecture, steps = PLAIN["mlp"], []
    module = Task(nn.Linear(1024, 100), architecture.loss, torch.optim.AdamW)
    module.make_optimizer = lambda weights: counted(torch.optim.AdamW(weights))

    def counted(optimizer):
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        return optimizer

    usual = {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}
    precision = precision_without_overflow("16-mixed", "cpu") if is_mended else usual
    batch = torch.full((4, 1024), 8.0), torch.zeros(4, dtype=torch.long)
    make_trainer(tmp_path, [], accelerator="cpu", **precision).fit(module, Repeat(batch, 3))
    assert len(steps) == (3 if is_mended else 0)


def faults_in_two_cases():
    # The search makes some ten dry runs, whose time grows with the depth, so each model keeps one of its three layers.
    del estimate_sweep.built("encoder").network[1].layers[1:], estimate_sweep.built("attention").network[1][1:]
    cases = [("encoder", 6, "bf16-mixed", 1, 0.95), ("attention", 8, "32-true", 2, 1.2)]
    return [estimate_sweep.faults_in(*case)[1] for case in cases]


@pytest.mark.cuda
def test_the_largest_batch_runs_and_a_quarter_more_does_not():
    assert in_new_process(with_a_frozen_heap, faults_in_two_cases)[0] == [[], []]


def estimate_a_module_that_is_on_the_card():
    module, batch = Stack().cuda(), rows(2).cuda()
    before = torch.cuda.max_memory_allocated()
    return (
        quick_estimate(module, batch).peak_bytes,
        quick_estimate(Stack, rows(2)).peak_bytes,
        torch.cuda.max_memory_allocated() - before,
    )


@pytest.mark.cuda
def test_the_card_that_is_present_is_the_default_and_is_not_used():
    (on_card, on_host, taken), _ = in_new_process(with_a_frozen_heap, estimate_a_module_that_is_on_the_card)
    assert (on_card, taken) == (on_host, 0)
