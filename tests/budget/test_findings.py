"""What the report makes of the time budget: each fault planted, its near miss, and mixes of them."""

import json
import os
import random
import time

import pytest
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from msgspec import structs

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._format import schema
from lightning_gpustats._format.keys import BUCKETS
from tests.budget.planted import Plan, Slow, fit_planted
from tests.report.records import budget, rows, store
from tests.report.support import STORED_RUN, assert_quiet, command, findings, report, unchecked, window, write_run
from tests.support import Repeat, Task, make_trainer, read_run_file
from tests.time.test_syncs import Doing

FINDINGS = {
    "data": "input-bound",
    "transfer": "input-bound",
    "evaluation": "slow-evaluation",
    "checkpoints": "slow-checkpoints",
    "hooks": "slow-hook",
    "logging": "slow-hook",
}


def warnings_of(folder):
    return [rule for rule, finding in findings(folder).items() if finding["severity"] != "info"]


@pytest.mark.parametrize(
    ("bucket", "words"),
    [
        ("data", "waits for data"),
        ("transfer", "copied"),
        ("evaluation", "Validation"),
        ("checkpoints", "checkpoints"),
        ("hooks", "Slow.on_train_batch_end"),
        ("logging", "Logging"),
    ],
)
def test_a_fault_alone_is_the_only_finding(tmp_path, clock, bucket, words):
    plan = Plan(training=40, **{bucket: 40})
    fit_planted(tmp_path, plan)

    (finding,) = findings(tmp_path).values()
    assert finding["id"] == FINDINGS[bucket]
    assert words in report(tmp_path)["verdict"]
    assert (finding["seconds_lost"], finding["max_speedup"]) == pytest.approx((plan.spent[bucket], 2), rel=0.05)
    assert ("num_workers" in json.dumps(finding["advice"])) == (bucket == "data")


class Restarting(Repeat):
    """A loader with workers, whose first batch in each epoch takes longer."""

    num_workers = 2

    def __iter__(self):
        time.sleep(self.start_s)
        return super().__iter__()


