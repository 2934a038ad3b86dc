"""Rates, on a clock that moves only when a test says so."""

import collections
import dataclasses
import pickle
import types

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from lightning_gpustats._core import timeline as clock
from tests.flops.models import GPT, ids, mlp_flops
from tests.flops.running import Batches, fit
from tests.support import Repeat, Task, is_observing, loader, make_trainer, read_csv

FLOPS = mlp_flops(4, 8, 16, 4)
RATE = "throughput/train_batches_per_s"


class Time:
    now = 0.0


@pytest.fixture(autouse=True)
def _scripted_clock(monkeypatch):
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: Time.now))


class Timed(Task):
    """Training takes 30 ms, evaluation 10 ms and a checkpoint 5 s. Warm-up and counting each add a second."""

    update_s = 0.0
    is_warm = False

    def training_step(self, batch, batch_idx):
        Time.now += 0.03 + (not self.is_warm) + is_observing()
        self.is_warm = True
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        Time.now += self.update_s

    def validation_step(self, batch, batch_idx):
        Time.now += 0.01

    test_step = predict_step = validation_step

    def on_validation_epoch_end(self):
        Time.now += 5

    def on_save_checkpoint(self, checkpoint):
        Time.now += 5


class Slow(Repeat):
    """Each batch takes `seconds` to load."""

    def __init__(self, count, seconds=0.02, batch=None):
        super().__init__(torch.ones(4, 8) if batch is None else batch, count, seconds)

    def __iter__(self):
        for _ in range(self.count):
            Time.now += self.seconds
            yield self.batch


def assert_constant(run, key, value, points):
    assert run.values(key) == points * [pytest.approx(value)]


def test_rates_cover_the_wait_and_leave_out_warm_up_and_counted_steps():
    run = fit(Timed(), Slow(60), MFUMonitor(peak_tflops=1e-6, keys="all"))
    assert run.description["counted_steps"] == 3
    assert list(run.curves[RATE]) == list(run.curves["loss"])
    assert_constant(run, RATE, 20, 12)
    assert_constant(run, "throughput/batches_per_s", 20, 12)
    assert_constant(run, "throughput/samples_per_s", 80, 12)
    assert_constant(run, "flops/tflops", 20 * FLOPS / 1e12, 12)
    assert_constant(run, "flops/mfu", 20 * FLOPS / 1e6, 12)
    assert "throughput/tokens_per_s" not in run.curves
    assert [row["samples"] for row in run.rows] == 12 * [20]
    assert len({tuple(row["metrics"]) for row in run.rows}) == 1


def test_each_stage_has_its_own_clock():
    run = fit(Timed(), Slow(20), validation=Slow(10, 0.015), val_check_interval=7, num_sanity_val_steps=2)
    assert_constant(run, RATE, 20, 4)
    assert run.curves["throughput/eval_batches_per_s"] == pytest.approx({6: 40, 13: 40})
    with_validation = (5 + 10) / (5 * 0.05 + 10 * 0.025)
    assert run.values("throughput/batches_per_s") == pytest.approx([20, with_validation, with_validation, 20])


@pytest.mark.parametrize("function", ["validate", "test", "predict"])
def test_evaluation_alone(function, tmp_path):
    getattr(make_trainer(tmp_path, [MFUMonitor(keys="all")]), function)(Timed(), Slow(10, 0.015))
    assert read_csv(tmp_path) == {"throughput/eval_batches_per_s": pytest.approx({4: 40, 9: 40})}


@pytest.mark.parametrize("log_every_n_steps", [1, 5])
def test_checkpoints_are_left_out(tmp_path, log_every_n_steps):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=3)
    run = fit(Timed(), Slow(20), others=[saver], enable_checkpointing=True, log_every_n_steps=log_every_n_steps)
    assert len(run.values(RATE)) >= 20 // log_every_n_steps - 3
    assert_constant(run, RATE, 20, len(run.values(RATE)))


@pytest.mark.parametrize("log_every_n_steps", [1, 2, 3])
@pytest.mark.parametrize("accumulate", [2, 5])
def test_any_accumulation_and_interval_go_together(accumulate, log_every_n_steps):
    module = Timed()
    module.update_s = 0.1
    run = fit(module, Slow(30 * accumulate), accumulate_grad_batches=accumulate, log_every_n_steps=log_every_n_steps)
    steps = list(run.curves["loss"])
    assert list(run.curves["flops/per_batch"]) == steps
    assert len(run.values(RATE)) >= len(steps) - 4
    assert_constant(run, RATE, accumulate / (accumulate * 0.05 + 0.1), len(run.values(RATE)))


