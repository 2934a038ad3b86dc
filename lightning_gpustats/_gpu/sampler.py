"""The background thread that samples the cards, and what replaces it when a call hangs."""

import contextlib
import copy
import math
import threading
import time
from collections.abc import Callable, Collection, Mapping

from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.schema import Nvml, NvmlCard
from lightning_gpustats._gpu import nvml
from lightning_gpustats._gpu.samples import Query, Samples
from lightning_gpustats._log import inform_once, warn_of_failure, warn_once

_HUNG_AFTER_S = 1.0
# The limit is shorter at the end, since `stop` must return in time even if the first replacement hangs too.
_HUNG_AT_STOP_AFTER_S = 0.4
_STOP_WITHIN_S = 1.5
_RETRY_RELATED_AFTER_S = 30.0
_MOST_STUCK_THREADS = 4


class Sampler:
    """Samples the `wanted` keys on cards given as {CUDA index: UUID}. Only its own thread calls the driver."""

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
        self._start_thread()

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
        # The call must be seen twice, since at first the training thread may only have kept the GIL from the sampler.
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
            self._thread.join(0.02)  # This comes first, so that a thread which only waits for the GIL gets it.
            if (call := self._in_flight) is not None and now - call[1] > _HUNG_AT_STOP_AFTER_S:
                self._replace_thread(call[0])
        if self._thread.is_alive():
            warn_once("nvml-hang", "NVML does not answer, so its readings are absent.", this_rank=True)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="gpustats-nvml", daemon=True)
        self._thread.start()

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
            self._start_thread()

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
                self._stuck[me].due_at = now + (now - asked_at)  # The longer it hung, the longer its rest.
                return False
            self._in_flight = None
            if isinstance(outcome, Exception):
                samples.record_failure(query, nvml.explain(outcome), now)
            else:
                samples.record(query, outcome, now)
        return True

    def _explain_missing(self) -> None:
        """A reading that a card never had is ordinary, whereas one that it loses during the run gets a warning."""
        by_reason = self._samples.take_unexplained()
        text = "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
        if text and self._has_sampled:
            warn_once(text, f"NVML stopped giving {text}. The other readings go on.", this_rank=True)
        elif text:
            inform_once(text, f"Not logged, because NVML cannot read it: {text}.")
        self._has_sampled = True
