"""What the sampler knows of each sensor on each card: when to ask, what came back, and what failed.

Readings are kept as time-weighted sums, in constant memory. The training thread reads them without a lock.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._gpu.nvml import SENSORS, Failure, Sensor, Values

_RETRY_S = 1.0
# A reading is fresh until a round after the next is due, and this much longer for a thread that is scheduled late.
_LATENESS_S = 0.25


class Gauge(NamedTuple):
    """All samples of one key so far. It is replaced whole, so another thread never sees half an update."""

    #: The integral of the value over `seconds`.
    area: float
    seconds: float
    latest: float
    sampled_at: float
    fresh_until: float


def add_sample(gauge: Gauge | None, value: float, now: float, lifetime_s: float) -> Gauge:
    """A sample stands for the time since the previous sample. If that had gone stale, the gap gets no weight."""
    if gauge is None:
        return Gauge(0.0, 0.0, value, now, now + lifetime_s)
    area, seconds, _, sampled_at, fresh_until = gauge
    weight = now - sampled_at if now <= fresh_until else 0.0
    return Gauge(area + value * weight, seconds + weight, value, now, now + lifetime_s)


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
        """A key with no sample in the window repeats its latest value if that is fresh, and is otherwise absent."""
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


@dataclass(eq=False, slots=True)
class Query:
    """One sensor on one card."""

    card: int
    sensor: Sensor
    #: For each value that the sensor gives, its key, or None if it is not wanted.
    keys: tuple[str | None, ...]
    period_s: float
    due_at: float = -math.inf
    first_read_at: float = math.inf
    #: For a sensor that is a counter, what it last read.
    counter: float | None = None

    @property
    def wanted_keys(self) -> list[str]:
        return [key for key in self.keys if key is not None]

    def rise_to(self, counter: float) -> float:
        """How far the counter has risen since its last reading."""
        before, self.counter = self.counter, counter
        return 0.0 if before is None else max(0.0, counter - before)  # A driver reload restarts the counters.


class Samples:
    def __init__(
        self,
        cards: Collection[int],
        wanted: Collection[str],
        interval_s: float,
        on_error: Callable[[CardError], None],
    ) -> None:
        """`on_error` is called once for each different error of a card, when that error first occurs."""
        self._interval_s = interval_s
        self._on_error = on_error
        self._errors: set[CardError] = set()
        self.gauges: dict[str, Gauge] = {}
        #: Why a key is absent, or has been at some time.
        self.missing: dict[str, str] = {}
        self.queries = [
            Query(
                card,
                sensor,
                tuple(key.format(i=card) if key in wanted else None for key in sensor.keys),
                max(interval_s * sensor.rounds, sensor.shortest_period_s),
            )
            for card in cards
            for sensor in SENSORS
            if any(key in wanted for key in sensor.keys)
        ]
        self._unexplained: dict[str, list[str]] = {}
        self._energy_from_power: set[int] = set()

    def record(self, query: Query, values: Values, now: float) -> None:
        sensor, gauges, card = query.sensor, self.gauges, query.card
        if sensor.rounds > 1:
            # The next reading is due half a round early, so that jitter does not put it off to the round after. Pauses
            # start short and double, since a run's first readings show its start-up and must not stand for long.
            query.first_read_at = min(query.first_read_at, now)
            pause_s = min(query.period_s - self._interval_s / 2, now - query.first_read_at)
            query.due_at = now + max(pause_s, sensor.shortest_period_s)
        lifetime_s = query.period_s + self._interval_s + _LATENESS_S
        template = sensor.keys[0]
        if template == keys.ENERGY:
            self._add_to_total(template, card, query.rise_to(values[0]), now, lifetime_s)
        elif template == keys.ECC_ERRORS:
            self._add_to_total(template, card, new_errors := query.rise_to(values[0]), now, lifetime_s)
            if new_errors:
                self.record_error(CardError(card, "ecc"))
        elif template == keys.XID_ERRORS:
            self._add_to_total(template, card, len(values), now, lifetime_s)
            for code in values:
                self.record_error(CardError(card, "xid", int(code)))
        else:
            for key, value in zip(query.keys, values, strict=False):
                if key is not None:
                    gauges[key] = add_sample(gauges.get(key), value, now, lifetime_s)
            if template == keys.POWER_DRAW and card in self._energy_from_power:
                self._add_to_total(keys.ENERGY, card, query.rise_to(gauges[query.wanted_keys[0]].area), now, lifetime_s)

    def _add_to_total(self, template: str, card: int, amount: float, now: float, lifetime_s: float) -> None:
        key = template.format(i=card)
        so_far = self.gauges[key].latest if key in self.gauges else 0.0
        # A gauge whose `seconds` stay at zero gives a window its latest value instead of a mean.
        self.gauges[key] = Gauge(0.0, 0.0, so_far + amount, now, now + lifetime_s)

    def record_error(self, error: CardError) -> None:
        if error not in self._errors:
            self._errors.add(error)
            self._on_error(error)

    def record_failure(self, query: Query, failure: Failure, now: float) -> None:
        if failure.kind == "lost":
            for other in self.queries:
                if other.card == query.card and other.due_at < math.inf:
                    self.suspend(other, failure.reason, until=now + _RETRY_S)
            self.record_error(CardError(query.card, "lost"))
        elif failure.kind == "passing":
            self._fail(query, failure.reason, until=now + _RETRY_S)
        elif query.sensor.keys[0] == keys.ENERGY and query.counter is None:
            self._energy_from_power.add(query.card)  # Cards before Volta have no counter.
            query.due_at = math.inf
        else:
            self._fail(query, failure.reason, until=math.inf)

    def _fail(self, query: Query, reason: str, *, until: float) -> None:
        if new_keys := [key for key in query.wanted_keys if key not in self.missing]:
            self._unexplained.setdefault(reason, []).extend(new_keys)
        self.suspend(query, reason, until=until)

    def take_unexplained(self) -> dict[str, list[str]]:
        """The keys that have failed for the first time since the last call, by reason."""
        unexplained, self._unexplained = self._unexplained, {}
        return unexplained

    def suspend(self, query: Query, reason: str, *, until: float) -> None:
        query.due_at = until
        for key in query.wanted_keys:
            self.missing.setdefault(key, reason)
            if key in self.gauges:
                self.gauges[key] = self.gauges[key]._replace(fresh_until=-math.inf)
