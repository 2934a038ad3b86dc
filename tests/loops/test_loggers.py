"""Fabric's loggers, and a Trainer's, get every point."""

import importlib
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import loggers as trainer_loggers

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, load_report, monitor
from tests.every_callback.test_loggers import read_mlflow, read_wandb
from tests.loops.kit import FLOPS, batches, curves, loss_of, network, train
from tests.support import read_csv, read_run_file, read_tensorboard

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def logging_every_key():
    return [GPUStatsMonitor(keys="all"), MFUMonitor(keys="all"), MemoryTracerCallback(keys="all")]


def train_logging_to(loggers):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(None, model, optimizer, batches(12), loggers=loggers, callbacks=logging_every_key())


def assert_has_every_point(logged, folder):
    expected = curves(folder)
    assert expected["flops/per_batch"] == {4: FLOPS, 9: FLOPS, 11: FLOPS}
    for key, curve in expected.items():
        assert logged[key] == pytest.approx(curve, rel=1e-6), key


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
def test_fabrics_loggers_get_our_rows_beside_the_loops_own(tmp_path, package, messages):
    kinds = importlib.import_module(f"{package}.loggers")
    csv, events = kinds.CSVLogger(tmp_path, name="csv"), kinds.TensorBoardLogger(tmp_path, name="events")
    fabric = importlib.import_module(package).Fabric(accelerator="cpu", loggers=[csv, events], precision="bf16-mixed")
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    callbacks = logging_every_key()
    with monitor(model, optimizer, fabric=fabric, loggers=[csv], callbacks=callbacks, log_every_n_steps=5) as run:
        for step, batch in enumerate(batches(12)):
            with run.step(batch):
                loss = loss_of(model, batch)
                fabric.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            fabric.log("loss", loss, step)
    fabric.log("later", 1.0, 12)
    csv.save()
    events.finalize("success")
    folder = tmp_path / "csv" / "version_0"
    for logged in (read_csv(folder), read_tensorboard(events.log_dir)):
        assert_has_every_point(logged, folder)
        assert (len(logged["loss"]), logged["later"]) == (12, {12: 1.0})
    described = read_run_file(folder)
    assert (described["model"], described["precision"]) == ("Sequential", "bf16-mixed")
    assert described["versions"]["lightning"]
    assert load_report(folder / "metrics.csv").summary["step_ms"] > 0
    assert not messages.warnings


@pytest.mark.slow
def test_a_trainers_loggers_have_every_row_when_the_block_ends(tmp_path, monkeypatch, mlflow_logger, messages):
    wandb = pytest.importorskip("wandb")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb-home"))
    loggers = [
        trainer_loggers.CSVLogger(tmp_path, name="csv", version=""),
        trainer_loggers.TensorBoardLogger(tmp_path, name="events", version=""),
        trainer_loggers.WandbLogger(save_dir=tmp_path, offline=True),
        mlflow_logger,
    ]
    try:
        train_logging_to(loggers)
    finally:
        wandb.finish()
        wandb.teardown()
    readings = read_csv(tmp_path / "csv"), read_tensorboard(tmp_path / "events"), read_wandb(tmp_path)
    for logged in (*readings, read_mlflow(mlflow_logger)):
        assert_has_every_point(logged, tmp_path / "csv")
    assert not messages.warnings


def test_a_csv_logger_does_not_take_our_files_for_an_earlier_runs(tmp_path):
    logger = trainer_loggers.CSVLogger(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_logging_to(logger)

    assert [str(warning.message) for warning in caught if "not empty" in str(warning.message)] == []
    assert_has_every_point(read_csv(logger.log_dir), Path(logger.log_dir))


def test_any_object_that_logs_metrics_will_do(tmp_path):
    logged = {}

    class Own:
        def log_metrics(self, metrics, step):
            for key, value in metrics.items():
                logged.setdefault(key, {})[step] = value

    train_logging_to(Own())
    (folder,) = (tmp_path / "gpustats").iterdir()  # Under the working directory.
    assert_has_every_point(logged, folder)
