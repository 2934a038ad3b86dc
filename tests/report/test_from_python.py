"""`load_report(trainer)` and `report.history`."""

import csv
import importlib
import pickle
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report, monitor
from lightning_gpustats._format import schema
from tests.report.records import rows, store
from tests.report.support import STORED_RUN
from tests.support import Task, in_new_process, loader, make_trainer, read_csv, read_run_file, run_ranks

LOGGERS = {
    "versions": lambda: TensorBoardLogger("."),
    "one folder": lambda: CSVLogger(".", name="", version=""),
    "no logger": lambda: False,
}


@pytest.mark.parametrize("logger", LOGGERS)
def test_each_trainer_leads_to_its_own_run_though_a_newer_one_has_followed(logger):
    trainers = {batches: make_trainer(".", [GPUStatsMonitor()], logger=LOGGERS[logger]()) for batches in (5, 10)}
    reports = []
    for batches, trainer in trainers.items():
        trainer.fit(Task(), loader(batches))
        reports.append(load_report(trainer))
        trainer.test(Task(), loader(2), verbose=False)

    assert [load_report(trainer).summary["steps"] for trainer in trainers.values()] == [5, 10]
    assert [[row["step"] for row in each.history if row["stage"] == "train"] for each in reports] == [[4], [4, 9]]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_during_fit_the_report_has_every_row_so_far(monkeypatch, package):
    lightning, seen = importlib.import_module(package), []
    look = lightning.callbacks.LambdaCallback(on_train_epoch_end=lambda trainer, _: seen.append(load_report(trainer)))
    trainer = make_trainer(".", [GPUStatsMonitor(), look], lightning.Trainer, max_epochs=2, limit_train_batches=10)
    trainer.fit(importlib.import_module(f"{package}.demos.boring_classes").BoringModel())

    assert [(each.summary["steps"], each.to_dict()["run"]["status"]) for each in seen] == [
        (10, "running"),
        (20, "running"),
    ]
    monkeypatch.chdir("/")
    assert load_report(trainer).to_dict()["run"]["status"] == "finished"
    assert b"lightning_gpustats" not in pickle.dumps(trainer.state)


def fit_in_workers(logger):
    strategy = DDPStrategy(process_group_backend="gloo", start_method="fork")
    trainer = make_trainer(".", [GPUStatsMonitor()], logger=LOGGERS[logger](), devices=2, strategy=strategy)
    trainer.fit(Task(), loader(20))
    trainer.test(Task(), loader(2), verbose=False)
    make_trainer(".", [GPUStatsMonitor()], logger=LOGGERS[logger]()).fit(Task(), loader(5))
    result = load_report(trainer).to_dict()
    return result["run"]["world_size"], result["run"]["stage"], result["summary"]["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("logger", LOGGERS)
def test_the_parent_of_spawned_workers_finds_their_training(logger):
    assert in_new_process(fit_in_workers, logger)[0] == (2, "train", 10)


def fit_as_a_rank():
    strategy = DDPStrategy(process_group_backend="gloo")
    trainer = make_trainer(".", [GPUStatsMonitor()], logger=False, devices=2, strategy=strategy)
    trainer.fit(Task(), loader(20))
    trainer.strategy.barrier()
    Path(f"rank{trainer.global_rank}").write_text(str(load_report(trainer).summary["steps"]))


@pytest.mark.slow
def test_every_rank_finds_the_run():
    run_ranks(fit_as_a_rank)

    assert [Path(f"rank{rank}").read_text() for rank in range(2)] == ["10", "10"]


def test_a_failed_fit_has_its_report():
    trainer, model = make_trainer(".", [GPUStatsMonitor()]), Task()
    model.on_train_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader())

    assert load_report(trainer).findings[0]["id"] == "failed"


