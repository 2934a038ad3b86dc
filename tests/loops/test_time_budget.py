"""Seconds planted in a plain loop come back in their buckets, and the buckets add up to the clock."""

import threading
import time
from collections import Counter

import pytest
import torch

from lightning_gpustats import load_report, monitor
from tests.loops.kit import batches, loss_of, network
from tests.loops.test_same_as_a_trainer import TRAINERS_OWN
from tests.support import read_run_file

EPOCHS, BATCHES, VALIDATION_BATCHES = 2, 10, 2
#: How often the loop passes each place where time can be planted, by its bucket.
CALLS = {
    "startup": 1,
    "data": EPOCHS * BATCHES - 1,
    "transfer": EPOCHS * BATCHES,
    "training": 2 * EPOCHS * BATCHES,
    "hooks": EPOCHS * BATCHES,
    "logging": EPOCHS * BATCHES,
    "evaluation": 2 * EPOCHS * VALIDATION_BATCHES,
    "checkpoints": EPOCHS,
    "other": 1,
}


def planted_loop(folder, planted, device="cpu", steps_outside=False):
    """Returns the seconds that each bucket's sleeps really took, and those of the whole block."""
    spent = Counter()

    def spend(bucket):
        started = time.perf_counter()
        time.sleep(planted.get(bucket, 0) / CALLS[bucket])
        spent[bucket] += time.perf_counter() - started

    class Optimizer(torch.optim.Adam):
        def _init_group(self, *arguments):
            spend("training")
            return super()._init_group(*arguments)

    model, data = network().to(device), batches(BATCHES, device)
    optimizer = Optimizer(model.parameters())
    prepared = monitor(model, optimizer, log_dir=folder, log_every_n_steps=5)
    started = time.perf_counter()
    with prepared as run:
        spend("startup")
        for epoch in range(EPOCHS):
            for index, batch in enumerate(data):
                if epoch or index:
                    spend("data")
                with run.step(batch):
                    with run.section("transfer"):
                        spend("transfer")
                    spend("training")
                    loss_of(model, batch).backward()
                    if not steps_outside:
                        optimizer.step()
                if steps_outside:
                    optimizer.step()
                with run.section("hooks"):
                    spend("hooks")
                    with run.section("logging"):
                        spend("logging")
            for batch in data[:VALIDATION_BATCHES]:
                spend("evaluation")  # Its loader.
                with run.step(batch, stage="val"):
                    spend("evaluation")
            with run.section("checkpoints"):
                spend("checkpoints")
        spend("other")
        ended = time.perf_counter()
    return spent, ended - started


@pytest.mark.parametrize("steps_outside", [False, True])
def test_each_bucket_gets_exactly_its_seconds(tmp_path, clock, steps_outside):
    planted = dict(zip(CALLS, (3, 5, 7, 40, 11, 13, 17, 19, 23), strict=True))
    _, wall_s = planted_loop(tmp_path, planted, steps_outside=steps_outside)
    budget = load_report(tmp_path).to_dict()["time_budget"]
    empty = dict.fromkeys(("compilation", "restarts", "monitoring", "generation", "ranks", "stalled"), 0)
    assert budget["seconds"] == pytest.approx(empty | planted, abs=1e-4)
    assert budget["total_s"] == pytest.approx(wall_s, abs=1e-4)
    (hook,) = budget["hooks"]
    assert hook["name"].startswith("test_time_budget.py:")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.simulator)])
def test_on_the_real_clock(tmp_path, device):
    planted_loop(tmp_path / "warm", {}, device=device)
    spent, wall_s = planted_loop(tmp_path, dict.fromkeys(CALLS, 0.4), device=device)
    budget = read_run_file(tmp_path)["time_budget"]
    # Whatever was not planted, such as real work and the machine's other load, may have gone to any bucket.
    unplanted_s = wall_s - sum(spent.values())
    for bucket, seconds in spent.items():
        assert seconds - 0.1 <= budget["seconds"][bucket] <= seconds + max(0.1, unplanted_s), bucket
    assert sum(budget["seconds"].values()) == pytest.approx(wall_s, rel=0.01)


@pytest.mark.parametrize(
    ("bucket", "finding"),
    [
        ("data", "input-bound"),
        ("transfer", "input-bound"),
        ("checkpoints", "slow-checkpoints"),
        ("evaluation", "slow-evaluation"),
        ("hooks", "slow-hook"),
        ("logging", "slow-hook"),
        ("training", None),
    ],
)
def test_a_planted_fault_leads_with_advice_for_this_loop(tmp_path, clock, bucket, finding):
    planted_loop(tmp_path, {"training": 20, bucket: 30})
    report = load_report(tmp_path)
    assert [found["id"] for found in report.findings] == ([finding] if finding else [])
    assert not TRAINERS_OWN.search(repr(report))


def test_steps_inside_a_section_keep_their_own_time(tmp_path, clock):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path) as run, run.section("other"):
        for batch in batches(10):
            time.sleep(1)
            with run.step(batch):
                time.sleep(2)
    seconds = read_run_file(tmp_path)["time_budget"]["seconds"]
    assert (seconds["other"], seconds["training"]) == pytest.approx((10, 20), abs=1e-4)


def test_a_section_on_another_thread_takes_no_time_from_the_loop(tmp_path, clock):
    model = network()
    saving, trained = threading.Event(), threading.Event()

    def save():
        with run.section("checkpoints"):
            saving.set()
            trained.wait(60)

    with monitor(model, torch.optim.SGD(model.parameters(), 0.1), log_dir=tmp_path) as run, run.step(None):
        saver = threading.Thread(target=save)
        saver.start()
        saving.wait(60)
        time.sleep(5)
        trained.set()
        saver.join()
    seconds = read_run_file(tmp_path)["time_budget"]["seconds"]
    assert (seconds["checkpoints"], seconds["training"]) == pytest.approx((0, 5), abs=1e-4)


@pytest.mark.slow
def test_compiling_is_not_training(tmp_path, clock):
    def slow_backend(graph, inputs):
        time.sleep(30)
        return graph

    model = torch.compile(network(), backend=slow_backend)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        with monitor(model, optimizer, log_dir=tmp_path) as run:
            for batch in batches(10):
                with run.step(batch):
                    time.sleep(1)
                    loss_of(model, batch).backward()
                    optimizer.step()
    finally:
        torch.compiler.reset()
    seconds = read_run_file(tmp_path)["time_budget"]["seconds"]
    assert (seconds["compilation"], seconds["training"]) == pytest.approx((30, 10), abs=1e-4)


def test_the_time_between_a_run_and_its_resume_is_restarts(tmp_path, clock):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        with monitor(model, optimizer, log_dir=tmp_path) as run:
            for batch in batches(5):
                with run.step(batch):
                    time.sleep(1)
                    loss_of(model, batch).backward()
                    optimizer.step()
        time.sleep(100)
    seconds = read_run_file(tmp_path)["time_budget"]["seconds"]
    assert (seconds["restarts"], seconds["training"]) == pytest.approx((100, 10), abs=1e-4)
