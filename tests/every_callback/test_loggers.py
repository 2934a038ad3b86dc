"""The real logger libraries, all at once: each gets every point under our own key."""

import json
import struct

import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

import lightning_gpustats
from lightning_gpustats import load_report
from tests.every_callback.kit import EVERY_NAME, Model, assert_logged, data, monitors
from tests.support import make_trainer, read_csv, read_run_file, read_tensorboard

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def wandb_records(path):
    """An offline run's file is a LevelDB log: 32 KiB blocks of records, each behind a seven-byte header."""
    content, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        length, kind = struct.unpack_from("<HB", content, position + 4)
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # Whole, or the last piece.
            yield record
            record = b""


def read_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    curves = {}
    for record in wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb"))):
        items = Record.FromString(record).history.item
        row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
        for key, value in row.items():
            curves.setdefault(key, {})[row["trainer/global_step"]] = value
    return curves


def read_mlflow(logger):
    client, run = logger.experiment, logger.run_id
    keys = client.get_run(run).data.metrics
    return {key: {point.step: point.value for point in client.get_metric_history(run, key)} for key in keys}


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_logger_gets_every_point(tmp_path, wandb, mlflow_logger, accelerator, messages):
    loggers = [
        CSVLogger(tmp_path, name="csv", version=""),
        TensorBoardLogger(tmp_path, name="events", version=""),
        WandbLogger(save_dir=tmp_path, offline=True),
        mlflow_logger,
    ]
    model = Model()
    model.network.add_module("an odd name (%) <é>", type(model.network[2])(4, 512))
    try:
        every_key = [getattr(lightning_gpustats, name)(keys="all") for name in EVERY_NAME]
        make_trainer(tmp_path, every_key, logger=loggers, accelerator=accelerator).fit(model, data(12), data(3))
    finally:
        wandb.finish()
        wandb.teardown()
    expected = {}
    for row in read_run_file(tmp_path / "csv", "metrics.jsonl"):
        for key, value in row["metrics"].items():
            expected.setdefault(key, {})[row["step"]] = value
    assert list(expected["batch_time/intra_step_ms"]) == [4, 9, 11]
    assert any("odd_name" in key for key in expected)
    readings = read_csv(tmp_path / "csv"), read_tensorboard(tmp_path / "events"), read_wandb(tmp_path)
    for curves in (*readings, read_mlflow(mlflow_logger)):
        for key, curve in expected.items():
            assert curves[key] == pytest.approx(curve, rel=1e-6), key
    assert not messages.containing("did not take")


@pytest.mark.slow
def test_each_mlflow_run_has_a_folder_of_its_name_under_default_root_dir(tmp_path, mlflow_logger):
    other = MLFlowLogger(save_dir=str(tmp_path / "mlruns"), tracking_uri=None, run_name="second try")
    for logger in (mlflow_logger, other):
        make_trainer(tmp_path / "root", monitors(), logger=logger).fit(Model(), data())

    assert_logged(read_mlflow(mlflow_logger))
    for logger in (mlflow_logger, other):
        name = logger.experiment.get_run(logger.run_id).info.run_name
        (folder,) = (tmp_path / "root" / "gpustats").glob(f"{name.replace(' ', '_')}-*{logger.run_id}")
        assert read_run_file(folder)["loggers"] == [{"class": "MLFlowLogger", "name": name, "id": logger.run_id}]
        assert read_run_file(folder)["status"] == "finished"
    assert not list((tmp_path / "mlruns").rglob("run.json"))


@pytest.mark.slow
def test_a_failure_before_the_loggers_start_makes_no_mlflow_run(tmp_path, mlflow_logger):
    model = Model()
    model.prepare_data = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path / "root", monitors(), logger=mlflow_logger).fit(model, data())

    assert load_report(tmp_path / "root").to_dict()["run"]["status"] == "failed"
    assert not list((tmp_path / "mlruns").rglob("metrics"))


@pytest.mark.slow
def test_a_resumed_wandb_run_goes_on_in_the_folder_of_its_name(tmp_path, wandb):
    for run_id, epochs, checkpoint in (("abc", 1, None), ("xyz", 1, None), ("abc", 2, tmp_path / "abc.ckpt")):
        logger = WandbLogger(name="sweep", id=run_id, save_dir=tmp_path, offline=True)
        trainer = make_trainer(tmp_path, monitors(["GPUStatsMonitor"]), logger=logger, max_epochs=epochs)
        trainer.fit(Model(), data(), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{run_id}.ckpt")
        wandb.finish()

    folders = sorted((tmp_path / "gpustats").iterdir())
    steps = {folder.name: [row["step"] for row in read_run_file(folder, "metrics.jsonl")] for folder in folders}
    assert steps == {"sweep-abc": [4, 9, 14, 19], "sweep-xyz": [4, 9]}
    assert read_run_file(folders[0])["loggers"] == [{"class": "WandbLogger", "name": "sweep", "id": "abc"}]


def test_a_logger_that_refuses_our_row_costs_one_warning_and_not_the_other_loggers(tmp_path, messages):
    class Refuses(CSVLogger):
        def log_metrics(self, metrics, step=None):
            if "loss" not in metrics:
                raise ValueError("no")

    loggers = [Refuses(tmp_path, name="refuses"), CSVLogger(tmp_path, name="", version="")]
    make_trainer(tmp_path, monitors(), logger=loggers).fit(Model(), data())
    assert_logged(read_csv(tmp_path))
    assert len(messages.containing("Refuses did not take")) == 1


@pytest.mark.slow
def test_every_run_file_goes_to_a_url(tmp_path):
    import fsspec

    url = f"memory://everything/{tmp_path.name}"
    for _ in range(2):
        make_trainer(tmp_path, monitors(), logger=TensorBoardLogger(url, name="", version="")).fit(Model(), data())
    files = fsspec.filesystem("memory")
    for folder in ("gpustats", "gpustats/previous-1/gpustats"):
        for name in ("run.json", "metrics.jsonl", "memory-rank0.jsonl"):
            assert files.size(f"{url}/{folder}/{name}") > 0
    assert not list(tmp_path.iterdir())