def test_a_resumed_runs_first_rate_is_right(tmp_path):
    first = make_trainer(tmp_path, [MFUMonitor()])
    first.fit(Timed(), Slow(12))
    first.save_checkpoint(tmp_path / "last.ckpt")
    run = fit(Timed(), Slow(12), ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    assert run.curves["throughput/samples_per_s"] == pytest.approx({14: 80, 19: 80, 23: 80})


def test_every_n_steps_merges_windows():
    batches = Batches(torch.ones(size, 8) for size in [4] * 15 + [2] * 10)
    run = fit(Timed(), batches, MFUMonitor(every_n_steps=10))
    assert run.curves["flops/per_batch"] == pytest.approx({9: FLOPS, 19: 0.75 * FLOPS, 24: 0.5 * FLOPS})
    assert_constant(run, RATE, 1 / 0.03, 3)


def test_an_interval_that_does_not_fit_the_trainers_is_explained(messages):
    assert list(fit(Timed(), Slow(20), MFUMonitor(every_n_steps=7)).curves[RATE]) == [9, 14, 19]
    assert len(messages.containing("every_n_steps=7 is not a multiple of log_every_n_steps=5")) == 1


def test_it_agrees_with_gpu_stats_monitors_clock():
    run = fit(Timed(), Slow(20), others=[GPUStatsMonitor()])
    times = zip(run.values("batch_time/intra_step_ms"), run.values("batch_time/inter_step_ms"), strict=True)
    assert run.values(RATE) == pytest.approx([1e3 / (step + wait) for step, wait in times])


def test_a_step_that_takes_dataloader_iter():
    class Fetching(Timed):
        def training_step(self, dataloader_iter):
            batch, batch_idx, _ = next(dataloader_iter)
            return super().training_step(batch, batch_idx)

        def log(self, name, value):
            super().log(name, value, batch_size=4)

    with pytest.warns(UserWarning, match="dataloader_iter"):
        run = fit(Fetching(), Slow(10))
    assert_constant(run, "throughput/samples_per_s", 80, 2)
    assert run.flops == [FLOPS, FLOPS]


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
@pytest.mark.parametrize("batch_size_fn", [None, lambda batch: 2 * len(batch)], ids=["inferred", "given"])
def test_a_step_that_fetches_two_batches_is_not_sized_by_the_last(batch_size_fn, messages):
    class Fetching(Timed):
        def training_step(self, dataloader_iter):
            batch = torch.cat([next(dataloader_iter)[0] for _ in range(2)])
            return super().training_step(batch, 0)

        def log(self, name, value):
            super().log(name, value, batch_size=8)

    run = fit(Fetching(), Slow(20), MFUMonitor(batch_size_fn=batch_size_fn))
    rates = [8 * rate for rate in run.values(RATE)]
    assert len(rates) == 2
    samples = list(run.curves.get("throughput/samples_per_s", {}).values())
    assert samples == (pytest.approx(rates) if batch_size_fn else [])
    assert bool(messages.containing("fetches several batches")) == (batch_size_fn is None)


@dataclasses.dataclass
class Example:
    ids: torch.Tensor
    weight: float = 1.0


def encoding():
    from transformers import BatchEncoding

    return BatchEncoding({"attention_mask": torch.ones(3, 7), "input_ids": ids(3, 7), "labels": ids(3, 7)})


class AnyBatch(Timed):
    def loss(self, batch):
        if isinstance(batch, dict):
            batch.clear()  # Steps often pop what they use.
        return self.network(ids(1, 2)).sum()


@pytest.mark.parametrize(
    ("batch", "samples", "tokens"),
    [
        (lambda: ids(3, 7), 3, 21),
        (lambda: (ids(3, 7), ids(3, 7)), 3, 21),
        (lambda: {"labels": ids(3, 5), "text": ids(3, 7).int()}, 3, 21),
        (lambda: {"pixel_values": torch.ones(40, 9), "input_ids": ids(3, 7)}, 3, 21),
        (lambda: {"input_ids": ids(3, 7), "decoder_input_ids": ids(3, 5)}, 3, 36),
        (lambda: Example(ids(3, 7)), 3, 21),
        (lambda: collections.namedtuple("Pair", "mask tokens")(ids(3, 2), ids(3, 7)), 3, 21),
        (lambda: types.SimpleNamespace(input_ids=ids(3, 7)), 3, 21),
        pytest.param(encoding, 3, 21, marks=pytest.mark.slow),
        (lambda: pack_sequence([ids(1, 5)[0], ids(1, 2)[0]]), 2, 7),
        (lambda: [torch.ones(3, 7), ids(3, 7)], 3, None),
        (lambda: [ids(1, 3)[0], torch.ones(3)], 3, None),
        (
            lambda: {"x": np.ones((3, 2)), "paths": ["a", "b", "c"], "table": torch.ones(9), "n": torch.tensor(1)},
            3,
            None,
        ),
        (lambda: ["some", "raw", "text"], 3, None),
        (lambda: (torch.ones(3, 2), torch.ones(5, 2)), None, None),
        (lambda: 7, None, None),
    ],
)
def test_samples_and_tokens_of_each_kind_of_batch(batch, samples, tokens, messages):
    class Quiet(AnyBatch):
        def log(self, *_):
            pass

    run = fit(Quiet(nn.Embedding(96, 4)), Batches(batch() for _ in range(5)))
    for name, each in [("samples", samples), ("tokens", tokens)]:
        assert run.rows[0].get(name) == (each and 5 * each)
        assert run.curves.get(f"throughput/{name}_per_s") == (each and {4: pytest.approx(each / 0.03)})
    assert len(messages.containing("batch_size_fn")) == (samples is None)


def test_integers_are_not_tokens_in_a_model_that_embeds_nothing():
    class Pixels(Timed):
        def loss(self, batch):
            return super().loss(batch.float())

    assert "throughput/tokens_per_s" not in fit(Pixels(), Repeat(ids(4, 8), 5)).curves


def test_token_rates_follow_the_timed_batches():
    class ByLength(Timed):
        def training_step(self, batch, batch_idx):
            Time.now += batch.numel() / 1000 - 0.03
            return super().training_step(batch, batch_idx)

    run = fit(ByLength(GPT(width=16)), Batches(ids(2, 20 + 7 * n % 23) for n in range(40)), log_every_n_steps=20)
    assert_constant(run, "throughput/tokens_per_s", 1000, 2)


def test_functions_override_what_is_found():
    monitor = MFUMonitor(batch_size_fn=lambda batch: 10, tokens_fn=lambda batch: batch.sum(), flops_per_batch=len)
    run = fit(Timed(), Slow(5), monitor)
    assert_constant(run, "throughput/samples_per_s", 200, 1)
    assert_constant(run, "throughput/tokens_per_s", 640, 1)
    assert run.flops == [4]


class WithAttribute(Timed):
    flops_per_batch = 5e9


class SetsItLate(Timed):
    flops_per_batch = None

    def on_train_batch_start(self, batch, batch_idx):
        self.flops_per_batch = 5e9


@pytest.mark.parametrize(
    ("module", "given", "flops"),
    [(Timed, 7e9, 7e9), (WithAttribute, None, 5e9), (WithAttribute, 7e9, 7e9), (SetsItLate, None, 5e9)],
)
def test_given_flops_replace_counting(module, given, flops):
    run = fit(module(), Slow(10), MFUMonitor(flops_per_batch=given, peak_tflops=1, keys="all"))
    assert_constant(run, "flops/mfu", 20 * flops / 1e12, 2)
    assert "flops/hfu" not in run.curves
    assert (run.description["source"], run.description["counted_steps"]) == ("given", 0)


@pytest.mark.parametrize(
    "function", [lambda batch: batch["x"], lambda batch: "4", lambda batch: -1, lambda batch: batch, print]
)
@pytest.mark.parametrize(
    ("argument", "lost"),
    [("batch_size_fn", "throughput/samples_per_s"), ("flops_per_batch", "flops/per_batch")],
)
def test_a_faulty_function_is_named_and_costs_only_its_metric(argument, lost, function, messages):
    run = fit(Timed(), Slow(10), MFUMonitor(**{argument: function}))
    assert lost not in run.curves
    assert_constant(run, RATE, 20, 2)
    assert len(messages.warnings) == len(messages.containing(argument)) == 1


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("peak_tflops", "fast", ValueError),
        ("peak_tflops", 0, ValueError),
        ("peak_tflops", True, TypeError),
        ("flops_per_batch", float("nan"), ValueError),
        ("flops_per_batch", "1e9", TypeError),
        ("batch_size_fn", 32, TypeError),
        ("tokens_fn", "input_ids", TypeError),
        ("causal_attention", True, ValueError),
        ("every_n_steps", 0, ValueError),
    ],
)
def test_bad_arguments_are_named(argument, value, error):
    with pytest.raises(error, match=argument):
        MFUMonitor(**{argument: value})


