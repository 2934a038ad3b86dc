"""Samples the cards on a background thread, and replaces that thread when a call to the driver hangs.

Readings are kept as time-weighted sums, in constant memory. The training thread reads them without a lock.
"""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.schema import Nvml, NvmlCard
from lightning_gpustats._gpu import nvml
from lightning_gpustats._log import explain_once, warn_of_failure, warn_once

_RETRY_S = 1.0
# A reading stays fresh for its period plus one more round, and this much longer in case the thread is scheduled late.
_LATENESS_S = 0.25

_HUNG_AFTER_S = 1.0
# The limit is shorter at the end, since `stop` must return in time even if the first replacement thread hangs too.
_HUNG_AT_STOP_AFTER_S = 0.4
_STOP_WITHIN_S = 1.5
_RETRY_RELATED_AFTER_S = 30.0
_MOST_STUCK_THREADS = 4


class Gauge(NamedTuple):
    """All samples of one key so far. It is replaced whole, so another thread never sees half an update."""

    #: The integral of the value over `seconds`.
    area: float
    seconds: float
    latest: float
    sampled_at: float
    fresh_until: float


def add_sample(gauge: Gauge | None, value: float, now: float, lifetime_s: float, *, fills_gap: bool = False) -> Gauge:
    """Adds a sample, weighted by the time since the previous one, or by zero after a gap that it does not fill."""
    if gauge is None:
        return Gauge(0.0, 0.0, value, now, now + lifetime_s)
    area, seconds, _, sampled_at, fresh_until = gauge
    weight = now - sampled_at if fills_gap or now <= fresh_until else 0.0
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
    sensor: nvml.Sensor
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
    """The state of each sensor on each card: when it is next due, what it has read, and what has failed."""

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
            for sensor in nvml.SENSORS
            if any(key in wanted for key in sensor.keys)
        ]
        self._unexplained: dict[str, list[str]] = {}
        self._energy_from_power: set[int] = set()

    def record(self, query: Query, values: nvml.Values, now: float) -> None:
        sensor, gauges, card = query.sensor, self.gauges, query.card
        if sensor.rounds > 1:
            # The next reading is due half a round early, so that jitter does not put it off to the round after. Pauses
            # start short and double, since a run's first readings show only its start-up and should soon be replaced.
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
            fills_gap = isinstance(values, nvml.MeansSinceLast)
            for key, value in zip(query.keys, values, strict=False):
                if key is not None:
                    gauges[key] = add_sample(gauges.get(key), value, now, lifetime_s, fills_gap=fills_gap)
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

    def record_failure(self, query: Query, failure: nvml.Failure, now: float) -> None:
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


