"""Which keys the loggers get, and that `latest` and the run files have them all."""

import copy
import pickle
import re
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gpustats import (
    EmbeddingStatsMonitor,
    GPUStatsMonitor,
    MemoryTracerCallback,
    MFUMonitor,
    TimeTracerCallback,
)
from tests.every_callback.kit import FLOPS_PER_BATCH, Model, data
from tests.support import Repeat, Task, make_trainer, read_csv, read_run_file

OF_A_CARD = {
    *("utilization.gpu_pct", "utilization.memory_pct", "memory.used_mib", "memory.free_mib"),
    *("torch.peak_allocated_mib", "temperature.gpu_c", "power.draw_w"),
}
TIMES = {f"batch_time/{part}_ms" for part in ("intra_step", "inter_step", "forward", "backward", "optimizer")}
ANYWHERE = TIMES | {"time/goodput", "host/cpu_pct", "host/rss_mib"}


def logged_and_stored(folder, *callbacks, **options):
    make_trainer(folder, list(callbacks), **options).fit(Model(), data(20), data(3))
    stored = {key for row in read_run_file(folder, "metrics.jsonl") for key in row["metrics"]}
    return set(read_csv(folder)) - {"loss"}, stored


@pytest.mark.cuda
def test_one_card_gets_fifteen_keys_from_one_monitor_and_at_most_thirty_from_three(tmp_path):
    def keys_of(folder, *others):
        batches = Repeat({"input_ids": torch.zeros(4, 6, dtype=torch.long)}, 20, 0.02)
        model = Model()
        model.loss = lambda batch: Task.loss(model, batch["input_ids"])
        make_trainer(folder, [GPUStatsMonitor(), *others], accelerator="cuda").fit(model, batches, batches)
        return set(read_csv(folder))

    fifteen = {f"gpu0/{name}" for name in OF_A_CARD} | ANYWHERE
    assert len(fifteen) == 15
    assert keys_of(tmp_path / "one") == fifteen
    three = keys_of(tmp_path / "three", MFUMonitor(), MemoryTracerCallback())
    assert fifteen | {"flops/mfu", "throughput/tokens_per_s", "memory/peak_mib", "memory/kept_mib"} <= three
    assert len(three) <= 30


def test_the_run_files_hold_the_same_keys_whatever_the_loggers_get(tmp_path):
    def run(name, keys):
        callbacks = GPUStatsMonitor, MFUMonitor, MemoryTracerCallback, EmbeddingStatsMonitor
        return logged_and_stored(tmp_path / name, *(callback(keys=keys) for callback in callbacks))

    (few, stored), (everything, also_stored), (none, stored_too) = run("a", None), run("b", "all"), run("c", [])
    assert stored == also_stored == stored_too == everything
    assert none == set()
    assert {key for key in few if key.startswith(("batch_time/", "time/", "host/", "val/"))} == ANYWHERE
    assert not [key for key in few if key.startswith("memory_by_module/")]


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (GPUStatsMonitor(keys=["batch_time/*ward_ms"]), {"batch_time/forward_ms", "batch_time/backward_ms"}),
        (GPUStatsMonitor(keys="time/data_s"), {"time/data_s"}),
        (GPUStatsMonitor(keys=("val/host/rss_mib", "host/cpu_pct")), {"val/host/rss_mib", "host/cpu_pct"}),
        (GPUStatsMonitor(keys=[], intra_step_time=True), TIMES - {"batch_time/inter_step_ms"}),
        (GPUStatsMonitor(host=False), ANYWHERE - {"host/cpu_pct", "host/rss_mib"}),
        (GPUStatsMonitor(legacy_names=True), {"batch_time/intra_step (ms)", "batch_time/inter_step (ms)"}),
        (MFUMonitor(keys=["flops/per_*"]), {"flops/per_batch"}),
        (MFUMonitor(keys=["flops/per_*"], every_n_steps=1000), {"flops/per_batch"}),
        (MemoryTracerCallback(keys=["memory/buffers_mib"]), {"memory/buffers_mib"}),
        (MemoryTracerCallback(keys=[], top_modules=1), {"memory_by_module/network.2_mib"}),
        (EmbeddingStatsMonitor(keys=["embedding/network.*/rows"]), {"embedding/network.0/rows"}),
        pytest.param(TimeTracerCallback(keys=["step_time/i*"]), {"step_time/idle_ms"}, marks=pytest.mark.slow),
    ],
)
def test_the_loggers_get_what_was_asked_for(tmp_path, callback, expected):
    assert logged_and_stored(tmp_path, callback)[0] == expected


@pytest.mark.parametrize(
    ("argument", "group"), [("host", "host/"), ("inter_step_time", "time/"), ("all_ranks", "ranks/")]
)
def test_a_flag_that_is_passed_as_true_adds_its_whole_group(tmp_path, argument, group):
    logged, stored = logged_and_stored(tmp_path, GPUStatsMonitor(**{argument: True}))
    whole = {key for key in stored if key.startswith(group)}
    assert len(whole) >= 8
    assert logged == ANYWHERE | whole


