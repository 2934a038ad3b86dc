"""The figures that the page draws, thinned so that its size does not grow with the run."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.schema import MemoryEvent
from lightning_gpustats._report.read.run import LoggedWindow, Run
from lightning_gpustats._report.read.summary import ABOVE_PEAK

MOST_POINTS = 600
MOST_EVENTS = 4_000
_MOST_CARDS = 8
LONGEST_NAME = 200

_SCALED_UNITS: dict[str, Callable[[float], str]] = {
    "MiB": units.memory,
    "ms": units.duration,
    "TFLOP/s": units.flop_rate,
}

T = TypeVar("T")
Json = dict[str, Any]


class Chart(NamedTuple):
    title: str
    unit: str
    #: The logged key of each line, by the line's name. A key with `{i}` and an empty name gives a line for each card.
    lines: dict[str, str]
    scale: float = 1.0
    #: Whether thinning keeps each group's highest value instead of its mean.
    keeps_highest: bool = False
    #: Whose figures these are in a run of several ranks.
    whose: str = "rank 0"
    #: The device's peak, before `scale`. A higher value cannot be right, so thinning keeps it and the chart flags it.
    peak: float = math.inf


def _across_ranks(title: str, unit: str, key: str) -> Chart:
    lowest, mean, highest = keys.across_ranks(key)
    return Chart(title, unit, {"highest": highest, "mean": mean, "lowest": lowest}, whose="across ranks")


def _of_cards(title: str, unit: str, key: str, *, keeps_highest: bool = False) -> Chart:
    return Chart(title, unit, {"": key}, keeps_highest=keeps_highest, whose="rank 0's node")


_PHASES = {
    "forward": keys.FORWARD,
    "backward": keys.BACKWARD,
    "optimizer": keys.OPTIMIZER,
    "between steps": keys.INTER_STEP,
}
_LAGS = {"slowest rank": keys.SLOWEST_LAG, "each step's slowest": keys.IMBALANCE}
_LAG = Chart("Lag behind the other ranks", "ms", _LAGS, whose="across ranks")
_RANKS = (
    _across_ranks("Between steps", "ms", keys.INTER_STEP),
    _across_ranks("Forward", "ms", keys.FORWARD),
    _across_ranks("Backward, less waits", "ms", keys.OWN_BACKWARD),
    _across_ranks("Optimizer", "ms", keys.OPTIMIZER),
    _across_ranks("GPU utilisation", "%", keys.GPU_UTILIZATION),
    _across_ranks("Peak memory", "MiB", keys.TORCH_PEAK),
    _across_ranks("Temperature", "°C", keys.GPU_TEMPERATURE),
)


def _over_time(run: Run) -> list[Chart]:
    rates = {
        "tokens/s": keys.TOKEN_RATE,
        "samples/s": keys.SAMPLE_RATE,
        "batches/s": keys.TRAIN_BATCH_RATE if run.stage == "train" else keys.EVAL_BATCH_RATE,
    }
    unit = next((unit for unit, key in rates.items() if key in run.keys), "batches/s")
    allocator = {"reserved": keys.TORCH_RESERVED, "peak": keys.TORCH_PEAK, "allocated": keys.TORCH_ALLOCATED}
    card_memory = _of_cards("Card memory in use", "MiB", keys.MEMORY_USED, keeps_highest=True)
    peak_tflops = run.windows.highest(keys.PEAK_TFLOPS) or math.inf
    return [
        Chart("Throughput", unit, {unit: rates[unit]}, whose="rank 0" if unit == "batches/s" else "all ranks"),
        Chart("MFU", "%", {"MFU": keys.MFU}, scale=100, peak=1)
        if keys.MFU in run.keys
        else Chart("Model compute", "TFLOP/s", {"TFLOP/s": keys.TFLOPS}, peak=peak_tflops),
        _of_cards("GPU utilisation", "%", keys.GPU_UTILIZATION),
        Chart(
            "Allocator memory",
            "MiB",
            {name: run.own_card_key(key) for name, key in allocator.items()},
            keeps_highest=True,
        ),
        *[card_memory] * (len(run.cards) > 1 or run.own_card_key(keys.TORCH_RESERVED) not in run.keys),
        _of_cards("Power", "W", keys.POWER_DRAW),
        _of_cards("Temperature", "°C", keys.GPU_TEMPERATURE, keeps_highest=True),
        _of_cards("Clock", "MHz", keys.SM_CLOCK),
        Chart("Host CPU", "% of a core", {"CPU": keys.HOST_CPU}),
        Chart(
            "Host memory",
            "MiB",
            {"resident": keys.HOST_RSS, "with workers, less mapped files": keys.HOST_TOTAL},
            keeps_highest=True,
        ),
    ]


def chart_data(run: Run) -> Json:
    # Warm-up is left out where possible, because it would set the scale and flatten everything after it.
    windows = _latest_by_step(run.settled.all if len(run.settled) > 1 else run.windows.all)
    ranks = _latest_by_step(run.settled_ranks.all if len(run.settled_ranks) > 1 else run.log.ranks)
    phases = _PHASES if keys.FORWARD in run.keys else {"step": keys.INTRA_STEP, "between steps": keys.INTER_STEP}
    by_phase = _fill(Chart("Time per batch", "ms", phases), windows, [])
    timeline = run.trace.timeline() if run.trace else []
    return {
        "over_time": _charts_and_readings(_fill(chart, windows, run.cards) for chart in _over_time(run)),
        "phases": by_phase if by_phase and _has_a_line(by_phase) else None,
        "lag": _charts_and_readings([_fill(_LAG, ranks, [])]),
        "ranks": _charts_and_readings(_fill(chart, ranks, []) for chart in _RANKS),
        "memory_curve": _memory_curve(timeline) if len(timeline) > 1 else None,
    }


_NO_GROUP: Json = {"charts": [], "readings": []}
NO_CHARTS: Json = {"over_time": _NO_GROUP, "phases": None, "lag": _NO_GROUP, "ranks": _NO_GROUP, "memory_curve": None}


def has_charts(data: Json) -> bool:
    return any(
        [data["phases"], data["memory_curve"], *(data[name]["charts"] for name in ("over_time", "lag", "ranks"))]
    )


def _has_a_line(chart: Json) -> bool:
    return any(len(line["x"]) > 1 for line in chart["lines"])


def _charts_and_readings(filled: Iterable[Json | None]) -> Json:
    """Split into charts to draw and readings in words. A figure logged only once is a reading, not a one-dot chart."""
    charts = list(filter(None, filled))
    return {
        "charts": [chart for chart in charts if _has_a_line(chart)],
        "readings": [_reading(chart) for chart in charts if not _has_a_line(chart)],
    }


def _reading(chart: Json) -> Json:
    unit, lines = chart["unit"], chart["lines"]

    def show(value: float) -> str:
        if unit in _SCALED_UNITS:
            return _SCALED_UNITS[unit](value)
        return units.figure(value) + (unit if unit.startswith("%") else f" {unit}")

    values = [f"{line['name']} " * (len(lines) > 1) + show(line["y"][0]) for line in lines]
    text = "; ".join(values) + f" ({ABOVE_PEAK})" * bool(chart["above_peak"])
    return {"title": chart["title"], "whose": chart["whose"], "step": lines[0]["x"][0], "text": text}


def _latest_by_step(windows: Sequence[LoggedWindow]) -> list[LoggedWindow]:
    """The latest window of each step, in step order. A resume repeats steps, and the line would then run backwards."""
    by_step = {window.step: window for window in windows}
    return [by_step[step] for step in sorted(by_step)]


def _in_groups(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """Split `items` into at most `most` groups of neighbours. Each group becomes one point."""
    size = -(-len(items) // most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _rounded(value: float) -> float:
    """Further digits would only make the page larger."""
    return float(f"{value:.7g}")


def _fill(chart: Chart, windows: Sequence[LoggedWindow], cards: list[int]) -> Json | None:
    key_by_name = chart.lines
    if "" in key_by_name:
        key_by_name = {f"gpu{card}": chart.lines[""].format(i=card) for card in sorted(cards[:_MOST_CARDS])}
    groups = _in_groups(windows, MOST_POINTS)
    lines, above_peak = [], []
    for name, key in key_by_name.items():
        steps, values = [], []
        for group in groups:
            if found := [window.metrics[key] for window in group if key in window.metrics]:
                steps.append(group[-1].step)
                if is_above := max(found) > chart.peak:
                    above_peak.append(steps[-1])
                value = max(found) if chart.keeps_highest or is_above else sum(found) / len(found)
                values.append(_rounded(chart.scale * value))
        if steps:
            lines.append({"name": name, "x": steps, "y": values})
    if not lines:
        return None
    flags = {"above_peak": above_peak, "flag": ABOVE_PEAK}
    return {"title": chart.title, "unit": chart.unit, "whose": chart.whose, "lines": lines, **flags}


def _memory_curve(timeline: list[MemoryEvent]) -> Json:
    events = [max(group, key=lambda event: event.peak_mib) for group in _in_groups(timeline, MOST_EVENTS)]
    return {
        "time_ms": [round(event.time_ms, 4) for event in events],
        "module": [event.module[-LONGEST_NAME:] for event in events],
        "phase": [event.phase[:LONGEST_NAME] for event in events],
        "edge": [event.edge[:LONGEST_NAME] for event in events],
        "allocated": [_rounded(event.allocated_mib) for event in events],
        "peak": [_rounded(event.peak_mib) for event in events],
        "model_data": [_rounded(event.model_data_mib) for event in events],
    }
