"""Time-weighted means of sampled values, in constant memory and without a lock."""

import math
from typing import NamedTuple


class Gauge(NamedTuple):
    """All samples of one key so far. It is replaced whole, so another thread never sees half an update."""

    #: The integral of the value over `seconds`.
    area: float
    seconds: float
    latest: float
    sampled_at: float
    fresh_until: float


def add_sample(gauge: Gauge | None, value: float, now: float, lifetime_s: float) -> Gauge:
    """A sample stands for the time since the one before, unless that one had gone stale: that gap is unknown."""
    if gauge is None:
        return Gauge(0.0, 0.0, value, now, now + lifetime_s)
    area, seconds, _, sampled_at, fresh_until = gauge
    weight = now - sampled_at if now <= fresh_until else 0.0
    return Gauge(area + value * weight, seconds + weight, value, now, now + lifetime_s)


def expired(gauge: Gauge) -> Gauge:
    return gauge._replace(fresh_until=-math.inf)


class WindowMeans:
    """Means from one `take` to the next, leaving out the time between `pause` and `resume`. It starts paused."""

    def __init__(self, gauges: dict[str, Gauge]) -> None:
        self._gauges = gauges
        self._start: dict[str, Gauge] | None = None
        self._sums: dict[str, tuple[float, float]] = {}

    def resume(self) -> None:
        self._start = self._gauges.copy()

    def pause(self) -> None:
        self._accumulate()
        self._start = None

    def take(self, now: float) -> dict[str, float]:
        """A key with no sample in the window repeats its latest if that is fresh, and is otherwise absent."""
        gauges = self._accumulate()
        means = {key: gauge.latest for key, gauge in gauges.items() if now <= gauge.fresh_until}
        if self._sums:
            means.update({key: area / seconds for key, (area, seconds) in self._sums.items()})
            self._sums = {}
        return means

    def _accumulate(self) -> dict[str, Gauge]:
        gauges, start = self._gauges.copy(), self._start
        if start is None or gauges == start:
            return gauges
        for key, gauge in gauges.items():
            area_before, seconds_before = start[key][:2] if key in start else (0.0, 0.0)
            if gauge.seconds > seconds_before:
                area, seconds = self._sums.get(key, (0.0, 0.0))
                self._sums[key] = (area + gauge.area - area_before, seconds + gauge.seconds - seconds_before)
        self._start = gauges
        return gauges