class Sampler:
    """Samples the `wanted` keys on cards given as {CUDA index: UUID}. Only its own thread calls the driver.

    With no cards it starts no thread, and has no readings.
    """

    def __init__(
        self,
        cards: Mapping[int, str],
        wanted: Collection[str],
        interval_s: float,
        on_error: Callable[[CardError], None] = lambda error: None,
    ) -> None:
        """`on_error` is called on that thread, once for each different error of a card."""
        self._uuids = dict(cards)
        self._interval_s = interval_s
        self._samples = Samples(cards, wanted, interval_s, on_error)
        self.gauges = self._samples.gauges
        self._version: str | None = None
        self._cards: dict[int, NvmlCard] = {}
        self._has_sampled = False
        self._stopping = threading.Event()
        #: The query that the driver is answering, and when it was asked.
        self._in_flight: tuple[Query, float] | None = None
        self._suspect: tuple[tuple[Query, float] | None, float] = (None, 0.0)
        #: The threads that were replaced, each with the query that it hung in.
        self._stuck: dict[threading.Thread, Query] = {}
        self._thread = self._new_thread()
        if cards:
            self._thread.start()

    def description(self) -> Nvml:
        """The `nvml` section of run.json, as far as it is known."""
        missing = self._samples.missing.copy()
        cards = {str(index): copy.copy(self._cards.get(index, NvmlCard())) for index in self._uuids}
        for index, card in cards.items():
            card.missing = {key: reason for key, reason in missing.items() if key.startswith(f"gpu{index}/")}
        return Nvml(driver=self._version, cards=cards)

    def check_for_hang(self) -> None:
        """Cheap enough for every batch. A hung call cannot be interrupted, so its thread is replaced."""
        call = self._in_flight
        if call is None or (now := time.monotonic()) - call[1] < _HUNG_AFTER_S / 2:
            return
        # The call must be seen twice: the first time, the sampler may only have been waiting for the GIL.
        if self._suspect[0] is not call:
            self._suspect = (call, now)
        elif now - self._suspect[1] >= _HUNG_AFTER_S / 2:
            self._replace_thread(call[0])

    def stop(self) -> None:
        """Take a last sample and end the thread, within a bounded time. Safe to repeat."""
        if self._stopping.is_set():
            return
        self._stopping.set()
        deadline = time.monotonic() + _STOP_WITHIN_S
        while (now := time.monotonic()) < deadline and self._thread.is_alive():
            # Join before checking for a hang, so that a sampler that was only waiting for the GIL can finish its call.
            self._thread.join(0.02)
            if (call := self._in_flight) is not None and now - call[1] > _HUNG_AT_STOP_AFTER_S:
                self._replace_thread(call[0])
        if self._thread.is_alive():
            warn_once("nvml-hang", "NVML does not answer, so its readings are absent.", this_rank=True)

    def _new_thread(self) -> threading.Thread:
        return threading.Thread(target=self._run, name="gpustats-nvml", daemon=True)

    def _replace_thread(self, hung: Query) -> None:
        self._in_flight = None
        self._stuck = {thread: query for thread, query in self._stuck.items() if thread.is_alive()}
        earlier = list(self._stuck.values())
        self._stuck[self._thread] = hung
        # A second hang shows whether the card or the sensor is to blame.
        whole_card = any(query.card == hung.card for query in earlier)
        every_card = any(query.sensor is hung.sensor for query in earlier)
        for query in self._samples.queries:
            related = (whole_card and query.card == hung.card) or (every_card and query.sensor is hung.sensor)
            if query is hung or (related and query.due_at < math.inf):
                until = math.inf if query is hung else time.monotonic() + _RETRY_RELATED_AFTER_S
                self._samples.suspend(query, "the call hangs", until=until)
        warn_once("nvml-hang", f"NVML hangs on {hung.wanted_keys[0]}; other readings go on.", this_rank=True)
        if len(self._stuck) < _MOST_STUCK_THREADS:
            self._thread = self._new_thread()
            self._thread.start()

    def _run(self) -> None:
        """Each thread opens NVML for itself, so that the library is never shut down under a thread that is stuck."""
        try:
            with contextlib.ExitStack() as cleanup:
                cards = self._open_cards(cleanup)
                if cards:
                    self._sample_until_stopped(cards)
        except Exception as error:
            warn_of_failure("NVML sampling", error)

    def _open_cards(self, cleanup: contextlib.ExitStack) -> dict[int, nvml.Card]:
        try:
            cleanup.enter_context(nvml.opened())
        except Exception as error:
            self._give_up_on(self._uuids, f"NVML cannot start ({nvml.explain(error).reason})")
            return {}
        self._version = nvml.driver_version()
        cards = {}
        for index, uuid in self._uuids.items():
            try:
                cards[index] = cleanup.enter_context(contextlib.closing(nvml.Card(index, uuid)))
                self._cards[index] = cards[index].describe()
            except Exception as error:
                failure = nvml.explain(error)
                self._give_up_on([index], f"NVML cannot find gpu{index} ({failure.reason})")
                if failure.kind == "lost":
                    self._samples.record_error(CardError(index, "lost"))
        return cards

    def _give_up_on(self, indices: Collection[int], reason: str) -> None:
        for query in self._samples.queries:
            if query.card in indices:
                self._samples.suspend(query, reason, until=math.inf)
        warn_once(reason, f"{reason}, so utilisation, power and its other readings are absent.", this_rank=True)

    def _sample_until_stopped(self, cards: dict[int, nvml.Card]) -> None:
        is_last = False
        while not is_last:
            is_last = self._stopping.is_set()
            started = time.monotonic()
            if not self._sample(cards, is_last=is_last):
                return
            self._explain_missing()
            # A slow driver gets a rest between rounds, since its locks also hold up kernel launches.
            self._stopping.wait(max(self._interval_s - (time.monotonic() - started), self._interval_s / 2))

    def _sample(self, cards: dict[int, nvml.Card], *, is_last: bool) -> bool:
        """Read each sensor that is due. False if this thread has meanwhile been replaced, because a call hung."""
        samples, me = self._samples, threading.current_thread()
        now = time.monotonic()
        for query in samples.queries:
            # The last round takes the slower readings early, so that even a short run ends on current ones.
            early_s = query.period_s if is_last and not query.sensor.shortest_period_s else 0.0
            if query.due_at > now + early_s:
                continue
            asked_at = now
            self._in_flight = (query, now)
            try:
                outcome: nvml.Values | Exception = query.sensor.read(cards[query.card])
            except Exception as error:
                outcome = error
            now = time.monotonic()
            if me in self._stuck:
                self._stuck[me].due_at = now + (now - asked_at)  # Retry the query after as long as it hung.
                return False
            self._in_flight = None
            if isinstance(outcome, Exception):
                samples.record_failure(query, nvml.explain(outcome), now)
            else:
                samples.record(query, outcome, now)
        return True

    def _explain_missing(self) -> None:
        """Report newly failed readings. One that a card never had is ordinary, but one lost mid-run gets a warning."""
        by_reason = self._samples.take_unexplained()
        text = "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
        if text and self._has_sampled:
            warn_once(text, f"NVML stopped giving {text}. The other readings go on.", this_rank=True)
        elif text:
            explain_once(f"Not logged, because NVML cannot read it: {text}.")
        self._has_sampled = True
