"""`out-of-memory`: what the tracer saw as the run failed."""

import math
import re
from typing import Any

from lightning_gpustats._format import units
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.traced_step import mib
from lightning_gpustats._report.rules.finding import MEMORY_TRACER, NOT_APPLICABLE, Finding, Outcome, needs

#: The stored explanation stands alone in the job's output. In a finding, the title has just said this much.
_SAID_IN_THE_TITLE = re.compile(r"^The GPU ran out of memory at step \d+ (?=in |between )")


def out_of_memory(run: Run) -> Outcome:
    if not run.oom_reports:
        if run.ending.status == "failed" and run.is_on_gpu and MEMORY_TRACER not in run.description.callbacks:
            return needs(MEMORY_TRACER, run)
        return None if run.ending.status == "finished" and run.is_on_gpu is not False else NOT_APPLICABLE
    report = min(run.oom_reports, key=lambda report: fields.number(report.get("time")) or math.inf)
    words = {name: fields.text(report.get(name)) or None for name in ("cause", "stage", "module", "phase")}
    step = fields.integer(report.get("step"))
    sizes = {
        f"{name}_mib": mib(report.get(f"{name}_bytes")) for name in ("requested", "allocated", "reserved", "total")
    }
    is_past = _went_on_after(run, report)
    others = report["ranks_affected"] - 1
    return Finding(
        "info" if is_past else "critical",
        f"{'An earlier attempt' if is_past else 'The run'} ran out of memory"
        + (" before training began" if words["stage"] == "setup" else "" if step is None else f" at step {step:,}")
        + (f" on rank {report['rank']}" if report["rank"] or others else "")
        + (f" and {units.counted(others, 'other')}" if others else ""),
        _SAID_IN_THE_TITLE.sub("It was ", fields.text(report.get("explanation"))) or "The report gives no explanation.",
        {
            "rank": report["rank"],
            "step": step,
            **words,
            "batch_size": fields.integer(report.get("batch_size")),
            **sizes,
        },
        [line for line in map(fields.text, fields.sequence(report.get("advice"))) if line]
        or [f"Lower batch_size, and {run.description.wording.accumulate_more} to match."],
    )


def _went_on_after(run: Run, report: dict[str, Any]) -> bool:
    step, time, written = fields.integer(report.get("step")), fields.number(report.get("time")), run.log.written_at
    if step is None or not (time and written and run.windows) or run.ending.status == "failed":
        return False
    return written > time and run.windows.all[-1].step > step
