"""Whatever breaks into a run of like batches, the figures must hold. A scripted clock makes them exact."""

import random
import sys
import types
from collections import Counter
from dataclasses import dataclass, field

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning_utilities.core.imports import RequirementCache

from lightning_gpustats._core import timeline as clock
from lightning_gpustats._flops.callback import FitProbe
from lightning_gpustats._flops.counting import TrainableWatch
from tests.every_callback.kit import monitors
from tests.flops.models import mlp_flops
from tests.support import Repeat, Task, make_trainer, read_csv, read_run_file

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")

THREE = ["GPUStatsMonitor", "MFUMonitor", "MemoryTracerCallback"]
FLOPS = mlp_flops(4, 8, 16, 4)
STEP_S, LOADING_S = 2**-5, 2**-7  # Sums of these are exact.
BATCHES = 150


class Time:
    now = 0.0


@pytest.fixture(autouse=True)
def _scripted_clock(monkeypatch):
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: Time.now))


@dataclass
class Script:
    """What happens at which training batch. It is also the loader."""

    events: dict = field(default_factory=dict)

    def __len__(self):
        return BATCHES

    def __iter__(self):
        for index in range(BATCHES):
            Time.now += LOADING_S
            yield None if self.events.get(index) == "no batch" else torch.ones(self.rows(index), 8)

    def rows(self, index):
        return 6 if self.events.get(index) == "larger batch" else 4


class Scripted(Task):
    def __init__(self, script, optimizer=torch.optim.SGD):
        super().__init__(optimizer=optimizer)
        self.events = script.events

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.events.get(batch_idx) == "end epoch" else None

    def training_step(self, batch, batch_idx):
        Time.now += STEP_S
        event, loss = self.events.get(batch_idx), self.loss(batch)
        if event == "stop":
            self.trainer.should_stop = True
        elif event == "fail":
            raise KeyError
        elif event == "accumulate":
            self.trainer.accumulate_grad_batches = 3 - self.trainer.accumulate_grad_batches
        elif event == "log more often":
            self.trainer.log_every_n_steps = 20
        elif event == "slow forward":
            Time.now += STEP_S
        elif event == "compile":
            Time.now += 100
            torch.compiler.reset()
            torch.compile(lambda x: x + 1, backend="eager")(batch)
        elif event == "save in step":
            self.trainer.save_checkpoint("in-step.ckpt")
        return None if event == "no loss" else loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.events.get(batch_idx) == "freeze":
            self.network[2].weight.requires_grad_(not self.network[2].weight.requires_grad)
        elif self.events.get(batch_idx) == "save":
            self.trainer.save_checkpoint("between.ckpt")

    def validation_step(self, batch, batch_idx):
        Time.now += 1

    def state_dict(self, *arguments, **options):
        Time.now += 100
        return super().state_dict(*arguments, **options)


def run(folder, script, names=THREE, others=(), task=None, **options):
    trainer = make_trainer(folder, [*monitors(names), *others], **{"log_every_n_steps": 50, **options})
    validation = Repeat(torch.ones(4, 8), 2) if "val_check_interval" in options else None
    try:
        trainer.fit(task or Scripted(script), script, validation)
    except KeyError:
        assert "fail" in script.events.values()
    finally:
        torch.compiler.reset()
    return read_csv(folder)


def assert_usual_times(curves):
    assert set(curves["batch_time/intra_step_ms"].values()) == {1e3 * STEP_S}
    assert set(curves["batch_time/inter_step_ms"].values()) == {1e3 * LOADING_S}
    assert set(curves["throughput/train_batches_per_s"].values()) == {1 / (STEP_S + LOADING_S)}


def test_every_batch_of_a_plain_run_is_accounted_for(tmp_path):
    curves = run(tmp_path, Script())
    assert_usual_times(curves)
    assert curves["flops/per_batch"] == dict.fromkeys([49, 99, 149], FLOPS)
    assert [(row["batches"], row["samples"]) for row in read_run_file(tmp_path, "metrics.jsonl")] == 3 * [(50, 200)]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["compile", "save", "save in step"])
def test_slow_work_in_one_batch_is_left_out(tmp_path, event):
    curves = run(tmp_path, Script({60: event}))
    assert_usual_times(curves)
    assert set(curves["flops/per_batch"].values()) == {FLOPS}


