"""`report TRACE` on traces from physical cards, and on one of a million events.

    python -m benchmarks.trace_files [FOLDER] [--events N] [--hta PYTHON]

FOLDER holds traces and an `expected.json`, which gives each file's `span_ms`, `compute_ms`, `communication_ms`,
`copies_ms` and `idle_ms`. PYTHON is an interpreter that has HolisticTraceAnalysis, which is then timed on the same
files. Each figure is from a new process. Exits with status 1 if a target is missed.
"""

import argparse
import gzip
import itertools
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.report_scale import measure

SPAN_TOLERANCE, MATMULS_TOLERANCE = 0.005, 0.02
MOST_S, MOST_MB = 20, 2**30 / 1e6
#: TraceLens's convolutions in forward and backward, and its matmuls.
PUBLISHED_MATMULS_MS = {"mi300x_resnet_ddp8_ckpt_stack.json.gz": 4.744 + 5.313 + 0.061}

HTA = """
import logging, sys
from hta.trace_analysis import TraceAnalysis
logging.disable()
try:
    analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir=sys.argv[2])
    analysis.get_temporal_breakdown(visualize=False)
    analysis.get_gpu_kernel_breakdown(visualize=False)
except Exception as error:
    print(f"  HTA stopped with {error!r:.80}")
"""
LAYERS = 1000
MATMUL_US, SMALL_US = 30, 10


def synthetic_events():
    """Steps of a deep model, in the profiler's own proportions and with its fields."""
    ids, now = itertools.count(1), 1_700_000_000_000.0

    def host(category, name, start, length, **args):
        return {"ph": "X", "cat": category, "name": name, "pid": 9, "tid": 9, "ts": start, "dur": length, "args": args}

    for step in itertools.count():
        yield host("user_annotation", f"ProfilerStep#{step}", now, 100 * LAYERS, **{"External id": next(ids)})
        for layer in range(LAYERS):
            yield host("user_annotation", f"module: layers.{layer}", now + 1, 98, **{"External id": next(ids)})
            for name, kernel, length in (
                (
                    "aten::mm",
                    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1",
                    MATMUL_US,
                ),
                (
                    "aten::mul",
                    "void at::native::vectorized_elementwise_kernel<4, at::native::MulFunctor>(int)",
                    SMALL_US,
                ),
            ):
                number = next(ids)
                shapes = {"Input Dims": [[4096, 1024], [1024, 1024]], "Input Strides": [[1024, 1], [1024, 1]]}
                linked = {"External id": number, "correlation": number}
                recorded = {"External id": number, "Sequence number": number, "Input type": ["c10::BFloat16"] * 2}
                yield host("cpu_op", name, now + 2, 20, **recorded, **shapes)
                yield host("cpu_op", "aten::empty", now + 3, 2, **{"External id": next(ids), "Input Dims": [[], []]})
                yield host("cuda_runtime", "cudaLaunchKernel", now + 10, 5, cbid=211, **linked)
                launch = {"device": 0, "stream": 7, "grid": [128, 1, 1], "block": [256, 1, 1], **linked}
                yield {**host("kernel", kernel, now + 16, length, **launch), "pid": 0, "tid": 7}
                for phase in "sf":
                    yield {"ph": phase, "id": number, "pid": 9, "tid": 9, "ts": now + 10, "cat": "ac2g", "name": "ac2g"}
                now += 50


def write_synthetic(path, events):
    """Returns the milliseconds of its matmuls."""
    matmuls = 0
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write('{"schemaVersion": 1, "distributedInfo": {"rank": 0}, "traceEvents": [\n')
        for number, event in enumerate(itertools.islice(synthetic_events(), events)):
            matmuls += "gemm" in event["name"]
            file.write(",\n" * bool(number) + json.dumps(event))
        file.write("\n]}\n")
    return matmuls * MATMUL_US / 1e3


def run(path, hta):
    """Prints the costs, and returns the profile, our seconds and megabytes, and whether the rival was beaten."""
    output, wall_s, cpu_s, peak_mb = measure("-m", "lightning_gpustats", "report", path, "--json")
    print(f"{path.name}\n  ours{wall_s:8.2f} s{cpu_s:8.2f} s of CPU{peak_mb:7.0f} MB")
    wins = True
    if hta is not None:
        output_of_hta, their_s, their_cpu_s, their_mb = measure("-c", HTA, path, path.parent, python=hta)
        print(output_of_hta.decode(), end="")
        wins = cpu_s < their_cpu_s and peak_mb < their_mb
        print(f"  HTA {their_s:8.2f} s{their_cpu_s:8.2f} s of CPU{their_mb:7.0f} MB{'  MISSED' * (not wins)}")
    return json.loads(output)["profile"], wall_s, peak_mb, wins


def is_within(name, value, limit):
    print(f"  {name}: {value:.4g}, target under {limit:.4g}{'  MISSED' * (value >= limit)}")
    return value < limit


def check_folder(folder, hta):
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        profile, _, _, wins = run(folder / name, hta)
        yield wins
        kinds = profile["kinds_ms"]
        found = {f"{kind}_ms": ms for kind, ms in kinds.items()} | {"span_ms": profile["span_ms"]}
        found["compute_ms"] = kinds["products"] + kinds["attention"] + kinds["other_kernels"]
        error = max(abs(found[figure] - ms) for figure, ms in expected.items()) / expected["span_ms"]
        yield is_within("largest error (% of the span)", 100 * error, 100 * SPAN_TOLERANCE)
        if published := PUBLISHED_MATMULS_MS.get(name):
            error = abs(kinds["products"] / published - 1)
            yield is_within("matmuls against TraceLens (%)", 100 * error, 100 * MATMULS_TOLERANCE)


def check_scale(events, hta):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{events}-events.json.gz")
        matmuls_ms = write_synthetic(path, events)
        profile, wall_s, peak_mb, wins = run(path, hta)
    yield wins
    yield is_within("error of the matmuls (%)", 100 * abs(profile["kinds_ms"]["products"] / matmuls_ms - 1), 0.01)
    yield is_within("time (s)", wall_s, MOST_S)
    yield is_within("memory (MB)", peak_mb, MOST_MB)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--events", type=int, default=1_000_000, help="0 leaves the large trace out")
    parser.add_argument("--hta", metavar="PYTHON")
    arguments = parser.parse_args()
    results = list(check_folder(arguments.folder, arguments.hta)) if arguments.folder else []
    results += check_scale(arguments.events, arguments.hta) if arguments.events else []
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