@pytest.mark.parametrize(
    ("make", "pattern", "reason"),
    [
        (GPUStatsMonitor, "gpu*/power", "such as 'gpu*/power.draw_w'"),
        (GPUStatsMonitor, "gpu0/utilisation.gpu_pct", "such as 'gpu*/utilization.gpu_pct'"),
        (GPUStatsMonitor, "gpux/power.*", "can match none"),
        (GPUStatsMonitor, "time/lunch_s", "can match none"),
        (GPUStatsMonitor, "val/time/goodput", "can match none"),
        (GPUStatsMonitor, "", "can match none"),
        (GPUStatsMonitor, "[", "can match none"),
        (GPUStatsMonitor, "ranks/*", "other arguments leave out"),
        (GPUStatsMonitor, "flops/*", "only keys of MFUMonitor"),
        (lambda keys: GPUStatsMonitor(power=False, keys=keys), "gpu*/power.*", "other arguments leave out"),
        (lambda keys: GPUStatsMonitor(legacy_names=True, keys=keys), "host/*", "other arguments leave out"),
        (MFUMonitor, "mfu", "can match none"),
        (MemoryTracerCallback, "memory_by_module/a/b_mib", "can match none"),
        (TimeTracerCallback, "step_time/*_s", "can match none"),
        (EmbeddingStatsMonitor, "embedding/*/columns", "can match none"),
    ],
)
def test_a_pattern_that_can_match_nothing_is_refused_with_its_reason(make, pattern, reason):
    with pytest.raises(ValueError, match=f"keys has the pattern {re.escape(repr(pattern))}.*{re.escape(reason)}"):
        make(keys=["*", pattern])


@pytest.mark.parametrize("keys", [True, 3, b"all", [None], [["all"]], {"host/*": True}])
def test_keys_of_another_type_are_refused(keys):
    with pytest.raises(TypeError, match="keys must be"):
        GPUStatsMonitor(keys=keys)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.sampled_from(
        [
            (GPUStatsMonitor, "test/gpu127/power.draw_w"),
            (GPUStatsMonitor, "time/checkpoints_s"),
            (MemoryTracerCallback, "memory_by_module/encoder.layers.11_mib"),
            (EmbeddingStatsMonitor, "embedding/user-ids/active_rows"),
        ]
    ),
    st.data(),
)
def test_any_pattern_that_fits_a_real_key_is_accepted(case, draws):
    callback, key = case
    ways = st.sampled_from(["{}", "{}", "{}", "{}", "?", "*", "{}*", "[{}x]", "[!@]"])
    pattern = "".join(draws.draw(ways).format(character) for character in key)
    assert fnmatchcase(key, pattern)
    assert callback(keys=[pattern]).latest == {}


def test_latest_has_the_newest_value_of_each_key_logged_or_not(tmp_path):
    stats, mfu = GPUStatsMonitor(), MFUMonitor(keys=[])
    make_trainer(tmp_path, [stats, mfu], logger=False, max_epochs=2).fit(Model(), data(12), data(3))

    (folder,) = (tmp_path / "gpustats").iterdir()
    newest = {key: value for row in read_run_file(folder, "metrics.jsonl") for key, value in row["metrics"].items()}
    assert stats.latest | mfu.latest == newest
    assert mfu.latest["flops/per_batch"] == FLOPS_PER_BATCH
    assert {"time/data_s", "val/host/rss_mib"} <= stats.latest.keys() - mfu.latest.keys()


def test_latest_outlasts_a_test_and_not_the_next_fit(tmp_path):
    monitor = GPUStatsMonitor()
    trainer = make_trainer(tmp_path / "a", [monitor])
    trainer.fit(Model(), data())
    trainer.test(Model(), data())
    assert {"host/rss_mib", "test/host/rss_mib"} <= monitor.latest.keys()
    make_trainer(tmp_path / "b", [monitor]).fit(Model(), data())
    assert "test/host/rss_mib" not in monitor.latest


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda monitor: pickle.loads(pickle.dumps(monitor))])
def test_a_copy_keeps_the_keys_and_has_its_own_latest(tmp_path, duplicate):
    original = GPUStatsMonitor(keys=["time/data_s"])
    assert logged_and_stored(tmp_path, twin := duplicate(original))[0] == {"time/data_s"}
    assert ("time/data_s" in twin.latest, original.latest) == (True, {})


def test_a_subclass_may_have_a_latest_of_its_own(tmp_path):
    class Mine(GPUStatsMonitor):
        def __init__(self):
            super().__init__()
            self.latest = "mine"

    assert logged_and_stored(tmp_path, monitor := Mine())[0] == ANYWHERE
    assert monitor.latest == "mine"
