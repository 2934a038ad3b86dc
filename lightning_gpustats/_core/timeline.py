"""Follows what the loop is busy with, and gives each piece of time to the budget and to its batch's window.

The timeline is cut at events that are recorded now and read later. On a GPU these are CUDA events, so timing never
waits for the device. Elsewhere they are readings of the host's clock.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any, NamedTuple, Protocol

import torch

from lightning_gpustats._core.budget import Activity, Delay, StepKind, TimeBudget, WindowTimes
from lightning_gpustats._core.probe import Stage, Step
from lightning_gpustats._format.keys import BUCKETS, Bucket
from lightning_gpustats._log import explain_once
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
        explain_once(f"On {device.type}, times are the host's: queued work is charged to whichever phase waits for it.")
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


class _Group(NamedTuple):
    """A batch together with the wait before it. If `step` is None, a stretch of time that no batch follows."""

    stage: Stage | None
    step: Step | None = None
    times: WindowTimes | None = None
    logger_step: int = 0
    ends_epoch: bool = False


class Timeline:
    """Cuts time into labelled pieces, read in groups. Each starts where the last ended, so they sum to the wall clock.

    On a GPU a piece ends when the device reaches its event. Host work that hides behind queued kernels therefore takes
    no time, and neither does a wait for those kernels: that time belongs to the piece that queued them.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._record = clock.record
        #: The labels of the pieces that have ended since the last group, and the events around those pieces.
        self.labels: list[Activity] = []
        self._events = self._first_events()
        #: The groups that the host has finished and that have not yet been read from the device.
        self.unread: deque[tuple[_Group, list[Activity], list[Event]]] = deque()

    def _first_events(self) -> list[Event]:
        return [] if (event := self._record()) is None else [event]

    def end_piece(self, label: Activity) -> bool:
        """End the running piece. Returns False if the clock is off limits, and the time then goes to the next piece."""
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

    def read(self) -> Iterator[tuple[_Group, list[tuple[Activity, float]]]]:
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
        """Wait until the device has finished all unread groups. It is the only such wait, and is made as a run ends."""
        if self.unread and not self._clock.is_off_limits():
            self._clock.wait_for(self.unread[-1][2][-1])


FORWARD = Activity("training", phase="forward")
BACKWARD = Activity("training", phase="backward")
OPTIMIZER = Activity("training", phase="optimizer")
PLAIN = {bucket: Activity(bucket) for bucket in BUCKETS}

# Events are read in bunches, which is cheaper. These limits bound the live events in a long window or a long gap.
_MOST_UNREAD_GROUPS = 32
_MOST_PIECES = 256
# Batches between look-ups of the current stream, each of which costs ten times as much as recording an event.
_STREAM_EVERY = 64

_ALL_TO_STARTUP: dict[Bucket, Bucket] = dict.fromkeys(BUCKETS, "startup")
_ALL_TO_RESTARTS: dict[Bucket, Bucket] = dict.fromkeys(BUCKETS, "restarts")
_WORK_TO_EVALUATION: dict[Bucket, Bucket] = dict.fromkeys(
    ("training", "generation", "data", "transfer", "ranks", "other"), "evaluation"
)
#: Time in these buckets is no part of a steady rate, and the wait for the next batch may be untypical.
_BREAKS = frozenset({"checkpoints", "evaluation", "compilation", "startup", "restarts"})
# A checkpoint callback's hook runs after every batch, and mostly returns at once.
_SHORTEST_BREAK_MS = 1.0


def bucket_of(activity: Activity, stage: Stage | None, delay: Delay | None) -> Bucket:
    """The bucket of one instant. The budget moves only a slowed batch's extra time to `delay`, and this moves all."""
    if stage != "train":
        return "startup" if stage is None else _WORK_TO_EVALUATION.get(activity.bucket, activity.bucket)
    if activity.bucket != "training" or delay is None:
        return activity.bucket
    return "compilation" if delay == "recompilation" else delay


