"""What TensorBoard, W&B and MLflow get beside our rows: combined charts as `fit` starts, and the report as it ends."""

import contextlib
import posixpath
import re
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

from lightning_gpustats._core.ending import path_for_report
from lightning_gpustats._core.loggers import MLFLOW, TENSORBOARD, WANDB, kind_of
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Probe
from lightning_gpustats._format import keys, runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._log import warn_once
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.diagnosis import Diagnosis, diagnose
from lightning_gpustats._report.read.load import load_run
from lightning_gpustats._report.render.page import render_page
from lightning_gpustats._report.render.terminal import Screen
from lightning_gpustats._report.render.text import show_report
from lightning_gpustats._torch import lightning

#: How long a run waits for all of its loggers together.
_PATIENCE_S = 10.0
_GROUP = "gpustats"


def _each_logger(loop: Loop, loggers: Iterable[Any], actions: Mapping[str, Callable[[Any], None]], what: str) -> None:
    """Give each logger to the action for its kind. Each has a thread, which is left behind if it takes too long."""

    def serve(logger: Any, action: Callable[[Any], None]) -> None:
        try:
            action(logger)
        except Exception as error:
            warn(logger, f"{type(error).__name__}: {error}")

    def warn(logger: Any, cause: str) -> None:
        name = type(logger).__name__
        warn_once(f"logger:{name}", f"{name} did not take {what}. {cause}")

    if loop.rank != 0 or loop.function != "fit":
        return
    serving = [
        (logger, threading.Thread(target=serve, args=(logger, actions[kind]), name="gpustats-logger", daemon=True))
        for logger in loggers
        if (kind := kind_of(logger)) in actions
    ]
    deadline = time.monotonic() + _PATIENCE_S
    for _, thread in serving:
        thread.start()
    for logger, thread in serving:
        thread.join(max(0.0, deadline - time.monotonic()))
        if thread.is_alive():
            warn(logger, f"It has not answered in {_PATIENCE_S:g} s, and is no longer waited for.")


# TensorBoard's combined charts.

_CHARTS = {
    "GPU utilisation (%)": [keys.GPU_UTILIZATION],
    "GPU memory (MiB)": [keys.MEMORY_USED, keys.TORCH_PEAK],
    "A batch's phases (ms)": [keys.INTER_STEP, keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER],
    "Memory by kind (MiB)": [
        *(keys.PARAMETERS, keys.GRADIENTS, keys.OPTIMIZER_STATE, keys.BUFFERS),
        *(keys.ACTIVATIONS, keys.KEPT, keys.TEMPORARY),
    ],
    "GPU power (W)": [keys.POWER_DRAW],
    "GPU temperature (°C)": [keys.GPU_TEMPERATURE],
}
#: The user's own curves go first, since eight cards' groups push them far down TensorBoard's other pages.
_LOSS_CHART = {"Loss": ["Multiline", [r"(?i)(?!(.*-)?(memory_by_module|embedding)/).*loss"]]}
_LAYOUT_TAG = b"custom_scalars__config__"
_SEARCHED_BYTES = 2**22


def add_charts(loop: Loop, probes: Iterable[Probe]) -> None:
    """Lay out TensorBoard's Custom Scalars page, with a chart wherever one of its keys is logged."""
    add_layout = partial(_add_layout, list(probes), loop.device.type == "cuda")
    _each_logger(loop, loop.loggers, {TENSORBOARD: add_layout}, "our charts")


def _add_layout(probes: list[Probe], has_cards: bool, logger: Any) -> None:
    def is_logged(template: str) -> bool:
        row = {template.format(i=0): 0.0}
        owners = (probe for probe in probes if probe.selection.callback == keys.DECLARED[template])
        is_readable = has_cards or "{i}" not in template
        return is_readable and any(probe.for_loggers(probe.selection.chosen(row)) == row for probe in owners)

    charts = {
        title: ["Multiline", tags]
        for title, templates in _CHARTS.items()
        # A logger's `prefix` is joined on with a hyphen.
        if (tags := ["(.*-)?" + r"\d+".join(map(re.escape, t.split("{i}"))) + "$" for t in templates if is_logged(t)])
    }
    if charts and not _has_layout(logger):
        logger.experiment.add_custom_scalars({_GROUP: _LOSS_CHART | charts})


