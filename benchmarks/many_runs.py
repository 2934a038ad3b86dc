"""How long `lightning-gpustats runs` takes to list a sweep.

    python -m benchmarks.many_runs [--runs N]

The sweep is synthesised in a temporary folder, laid out as Hydra's multirun is. Each run has 200 rows with every key of
a one-card run, a memory trace of 150 modules and 30 hyperparameters, of which 12 differ. One run in ten is as 0.2.0
stored it, with no totals and with its hyperparameters in hparams.yaml. Exits with status 1 if the target is missed.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.report_scale import SAMPLES, fixed_metrics, measure, trace
from lightning_gpustats._format import codec, keys, schema

ROWS, MODULES, BATCHES = 200, 150, 50
HYPERPARAMETERS, DIFFERING = 30, 12
TARGET_S = 10
ROUNDS = 3


def samples_per_s(number):
    return 100.0 + number


def write_run(folder, number):
    (files := folder / "gpustats").mkdir(parents=True)
    (folder / "checkpoints").mkdir()
    chance, rate = random.Random(number), samples_per_s(number)
    batch_s, totals, fixed = SAMPLES / rate, schema.Totals(), fixed_metrics()
    fixed |= {keys.SAMPLE_RATE: rate, keys.INTRA_STEP: 990 * batch_s, keys.INTER_STEP: 10 * batch_s, keys.MFU: 0.4}
    fixed |= {key.format(i=0): 0.0 for key in (keys.XID_ERRORS, keys.ECC_ERRORS)}
    with open(files / "metrics.jsonl", "wb") as file:
        for place in range(1, ROWS + 1):
            row = schema.Row(
                run="a1b2c3d4",
                time=1.7e9 + place * BATCHES * batch_s,
                stage="train",
                step=place * BATCHES - 1,
                batches=BATCHES,
                steady_batches=BATCHES,
                samples=BATCHES * SAMPLES,
                metrics=fixed | {keys.ENERGY.format(i=0): 1234.5678 * place},
            )
            totals.add(row, "trainer")
            file.write(codec.encode_line(row))
    (files / "memory-rank0.jsonl").write_text(json.dumps(trace(2, MODULES)) + "\n")
    given = {f"setting_{n}": chance.random() if n < DIFFERING else f"value {n}" for n in range(HYPERPARAMETERS)}
    (folder / "hparams.yaml").write_text(yaml.dump(given))
    seconds = dict.fromkeys(keys.BUCKETS, 1.0) | {"training": ROWS * BATCHES * batch_s}
    is_old = number % 10 == 0
    description = schema.RunFile(
        run="a1b2c3d4",
        status="finished",
        ended=row.time,
        functions=["fit"],
        callbacks=["GPUStatsMonitor", "MFUMonitor", "MemoryTracerCallback"],
        model="Task",
        accelerator="cuda",
        precision="bf16-mixed",
        world_size=1,
        devices=[schema.Device("cuda", 0, "synthetic", memory_mib=81_559, compute_capability=(9, 0))],
        time_budget=schema.TimeBudget(sum(seconds.values()), seconds),
        totals=None if is_old else totals,
        hyperparameters=None if is_old else given,
    )
    (files / "run.json").write_bytes(codec.encode_document(description))


def write_sweep(folder, runs):
    for number in range(runs):
        write_run(folder / str(number) / "lightning_logs" / "version_0", number)


def check(listing, runs):
    """A fast listing counts only if it is right."""
    found = {row["name"].partition("/")[0]: row["summary"].get("samples_per_s", 0) for row in listing["runs"]}
    is_right = all(abs(found.get(str(number), 0) / samples_per_s(number) - 1) < 1e-9 for number in range(runs))
    return is_right and len(listing["hyperparameters"]) == DIFFERING


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(sweep := Path(folder, "multirun"), runs)
        size_mb = sum(file.stat().st_size for file in sweep.rglob("*") if file.is_file()) / 1e6
        print(f"{runs:,} runs, {size_mb:,.0f} MB, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        command, page = ("-m", "lightning_gpustats", "runs", sweep), Path(folder, "runs.html")
        if not check(json.loads(measure(*command, "--json")[0]), runs):
            sys.exit("The listing is wrong.")
        rounds = [measure(*command, "--sort", "speed", "--html", page) for _ in range(ROUNDS)]
        _, wall_s, cpu_s, peak_mb = zip(*rounds, strict=True)
        missed = statistics.median(wall_s) >= TARGET_S
        print(
            f"text and page: {statistics.median(wall_s):.1f} s ({min(wall_s):.1f} to {max(wall_s):.1f}), "
            f"under {TARGET_S} s{'  MISSED' * missed}"
        )
        print(f"CPU time {statistics.median(cpu_s):.1f} s, peak memory {max(peak_mb):.0f} MB")
        print(f"page {page.stat().st_size / 1e6:.2f} MB")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
