"""Runs the `console` blocks of a docs page, and compares what they print with what the page shows.

A block holds commands after `$ `, each followed by its output, in which `...` stands for any text. A shell would import
torch anew for each command, so scripts run in processes that are forked from a server which has imported it.
"""

import contextlib
import importlib.util
import io
import multiprocessing
import os
import re
import runpy
import shlex
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from lightning_gpustats._cli.main import main
from lightning_gpustats._format.keys import BUCKET_KEYS
from tests.support import ROOT

SIMULATOR = "tests/simgpu/run"
#: What `tests/simgpu/run lightning-gpustats run --trace-time examples/slow_run.py NAME` wrote, without the raw trace
#: and with paths from the clone's root.
#: Nothing in it is measured again, so the pages must give its figures exactly.
STORED_RUN = "examples/simulated_run"
_PATIENCE_S = 300

_NUMBER = r"<?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"
_SHARE = rf"(?:{'|'.join(BUCKET_KEYS)}|the rest) {_NUMBER}%"
#: Each of these depends on time, so it matches any other of its kind. Even the buckets' order depends on time.
_TIMED = [
    rf"{_SHARE}(?:, {_SHARE})*",
    rf"{_NUMBER} (?:µs|ms|s|min)\b",
    rf"{_NUMBER}%",
    rf"{_NUMBER}x\b",
    rf"ratio of {_NUMBER}",
    rf"at or after step {_NUMBER}",
    rf"finished {_NUMBER}",  # A run's speed follows its status in the table of `runs`.
]
#: Sizes do not depend on time, but differ a little between releases of torch.
_SIZE, _SIZE_TOLERANCE = rf"{_NUMBER} [KMG]iB", 0.05


class Command(NamedTuple):
    line: str
    shown: str


def only_light_dependencies(folder):
    """A PYTHONPATH with which `python -S` finds this package and what the report needs, but no torch or Plotly."""
    folder.mkdir(exist_ok=True)
    for name in ("msgspec", "psutil", "rich", "pygments", "typing_extensions"):
        spec = importlib.util.find_spec(name)
        source = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
        if not (folder / source.name).exists():
            (folder / source.name).symlink_to(source)
    return os.pathsep.join([str(ROOT), str(folder)])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(block):
    parts = re.split(r"^\$ (.*)\n", block.replace("\\\n", ""), flags=re.MULTILINE)
    return [Command(line, shown) for line, shown in zip(parts[1::2], parts[2::2], strict=True)]


def agrees(shown, printed, *, exactly=False):
    """Whether the words are the same, wherever the lines break. With `exactly`, the figures must be the same too."""
    kinds = [r" ?\.\.\. ?"] if exactly else [r" ?\.\.\. ?", _SIZE, *_TIMED]
    pattern, sizes = "", []
    for place, part in enumerate(re.split(f"({'|'.join(kinds)})", " ".join(shown.split()))):
        if place % 2 == 0:
            pattern += re.escape(part)
        elif part.strip() == "...":
            pattern += ".*?"
        elif re.fullmatch(_SIZE, part):
            pattern += f"({_SIZE})"
            sizes.append(_kib(part))
        else:
            pattern += next(kind for kind in _TIMED if re.fullmatch(kind, part))
    match = re.fullmatch(pattern, " ".join(printed.split()))
    return bool(match) and list(map(_kib, match.groups())) == pytest.approx(sizes, rel=_SIZE_TOLERANCE)


def _kib(size):
    number, unit = size.split()
    return float(number.replace(",", "")) * 1024 ** "KMG".index(unit[0])


class Console:
    """The little of a shell that the pages use: variables, `&`, `kill -9 $!` and `echo $?`."""

    def __init__(self):
        self._status = 0
        self._job = None

    def follow(self, page_commands):
        assert page_commands
        try:
            for command, following in zip(page_commands, [*page_commands[1:], None], strict=True):
                printed, exactly = self._run(command.line), STORED_RUN in command.line
                # A reader waits until the background job has got far enough, and so do we.
                deadline = time.monotonic() + _PATIENCE_S
                while self._job and self._job.is_alive() and time.monotonic() < deadline:
                    if agrees(command.shown, printed, exactly=exactly):
                        break
                    time.sleep(0.5)
                    printed = self._run(command.line)
                message = f"$ {command.line}\nThe page shows:\n{command.shown}\nIt printed:\n{printed}"
                assert agrees(command.shown, printed, exactly=exactly), message
                assert "failed and is off" not in printed, message
                shows_failure = "Error" in command.shown or (following is not None and following.line == "echo $?")
                assert (self._status != 0) == shows_failure, message
        finally:
            self._kill_job()

    def _run(self, line):
        earlier_status, self._status = self._status, 0
        words = shlex.split(line)
        if line == "echo $?":
            return str(earlier_status)
        if line == "kill -9 $!":
            self._kill_job()
            return ""
        if words[-1] == "&":
            self._job = _start(words[:-1], os.devnull)
            return ""
        if words[0] == "lightning-gpustats" and words[1] in ("report", "runs", "compare"):  # These need no torch.
            with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
                self._status = main(words[1:])
            return output.getvalue()
        self._status, printed = run_forked(words)
        return printed

    def _kill_job(self):
        job, self._job = self._job, None
        if job is not None:
            job.kill()
            job.join()


def run_forked(words):
    """Run `python SCRIPT` or `lightning-gpustats`, after any `NAME=VALUE`. Returns the exit status and the output."""
    with tempfile.NamedTemporaryFile() as output:
        process = _start(words, output.name)
        process.join()
        return process.exitcode, Path(output.name).read_text(encoding="utf-8")


def _start(words, output):
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_execute, args=(words, output, os.getcwd()))
    process.start()
    return process


def _execute(words, output, folder):
    os.chdir(folder)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    multiprocessing.set_start_method("fork", force=True)  # A loader's workers would otherwise import torch again.
    while "=" in words[0]:
        os.environ.update([words.pop(0).split("=", 1)])
    if words[0] == SIMULATOR:  # The test itself runs under the simulator.
        words.pop(0)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        _make_sleep_dominate()
    if words[0] == "python":
        _run_script(words[1:])
    else:
        assert words[0] == "lightning-gpustats"
        os.execve = _become_script
        sys.exit(main(words[1:]))


def _become_script(python, arguments, environment):
    os.environ.update(environment)
    _run_script(arguments[arguments.index("--") + 1 :])
    sys.exit()


def _run_script(arguments):
    sys.argv = arguments
    sys.path.insert(0, os.path.abspath(os.path.dirname(arguments[0])))
    runpy.run_path(arguments[0], run_name="__main__")


_real_sleep, _slept = time.sleep, 0.0


def sleep(seconds):
    global _slept
    if threading.current_thread() is threading.main_thread():
        _slept, seconds = _slept + seconds, seconds / 5
    _real_sleep(seconds)


def _make_sleep_dominate():
    """The examples plant their faults with sleeps. On this clock those count in full, and all else a thousandth.

    No load on the machine can then add a finding or change their order. A sleep lasts only a fifth of its time, which
    is enough for the stack sampler, to which our function must look like Python's own.
    """
    sleep.__code__ = sleep.__code__.replace(co_filename=os.path.join(os.path.dirname(os.__file__), "time.py"))
    real_clock = time.perf_counter
    time.perf_counter, time.sleep = lambda: real_clock() / 1000 + _slept, sleep