def test_a_trainer_with_no_run_is_refused_whatever_lies_in_its_folder():
    make_trainer(".", [GPUStatsMonitor()]).fit(Task(), loader())
    unused, unmonitored = make_trainer(".", [GPUStatsMonitor()]), make_trainer(".", [])
    trial = make_trainer(".", [GPUStatsMonitor()], fast_dev_run=True)
    for trainer in (unmonitored, trial):
        trainer.fit(Task(), loader())

    for trainer in (unused, unmonitored, trial):
        with pytest.raises(ValueError, match="This Trainer has no run"):
            load_report(trainer)


def test_a_run_whose_files_are_gone_is_refused():
    (trainer := make_trainer("logs", [GPUStatsMonitor()])).fit(Task(), loader())
    shutil.rmtree("logs/gpustats")

    with pytest.raises(ValueError, match="no longer in"):
        load_report(trainer)


def test_what_monitor_returns_leads_to_its_run():
    model = Task()
    optimizer = torch.optim.SGD(model.parameters())
    with monitor(model, optimizer, log_every_n_steps=2) as run:
        for batch in loader(6):
            with run.step(batch):
                model.loss(batch).backward()
                optimizer.step()

    assert [(row["step"], "epoch" in row) for row in load_report(run).history] == [(1, False), (3, False), (5, False)]


def test_the_history_has_every_stored_key_at_the_users_steps_and_epochs():
    trainer = make_trainer(".", [GPUStatsMonitor(), MFUMonitor()], max_epochs=2)
    trainer.fit(Task(), loader(10), loader(12))
    history, stored = load_report(trainer).history, read_run_file(".", "metrics.jsonl")

    assert [(row["stage"], row["step"], row["epoch"]) for row in history] == [
        *[("train", 4, 0), ("train", 9, 0), ("val", 9, 0)],
        *[("train", 14, 1), ("train", 19, 1), ("val", 19, 1)],
    ]
    for row, line in zip(history, stored, strict=True):
        assert row == {name: line[name] for name in ("step", "stage", "time", "epoch")} | line["metrics"]
    assert history[0].keys() - read_csv(".").keys() > {"step", "stage", "time", "epoch"}


@pytest.mark.slow
def test_a_long_runs_history_is_whole_although_its_report_is_from_a_sample():
    many = [
        schema.Row(run="abc", stage="train", step=n, epoch=n // 9, batches=1, metrics={"new/key": n})
        for n in range(30_000)
    ]
    late = schema.Row(run="abc", stage="train", step=90, epoch=10, metrics={"ranks/slowest": 1})
    result = load_report(store("run", [*many, late]))

    assert result.to_dict()["run"]["share_read"] < 1
    assert [row["new/key"] for row in result.history[:-1]] == list(range(30_000))
    assert result.history[-1] == {"step": 90, "stage": "train", "time": None, "epoch": 10, "ranks/slowest": 1}


def test_a_bare_csv_files_history_has_all_its_cells():
    make_trainer(".", [GPUStatsMonitor(keys="all")], max_epochs=2).fit(Task(), loader(5), loader(7))
    with open("metrics.csv", newline="") as file:
        cells = [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]
    history = load_report("metrics.csv").history

    assert [{key: row[key] for key in row.keys() - {"stage", "time"}} for row in history] == cells
    assert [(row["stage"], row["step"], row["epoch"]) for row in history if row["stage"]] == [
        *[("train", 4, 0), ("val", 4, 0), ("train", 9, 1), ("val", 9, 1)]
    ]
    assert [row["stage"] for row in history if "loss" in row] == [None, None]


def test_an_older_runs_history_has_its_validation_rows_and_no_epoch():
    history = load_report(STORED_RUN).history

    assert len(history) == len((STORED_RUN / "gpustats" / "metrics.jsonl").read_text().splitlines())
    assert not any("epoch" in row for row in history)


def test_a_run_with_no_rows_has_an_empty_history():
    assert load_report(store("run", rows(count=0))).history == []


def test_a_subclass_of_the_trainer_is_a_trainer():
    (trainer := make_trainer(".", [GPUStatsMonitor()], type("Mine", (pl.Trainer,), {}))).test(Task(), loader(3))

    assert load_report(trainer).to_dict()["run"]["stage"] == "test"