def test_validation_and_checkpoints_that_call_no_hook_are_left_out(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=61, save_weights_only=True)
    assert_usual_times(run(tmp_path, Script(), others=[saver], enable_checkpointing=True, val_check_interval=81))


@pytest.mark.parametrize(
    ("event", "window_flops"),
    [
        ("larger batch", 50.5 * FLOPS),
        # With no count of its own, forward alone is taken for a third.
        ("no loss", (49 + 1 / 3) * FLOPS),
        ("freeze", 50 * FLOPS - 39 * 2 * 4 * 16 * 4),
    ],
)
def test_other_work_in_one_batch_changes_the_flops(tmp_path, event, window_flops):
    curves = run(tmp_path, Script({60: event}))
    assert curves["flops/per_batch"][99] == pytest.approx(window_flops / 50)


@pytest.mark.parametrize(("event", "last_step"), [("stop", 60), ("fail", 59), ("end epoch", 59)])
def test_a_run_that_ends_early_logs_its_last_window(tmp_path, event, last_step):
    assert_usual_times(run(tmp_path, Script({60: event})))
    rows = read_run_file(tmp_path, "metrics.jsonl")
    assert [(row["step"], row["batches"]) for row in rows] == [(49, 50), (last_step, last_step - 49)]


class TwiceLater(torch.optim.SGD):
    """From its 61st step on it runs the closure twice, as sharpness-aware optimizers do."""

    steps = 0

    def step(self, closure):
        self.steps += 1
        if self.steps > 60:
            closure()
        return super().step(closure)


class StepsTwiceLater(Scripted):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if batch_idx >= 60:
            optimizer_closure()
        optimizer.step(optimizer_closure)


class ManualTwiceLater(Scripted):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(1 + (batch_idx >= 60)):
            self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


@pytest.mark.parametrize("make_task", [lambda script: Scripted(script, TwiceLater), StepsTwiceLater, ManualTwiceLater])
def test_a_second_backward_pass_that_begins_late_is_noticed(tmp_path, make_task):
    curves = run(tmp_path, Script(), task=make_task(Script()))
    assert list(curves["flops/per_batch"].values()) == pytest.approx([FLOPS, 1.8 * FLOPS, 2 * FLOPS])


class TakesTheLoss(pl.Callback):
    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        outputs.pop("loss")


class AuxiliaryBackward(Scripted):
    def training_step(self, batch, batch_idx):
        self.trainer.strategy.backward(self.loss(batch), None)
        return super().training_step(batch, batch_idx)


class TwiceLaterPrecision(Precision):
    def optimizer_step(self, optimizer, model, closure, **options):
        if model.global_step >= 60:
            closure()
        return super().optimizer_step(optimizer, model, closure, **options)


@pytest.mark.parametrize(
    ("task_class", "others", "plugin", "passes"),
    [
        (Scripted, [TakesTheLoss()], Precision, [1, 1, 1]),
        (AuxiliaryBackward, [], Precision, [2, 2, 2]),
        (Scripted, [], TwiceLaterPrecision, [1, 1.8, 2]),
    ],
)
def test_backward_passes_are_counted_whatever_the_step_returns(tmp_path, task_class, others, plugin, passes):
    trainer = make_trainer(tmp_path, [*others, *monitors(THREE)], log_every_n_steps=50, plugins=plugin())
    trainer.fit(task_class(Script()), Script())
    assert list(read_csv(tmp_path)["flops/per_batch"].values()) == pytest.approx([FLOPS * each for each in passes])


@pytest.mark.parametrize("every", [2, 3, 10, 50])
def test_a_windows_slow_first_step_counts_once_in_its_phases(tmp_path, every):
    curves = run(tmp_path, Script(dict.fromkeys(range(0, BATCHES, every), "slow forward")), log_every_n_steps=every)
    late = [mean for step, mean in curves["batch_time/forward_ms"].items() if step >= 60]
    assert late == pytest.approx([1e3 * STEP_S * (1 + 1 / every)] * len(late))
    assert len(late) >= 2


def test_traces_come_on_their_steps(tmp_path):
    (tracer,) = monitors(["MemoryTracerCallback"])
    tracer.every_n_steps = 40
    run(tmp_path, Script(), names=[], others=[tracer])
    assert [trace["step"] for trace in read_run_file(tmp_path, "memory-rank0.jsonl")] == [2, 42, 82, 122]


