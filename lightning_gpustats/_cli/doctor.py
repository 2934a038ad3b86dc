"""`doctor`: what the callbacks can measure on this machine. A child process queries the driver, since that may hang."""

import contextlib
import importlib.metadata
import os
import platform
import queue
import subprocess
import sys
import threading
from collections import defaultdict
from typing import IO, Any

import msgspec

from lightning_gpustats import __version__
from lightning_gpustats._format import codec, units
from lightning_gpustats._format.schema import CardCheckup, Checkup
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION
from lightning_gpustats._report.render.terminal import Screen

_PACKAGES = ("torch", "lightning", "pytorch-lightning", "nvidia-ml-py", "plotly", "jinja2")
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from lightning_gpustats._gpu.checkup import main; main()"
# Importing torch from a cold network disk is slow without being stuck.
_IMPORT_WITHIN_S = 300.0


class Examination(msgspec.Struct):
    """What `doctor` prints."""

    #: The version of each package, of CUDA and of the driver, or None if it is absent.
    versions: dict[str, str | None]
    cuda_visible_devices: str | None
    cards: list[CardCheckup]
    problems: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"format_version": JSON_FORMAT_VERSION, **codec.to_dict(self)}

    def show(self, screen: Screen) -> None:
        for problem in self.problems:
            screen.paragraph(problem, style="critical")
        if self.cards:
            screen.paragraph(f"torch sees {units.counted(len(self.cards), 'card')}.", style="bold")
        elif not self.problems:
            why = "CUDA finds no card" if self.versions["cuda"] else "This build of torch has no CUDA"
            screen.paragraph(f"{why}, so there are no NVML readings.", style="bold")
            screen.paragraph(
                'Times, FLOPs and memory traces work without one; MFUMonitor(peak_tflops="measure") gives MFU.'
            )
        screen.paragraph(", ".join(f"{name} {number}" for name, number in self.versions.items() if number), style="dim")
        if self.cuda_visible_devices is not None:
            screen.paragraph(f"CUDA_VISIBLE_DEVICES={self.cuda_visible_devices}", style="dim")
        if not (self.versions["plotly"] and self.versions["jinja2"]):
            screen.paragraph("report --html needs: pip install plotly jinja2", style="dim")
        for card in self.cards:
            screen.gap()
            _show_card(card, screen)


def _show_card(card: CardCheckup, screen: Screen) -> None:
    major, minor = card.compute_capability
    heading = f"{card.name}, {units.memory(card.memory_mib)}, compute capability {major}.{minor}"
    screen.paragraph(heading, label=f"gpu{card.index}  ", style="bold", label_style="bold")
    nvml = "not found" if card.nvml_index is None else f"{'a MIG slice of ' if card.mig else ''}card {card.nvml_index}"
    missing_by_reason = defaultdict(list)
    for key, reason in card.missing.items():
        missing_by_reason[reason].append(key)
    peaks = [f"{dtype} {rate:{',.4g' if rate < 1e3 else ',.0f'}}" for dtype, rate in card.peak_tflops.items()]
    no_peak = 'unknown: pass MFUMonitor(peak_tflops=...) a number or "measure"'
    lines = {
        "NVML": f"{nvml}, matched by UUID {card.uuid}",
        "Works": ", ".join(f"{key}={value:,.0f}" for key, value in card.readings.items()),
        "Missing": "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in missing_by_reason.items()),
        "Peak": f"dense TFLOP/s: {', '.join(peaks)}" if peaks else no_peak,
    }
    for label, text in lines.items():
        screen.paragraph(text, label=f"  {label:<9}")


def examine(timeout_s: float) -> Examination:
    found, problems = _ask_child(timeout_s)
    for card in found.cards:
        hung = [key for key, reason in card.missing.items() if "hangs" in reason or "no answer" in reason]
        if card.missing and not card.readings:
            problems.append(f"gpu{card.index} has no readings: {next(iter(card.missing.values()))}.")
        elif hung:
            problems.append(f"NVML hangs on gpu{card.index}'s {', '.join(hung)}.")
    versions = {
        "lightning_gpustats": __version__,
        "python": platform.python_version(),
        **{name: _installed_version(name) for name in _PACKAGES},
        "cuda": found.cuda,
        "driver": found.driver,
    }
    return Examination(versions, os.environ.get("CUDA_VISIBLE_DEVICES"), found.cards, problems)


def _installed_version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _ask_child(timeout_s: float) -> tuple[Checkup, list[str]]:
    """Return what the child process found, and why it stopped short if it did."""
    child = subprocess.Popen(
        [sys.executable, "-c", _CHILD, *sys.path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    # A pipe cannot be read with a timeout on every platform, but a queue can.
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True).start()
    found, last_message = Checkup(next_stage="torch"), "it crashed with no message"
    try:
        while stage := found.next_stage:
            patience_s = _IMPORT_WITHIN_S if stage == "torch" else timeout_s
            try:
                line = lines.get(timeout=patience_s)
            except queue.Empty:
                return found, [f"{stage} did not answer within {patience_s:g} s. Try nvidia-smi, and see dmesg."]
            if line is None:
                return found, [f"{stage} failed to start: {last_message}"]
            try:
                found = msgspec.json.decode(line, type=Checkup)
            except msgspec.DecodeError:  # The line is a library's warning, or part of a traceback.
                last_message = line.strip() or last_message
        return found, []
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck inside the driver cannot be ended.
            child.wait(2)


def _forward(pipe: IO[str], lines: queue.SimpleQueue[str | None]) -> None:
    """Put each line from the pipe in the queue, and then None once the child has closed the pipe."""
    with pipe:
        for line in pipe:
            lines.put(line)
    lines.put(None)
