"""What is said as `fit` ends."""

import os
import shlex
import statistics

from lightning_gpustats._format import units
from lightning_gpustats._report.diagnosis import diagnose
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read.load import QUICK, load_run
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.render.duration import where_time_went
from lightning_gpustats._report.render.terminal import printable

#: A GPU that works for this share of the time gains little from a larger batch, so the message does not propose one.
BUSY_SHARE = 0.9


def closing_lines(log_dir: str) -> str | None:
    """The duration, the top finding and the report's command. None if the command could not read the run."""
    try:
        run = load_run(log_dir, QUICK)
    except ReportError:
        return None
    lines = [f"Took {where_time_went(run.time_budget)}."] if run.time_budget else []
    if findings := diagnose(run, without=["memory-headroom"] if _gpu_is_busy(run) else []).findings:
        rule, finding = next(iter(findings.items()))
        gain = f", up to {units.speedup(finding.max_speedup)} faster if fixed" if finding.max_speedup else ""
        lines += [f"{finding.title} ({rule}{gain}). {finding.explanation}", finding.advice[0]]
    path = os.path.join(os.curdir, log_dir) if log_dir.startswith("-") else log_dir
    quoted = f'"{path}"' if os.name == "nt" else shlex.quote(path)
    return "\n".join(map(printable, [*lines, f"Full report: lightning-gpustats report {quoted}"]))


def _gpu_is_busy(run: Run) -> bool:
    shares = [window.busy_share(run.cards[0]) for window in run.typical.all] if run.cards else []
    return bool(shares) and statistics.median(shares) >= BUSY_SHARE
