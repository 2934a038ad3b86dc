"""Callbacks and validation are counted, and memory that is known of but not counted rules out a `yes`."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

from benchmarks.on_the_card import quick_estimate
from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, estimate_memory
from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import uncovered, verdict_on
from tests.estimate.support import (
    DEPTH,
    ROW,
    WEIGHT,
    WORKSPACES,
    Averaging,
    Stack,
    Validated,
    near,
    peak,
    rows,
    with_hook,
)

MODEL = DEPTH * WEIGHT


def answer(module, devices=1, **more):
    """On a card with room to spare."""
    settings = checked_settings(checked_card("H100", None), "32-true", "auto", devices, 1)
    run = DryRunner(module, rows(16), settings.card, **more).run_first(settings)
    return verdict_on(run, settings).fits, " ".join(uncovered(run))


def with_callbacks(*chosen):
    return type("Calling", (Stack,), {"configure_callbacks": lambda _: copy.deepcopy(list(chosen))})


@pytest.mark.slow
def test_the_modules_callbacks_and_the_callers_are_counted_and_left_as_they_were():
    given = Averaging()
    assert peak(with_callbacks(Averaging())) == peak(callbacks=given) == near(6 * MODEL + WORKSPACES)
    assert vars(given) == {}
    # As in a Trainer, the module's callback replaces one of the same class.
    assert peak(with_callbacks(Averaging()), callbacks=[given]) == near(6 * MODEL + WORKSPACES)


def test_a_callback_that_holds_the_module_holds_its_copy():
    class Holding(pl.Callback):
        def on_train_start(self, trainer, module):
            assert self.module is module

    (callback := Holding()).module = Stack()
    assert answer(callback.module, callbacks=[callback]) == ("yes", "")


def test_callbacks_that_save_stop_or_watch_change_nothing(tmp_path, capsys):
    heard = []

    class Interfering(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True
            trainer.save_checkpoint(tmp_path / "mine.ckpt")

        def on_train_end(self, *_):
            heard.append("an end")

        on_exception = on_fit_end = on_train_end

    bar = type("Bar", (callbacks.TQDMProgressBar,), {})()
    idle = [callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=1), callbacks.EarlyStopping("absent"), bar]
    verdict = quick_estimate(
        Stack, rows(2), gpu="H100", callbacks=[*idle, GPUStatsMonitor(), MemoryTracerCallback(), Interfering()]
    )
    assert (verdict.fits, verdict.peak_bytes) == ("yes", near(5 * MODEL + WORKSPACES))
    assert (heard, list(tmp_path.iterdir()), capsys.readouterr().out) == ([], [], "")


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "copies"), [({}, 3), ({"devices": 2}, 4), ({"accumulate_grad_batches": 4}, 3)])
def test_validation_is_counted_beside_the_optimizers_state(settings, copies):
    # The batch, a block's input, and the results of its two layers. Lightning has cleared the gradients.
    assert peak(Validated, val_batch=rows(65536), **settings) == near(copies * MODEL + 4 * 65536 * ROW + WORKSPACES)


def test_validation_under_fsdp_gathers_the_model():
    nbytes = peak(Validated, val_batch=rows(65536), strategy="fsdp", devices=8)
    assert nbytes == near((1 + 3 / 8) * MODEL + 4 * 65536 * ROW + WORKSPACES)


def test_without_a_batch_of_its_own_validation_gets_that_of_training():
    shapes = set()
    peak(lambda: Validated(lambda _, features: shapes.add((len(features), features.requires_grad))), rows(7))
    assert shapes == {(7, False)}


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_epoch_end"])
def test_what_an_epochs_end_leaves_behind_counts_in_the_next_step(hook):
    module = with_hook(hook, lambda module: torch.ones(WEIGHT // 4, device=module.device), Validated)
    assert peak(module) == near(5 * MODEL + WEIGHT + WORKSPACES)


class Failing(pl.Callback):
    def on_train_start(self, trainer, module):
        trainer.datamodule.train_dataloader()


def branching(_, features):
    if features.sum() > 10:
        features = features.repeat(1000, 1)
    return features.sum()


def skipping_faults(_, features):
    assert features.sum() < 100
    if features.isnan().any():
        return None
    return torch.distributions.Normal(features, features.exp()).rsample().sum()


def reducing(module, features):
    if module.trainer.world_size > 1:
        torch.distributed.all_reduce(features.detach())
    return features.sum()


def gathering(_, features):
    if torch.distributed.is_initialized():
        features = torch.cat(torch.distributed.nn.all_gather(features))
    return features.sum()


def tidying(module, features):
    if features.is_cuda:
        torch.cuda.empty_cache()
    loss = features.sum()  # It is the same where features.is_cuda.
    if module.global_step == 0:
        module.log("first", loss.item() if torch.is_tensor(loss) else loss)
    return loss


class Curriculum(Stack):
    def training_step(self, batch, index):
        return super().training_step(batch.repeat(100, 1) if index > 8 else batch, index)


class Unfreezing(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 3:
            module.requires_grad_(True)


class WarmingUp(Stack):
    @property
    def is_warm(self):
        return self.global_step >= 20

    def training_step(self, batch, index):
        return super().training_step(batch.repeat(100, 1) if self.is_warm else batch, index)


def regularising(module, x):
    return x.exp().sum() if module.global_step > 0 and module.global_step % 16 == 0 else x.sum()


def renaming(module, x):
    epoch = module.current_epoch
    return x.exp().sum() if epoch >= 3 else x.sum()


def hoarding():
    module = Stack(lambda module, features: module.kept.append(features.detach()) or features.sum())
    module.kept = []
    return module


def recurrent():
    module = Stack(lambda module, features: module.rnn(features[:, :8])[0].sum())
    module.rnn = nn.RNN(8, 8)
    return module


def never_ending(_, features):
    while True:
        features = features.exp()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "more", "reason"),
    [
        (hoarding, {}, "Memory grows by 128 KiB a step"),
        (lambda: Validated(lambda module, x: module.kept.append(x)), {}, "Validation keeps 128 KiB of each batch"),
        (lambda: Validated(lambda _, x: x[x > 0]), {}, "Validation and the end of an epoch are not fully counted"),
        (lambda: Validated(lambda _, x: x[:, : int(x.argmax())].exp()), {}, "Shapes depend on data"),
        (lambda: Validated(never_ending), {}, "cut short"),
        (with_hook("val_dataloader", list, Validated), {}, "Pass one as val_batch"),
        (with_hook("on_train_epoch_end", lambda _: open("samples.txt", "w").close()), {}, "leaves your files alone"),
        (with_callbacks(Failing()), {}, "The callbacks are not counted"),
        (Stack, {"callbacks": [callbacks.StochasticWeightAveraging(0.1, 10)]}, "a second model on the card"),
        (lambda: Stack(branching), {}, "only one branch was followed"),
        (lambda: Stack(lambda _, x: x.exp().sum() if x.sum().item() > 10 else x.sum()), {}, "only one branch"),
        (lambda: Stack(lambda _, x: x.exp().sum() if x.is_cuda else x.sum()), {}, "whether it is on a card"),
        (lambda: Stack(lambda m, x: x.exp().sum() if m.device.type == "cuda" else x.sum()), {}, "it is on a card"),
        (lambda: Stack(lambda m, x: x.exp().sum() if m.global_step >= 500 else x.sum()), {}, "a later step or epoch"),
        (lambda: Stack(lambda m, x: x.sum() if m.current_epoch < 5 else x.exp().sum()), {}, "a later step or epoch"),
        (lambda: Stack(lambda m, x: x.sum() if (m.global_step + 1) % 16 else x.exp().sum()), {}, "a later step"),
        (Curriculum, {}, "a later step or epoch"),
        (Stack, {"callbacks": [Unfreezing()]}, "a later step or epoch"),
        (WarmingUp, {}, "a later step or epoch"),
        (lambda: Stack(regularising), {}, "a later step or epoch"),
        (lambda: Stack(renaming), {}, "a later step or epoch"),
        (lambda: Stack(gathering), {"devices": 2}, "gathers through torch.distributed"),
        (lambda: Stack(reducing), {"devices": 2}, "calls torch.distributed"),
        (lambda: torch.compile(Stack(), backend="eager"), {}, "torch.compile is not modelled"),
    ],
)
def test_memory_that_is_not_counted_makes_it_borderline(module, more, reason):
    fits, reasons = answer(module, **more)
    assert (fits, reason in reasons) == ("borderline", True), reasons


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "more"),
    [
        (lambda: Validated(lambda module, x: module.kept.append(x.sum())), {}),
        (with_hook("val_dataloader", list, Validated), {"val_batch": rows(2)}),
        (lambda: Stack(skipping_faults), {}),
        (lambda: Stack(reducing), {}),
        (lambda: Stack(gathering), {}),
        (lambda: Stack(tidying), {}),
        (lambda: Stack(lambda m, x: x.exp().sum() if m.global_step % 100 == 0 else x.sum()), {}),
        (lambda: Stack(lambda m, x: x.sum() * min(1, m.global_step / 500)), {}),
    ],
)
def test_near_misses_get_a_yes(module, more):
    assert answer(module, **more) == ("yes", "")


@pytest.mark.parametrize(("has_cudnn", "fits"), [(True, "borderline"), (False, "yes")])
def test_recurrent_layers_are_covered_only_without_cudnn(monkeypatch, has_cudnn, fits):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    assert answer(recurrent)[0] == fits


@pytest.mark.parametrize(
    ("setting", "fits"), [("roundup_power2_divisions:1", "borderline"), ("expandable_segments:True", "yes")]
)
def test_allocator_settings(monkeypatch, setting, fits):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    assert answer(Stack)[0] == fits


@pytest.mark.slow
def test_no_part_of_the_answer_says_yes_and_the_reason_comes_first():
    result = estimate_memory(hoarding, rows(16), memory_gib=1.5, precision="bf16-true")
    assert {result.fits, *(row.fits for row in result.alternatives if row.batch_size == 16)} == {"borderline"}
    assert (result.max_batch_size, result.uncovered) == (None, result.limits[:1])
    assert "What is counted would fit up to a batch of" in result.limits[-1]
    assert str(result).splitlines()[2].startswith("Not counted: Memory grows by")
