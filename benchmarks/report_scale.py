"""How the report scales: start-up, and a million rows as run files and as a bare metrics.csv.

    python -m benchmarks.report_scale [--rows N]

The run is synthesised in a temporary folder (2.3 GB for a million rows), with every key of a one-card run at full
precision and traces of 10,000 modules. Each figure is from a new process. Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format import keys as _metrics

MODULES = 10_000
TRACES = 4
SAMPLES = 32
JOULES = 123.456789012345
FIRST_STEP_MS, LAST_STEP_MS = 100.0, 200.0
STEP, ENERGY = _metrics.INTRA_STEP, _metrics.ENERGY.format(i=0)
# The callbacks import this before training starts, so only the call is timed.
CLOSING = (
    "import sys, time; from lightning_gpustats._report.render.text import closing_lines; "
    "started = time.perf_counter(); "
    "assert closing_lines(sys.argv[1]); print(time.perf_counter() - started)"
)


def fixed_metrics():
    keys = [key for key, callback in _metrics.SHARED.items() if callback in ("GPUStatsMonitor", "MFUMonitor")]
    keys = [key.format(i=0) for key in keys if not key.startswith("ranks/") and key != _metrics.BUCKET_SECONDS]
    keys += [*_metrics.BUCKET_KEYS.values(), "gpu0/sm.active_pct", "gpu0/tensor.active_pct"]
    return {key: 50 + number / 7 for number, key in enumerate(keys) if key not in (STEP, ENERGY)}


def trace(step, modules=MODULES):
    names = [f"model.layers.{number // 10}.block.sublayer{number % 10}" for number in range(modules)]
    sizes = {"parameter_bytes": 2**20, "activation_bytes": 2**21, "peak_bytes": 2**34}
    order = [*range(modules), *reversed(range(modules))]
    levels = [2**33 + 2**21 * module for module in order for _ in range(2)]
    return {
        "format_version": 1,
        "step": step,
        "batch_size": SAMPLES,
        "start_bytes": levels[0],
        "peak_bytes": max(levels),
        "kinds": {"parameters": modules * 2**20, "activations": modules * 2**21},
        "modules": [{"name": name, "class": "Linear", **sizes} for name in names],
        "events": {
            "time_ms": [number / 8 for number in range(len(levels))],
            "module": [module for module in order for _ in range(2)],
            "phase": ["forward"] * 2 * modules + ["backward"] * 2 * modules,
            "edge": ["before", "after"] * 2 * modules,
            "allocated_bytes": levels,
            "peak_bytes": levels,
            "model_data_bytes": [levels[0]] * len(levels),
        },
    }


def write_run(folder, rows, traces):
    files = folder / "gpustats"
    files.mkdir(parents=True)
    card = {"index": 0, "name": "synthetic", "memory_mib": 81_559, "compute_capability": [9, 0]}
    totals = schema.Totals()
    with open(files / "memory-rank0.jsonl", "w") as file:
        file.writelines(json.dumps(trace(500 * number), separators=(",", ":")) + "\n" for number in range(traces))
    fixed = fixed_metrics()
    as_json, as_csv = json.dumps(fixed, separators=(",", ":"))[1:], ",".join(map(repr, fixed.values()))
    with open(files / "metrics.jsonl", "w") as jsonl, open(folder / "metrics.csv", "w") as csv:
        csv.write(",".join([STEP, ENERGY, *fixed, "step"]) + "\n")
        for row in range(rows):
            ms, joules = FIRST_STEP_MS + (LAST_STEP_MS - FIRST_STEP_MS) * row / rows, JOULES * (row + 1)
            jsonl.write(
                f'{{"format_version":1,"run":"a1b2c3d4","time":{1.7e9 + row / 7},"stage":"train","step":{row},'
                f'"batches":1,"steady_batches":1,"samples":{SAMPLES}.0,"tokens":{SAMPLES * 1024}.0,'
                f'"metrics":{{"{STEP}":{ms},"{ENERGY}":{joules},{as_json}}}\n'
            )
            csv.write(f"{ms},{joules},{as_csv},{row}\n")
            counts = {"batches": 1, "samples": SAMPLES, "tokens": SAMPLES * 1024}
            totals.add(
                schema.Row(time=1.7e9 + row / 7, stage="train", step=row, **counts, metrics={ENERGY: joules}), "trainer"
            )
    description = {"run": "a1b2c3d4", "accelerator": "cuda", "devices": [card], "world_size": 1}
    (files / "run.json").write_text(json.dumps({"format_version": 1, **description, "totals": codec.to_dict(totals)}))


def measure(*arguments, python=sys.executable):
    """A new Python process's output, seconds on the wall clock, CPU seconds and peak memory in MB."""
    started = time.perf_counter()
    with subprocess.Popen([python, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return output, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_mb


def figures(folder, rows):
    """Yields each figure's name, value and target."""
    report = ("-m", "lightning_gpustats", "report")
    write_run(folder / "short", 100, traces=0)
    yield (
        "report of 100 rows, median of 9 (s)",
        statistics.median(measure(*report, folder / "short")[1] for _ in range(9)),
        0.5,
    )
    run, page = folder / "long", folder / "page.html"
    write_run(run, rows, TRACES)
    for name, path, file in (
        ("run files", run, run / "gpustats/metrics.jsonl"),
        ("bare CSV", *[run / "metrics.csv"] * 2),
    ):
        output, wall_s, cpu_s, peak_mb = measure(*report, path, "--json", "--html", page)
        result = json.loads(output)
        summary = result["summary"]
        yield f"{name}: input (MB)", file.stat().st_size / 1e6, None
        yield f"{name}: rows parsed (%)", 100 * result["run"]["share_read"], None
        yield f"{name}: time with the page (s)", wall_s, 10
        yield f"{name}: CPU time (s)", cpu_s, None
        yield f"{name}: peak memory (MB)", peak_mb, 500
        yield f"{name}: page (MB)", page.stat().st_size / 1e6, 10
        yield (
            f"{name}: error of the mean step (%)",
            100 * abs(2 * summary["step_ms"] / (FIRST_STEP_MS + LAST_STEP_MS) - 1),
            0.5,
        )
        yield f"{name}: error of the energy (%)", 100 * abs(summary["energy_j"] / (JOULES * rows) - 1), 1e-6
        if path == run:
            yield (
                f"{name}: error of energy a sample (%)",
                100 * abs(summary["energy_per_sample_j"] * SAMPLES / JOULES - 1),
                1e-6,
            )
    yield (
        "lines at the end of fit, median of 5 (s)",
        statistics.median(float(measure("-c", CLOSING, run)[0]) for _ in range(5)),
        0.3,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    print(
        f"{rows:,} rows of {len(fixed_metrics()) + 2} metrics, Python {sys.version.split()[0]}, {os.cpu_count()} cores"
    )
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for name, value, target in figures(Path(folder), rows):
            misses = target is not None and value >= target
            missed |= misses
            print(f"{name:<44}{value:>10.3f}  {'' if target is None else f'under {target:g}'}{'  MISSED' * misses}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
