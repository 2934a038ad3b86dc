"""`doctor`: what this machine lets the callbacks measure."""

import contextlib
import importlib.metadata
import json
import os
import platform
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any

from lightning_gpustats import __version__
from lightning_gpustats._format import units
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION
from lightning_gpustats._report.render.terminal import Screen

_PACKAGES = ("torch", "lightning", "pytorch-lightning", "nvidia-ml-py", "plotly", "jinja2")
_CHILD = "import sys; sys.path[:] = sys.argv[1:]; from lightning_gpustats._gpu.checkup import main; main()"
# Importing torch from a cold network disk is slow without being stuck.
_IMPORT_WITHIN_S = 300.0


def examine(timeout_s: float) -> dict[str, Any]:
    """What `doctor --json` prints."""
    found, problems = _ask_hardware(timeout_s)
    cards = [
        {"nvml_index": None, "mig": None, "max_sm_clock_mhz": None, "readings": {}, "missing": {}, **card}
        for card in found.get("cards", [])
    ]
    for card in cards:
        del card["type"]
        hung = [key for key, reason in card["missing"].items() if "hangs" in reason or "no answer" in reason]
        if card["missing"] and not card["readings"]:
            problems.append(f"gpu{card['index']} has no readings: {next(iter(card['missing'].values()))}.")
        elif hung:
            problems.append(f"NVML hangs on gpu{card['index']}'s {', '.join(hung)}.")
    versions = {"lightning_gpustats": __version__, "python": platform.python_version()}
    return {
        "format_version": JSON_FORMAT_VERSION,
        "versions": {
            **versions,
            **{name: _installed_version(name) for name in _PACKAGES},
            "cuda": found.get("cuda"),
            "driver": found.get("driver"),
        },
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "cards": cards,
        "problems": problems,
    }


def _installed_version(package: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _ask_hardware(timeout_s: float) -> tuple[dict[str, Any], list[str]]:
    """What the child process found, and why it stopped short if it did."""
    child = subprocess.Popen(
        [sys.executable, "-c", _CHILD, *sys.path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    threading.Thread(target=_forward, args=(child, lines), daemon=True).start()
    found: dict[str, Any] = {"next": "torch"}
    last_words = ""
    try:
        while stage := found["next"]:
            patience_s = _IMPORT_WITHIN_S if stage == "torch" else timeout_s
            try:
                line = lines.get(timeout=patience_s)
            except queue.Empty:
                return found, [f"{stage} did not answer within {patience_s:g} s. Try nvidia-smi, and see dmesg."]
            if line is None:
                return found, [f"{stage} failed to start: {last_words or 'it crashed with no message'}"]
            if line.startswith('{"checkup"'):
                found.update(json.loads(line)["checkup"])
            else:
                last_words = line.strip() or last_words
        return found, []
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck inside the driver cannot be ended.
            child.wait(2)


def _forward(child: "subprocess.Popen[str]", lines: "queue.SimpleQueue[str | None]") -> None:
    assert child.stdout is not None
    with child.stdout:
        for line in child.stdout:
            lines.put(line)
    lines.put(None)


def show_checkup(checkup: dict[str, Any], screen: Screen) -> None:
    cards, versions = checkup["cards"], checkup["versions"]
    for problem in checkup["problems"]:
        screen.paragraph(problem, style="critical")
    if cards:
        screen.paragraph(f"torch sees {units.counted(len(cards), 'card')}.", style="bold")
    elif not checkup["problems"]:
        why = "CUDA finds no card" if versions["cuda"] else "This build of torch has no CUDA"
        screen.paragraph(f"{why}, so there are no NVML readings.", style="bold")
        screen.paragraph(
            'Times, FLOPs and memory traces work without one; MFUMonitor(peak_tflops="measure") gives MFU.'
        )
    screen.paragraph(", ".join(f"{name} {version}" for name, version in versions.items() if version), style="dim")
    if (visible := checkup["cuda_visible_devices"]) is not None:
        screen.paragraph(f"CUDA_VISIBLE_DEVICES={visible}", style="dim")
    if not (versions["plotly"] and versions["jinja2"]):
        screen.paragraph("report --html needs: pip install plotly jinja2", style="dim")
    for card in cards:
        screen.gap()
        _show_card(card, screen)


def _show_card(card: dict[str, Any], screen: Screen) -> None:
    capability = ".".join(map(str, card["compute_capability"]))
    heading = f"{card['name']}, {units.memory(card['memory_mib'])}, compute capability {capability}"
    screen.paragraph(heading, label=f"gpu{card['index']}  ", style="bold", label_style="bold")
    nvml = "not found" if card["nvml_index"] is None else f"{'a MIG slice of ' * card['mig']}card {card['nvml_index']}"
    peaks = ", ".join(
        f"{dtype} {rate:,.4g}" if rate < 1e3 else f"{dtype} {rate:,.0f}" for dtype, rate in card["peak_tflops"].items()
    )
    lines = {
        "NVML": f"{nvml}, matched by UUID {card['uuid']}",
        "Works": ", ".join(f"{key}={value:,.0f}" for key, value in card["readings"].items()),
        "Missing": _by_reason(card["missing"].items()),
        "Peak": f"dense TFLOP/s: {peaks}"
        if peaks
        else 'unknown: pass MFUMonitor(peak_tflops=...) a number or "measure"',
    }
    for label, text in lines.items():
        screen.paragraph(text, label=f"  {label:<9}")


def _by_reason(missing: Iterable[tuple[str, str]]) -> str:
    keys: dict[str, list[str]] = {}
    for key, reason in missing:
        keys.setdefault(reason, []).append(key)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in keys.items())
