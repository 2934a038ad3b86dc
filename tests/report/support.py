"""Runs the command as a user does, and writes runs whose right answers are known."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._cli.main import main
from lightning_gpustats._format.keys import BUCKETS

#: Written by release 0.1.0 on the simulator, and never regenerated: every later release must open it.
STORED_RUN = Path(__file__).parent / "runs" / "format-1"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


def report(path):
    result = command("report", path, "--json")
    assert (result.status, result.err) == (0, "")
    return json.loads(result.out)


def stored_report(name):
    """The report that a release gave of a stored run. 0.2.0 could give less memory as available than the run used."""
    result = json.loads((STORED_RUN.parent / f"{name}.report.json").read_text())
    summary = result["summary"]
    summary["capacity_mib"] = max(summary["capacity_mib"], summary["peak_memory_mib"])
    return result


def findings(path):
    return {finding["id"]: finding for finding in report(path)["findings"]}


def unchecked(path):
    return {entry["id"]: entry["reason"] for entry in report(path)["unchecked"]}


def assert_quiet(path, rule):
    """The rule had its data, and found nothing."""
    result = report(path)
    assert [entry for entry in result["findings"] + result["unchecked"] if entry["id"] == rule] == []


def refusal(*arguments):
    """The one line with which the command refuses."""
    result = command(*arguments)
    assert (result.status, result.out) == (2, "")
    assert len(result.err.splitlines()) == 1
    return result.err


CARD = {"type": "cuda", "index": 0, "name": "NVIDIA H100", "memory_mib": 80_000, "compute_capability": [9, 0]}
HEALTHY = {
    "batch_time/intra_step_ms": 99.0,
    "batch_time/inter_step_ms": 1.0,
    "gpu0/utilization.gpu_pct": 98.0,
    "gpu0/clocks.sm_mhz": 1980.0,
    "gpu0/throttle.thermal_pct": 0.0,
    "gpu0/throttle.power_pct": 0.0,
    "gpu0/torch.allocated_mib": 1000.0,
    "gpu0/torch.peak_allocated_mib": 9000.0,
    "gpu0/torch.reserved_mib": 10_000.0,
    "gpu0/torch.alloc_retries": 0.0,
    "gpu0/memory.free_mib": 69_000.0,
    "gpu0/errors.ecc": 0.0,
    "gpu0/errors.xid": 0.0,
    "host/total_mib": 3000.0,
    "host/private_mib": 2000.0,
    "host/workers_mib": 900.0,
    "host/shm_mib": 100.0,
    "host/limit_mib": 64_000.0,
    "host/available_mib": 60_000.0,
}


def window(number, changes=(), **heading):
    """A row of ten batches of 100 ms on a healthy card, apart from `changes`."""
    row = {"stage": "train", "step": 10 * number + 9, "time": 1e9 + number, "batches": 10, "steady_batches": 10}
    return {**row, **heading, "metrics": {**HEALTHY, **dict(changes)}}


def write_run(folder, rows, **description):
    """For what a Trainer cannot produce here, or only slowly: other cards, many nodes, long runs."""
    files = Path(folder) / "gpustats"
    files.mkdir(parents=True, exist_ok=True)
    defaults = {
        "format_version": 1,
        "run": "abc",
        "status": "finished",
        "accelerator": "cuda",
        "precision": "bf16-mixed",
        "devices": [CARD],
        "world_size": 1,
        "data_parallel_size": 1,
        "nvml": {"cards": {"0": {"max_sm_clock_mhz": 1980}}},
    }
    (files / "run.json").write_text(json.dumps({**defaults, **description}))
    with open(files / "metrics.jsonl", "w") as file:
        for row in rows:
            record = {"format_version": 1, "run": "abc", "time": None, **row}
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
    return folder


def budget(**seconds):
    """The `time_budget` of run.json."""
    return {"seconds": {**dict.fromkeys(BUCKETS, 0), **seconds}}
