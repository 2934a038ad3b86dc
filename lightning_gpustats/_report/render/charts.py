"""The figures that the page draws, thinned so that its size does not grow with the run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.schema import MemoryEvent
from lightning_gpustats._report.read.run import LoggedWindow, Run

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


def _across_ranks(title: str, unit: str, key: str) -> Chart:
    forms = {"highest": keys.RANKS_MAX, "mean": keys.RANKS_MEAN, "lowest": keys.RANKS_MIN}
    return Chart(title, unit, {name: form.format(metric=keys.short_name(key)) for name, form in forms.items()})


_PHASES = {"forward": keys.FORWARD, "backward": keys.BACKWARD, "optimizer": keys.OPTIMIZER, "waiting": keys.INTER_STEP}
_RANKS = (
    Chart("Lag of the slowest rank", "ms", {"lag": keys.SLOWEST_LAG}),
    _across_ranks("Between steps", "ms", keys.INTER_STEP),
    _across_ranks("Forward", "ms", keys.FORWARD),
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
    card_memory = Chart("Card memory in use", "MiB", {"": keys.MEMORY_USED}, keeps_highest=True)
    return [
        Chart("Throughput", unit, {unit: rates[unit]}),
        Chart("MFU", "%", {"MFU": keys.MFU}, scale=100)
        if keys.MFU in run.keys
        else Chart("Model compute", "TFLOP/s", {"TFLOP/s": keys.TFLOPS}),
        Chart("GPU utilisation", "%", {"": keys.GPU_UTILIZATION}),
        Chart(
            "Allocator memory",
            "MiB",
            {name: run.own_card_key(key) for name, key in allocator.items()},
            keeps_highest=True,
        ),
        *[card_memory] * (len(run.cards) > 1 or run.own_card_key(keys.TORCH_RESERVED) not in run.keys),
        Chart("Power", "W", {"": keys.POWER_DRAW}),
        Chart("Temperature", "°C", {"": keys.GPU_TEMPERATURE}, keeps_highest=True),
        Chart("Clock", "MHz", {"": keys.SM_CLOCK}),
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
    phases = _PHASES if keys.FORWARD in run.keys else {"step": keys.INTRA_STEP, "waiting": keys.INTER_STEP}
    by_phase = _fill(Chart("Time per batch", "ms", phases), windows, [])
    timeline = run.trace.timeline() if run.trace else []
    return {
        "over_time": _charts_and_readings(_fill(chart, windows, run.cards) for chart in _over_time(run)),
        "phases": by_phase if by_phase and _has_a_line(by_phase) else None,
        "ranks": _charts_and_readings(_fill(chart, ranks, []) for chart in _RANKS),
        "memory_curve": _memory_curve(timeline) if len(timeline) > 1 else None,
    }


_NO_GROUP: Json = {"charts": [], "readings": []}
NO_CHARTS: Json = {"over_time": _NO_GROUP, "phases": None, "ranks": _NO_GROUP, "memory_curve": None}


def has_charts(data: Json) -> bool:
    return any([data["over_time"]["charts"], data["phases"], data["ranks"]["charts"], data["memory_curve"]])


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
    return {"title": chart["title"], "step": lines[0]["x"][0], "text": "; ".join(values)}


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
    lines = []
    for name, key in key_by_name.items():
        steps, values = [], []
        for group in groups:
            if found := [window.metrics[key] for window in group if key in window.metrics]:
                steps.append(group[-1].step)
                values.append(_rounded(chart.scale * (max(found) if chart.keeps_highest else sum(found) / len(found))))
        if steps:
            lines.append({"name": name, "x": steps, "y": values})
    return {"title": chart.title, "unit": chart.unit, "lines": lines} if lines else None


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
