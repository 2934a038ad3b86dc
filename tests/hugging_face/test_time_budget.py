"""Seconds that are planted in a Trainer's run come back in their buckets, and the advice is in its own names."""

import json
import time

import pytest
import torch
from datasets import IterableDataset
from transformers import Trainer, TrainerCallback

from lightning_gpustats import GPUStatsMonitor, TimeTracerCallback
from tests.hugging_face.kit import BATCH, Plan, Texts, curve, findings, llama, make_trainer, seconds, stored, train


class Slow(TrainerCallback):
    def __init__(self, plan):
        self.plan = plan

    def on_step_end(self, args, state, control, **_):
        self.plan.spend("hooks")


def planted_trainer(folder, plan, **options):
    """Two accumulated batches a step. Saving is slow in the model, which every checkpoint asks for its weights."""
    model = llama(layers=1)
    model.register_state_dict_pre_hook(lambda *_: plan.spend("checkpoints"))
    model.register_forward_pre_hook(lambda *_: plan.spend("training") if model.training else None)
    defaults = {"eval_strategy": "steps", "eval_steps": 10, "save_strategy": "steps", "save_steps": 10}
    return make_trainer(
        folder,
        model,
        Texts(20 * BATCH, on_read=lambda: plan.spend("data")),
        evaluation=Texts(2 * BATCH, on_read=lambda: plan.spend("evaluation")),
        callbacks=[Slow(plan)],
        gradient_accumulation_steps=2,
        **{**defaults, **options},
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}, {"eval_on_start": True}],
    ids=["by steps", "by epochs", "evaluating first"],
)
def test_on_a_scripted_clock_each_bucket_gets_exactly_its_seconds(tmp_path, clock, options):
    plan = Plan(training=1, data=0.25, evaluation=0.5, checkpoints=7, hooks=3)
    train(planted_trainer(tmp_path, plan, **options))

    assert (plan.spent["training"], plan.spent["data"], plan.spent["hooks"]) == pytest.approx((40, 40, 60), abs=1e-3)
    assert plan.spent["checkpoints"] >= 14
    assert {bucket: s for bucket, s in seconds(tmp_path).items() if s > 0.01} == pytest.approx(plan.spent, abs=0.01)
    assert stored(tmp_path)["time_budget"]["hooks"][0] == {
        "name": "Slow.on_step_end",
        "seconds": pytest.approx(60, abs=0.01),
    }


@pytest.mark.parametrize(
    "use_cpu", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.cuda)]
)
def test_real_seconds_come_back_within_five_percent(tmp_path, use_cpu):
    plan = Plan(data=0.02, evaluation=0.25, checkpoints=4, hooks=0.1)
    train(planted_trainer(tmp_path, plan, use_cpu=use_cpu))

    assert {bucket: seconds(tmp_path)[bucket] for bucket in plan.spent} == pytest.approx(plan.spent, rel=0.05)


@pytest.mark.parametrize("logging_steps", [1, 5])
def test_a_batch_has_its_share_of_the_wait_even_after_a_checkpoint(tmp_path, clock, logging_steps):
    """The Trainer fetches all of a step's batches before the first."""
    plan = Plan(training=1, data=0.25, checkpoints=7)
    train(planted_trainer(tmp_path, plan, logging_steps=logging_steps, save_steps=3, eval_strategy="no", max_steps=9))

    # Accelerate reads one batch ahead, which lengthens the first step's wait.
    later = [ms for step, ms in curve(tmp_path, "batch_time/inter_step_ms").items() if step >= 4]
    assert later == pytest.approx([1000] * len(later), rel=1e-3)
    assert later


@pytest.mark.parametrize(
    ("plan", "rule", "names"),
    [
        ({"data": 1}, "input-bound", ["dataloader_num_workers", "dataloader_persistent_workers=True"]),
        ({"checkpoints": 20}, "slow-checkpoints", ["save_steps"]),
        ({"evaluation": 5}, "slow-evaluation", ["eval_steps", "per_device_eval_batch_size"]),
        ({"hooks": 1}, "slow-hook", ["Slow.on_step_end"]),
    ],
)
def test_advice_is_in_the_trainers_own_names(tmp_path, clock, monkeypatch, plan, rule, names):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    found = findings(train(planted_trainer(tmp_path, Plan(training=1, **plan))))

    advice = " ".join(found[rule]["advice"])
    assert [finding["id"] for finding in found.values() if finding["severity"] != "info"] == [rule]
    assert [name for name in names if name not in advice] == []
    assert [
        word for word in ("Trainer(", "DataLoader", "Lightning", "run.section", " num_workers") if word in advice
    ] == []