def test_a_subclass_gets_every_hook_that_it_overrides(tmp_path):
    calls = Counter()

    class Mine(type(monitors(["MFUMonitor"])[0])):
        def on_before_backward(self, *arguments):
            calls["backward"] += 1
            super().on_before_backward(*arguments)

    curves = run(tmp_path, Script(), names=[], others=[Mine()])
    assert calls == {"backward": BATCHES}
    assert set(curves["flops/per_batch"].values()) == {FLOPS}


@pytest.mark.plants_failure
@pytest.mark.parametrize(
    ("owner", "method"),
    [(FitProbe, "batch_ended"), (TrainableWatch, "sample_has_changed")],
)
def test_a_bug_that_strikes_late_turns_off_its_own_callback_alone(tmp_path, monkeypatch, messages, owner, method):
    class Plants(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            is_planted.append(trainer.global_step >= 60)

    def buggy(*arguments):
        if is_planted[-1]:
            raise ZeroDivisionError("planted")
        return original(*arguments)

    is_planted, original = [False], getattr(owner, method)
    monkeypatch.setattr(owner, method, buggy)
    curves = run(tmp_path, Script(), others=[Plants()])
    (warning,) = messages.warnings
    assert "MFUMonitor failed" in warning
    assert list(curves["flops/per_batch"]) == [49]
    assert curves["batch_time/intra_step_ms"] == dict.fromkeys([49, 99, 149], 1e3 * STEP_S)


class CountsCalls(pl.Callback):
    """Counts calls into and out of the package's code, from the end of one forward to the end of the next."""

    def __init__(self, batch_indices):
        self.calls = dict.fromkeys(batch_indices, 0)

    def on_before_zero_grad(self, trainer, pl_module, optimizer):
        sys.setprofile(None)
        if (index := trainer.global_step) in self.calls:

            def count(frame, event, argument):
                self.calls[index] += "lightning_gpustats/" in frame.f_code.co_filename.replace("\\", "/")

            sys.setprofile(count)


@pytest.mark.slow
def test_an_ordinary_step_makes_as_many_calls_whatever_the_models_size_and_the_runs_length(tmp_path, monkeypatch):
    # On a slow machine every batch would be due for a look at its padding.
    monkeypatch.setattr("lightning_gpustats._flops.batches._SHORTEST_PAUSE_S", 3600)

    def calls(idle_layers):
        task, counter = Task(), CountsCalls([*early, *late])
        task.idle = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(idle_layers))
        task.configure_optimizers = lambda: torch.optim.SGD(task.network.parameters())
        trainer = make_trainer(tmp_path / str(idle_layers), [*monitors(THREE), counter], log_every_n_steps=50)
        trainer.fit(task, Repeat(torch.ones(4, 8), 1100))
        # Any one step may also hold something that comes now and then, such as a garbage collection.
        return [min(counter.calls[index] for index in indices) for indices in (early, late)]

    early, late = range(60, 70), range(1060, 1070)
    first, *others = calls(0) + calls(2000)
    assert first > 0
    assert others == 3 * [first]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_events_keeps_the_usual_times_and_counts_every_batch(tmp_path, seed):
    chance = random.Random(seed)
    events = ["larger batch", "no loss", "freeze", "save", "save in step", "accumulate", "log more often", "compile"]
    events += ["no batch"] * bool(RequirementCache("lightning>=2.3"))
    script = Script({chance.randrange(30, BATCHES): chance.choice(events) for _ in range(5)})
    script.events[chance.randrange(100, 2 * BATCHES)] = chance.choice(["stop", "fail", "end epoch"])
    ended = []

    class Counts(pl.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            ended.append(batch is not None)

    curves = run(tmp_path, script, others=[Counts()], max_epochs=2, val_check_interval=chance.randrange(40, BATCHES))
    rows = [row for row in read_run_file(tmp_path, "metrics.jsonl") if row["stage"] == "train"]
    assert sum(row["batches"] for row in rows) == sum(ended), script
    steady = [row["step"] for row in rows if row["steady_batches"]]
    assert {curves["batch_time/intra_step_ms"][step] for step in steady} == {1e3 * STEP_S}, script
