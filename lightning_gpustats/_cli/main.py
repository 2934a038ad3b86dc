"""The `lightning-gpustats` command: its arguments, its exit statuses, and `report`, `runs` and `compare`.

A module that only one command needs is imported inside that command, so that `report` starts quickly and without torch.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from lightning_gpustats import __version__
from lightning_gpustats._report import NoRunYet, ReportError
from lightning_gpustats._report.comparison import Comparison, parse_gate
from lightning_gpustats._report.diagnosis import Diagnosis, diagnose
from lightning_gpustats._report.read.load import load_run
from lightning_gpustats._report.render.terminal import OutputError, Screen, printable, progress_bar, write
from lightning_gpustats._report.render.text import show_comparison, show_report

PROGRAM = "lightning-gpustats"
OK, CHECK_FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 130, 141

_LONGEST_WAIT_S = 3600
_WATCH_INTERVAL_S = 2
# `--watch` sleeps at least this many times as long as its last read took. Reading a long run takes seconds of CPU time,
# which the job may need if it is on the same machine.
_REST_PER_SECOND_OF_READING = 4
_RUN_HELP = "a run's folder, a folder of runs (the newest training is used), a metrics.csv, or a torch.profiler trace"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        if sys.stdout is None:
            raise ReportError("Cannot write the output: stdout is closed.")
        return _dispatch(arguments)
    except ReportError as error:
        return _refuse(error)
    except OutputError as error:
        _discard(sys.stdout)
        return PIPE_CLOSED if error.is_pipe_closed else _refuse(error)  # A closed pipe, as with `| head`, is no fault.
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch(arguments: Sequence[str] | None) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(arguments)
    except SystemExit:
        write(sys.stdout, "")  # Flushes what `--help` or `--version` wrote.
        raise
    if options.command is None:
        write(sys.stdout, parser.format_help())
        return BAD_INPUT
    command: Callable[[argparse.Namespace], int] = options.command
    return command(options)


def _refuse(error: Exception) -> int:
    try:
        if sys.stderr is not None:
            write(sys.stderr, f"{PROGRAM}: {printable(str(error))}\n")
    except OutputError:
        _discard(sys.stderr)
    return BAD_INPUT


def _discard(stream: TextIO) -> None:
    """Point a broken stream at the null device. Otherwise Python's flush at exit would print a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _parser() -> argparse.ArgumentParser:
    # Flags cannot be abbreviated, because a new flag could make a script's abbreviation ambiguous.
    parser = argparse.ArgumentParser(
        prog=PROGRAM, description="Says what holds a Lightning run back, and what to change.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    parser.set_defaults(command=None, html=None, watch=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, command: Callable[[argparse.Namespace], int], purpose: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=f"{purpose}.", allow_abbrev=False)
        if command is not _run:
            subparser.add_argument("--json", action="store_true", help="print JSON instead of text")
        subparser.set_defaults(command=command)
        return subparser

    report = add("report", _report, "Diagnose one run")
    report.add_argument("run", metavar="LOG_DIR", help=_RUN_HELP)
    report.add_argument("--html", metavar="FILE", help="also write a page with charts that works offline")
    report.add_argument("--watch", action="store_true", help="redraw as the run goes on, until it ends")
    report.add_argument(
        "--interval", metavar="SECONDS", type=float, help=f"how often --watch looks (default: {_WATCH_INTERVAL_S})"
    )

    runs = add("runs", _runs, "List many runs, with the hyperparameters and settings that differ")
    runs.add_argument("folders", metavar="FOLDER", nargs="+", help="a folder with runs anywhere below it")
    runs.add_argument(
        "--sort",
        metavar="FIGURE",
        default="name",
        help="speed, mfu or any other figure, best first; or name (the default), status, a hyperparameter or a setting",
    )
    runs.add_argument("--html", metavar="FILE", help="also write a sortable page that works offline")

    run = add("run", _run, "Run an unchanged Lightning or Hugging Face script with the monitors that it lacks")
    run.usage = "%(prog)s [--trace-time] [--set NAME=VALUE] SCRIPT [ARGS ...]"
    run.add_argument("--trace-time", action="store_true", help="also profile a few steps, for time by module")
    run.add_argument(
        "--set",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="give an argument to the monitors that take it, as in peak_tflops=500 or 'keys=gpu*/power.*,flops/*'; "
        "may be repeated",
    )
    run.add_argument("script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="a Python file, and its own arguments")

    compare = add("compare", _compare, "Show what changed between two runs")
    compare.add_argument("a", metavar="A", help=f"the baseline: {_RUN_HELP}")
    compare.add_argument("b", metavar="B", help="the run to judge")
    compare.add_argument(
        "--fail-below",
        metavar="METRIC=RATIO",
        action="append",
        default=[],
        help="exit with status 1 if B/A is below RATIO (A/B for times, memory and energy), as in samples_per_s=0.95; "
        "may be repeated",
    )

    estimate = add("estimate", _estimate, "Say whether training fits on a card, without the card")
    estimate.add_argument("target", metavar="FILE.py:FUNCTION", help="a function that returns a model and one batch")
    estimate.add_argument("--gpu", metavar="NAME", help="such as H100 or A100-40GB (default: this machine's card)")
    estimate.add_argument("--memory-gib", metavar="GIB", type=float, help="the card's memory, if it is not listed")
    estimate.add_argument("--precision", default="32-true", help="as for the Trainer (default: 32-true)")
    estimate.add_argument("--strategy", default="auto", help="auto, ddp or fsdp (default: auto)")
    estimate.add_argument("--devices", metavar="N", type=int, default=1, help="the number of cards (default: 1)")
    estimate.add_argument("--accumulate-grad-batches", metavar="N", type=int, default=1, help="as for the Trainer")

    doctor = add("doctor", _doctor, "List the cards, the readings that work, and the peak that MFU would use")
    doctor.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=60, help="how long to wait for the driver (default: 60)"
    )
    return parser


def _report(options: argparse.Namespace) -> int:
    if options.interval is not None and not options.watch:
        raise ReportError("--interval is for --watch.")
    interval_s = _checked_seconds("--interval", _WATCH_INTERVAL_S if options.interval is None else options.interval)
    redraws = options.watch and sys.stdout.isatty() and not options.json
    diagnoses = _watch(options.run, interval_s, repeats=redraws) if options.watch else [_diagnose(options.run)]
    for diagnosis in diagnoses:
        if options.html is not None:
            from lightning_gpustats._report.render.page import write_page

            write_page(diagnosis, options.html)
        _print(options, diagnosis.as_json, partial(show_report, diagnosis), clears=redraws)
    return OK


def _diagnose(path: str) -> Diagnosis:
    with progress_bar(f"Reading {os.path.basename(path)}") as on_progress:
        return diagnose(load_run(path, on_progress=on_progress))


def _watch(path: str, interval_s: float, *, repeats: bool) -> Iterator[Diagnosis]:
    """Yield diagnoses until the run ends. Without `repeats`, yield only when its status, steps or findings change."""
    shown: object = None
    while True:
        started = time.monotonic()
        try:
            diagnosis = _diagnose(path)
        except NoRunYet:
            if shown is None:
                write(sys.stderr, f"Waiting for a run in {printable(path)}.\n")
                shown = ""
        else:
            status, goes_on = diagnosis.run.ending.status, diagnosis.run.is_followed_by_live_job
            state = status, goes_on, diagnosis.summary.get("steps"), list(diagnosis.findings)
            if repeats or state != shown:
                yield diagnosis
                shown = state
            if status not in ("", "running") and not goes_on:
                return
        time.sleep(max(interval_s, _REST_PER_SECOND_OF_READING * (time.monotonic() - started)))


def _runs(options: argparse.Namespace) -> int:
    from lightning_gpustats._report.render.page import save_page
    from lightning_gpustats._report.render.sweep import render_sweep, show_sweep
    from lightning_gpustats._report.sweep import Sweep

    with progress_bar("Reading runs") as on_progress:
        sweep = Sweep(options.folders, options.sort, on_progress)
    if options.html is not None:
        save_page(render_sweep(sweep), options.html)
    _print(options, sweep.as_json, partial(show_sweep, sweep))
    return OK


def _run(options: argparse.Namespace) -> int:
    from lightning_gpustats._cli.launch import launch

    command = options.script[1:] if options.script[:1] == ["--"] else options.script
    return launch(command, options.set, traces_time=options.trace_time)


def _compare(options: argparse.Namespace) -> int:
    limits = [parse_gate(argument) for argument in options.fail_below]
    comparison = Comparison(_diagnose(options.a), _diagnose(options.b), limits)
    _print(options, comparison.as_json, partial(show_comparison, comparison))
    return OK if comparison.passed else CHECK_FAILED


def _estimate(options: argparse.Namespace) -> int:
    from lightning_gpustats._cli.estimate import estimate_target

    estimate = estimate_target(options)
    from lightning_gpustats._estimate.result import show_estimate  # It imports torch, so bad names are refused first.

    _print(options, estimate.to_dict, partial(show_estimate, estimate))
    return OK


def _doctor(options: argparse.Namespace) -> int:
    from lightning_gpustats._cli.doctor import examine

    examination = examine(_checked_seconds("--timeout", options.timeout))
    _print(options, examination.as_json, examination.show)
    return CHECK_FAILED if examination.problems else OK


def _print(
    options: argparse.Namespace,
    as_json: Callable[[], dict[str, Any]],
    show: Callable[[Screen], None],
    *,
    clears: bool = False,
) -> None:
    """`clears` empties the terminal first. Rich's `Live` would cut off a report that is taller than the terminal."""
    if options.json:
        write(sys.stdout, json.dumps(as_json(), indent=None if options.watch else 2, allow_nan=False) + "\n")
    else:
        show(screen := Screen(sys.stdout))
        screen.paragraph(options.html or "", label="Page: ", style="bold")
        write(sys.stdout, screen.render(clears=clears))


def _checked_seconds(flag: str, seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_WAIT_S:
        raise ReportError(f"{flag} takes seconds above 0 and up to {_LONGEST_WAIT_S}, not {seconds:g}.")
    return seconds
