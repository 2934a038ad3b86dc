"""Our rows join the user's by step and epoch, and never send the step back."""

import csv

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report, monitor
from tests.every_callback.kit import Model, data, monitors, network, tokens
from tests.support import make_trainer, read_csv, read_run_file

EVALUATION_RATE = "throughput/eval_batches_per_s"


class LogsBoth(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.loss(batch))


def rows_of(folder):
    with open(folder / "metrics.csv", newline="") as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def places(rows, key):
    return [(row["step"], row["epoch"]) for row in rows if key in row]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 4},
        {"val_check_interval": 4, "accumulate_grad_batches": 3},
        {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 2},
        {"log_every_n_steps": 1},
        {"max_steps": 17},
    ],
    ids=str,
)
def test_each_row_of_fit_has_the_step_and_epoch_of_the_users(tmp_path, options):
    make_trainer(tmp_path, monitors(), **{"max_epochs": 3, **options}).fit(LogsBoth(), data(12), data(7))

    rows = rows_of(tmp_path)
    steps = [row["step"] for row in rows]
    assert steps == sorted(steps)
    assert all("epoch" in row for row in rows)
    assert places(rows, EVALUATION_RATE) == places(rows, "val/loss") != []
    theirs = places(rows, "loss")
    assert places(rows, "batch_time/intra_step_ms")[: len(theirs)] == theirs
    assert {key for row in rows for key in row if key.startswith("val/")} == {"val/loss"}
    stored = [
        (row["step"], row["batches"]) for row in read_run_file(tmp_path, "metrics.jsonl") if row["stage"] == "val"
    ]
    assert stored == [(step, 7) for step, _ in places(rows, "val/loss")]


def test_the_last_rows_and_late_ones_have_the_epoch_of_their_step(tmp_path):
    callbacks = [GPUStatsMonitor(all_ranks=True), MFUMonitor(every_n_steps=1000)]
    make_trainer(tmp_path, callbacks, max_epochs=3).fit(Model(), data(4))

    rows = rows_of(tmp_path)
    assert places(rows, "host/rss_mib") == places(rows, "ranks/reporting") == [(4, 1), (9, 2), (11, 2)]
    assert places(rows, "flops/per_batch") == [(11, 2)]
    history = load_report(tmp_path).history
    assert places(history, "ranks/reporting") == [(4, 1), (9, 2), (11, 2)]
    assert places(history, "flops/per_batch") == [(11, 2)]


@pytest.mark.parametrize("saved_at", [6, 8, 12])
def test_a_resumed_runs_validations_are_at_the_users_steps(tmp_path, saved_at):
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=saved_at)
    options = {"val_check_interval": 4, "max_epochs": 2}
    first = make_trainer(tmp_path / "first", [saver], enable_checkpointing=True, max_steps=saved_at, **options)
    first.fit(LogsBoth(), data(12), data(3))
    second = make_trainer(tmp_path / "second", [MFUMonitor()], **options)
    second.fit(LogsBoth(), data(12), data(3), ckpt_path=tmp_path / "saved.ckpt")

    rows = rows_of(tmp_path / "second")
    assert places(rows, EVALUATION_RATE) == places(rows, "val/loss") != []


def test_a_test_after_training_is_one_row_beside_the_users(tmp_path):
    trainer, model = make_trainer(tmp_path, [GPUStatsMonitor()]), LogsBoth()
    trainer.fit(model, data(20))
    trainer.test(model, data(12), verbose=False)

    rows = rows_of(tmp_path)
    assert places(rows, "test/host/rss_mib") == places(rows, "test/loss") == [(20, 1)]


def test_a_new_trainers_prediction_does_not_send_a_trained_runs_logger_back(tmp_path):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()], max_epochs=2)
    trainer.fit(Model(), data(10))
    make_trainer(tmp_path, [GPUStatsMonitor()], logger=trainer.logger).predict(Model(), data(7))

    assert places(rows_of(tmp_path), "predict/host/rss_mib") == [(19, 1), (19, 1)]


@pytest.mark.parametrize(("function", "prefix"), [("validate", "val/"), ("test", "test/"), ("predict", "predict/")])
def test_a_call_of_its_own_logs_the_few_keys_under_its_prefix(tmp_path, function, prefix):
    getattr(make_trainer(tmp_path, [GPUStatsMonitor()]), function)(Model(), data(12))

    names = "batch_time/intra_step_ms", "batch_time/inter_step_ms", "host/cpu_pct", "host/rss_mib"
    assert {key: list(curve) for key, curve in read_csv(tmp_path).items()} == {prefix + n: [4, 9, 11] for n in names}


def test_the_few_keys_of_a_csv_file_give_the_runs_own_speed_and_goodput(tmp_path):
    make_trainer(tmp_path, monitors(), max_epochs=3, val_check_interval=7).fit(LogsBoth(), data(20), data(7))

    whole, bare = load_report(tmp_path), load_report(tmp_path / "metrics.csv")
    assert bare.summary["steps"] == 60
    for name in ("samples_per_s", "batch_ms", "peak_memory_mib"):
        assert bare.summary[name] == pytest.approx(whole.summary[name], rel=0.1)
    assert bare.summary["goodput"] == read_csv(tmp_path)["time/goodput"][59]
    assert "0.1.0" not in str(bare)


def test_a_plain_loops_validation_is_one_row_at_the_step_before_it(tmp_path):
    model, logger = network(), CSVLogger(tmp_path, name="", version="")
    optimizer = torch.optim.SGD(model.parameters())
    with monitor(model, optimizer, loggers=logger, log_every_n_steps=5) as run:
        for _ in range(2):
            for batch in tokens(6).split(4):
                with run.step(batch):
                    model(batch).sum().backward()
                    optimizer.step()
            for batch in tokens(12).split(4):
                with run.step(batch, "val"):
                    model(batch)

    rows = rows_of(tmp_path)
    assert [row["step"] for row in rows if EVALUATION_RATE in row] == [5, 11]
    assert [row["step"] for row in rows] == [4, 5, 9, 11, 11]
    assert not [key for row in rows for key in row if key.startswith("val/")]