@pytest.mark.slow
def test_a_slow_line_of_a_loss_is_named_and_the_call_of_train_is_not(tmp_path):
    plan = Plan(training=0.06)

    class Weighted(Trainer):
        def compute_loss(self, *args, **kwargs):
            plan.spend("training")
            return super().compute_loss(*args, **kwargs)

    report = train(make_trainer(tmp_path, kind=Weighted, max_steps=40))

    assert findings(report)["slow-code"]["place"]["function"].endswith("spend")
    assert [line for line in report.to_dict()["hot_lines"] if line["function"] == "train"] == []


def on_the_simulated_card(folder, width, load_s, callbacks=None, length=1024, **options):
    """At a width of 2048 a batch has 37 ms of kernels, of which the host needs a fraction to launch them."""
    plan = Plan(data=load_s / 16)
    model, data = llama(width, 4 * width, vocabulary=4096), Texts(2000, length, lambda: plan.spend("data"))
    settings = {"use_cpu": False, "bf16": True, "per_device_train_batch_size": 16, "dataloader_pin_memory": True}
    return train(
        make_trainer(folder, model, data, **settings, **{"logging_steps": 500, **options}), callbacks=callbacks
    )


@pytest.mark.simulator
def test_the_trainers_syncs_are_named_with_their_switches_and_these_give_the_gain(tmp_path):
    before = on_the_simulated_card(tmp_path / "before", 2048, 0.008, max_steps=80)
    switches = {"logging_nan_inf_filter": False, "accelerator_config": {"non_blocking": True}}
    after = on_the_simulated_card(tmp_path / "after", 2048, 0.008, max_steps=80, **switches)

    finding = findings(before)["host-sync"]
    assert finding["place"]["setting"] == "logging_nan_inf_filter"
    assert 'logging_nan_inf_filter=False and accelerator_config={"non_blocking": True}' in finding["advice"][0]
    assert "host-sync" not in findings(after)
    assert after.summary["samples_per_s"] / before.summary["samples_per_s"] == pytest.approx(
        finding["max_speedup"], rel=0.1
    )


@pytest.mark.simulator
@pytest.mark.parametrize("traces", [False, True])
def test_the_trainers_syncs_are_not_mentioned_where_they_are_cheap(tmp_path, traces):
    """A batch has 410 ms of kernels, so the syncs stay cheap on a busy machine, where each batch idles for 20 ms."""
    callbacks = [GPUStatsMonitor(), TimeTracerCallback()] if traces else None
    report = on_the_simulated_card(tmp_path, 4096, 0, callbacks, length=3072, max_steps=25)

    assert "host-sync" not in json.dumps(report.to_dict())
    assert "logging_nan_inf_filter" not in str(report)


@pytest.mark.simulator
def test_we_add_no_wait_for_the_card_and_each_log_has_its_own_row(tmp_path):
    import simgpu

    class Syncs(TrainerCallback):
        def __init__(self):
            self.counts = []

        def on_step_end(self, *_, **__):
            self.counts.append(simgpu.counter("sync"))

    # The filter makes one wait or two, as the simulator's stale bits decide.
    options = {"use_cpu": False, "logging_nan_inf_filter": False}
    plain, watched = (make_trainer(tmp_path, llama(512, 2048), callbacks=[Syncs()], **options) for _ in range(2))
    plain.train()
    train(watched)

    without, beside = (torch.tensor(each.pop_callback(Syncs).counts).diff().tolist() for each in (plain, watched))
    assert beside == without
    logged = {
        row["step"] - 1: row.get("batch_time/intra_step_ms") for row in watched.state.log_history if "loss" in row
    }
    assert logged == curve(tmp_path, "batch_time/intra_step_ms")
    assert "gpu0/utilization.gpu_pct" in watched.state.log_history[-2]


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        (None, "must split its samples by get_worker_info()"),
        (2, "dataloader_num_workers=2,"),
        (8, "dataloader_num_workers=4,"),
    ],
)
def test_advice_on_workers_allows_for_a_stream(tmp_path, clock, monkeypatch, shards, expected):
    """Each worker gets a copy of an iterable data set, and one that does not split itself would repeat its samples."""

    def samples(parts=()):
        return iter(Texts(on_read=lambda: time.sleep(1)))

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return samples()

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    stream = Stream() if shards is None else IterableDataset.from_generator(samples, gen_kwargs={"parts": [0] * shards})
    advice = findings(train(make_trainer(tmp_path, data=stream)))["input-bound"]["advice"][0]

    assert expected in advice
    assert ("get_worker_info" in advice) == (shards is None)