def test_it_can_be_pickled_in_a_counted_step():
    class Pickler(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.copy = pickle.loads(pickle.dumps(trainer.callbacks[0]))

    pickler = Pickler()
    assert fit(Task(), loader(5), MFUMonitor(peak_tflops=3), others=[pickler]).flops == [FLOPS]
    assert pickler.copy.peak_tflops == 3


@pytest.mark.parametrize(
    ("batch", "samples"),
    [
        (([torch.ones(3, 8 + i, 8) for i in range(5)], torch.ones(5)), 5),
        ((4 * (torch.ones(3, 8, 8),), 4 * ({"boxes": torch.ones(1, 4), "labels": torch.ones(1)},)), 4),
        ({"images": 2 * [torch.ones(3, 8, 8)], "labels": [0, 1]}, 2),
        ((2 * [torch.ones(6, 3, 8, 8)], torch.ones(6)), 6),  # Two views of each sample.
        (2 * [[torch.ones(6, 8), torch.ones(6)]], 6),  # Two loaders.
    ],
)
def test_a_list_of_images_is_not_sized_by_their_channels(batch, samples):
    class Detector(Task):
        def loss(self, batch):
            return super().loss(torch.ones(4, 8))

    assert fit(Detector(), Repeat(batch, 5)).rows[0]["samples"] == 5 * samples