class Stopwatch:
    """The loop has one main activity at a time: a phase of a step, or whatever comes between steps.

    Sections, such as a hook or a checkpoint, interrupt it and may nest.
    """

    def __init__(self, budget: TimeBudget) -> None:
        self._budget = budget
        self._timeline = Timeline(HostClock())
        self.stage: Stage | None = None
        #: What the host is doing now: the innermost section, or else the main activity.
        self.activity = self._main = PLAIN["startup"]
        self._sections: list[Activity] = []
        #: How many sections were open when the running batch started. The batch's time does not go to them.
        self._sections_around_batch = 0
        self._batch_is_timed = False
        #: Whether the loop fetches all of an optimizer step's batches before the first, so that they share one wait.
        self.fetches_whole_steps = False
        self._wait_was_clean = False
        # The state below is updated as events are read, so it lags behind the host.
        self._has_trained = False
        #: Whether a resumed run is repeating steps that it had already done before.
        self._is_repeating = False
        self._follows_steady_batch = False
        self._opens_epoch = False

    def use_device(self, device: torch.device) -> None:
        self._use(clock_for(device))

    def use_host(self) -> None:
        """Switch to the host's clock. Groups that the device has not finished are lost, as are all on a failed one."""
        self._use(HostClock())

    def _use(self, clock: Clock) -> None:
        with contextlib.suppress(RuntimeError):
            self.cut(self.stage)
            self.read()
        self._timeline = Timeline(clock)

    def switch(self, main: Activity) -> None:
        self._main = main
        if main is not self.activity and len(self._sections) == self._sections_around_batch:
            self._timeline.end_piece(self.activity)
            self.activity = main

    def backward_started(self) -> None:
        if self.activity is OPTIMIZER:  # Another backward shows that the time since the last one was a forward pass.
            self.activity = FORWARD
        self.switch(BACKWARD)

    def enter(self, section: Activity) -> None:
        self._timeline.end_piece(self.activity)
        self._sections.append(section)
        self.activity = section

    def leave(self) -> None:
        timeline, sections = self._timeline, self._sections
        timeline.end_piece(self.activity)
        sections.pop()
        if len(sections) > self._sections_around_batch:
            self.activity = sections[-1]
        else:
            self.activity, self._sections_around_batch = self._main, len(sections)
        if len(timeline.labels) > _MOST_PIECES and self._main.phase is None:
            self.cut(self.stage)
            self.read()

    @contextlib.contextmanager
    def during(self, section: Activity) -> Iterator[None]:
        self.enter(section)
        try:
            yield
        finally:
            self.leave()

    def reassign_section(self, bucket: Bucket) -> bool:
        """Give the innermost section's running piece, and the rest of it, to `bucket`. False outside any section."""
        if len(self._sections) == self._sections_around_batch:
            return False
        self.activity = self._sections[-1] = PLAIN[bucket]
        return True

    def relabel(self, main: Activity) -> None:
        """Change the main activity, backdated to the start of the running piece. An open section is not affected."""
        self._main = main
        if len(self._sections) == self._sections_around_batch:
            self.activity = main

    def hand_over(self, next_stage: Stage) -> None:
        """Book the time since the last batch as the wait for a batch of `next_stage`.

        An evaluation stage gets only the running piece, since earlier ones may be sections that the user has labelled.
        """
        if next_stage != "train":
            self._timeline.end_group(_Group(self.stage))
        self.stage = next_stage
        self.relabel(PLAIN["data"])

    def cut(self, next_stage: Stage | None, *, ends_epoch: bool = False) -> None:
        """End the group here, so that the time since the last batch does not count as a wait for the next."""
        self._timeline.end_piece(self.activity)
        self._timeline.end_group(_Group(self.stage, ends_epoch=ends_epoch))
        self.stage = next_stage

    def batch_started(self) -> None:
        self._batch_is_timed = self._timeline.end_piece(self.activity)
        self._sections_around_batch = len(self._sections)
        self.activity = self._main = FORWARD

    def batch_ended(self, step: Step, times: WindowTimes, logger_step: int, following: Activity) -> None:
        timeline = self._timeline
        if timeline.end_piece(self.activity) and self._batch_is_timed:
            times.unread += timeline.end_group(_Group(step.stage, step, times, logger_step))
        else:
            timeline.end_group(_Group(step.stage))
        self._leave_batch(following)
        if not step.number % _STREAM_EVERY:
            timeline.follow_current_stream()
        if len(timeline.unread) >= _MOST_UNREAD_GROUPS:
            self.read()

    def batch_abandoned(self, following: Activity) -> None:
        self.cut(self.stage)
        self._leave_batch(following)

    def _leave_batch(self, following: Activity) -> None:
        self._main, self._sections_around_batch = following, 0
        self.activity = self._sections[-1] if self._sections else following

    def read(self, *, wait: bool = False) -> None:
        """Add the groups that the device has finished to the budget and to their windows."""
        if wait:
            self._timeline.wait()
        for group, pieces in self._timeline.read():
            moved = self._buckets_moved_in(group)
            self._budget.add(pieces, moved)
            if group.step is None or group.times is None:
                self._follows_steady_batch, self._opens_epoch = False, group.ends_epoch
                continue
            if self._opens_epoch and not moved:
                self._budget.epoch_starts_ms += sum(ms for activity, ms in pieces if activity.bucket == "data")
            step_ms = self._add_to_window(group.step, group.times, pieces)
            if not self._is_repeating:
                kind = StepKind(moved.get("training", "training"), group.step.ends_group)
                self._budget.add_step(kind, step_ms, group.step.slowed_by)

    def _buckets_moved_in(self, group: _Group) -> Mapping[Bucket, Bucket]:
        """Maps each bucket to the one that gets its time in this group's stage. This also updates `steps_done`."""
        if group.stage == "train":
            self._has_trained = True
            if group.step is not None:
                self._is_repeating = group.logger_step < self._budget.steps_done
                if group.step.ends_group and not self._is_repeating:
                    self._budget.steps_done = group.logger_step + 1
        if group.stage is None:
            return {} if self._has_trained else _ALL_TO_STARTUP
        if self._is_repeating:
            return _ALL_TO_RESTARTS
        return {} if group.stage == "train" else _WORK_TO_EVALUATION

    def _add_to_window(self, step: Step, times: WindowTimes, pieces: list[tuple[Activity, float]]) -> float:
        """Add a batch to `times`, and return its step time in ms. A hook counts as waiting even inside the step."""
        steps = times.steady if step.steady else times.disturbed
        phase_totals = steps.phase_totals
        step_ms = wait_ms = ranks_ms = 0.0
        is_clean, has_started = self._follows_steady_batch, False
        for activity, ms in pieces:
            if activity.phase is not None:
                phase_totals[activity.phase] += ms
                step_ms += ms
                has_started = True
            elif activity.bucket == "generation" and step.stage == "train":
                continue  # The rates are those of training alone. Unlike a break, this leaves the wait as usual.
            elif activity.bucket not in _BREAKS or (activity.bucket == "evaluation" and step.stage != "train"):
                ranks_ms += ms if activity.bucket == "ranks" else 0.0
                if has_started:
                    steps.interruptions += ms
                else:
                    wait_ms += ms
            elif ms > _SHORTEST_BREAK_MS:
                is_clean = False
        steps.step.add(step_ms)
        step.pieces, step.follows_steady = pieces, is_clean
        if step.starts_group or not self.fetches_whole_steps:
            self._wait_was_clean = is_clean or self._opens_epoch
        (times.clean_wait if self._wait_was_clean else times.doubtful_wait).add(wait_ms)
        if self._wait_was_clean:
            times.wait_for_ranks.add(ranks_ms)
        times.unread -= 1
        self._follows_steady_batch, self._opens_epoch = step.steady, False
        return step_ms