def _has_layout(logger: Any) -> bool:
    """TensorBoard keeps a run's latest layout alone, so ours must not follow one of the user's."""
    logger.experiment.flush()
    files, folder = url_to_fs(logger.log_dir)
    events = (path for path in files.ls(folder, detail=False) if "tfevents" in posixpath.basename(path))
    return any(_LAYOUT_TAG in files.cat_file(path, 0, _SEARCHED_BYTES) for path in events)


# The report.

#: The figures of the whole run that a table of runs is worth sorting by.
_FIGURES = (
    *("mfu", "goodput", "samples_per_s", "tokens_per_s", "tflops", "batch_ms", "duration_s"),
    *("gpu_utilization_pct", "peak_memory_mib", "energy_j"),
)
_PAGE = "gpustats-report.html"
_LONGEST_TAG = 1000


def publish_report(loop: Loop, loggers: Iterable[Any], folder: RunFolder | None) -> None:
    """Call once the run's files are closed, however the run has ended."""
    if folder is not None:
        report = _SharedReport(folder)
        senders = {TENSORBOARD: _to_tensorboard, WANDB: _to_wandb, MLFLOW: _to_mlflow}
        _each_logger(loop, loggers, {kind: partial(send, report) for kind, send in senders.items()}, "the report")


class _SharedReport:
    """The loggers' threads share one reading of the run, which counts towards their time."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._diagnosis: Diagnosis | None = None

    @property
    def diagnosis(self) -> Diagnosis:
        with self._lock:
            if self._diagnosis is None:
                with _readable(self._folder) as path:
                    self._diagnosis = diagnose(load_run(path))
            return self._diagnosis

    def figures(self) -> dict[str, float]:
        summary = self.diagnosis.summary
        return {f"{_GROUP}/{name}": summary[name] for name in _FIGURES if name in summary}

    def words(self) -> dict[str, str]:
        diagnosis = self.diagnosis
        return {f"{_GROUP}/verdict": diagnosis.verdict[:_LONGEST_TAG], f"{_GROUP}/status": diagnosis.run.ending.status}

    def page(self) -> str | None:
        """None without the `report` extra, and for a pruned trial, of which a sweep has too many for 5 MB each."""
        with contextlib.suppress(ReportError):
            return None if self.diagnosis.run.ending.status == "pruned" else render_page(self.diagnosis)
        return None


@contextlib.contextmanager
def _readable(folder: RunFolder) -> Iterator[str]:
    """A path that the report can read: the run's own, or a copy of a run that is on a URL."""
    if folder.is_local:
        yield path_for_report(folder)
        return
    with tempfile.TemporaryDirectory() as copy:
        (files := Path(copy, runfiles.FOLDER)).mkdir()
        for name in folder.names():
            if name.endswith((".json", ".jsonl")):
                (files / name).write_bytes(folder.read_bytes(name) or b"")
        yield copy


def _to_tensorboard(report: _SharedReport, logger: Any) -> None:
    show_report(report.diagnosis, screen := Screen())
    # TensorBoard reads Markdown, in which indented text stays as it is.
    text = textwrap.indent(screen.render(), "    ", lambda line: True)
    step = report.diagnosis.run.last_step or 0
    logger.experiment.add_text(f"{lightning.key_prefix(logger)}{_GROUP}/report", text, step)
    logger.experiment.close()  # Lightning may have closed the writer already, in which case we have opened it again.


def _to_wandb(report: _SharedReport, logger: Any) -> None:
    run, prefix = logger.experiment, lightning.key_prefix(logger)
    if run.disabled:
        return
    run.summary.update({prefix + key: value for key, value in {**report.figures(), **report.words()}.items()})
    if page := report.page():
        with tempfile.TemporaryDirectory() as folder:  # W&B takes a copy of the file.
            (file := Path(folder, _PAGE)).write_text(page, encoding="utf-8")
            run.log_artifact(str(file), name=keys.name_for_key(f"{_GROUP}-report-{run.id}"), type="report")


def _to_mlflow(report: _SharedReport, logger: Any) -> None:
    client, prefix = logger.experiment, lightning.key_prefix(logger)
    # MLflow's table shows a metric's value at its highest step, which must not be that of an earlier, longer `fit`.
    logger.log_metrics(report.figures(), 0)
    for key, text in report.words().items():
        client.set_tag(logger.run_id, prefix + key, text)
    if page := report.page():
        client.log_text(logger.run_id, page, prefix + _PAGE)