@pytest.mark.parametrize(
    ("start_s", "is_persistent", "setting"),
    [(1.4, False, "persistent_workers"), (0.8, False, "num_workers"), (1.4, True, "num_workers")],
)
def test_workers_that_start_again_in_each_epoch(tmp_path, clock, monkeypatch, start_s, is_persistent, setting):
    """An epoch's ten batches take 1 s of loading besides, of which the first batch has a tenth."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    data = Restarting(torch.ones(4, 8), 10, 0.1)
    data.start_s, data.persistent_workers = start_s, is_persistent
    make_trainer(tmp_path, [GPUStatsMonitor(host=False)], max_epochs=10).fit(Doing(lambda _: time.sleep(0.05)), data)

    assert read_run_file(tmp_path)["time_budget"]["epoch_starts_s"] == pytest.approx(9 * (start_s + 0.1), rel=0.01)
    assert findings(tmp_path)["input-bound"]["place"] == {"setting": setting}


def test_a_little_less_loading_is_no_fault(tmp_path, clock):
    fit_planted(tmp_path, Plan(training=40, data=6))
    assert_quiet(tmp_path, "input-bound")


@pytest.mark.parametrize(("bucket", "seconds"), [("evaluation", 12), ("checkpoints", 4), ("hooks", 4), ("logging", 4)])
def test_a_little_less_is_no_fault(tmp_path, bucket, seconds):
    store(tmp_path, rows(), time_budget=budget(training=40, **{bucket: seconds}))
    assert_quiet(tmp_path, FINDINGS[bucket])


def test_a_large_share_of_a_run_of_one_second_is_no_fault(tmp_path):
    store(tmp_path, rows(), time_budget=budget(training=0.2, checkpoints=0.4, evaluation=0.4))
    assert warnings_of(tmp_path) == []


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_hook_between_epochs_is_named_and_the_loader_is_not_blamed(tmp_path, clock, hook):
    fit_planted(tmp_path, Plan(training=40), others=[Slow(lambda: time.sleep(20), hook)])

    assert warnings_of(tmp_path) == ["slow-hook"]
    finding = findings(tmp_path)["slow-hook"]
    assert (finding["evidence"]["hook"], finding["seconds_lost"]) == (f"Slow.{hook}", pytest.approx(40))
    assert "between epochs" in finding["advice"][0]


def test_a_loader_that_is_slow_to_build_again_is_not_told_to_add_workers(tmp_path, clock):
    class Reloading(Task):
        def train_dataloader(self):
            time.sleep(10)
            return [torch.ones(4, 8)] * 10

        def training_step(self, batch, batch_idx):
            time.sleep(1)
            return self.loss(batch)

    make_trainer(tmp_path, [GPUStatsMonitor()], max_epochs=4, reload_dataloaders_every_n_epochs=1).fit(Reloading())

    assert warnings_of(tmp_path) == ["slow-hook"]
    finding = findings(tmp_path)["slow-hook"]
    assert (finding["evidence"]["hook"], finding["seconds_lost"]) == ("Reloading.train_dataloader", pytest.approx(30))
    assert "reload_dataloaders_every_n_epochs" in finding["advice"][0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_in_a_random_mix_of_faults_the_largest_leads(tmp_path, clock, seed):
    chance = random.Random(seed)
    buckets = [chance.choice(["data", "transfer"]), "evaluation", "checkpoints", chance.choice(["hooks", "logging"])]
    largest, *others = chance.sample(buckets, chance.randint(1, 4))
    most = chance.uniform(60, 200)
    plan = Plan(training=40, **{largest: most}, **{bucket: most * chance.uniform(0.02, 0.7) for bucket in others})
    hook = chance.choice(["on_train_batch_start", "on_after_backward", "on_train_batch_end"])
    fit_planted(tmp_path, plan, hook=hook, position=chance.randrange(4))

    found = warnings_of(tmp_path)
    assert found[0] == FINDINGS[largest], plan.seconds
    assert set(found) <= {FINDINGS[bucket] for bucket in (largest, *others)}, plan.seconds


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_run_gets_no_warning(tmp_path, clock, seed):
    chance = random.Random(seed)
    plan = Plan(training=40, **{bucket: chance.uniform(0, 1) for bucket in (*FINDINGS, "startup")})
    fit_planted(tmp_path, plan, position=chance.randrange(4), enable_progress_bar=True)
    assert warnings_of(tmp_path) == []


def test_writing_in_the_background_is_advised_only_where_it_is_off(tmp_path, clock):
    class SlowToCopy(AsyncCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            time.sleep(20)

    fit_planted(tmp_path / "off", Plan(training=40, checkpoints=40))
    fit_planted(tmp_path / "on", Plan(training=40), plugins=[SlowToCopy()])
    advice = [json.dumps(findings(tmp_path / name)["slow-checkpoints"]["advice"]) for name in ("off", "on")]
    assert ["AsyncCheckpointIO" in each for each in advice] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [7, 3])
def test_recompilation_names_the_function_and_the_guard(tmp_path, clock, shapes):
    def slow_backend(graph, inputs):
        time.sleep(10)
        return graph.forward

    def squash(hidden):
        return hidden.tanh().mean()

    compiled = torch.compile(squash, backend=slow_backend, dynamic=False)

    class Compiled(Task):
        def training_step(self, batch, batch_idx):
            time.sleep(1)
            return compiled(self.network(batch))

    batches = [torch.ones(2 + index // 4, 8) for index in range(4 * shapes)]
    torch.compiler.reset()
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Compiled(), torch.utils.data.DataLoader(batches, batch_size=None))
    torch.compiler.reset()

    seconds = report(tmp_path)["time_budget"]["seconds"]
    assert (seconds["compilation"], seconds["training"]) == pytest.approx((10 * shapes, 4 * shapes))
    if shapes == 3:
        assert_quiet(tmp_path, "recompilation")
        return
    finding = findings(tmp_path)["recompilation"]
    evidence = finding["evidence"]
    assert (evidence["recompilations"], finding["seconds_lost"]) == (6, pytest.approx(60))
    assert evidence["function"].startswith("squash (test_findings.py:")
    assert "hidden" in evidence["guard"]
    assert "size mismatch at index 0" in finding["explanation"]


def test_the_text_the_closing_message_and_the_page_lead_with_the_duration(tmp_path, clock, messages):
    fit_planted(tmp_path, Plan(training=10, checkpoints=30))

    line = "40.0 s: training 25%, checkpoints 75%"
    assert messages.containing("Full report")[0].startswith(f"Took {line}.\n")
    text = command("report", tmp_path, "--html", tmp_path / "page.html").out
    overview = text.split("\n\n")[1].splitlines()
    assert overview[0].split(maxsplit=1) == ["Duration", line]
    assert "4.00 batches/s (1.00 over the whole run)" in overview[1]
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert page.index("Where the time went") < page.index("checkpoints <b>75%</b>") < page.index('id="findings"')


def test_a_run_stored_by_the_first_release_has_no_budget_and_says_so():
    result = report(STORED_RUN)
    assert result["time_budget"] is None
    assert not {"duration_s", "goodput"} & set(result["summary"])
    assert len([note for note in result["notes"] if "no time budget" in note]) == 1
    assert "no time budget" in unchecked(STORED_RUN)["slow-checkpoints"]


@pytest.mark.parametrize(
    "damage", [[], {"seconds": {"training": 5}}, {"seconds": dict.fromkeys(BUCKETS, 0)}, {"seconds": {"data": "1"}}]
)
def test_a_damaged_budget_counts_as_none(tmp_path, damage):
    assert report(write_run(tmp_path, map(window, range(4)), time_budget=damage))["time_budget"] is None


def test_a_hooks_name_stays_text(tmp_path):
    name = "<img src=x>\x1b[31m.on_train_batch_end"
    seconds = structs.replace(budget(training=4, hooks=4), hooks=[schema.HookTime(name, 4)])
    store(tmp_path, rows(count=4), time_budget=seconds)

    text = command("report", tmp_path, "--html", tmp_path / "page.html").out
    assert "<img src=x>" in text
    assert "\x1b" not in text
    assert "<img src=x>" not in (tmp_path / "page.html").read_text(encoding="utf-8")
