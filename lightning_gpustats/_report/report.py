"""`load_report`: the report as a Python object."""

import copy
import os
from typing import Any

from lightning_gpustats._format import handles
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.diagnosis import Diagnosis, diagnose
from lightning_gpustats._report.read.files import folder_of_run, local_path
from lightning_gpustats._report.read.history import read_history
from lightning_gpustats._report.read.load import load_run, read_run
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.render.page import render_for_notebook, write_page
from lightning_gpustats._report.render.terminal import Screen
from lightning_gpustats._report.render.text import show_report


class Report:
    """What `lightning-gpustats report` says of a run. `print` gives the text, and a notebook a small page."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._history: list[dict[str, Any]] | None = None

    @property
    def verdict(self) -> str:
        """What holds the run back most, in one sentence."""
        return self._diagnosis.verdict

    @property
    def summary(self) -> dict[str, float]:
        """Headline figures by name, such as `samples_per_s`, `mfu`, `goodput`, `duration_s` and `peak_memory_mib`.

        A name ends in its unit, and `mfu`, `hfu` and `goodput` are fractions. A figure that the run lacks is absent.
        """
        return dict(self._diagnosis.summary)

    @property
    def findings(self) -> list[dict[str, Any]]:
        """What is wrong with the run, the most urgent first.

        Each is a dict with `id`, `severity` ("critical", "warning" or "info"), `title`, `explanation`, `evidence`
        (figures by name), `advice` (a list of sentences), `seconds_lost`, and `max_speedup`, which is how many times
        faster the run could be with this alone fixed. The last two are None where no lost time can be measured.
        """
        return list(self.to_dict()["findings"])

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every row of the run as a flat dict, ready for `pandas.DataFrame`. The files are read on first use.

        A row has `step`, `stage`, `time` (Unix), `epoch` where that is known, and each key that was stored, whether or
        not the loggers got it. Rows from a CSV file have all its columns, and their `time` is None.
        """
        if self._history is None:
            self._history = read_history(self._diagnosis.run)
        return self._history

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as plain data, which is what `lightning-gpustats report --json` prints."""
        return copy.deepcopy(self._diagnosis.as_json())

    def save_html(self, file: str | os.PathLike[str]) -> None:
        """Write the report as one page of about 5 MB that works offline.

        Args:
            file: The page's path. Missing folders are made, and an existing page is replaced.

        Raises:
            ValueError: If Plotly or Jinja2 is missing, or the file cannot be written or is one of the run's own.
        """
        write_page(self._diagnosis, _as_text("file", file))

    def __repr__(self) -> str:
        show_report(self._diagnosis, screen := Screen())
        return screen.render().rstrip()

    def _repr_html_(self) -> str | None:
        return render_for_notebook(self._diagnosis)  # On None, the notebook shows the text.


def load_report(path: str | os.PathLike[str] | object) -> Report:
    """Diagnose a run, finished or not, as `lightning-gpustats report` does. Torch is not imported.

    Args:
        path: A Trainer of Lightning or Hugging Face, or what `monitor()` returned, for its own run. Or the path of a
            run's log folder, a folder of runs (the newest training is used), a `metrics.csv`, or a trace of
            `torch.profiler`, plain or gzipped.

    Returns:
        An object with `verdict`, `summary`, `findings`, `history`, `to_dict()` and `save_html(file)`. It prints as the
        text report, and a notebook draws it as the page without its charts.

    Raises:
        ValueError: If there is no readable run. The message gives the cause.
    """
    # Classes are matched by name, which needs no torch and works for both of Lightning's import paths.
    if not any(kind.__name__ in ("Trainer", "MonitoredRun", "MonitoredTrainer") for kind in type(path).__mro__):
        return Report(diagnose(load_run(_as_text("path", path, hint=". It may also be a Trainer."))))
    if (address := handles.flushed_address(path)) is None:
        raise ReportError(
            f"This {type(path).__name__} has no run. It gets one once it starts with a monitor such as "
            "GPUStatsMonitor(), unless that is a fast_dev_run. If spawned workers have failed, give their log folder."
        )
    return Report(diagnose(read_run(Run(folder_of_run(local_path(address.folder), address.run)))))


def _as_text(name: str, path: object, hint: str = "") -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, not {path!r}{hint}")
    return os.fsdecode(path)
