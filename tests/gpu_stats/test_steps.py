"""Our rows stand on the steps where `self.log` writes."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_gpustats import GPUStatsMonitor
from tests.support import Task, loader, make_trainer, read_csv, read_run_file, read_tensorboard

STEP_TIME = "batch_time/intra_step_ms"


class TwoOptimizers(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(self.network[index].parameters(), lr=0.01) for index in (0, 2)]


@pytest.mark.parametrize(
    ("task", "batches", "options", "steps"),
    [
        (Task, 10, {}, [4, 9]),
        (Task, 30, {"accumulate_grad_batches": 3}, [4, 9]),
        (Task, 7, {"accumulate_grad_batches": 3, "max_epochs": 5}, [4, 9, 14]),
        (Task, 3, {"log_every_n_steps": 1}, [0, 1, 2]),
        (TwoOptimizers, 10, {}, [4, 9]),
    ],
)
def test_steps_equal_those_of_self_log(tmp_path, task, batches, options, steps):
    make_trainer(tmp_path, [GPUStatsMonitor(keys="all")], **options).fit(task(), loader(batches))
    curves = read_csv(tmp_path)
    assert list(curves["loss"]) == steps
    assert {key: list(curve) for key, curve in curves.items()} == dict.fromkeys(curves, steps)
    assert len(curves) == 27  # The loss, five times, eight host figures, goodput and twelve buckets.


@pytest.mark.parametrize(("batches", "steps", "sizes"), [(1, [0], [1]), (3, [2], [3]), (12, [4, 9, 11], [5, 5, 2])])
def test_last_partial_window_is_written(tmp_path, batches, steps, sizes):
    make_trainer(tmp_path, [GPUStatsMonitor()]).fit(Task(), loader(batches))
    assert list(read_csv(tmp_path)[STEP_TIME]) == steps
    assert [row["batches"] for row in read_run_file(tmp_path, "metrics.jsonl")] == sizes


@pytest.mark.parametrize("saved_at", [7, 10])
def test_steps_line_up_after_resume(tmp_path, saved_at):
    saver = ModelCheckpoint(tmp_path, "saved", every_n_train_steps=saved_at)
    first = make_trainer(tmp_path / "first", [GPUStatsMonitor(), saver], enable_checkpointing=True, max_steps=saved_at)
    first.fit(Task(), loader(10))
    second = make_trainer(tmp_path / "second", [GPUStatsMonitor()], max_epochs=3, log_every_n_steps=1)
    second.fit(Task(), loader(10), ckpt_path=tmp_path / "saved.ckpt")
    curves = read_csv(tmp_path / "second")
    assert list(curves[STEP_TIME]) == list(curves["loss"])
    assert min(curves[STEP_TIME]) >= saved_at - 1


@pytest.mark.parametrize(("function", "prefix"), [("validate", "val/"), ("test", "test/"), ("predict", "predict/")])
def test_evaluation_is_logged_and_throttled(tmp_path, function, prefix):
    getattr(make_trainer(tmp_path, [GPUStatsMonitor(keys="all")]), function)(Task(), loader(12))
    curves = read_csv(tmp_path)
    names = [STEP_TIME, "batch_time/inter_step_ms", "host/cpu_pct"]
    names += [f"host/{name}_mib" for name in ("rss", "total", "private", "workers", "shm", "limit", "available")]
    assert {key: list(curve) for key, curve in curves.items()} == {prefix + name: [4, 9, 11] for name in names}


def test_validation_in_fit_is_one_row_at_the_training_step_and_sanity_checks_log_nothing(tmp_path):
    class LogsEachBatch(Task):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), on_step=True, on_epoch=False)

    trainer = make_trainer(tmp_path, [GPUStatsMonitor(keys="all")], max_epochs=2, num_sanity_val_steps=2)
    trainer.fit(LogsEachBatch(), loader(5), loader(3))
    curves = read_csv(tmp_path)
    assert list(curves["val_loss"]) == [0, 1, 2, 3, 4, 5]
    assert list(curves["val/" + STEP_TIME]) == [4, 9]
    assert list(curves[STEP_TIME]) == [4, 9]
    assert [row["batches"] for row in read_run_file(tmp_path, "metrics.jsonl") if row["stage"] != "train"] == [3, 3]


@pytest.mark.slow
def test_tensorboard_holds_what_the_csv_holds(tmp_path):
    loggers = [CSVLogger(tmp_path, name="csv", version=""), TensorBoardLogger(tmp_path, name="events", version="")]
    make_trainer(tmp_path, [GPUStatsMonitor(keys="all")], logger=loggers).fit(Task(), loader(12))
    events = read_tensorboard(tmp_path / "events")
    curves = read_csv(tmp_path / "csv")
    assert STEP_TIME in curves
    for key, curve in curves.items():
        assert events[key] == pytest.approx(curve, rel=1e-6)
