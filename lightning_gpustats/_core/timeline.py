"""Cuts the device's timeline into labelled pieces, at events that are recorded now and read later.

On a GPU these are CUDA events, so timing never waits for the device. Elsewhere they are readings of the host's clock.
"""

import time
from collections import deque
from collections.abc import Iterator, MutableSequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from lightning_gpustats._log import inform_once
from lightning_gpustats._torch import private

#: A CUDA event, or a reading of the host's clock. Only the clock that recorded it can read it.
Event = Any


class Clock(Protocol):
    #: Events that have been read, for the clock to record again.
    spare_events: MutableSequence[Event]

    def record(self) -> Event | None:
        """Mark the point after all work queued so far. None if the clock may not be used just now."""

    def is_off_limits(self) -> bool: ...

    def has_passed(self, event: Event, /) -> bool: ...

    def elapsed_ms(self, start: Event, end: Event, /) -> float: ...

    def wait_for(self, event: Event) -> None: ...

    def follow_current_stream(self) -> bool:
        """True if the stream has changed, so that earlier events need not pass before later ones."""


class HostClock:
    def __init__(self) -> None:
        self.spare_events: MutableSequence[Event] = deque(maxlen=0)
        self.record = time.perf_counter

    def is_off_limits(self) -> bool:
        return False

    def has_passed(self, event: float) -> bool:
        return True

    def elapsed_ms(self, start: float, end: float) -> float:
        return (end - start) * 1e3

    def wait_for(self, event: float) -> None:
        pass

    def follow_current_stream(self) -> bool:
        return False


class CudaClock:
    """Pooled CUDA events. They are off limits during graph capture, where recording or querying one is illegal."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device)
        self.spare_events: MutableSequence[Event] = []
        # `torch.cuda` wraps these in Python, which costs more than the calls, and they run several times a step.
        self._event_class = private.CudaEvent
        self.is_off_limits = private.is_capturing
        self.has_passed = self._event_class.query
        self.elapsed_ms = self._event_class.elapsed_time

    def record(self) -> Event | None:
        try:
            if self.is_off_limits():
                return None
            event = self.spare_events.pop() if self.spare_events else self._event_class(enable_timing=True)
            event.record(self._stream)
        except RuntimeError:  # The device has failed. The session records that as the run ends.
            return None
        return event

    def wait_for(self, event: Event) -> None:
        event.synchronize()

    def follow_current_stream(self) -> bool:
        if self.is_off_limits():
            return False
        earlier, self._stream = self._stream, torch.cuda.current_stream(self._device)
        return bool(self._stream != earlier)


def clock_for(device: torch.device) -> Clock:
    if device.type == "cuda":
        return CudaClock(device)
    if device.type != "cpu":
        inform_once(
            "host-clock",
            f"On {device.type}, times are the host's: queued work is charged to whichever phase waits for it.",
        )
    return HostClock()


def lasting_error(device: torch.device | None) -> RuntimeError | None:
    """The error of a CUDA device that has failed, as after a device-side assert. It never waits.

    Such an error surfaces at whichever CUDA call comes next, and then at every later one, so a harmless call shows it.
    """
    try:
        if device is not None and device.type == "cuda" and not private.is_capturing():
            torch.cuda.current_stream(device).query()
    except RuntimeError as error:
        return error.with_traceback(None)  # This call is not where the fault is.
    return None


_Label = TypeVar("_Label")
_Group = TypeVar("_Group")


class Timeline(Generic[_Label, _Group]):
    """Each piece begins where the one before it ended, so the pieces add up to the wall clock.

    On a GPU a piece ends when the device reaches its event. Host work that hides behind queued kernels therefore takes
    no time, and neither does a wait for those kernels: that time belongs to the piece that queued them.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._record = clock.record
        #: The labels of the pieces that have ended since the last group, and the events around those pieces.
        self.labels: list[_Label] = []
        self._events = self._first_events()
        #: The groups that the host has finished and the device has not, as far as we have looked.
        self.unread: deque[tuple[_Group, list[_Label], list[Event]]] = deque()

    def _first_events(self) -> list[Event]:
        return [] if (event := self._record()) is None else [event]

    def end_piece(self, label: _Label) -> bool:
        """False if the clock may not be used just now, in which case the time goes to the next piece."""
        event = self._record()
        if event is None:
            return False
        if self._events:
            self.labels.append(label)
        self._events.append(event)
        return True

    def end_group(self, group: _Group) -> bool:
        """Queue the pieces that have ended since the last group, to be read together. False if there are none."""
        if not self.labels:
            return False
        self.unread.append((group, self.labels, self._events))
        self.labels, self._events = [], self._events[-1:]
        return True

    def follow_current_stream(self) -> None:
        """Call between groups. Events on different streams need not pass in order, so the next group starts afresh."""
        if self._clock.follow_current_stream():
            self.labels, self._events = [], self._first_events()

    def read(self) -> Iterator[tuple[_Group, list[tuple[_Label, float]]]]:
        """Take out the groups that the device has finished, with the milliseconds of their pieces."""
        clock, unread = self._clock, self.unread
        if clock.is_off_limits():
            return
        while unread and clock.has_passed(unread[0][2][-1]):
            group, labels, events = unread.popleft()
            ends = events[1:]
            del events[-1]  # It starts the next group, so it is not spare yet.
            pieces = list(zip(labels, map(clock.elapsed_ms, events, ends), strict=True))
            clock.spare_events.extend(events)
            yield group, pieces

    def wait(self) -> None:
        """The one wait for the device, as a run ends."""
        if self.unread and not self._clock.is_off_limits():
            self._clock.wait_for(self.unread[-1][2][-1])
