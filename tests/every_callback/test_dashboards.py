"""The charts, summary values and report that TensorBoard, W&B and MLflow get, read back with their own libraries."""

import contextlib
import json
import re
import sys
import threading
from unittest.mock import Mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, load_report, monitor
from lightning_gpustats._core import dashboards
from tests.every_callback.kit import Model, data, network, tokens
from tests.every_callback.test_loggers import wandb_records
from tests.every_callback.test_messages import TrialPruned
from tests.support import Repeat, in_new_process, make_trainer, read_tensorboard

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]

LAYOUT, REPORT = "custom_scalars__config__", "gpustats/report/text_summary"
USERS_LAYOUT = {"mine": {"my chart": ["Multiline", ["loss"]]}}


def three():
    return [GPUStatsMonitor(), MFUMonitor(peak_tflops=1), MemoryTracerCallback()]


class Fails(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 17:
            raise ArithmeticError("<b>bold</b>\n# and a heading")


def fit(folder, logger, *, fails=False, callbacks=None):
    with pytest.raises(ArithmeticError) if fails else contextlib.nullcontext():
        make_trainer(folder, [*(callbacks or three()), *[Fails()] * fails], logger=logger).fit(Model(), data(20))


def board(folder, **options):
    return TensorBoardLogger(folder, name="", version="", **options)


def texts(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return (
        [event.tensor_proto.string_val[0] for event in events.Tensors(tag)] if tag in events.Tags()["tensors"] else []
    )


def charts(folder):
    """The curves that each chart of the latest layout draws."""
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

    tags = read_tensorboard(folder)
    return {
        chart.title: sorted(tag for tag in tags if any(re.match(regex, tag) for regex in chart.multiline.tag))
        for layout in texts(folder, LAYOUT)[-1:]
        for category in Layout.FromString(layout).category
        for chart in category.chart
    }


@pytest.mark.parametrize("prefix", ["", "fold1"])
def test_tensorboard_on_a_cpu_gets_charts_of_the_loss_the_phases_and_the_kinds(tmp_path, prefix):
    model = Model()
    model.network.add_module("loss", torch.nn.Linear(4, 512))  # Its memory is not the user's loss.
    callbacks = [GPUStatsMonitor(), MemoryTracerCallback(top_modules=5)]
    make_trainer(tmp_path, callbacks, logger=board(tmp_path, prefix=prefix)).fit(model, data())

    start = prefix and f"{prefix}-"
    phases = ("backward", "forward", "inter_step", "optimizer")
    kinds = ("activations", "gradients", "optimizer", "parameters", "temporary")
    assert f"{start}memory_by_module/network.loss_mib" in read_tensorboard(tmp_path)
    assert charts(tmp_path) == {
        "Loss": [f"{start}loss"],
        "A batch's phases (ms)": [f"{start}batch_time/{phase}_ms" for phase in phases],
        "Memory by kind (MiB)": [f"{start}memory/{kind}_mib" for kind in kinds],
    }


def fit_on_two_cards(folder):
    strategy = pl.strategies.DDPStrategy(start_method="fork", process_group_backend="gloo")
    options = {"accelerator": "cuda", "devices": 2, "strategy": strategy, "logger": board(folder)}
    make_trainer(folder, [GPUStatsMonitor()], **options).fit(Model(), Repeat(tokens(1), 20, 0.02))


@pytest.mark.simulator
def test_all_cards_share_a_chart(tmp_path):
    in_new_process(fit_on_two_cards, tmp_path, SIMGPU_COUNT=2)
    drawn = charts(tmp_path)
    assert drawn["GPU utilisation (%)"] == ["gpu0/utilization.gpu_pct", "gpu1/utilization.gpu_pct"]
    assert drawn["GPU memory (MiB)"] == [
        "gpu0/memory.used_mib",
        "gpu0/torch.peak_allocated_mib",
        "gpu1/memory.used_mib",
    ]
    assert len(texts(tmp_path, LAYOUT)) == len(texts(tmp_path, REPORT)) == 1


@pytest.mark.parametrize(
    "callback", [GPUStatsMonitor(keys=["host/*"]), GPUStatsMonitor(legacy_names=True), MFUMonitor()]
)
def test_no_chart_is_laid_out_for_keys_that_are_not_logged(tmp_path, callback):
    fit(tmp_path, board(tmp_path), callbacks=[callback])
    assert (len(texts(tmp_path, LAYOUT)), len(texts(tmp_path, REPORT))) == (0, 1)


@pytest.mark.parametrize("hook", [None, "on_fit_start", "on_train_epoch_start"])
def test_the_users_own_layout_is_the_one_that_stays(tmp_path, hook):
    logger, callback = board(tmp_path), pl.Callback()
    if hook is None:
        logger.experiment.add_custom_scalars(USERS_LAYOUT)
    else:
        setattr(callback, hook, lambda *_: logger.experiment.add_custom_scalars(USERS_LAYOUT))
    fit(tmp_path, logger, callbacks=[*three(), callback])
    assert charts(tmp_path) == {"my chart": ["loss"]}


@pytest.mark.parametrize("fails", [False, True])
def test_tensorboard_shows_the_report_as_it_is_printed(tmp_path, fails):
    from html import unescape

    from tensorboard.plugin_util import markdown_to_safe_html

    fit(tmp_path, board(tmp_path), fails=fails)

    (text,) = texts(tmp_path, REPORT)
    shown = re.fullmatch(r"<pre><code>([^<]*)</code></pre>", markdown_to_safe_html(text))
    assert unescape(shown[1]).strip() == str(load_report(tmp_path))
    assert ("<b>bold</b>" in unescape(shown[1])) == fails


def test_a_run_on_a_url_has_its_report_too(tmp_path):
    import fsspec

    url = f"memory://dashboards/{tmp_path.name}"
    fit(tmp_path, board(url))
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    (text,) = texts(tmp_path / "copy", REPORT)
    assert " ".join(text.decode().split()).startswith(load_report(tmp_path / "copy").verdict)


def test_a_plain_loop_gets_charts_and_the_report(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with monitor(model, optimizer, loggers=board(tmp_path), log_every_n_steps=5) as run:
        for batch in tokens().split(4):
            with run.step(batch):
                model(batch).sum().backward()
                optimizer.step()
    assert len(charts(tmp_path)["A batch's phases (ms)"]) == 4
    assert len(texts(tmp_path, REPORT)) == 1


def read_wandb(folder):
    """The summary values and the artifacts' files that an offline run would send."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = [Record.FromString(record) for record in wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb")))]
    items = [item for record in records for item in record.summary.update]
    summary = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
    return summary, {entry.path: entry.local_path for record in records for entry in record.artifact.manifest.contents}


def assert_holds_the_report(values, folder, *, fails, start=""):
    report = load_report(folder)
    assert values[f"{start}gpustats/verdict"] == report.verdict
    assert values[f"{start}gpustats/status"] == ("failed" if fails else "finished")
    for name in ("mfu", "goodput", "samples_per_s", "peak_memory_mib", "duration_s"):
        assert values[f"{start}gpustats/{name}"] == pytest.approx(report.summary[name])


@pytest.mark.parametrize(("fails", "prefix"), [(False, ""), (True, "fold1")])
def test_wandb_gets_the_verdict_the_figures_and_the_page(tmp_path, wandb, messages, fails, prefix):
    fit(tmp_path, WandbLogger(save_dir=tmp_path, offline=True, prefix=prefix), fails=fails)
    last_step = wandb.run.summary["trainer/global_step"]
    wandb.finish()
    wandb.teardown()

    summary, files = read_wandb(tmp_path)
    assert_holds_the_report(summary, tmp_path, fails=fails, start=prefix and f"{prefix}-")
    assert last_step == (16 if fails else 19)
    with open(files["gpustats-report.html"], encoding="utf-8") as page:
        assert page.read().lower().startswith("<!doctype html>")
    assert messages.warnings == []


@pytest.mark.parametrize("fails", [False, True])
def test_mlflow_gets_the_verdict_the_figures_and_the_page(tmp_path, mlflow_logger, messages, fails):
    fit(tmp_path, mlflow_logger, fails=fails)

    client = mlflow_logger.experiment
    (run,) = client.search_runs([mlflow_logger.experiment_id], order_by=["metrics.`gpustats/mfu` DESC"])
    assert_holds_the_report(run.data.metrics | run.data.tags, tmp_path, fails=fails)
    assert run.info.status == ("FAILED" if fails else "FINISHED")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["gpustats-report.html"]
    assert messages.warnings == []


def test_without_the_report_extra_there_is_no_page_and_no_warning(tmp_path, mlflow_logger, messages, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    fit(tmp_path, mlflow_logger)

    client, run = mlflow_logger.experiment, mlflow_logger.run_id
    assert "gpustats/verdict" in client.get_run(run).data.tags
    assert (client.list_artifacts(run), messages.warnings) == ([], [])


def test_mlflow_shows_the_latest_fit_even_if_an_earlier_one_was_longer(tmp_path, mlflow_logger):
    for folder, batches in ((tmp_path / "long", 30), (tmp_path / "short", 10)):
        make_trainer(folder, three(), logger=mlflow_logger).fit(Model(), data(batches))

    shown = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data
    assert_holds_the_report(shown.metrics | shown.tags, tmp_path / "short", fails=False)


def test_a_pruned_trial_has_its_figures_and_no_page(tmp_path, mlflow_logger):
    model = Model()
    model.on_train_epoch_end = Mock(side_effect=TrialPruned)
    with pytest.raises(TrialPruned):
        make_trainer(tmp_path, three(), logger=mlflow_logger).fit(model, data(20))

    client, run = mlflow_logger.experiment, mlflow_logger.run_id
    assert client.get_run(run).data.tags["gpustats/status"] == "pruned"
    assert "gpustats/mfu" in client.get_run(run).data.metrics
    assert client.list_artifacts(run) == []


def test_a_later_prediction_leaves_the_trainings_verdict(tmp_path, mlflow_logger):
    fit(tmp_path, mlflow_logger)
    before = mlflow_logger.experiment.get_run(mlflow_logger.run_id).data.tags
    make_trainer(tmp_path, three(), logger=mlflow_logger).predict(Model(), data(1))
    assert mlflow_logger.experiment.get_run(mlflow_logger.run_id).data.tags == before


@pytest.mark.parametrize("trouble", ["fails", "hangs"])
def test_a_tracker_in_trouble_costs_one_warning_and_not_the_others(
    tmp_path, mlflow_logger, messages, monkeypatch, trouble
):
    released = threading.Event()

    class Troubled(MLFlowLogger):
        def log_metrics(self, metrics, step=None):
            if "gpustats/goodput" in metrics:
                assert trouble == "hangs", "no room"
                released.wait()
                raise TimeoutError

    monkeypatch.setattr(dashboards, "_PATIENCE_S", 3.0)
    troubled = Troubled(save_dir=str(tmp_path / "mlruns"), tracking_uri=None)
    try:
        fit(tmp_path, [CSVLogger(tmp_path, name="", version=""), troubled, board(tmp_path / "events")])
    finally:
        released.set()
    for thread in threading.enumerate():
        if thread.name == "gpustats-logger":
            thread.join()

    (warning,) = messages.warnings
    assert warning.startswith("Troubled did not take the report.")
    assert ("no room" if trouble == "fails" else "has not answered in 3 s") in warning
    assert len(texts(tmp_path / "events", REPORT)) == 1
    assert load_report(tmp_path).to_dict()["run"]["status"] == "finished"
