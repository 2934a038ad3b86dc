"""One `fit`, `validate`, `test` or `predict`: turns a loop's events into batches, windows and rows."""

import contextlib
import functools
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from lightning_gpustats import _log as log
from lightning_gpustats._core.budget import Activity, TimeBudget
from lightning_gpustats._core.dashboards import add_charts, publish_report
from lightning_gpustats._core.ending import Ending, point_to_report
from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.loggers import log_window
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Metrics, Probe, ProbeSet, Schedule, Stage, Step, Window
from lightning_gpustats._core.stack_sampler import StackSampler
from lightning_gpustats._core.timeline import FORWARD, OPTIMIZER, PLAIN, Stopwatch, lasting_error
from lightning_gpustats._core.watchdog import Position, Watchdog
from lightning_gpustats._core.writer import Writer, describe_loader
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Status
from lightning_gpustats._torch import private

_POLL_S = 0.002
#: A late row finds its epoch among this many of the latest windows.
_MOST_WINDOWS_LATE = 1024


class ProbeFactory(NamedTuple):
    """What a session needs of one callback."""

    name: str
    #: It returns None if the callback has nothing to do on this rank.
    make: Callable[["Session"], Probe | None]
    samples_stacks: bool


_NO_STEP = Step("train", None, number=-1, group=0, starts_group=True, phase=None)


class Session:
    """One session drives the probes of all our callbacks, so their order makes no difference.

    A loop reports its events in the order of the methods below, all on the training thread. No event raises: an
    error of ours closes the session with one warning, and later events do nothing.
    """

    def __init__(self, loop: Loop, factories: Sequence[ProbeFactory], evaluated: Counter[str] | None = None) -> None:
        """The time budget starts here. `evaluated` carries the evaluation stages' logger steps between sessions."""
        log.set_rank(loop.rank)
        self.loop = loop
        self.budget = TimeBudget()
        self.stopwatch = Stopwatch(self.budget)
        self.schedule = Schedule()
        self.writer = Writer(loop, self.budget)
        #: None until a stage starts, since asking a device for its state would make a CUDA context on it.
        self._device: torch.device | None = None
        self._probes = ProbeSet(self._device_error)
        self.backlog = Backlog(loop, self._probes, self.stopwatch, self.writer)
        #: Whether the session has been closed.
        self.is_off = False
        #: Whether the run failed before any stage began. Probes are then made only to explain that.
        self.has_failed_early = False
        #: The latest batch of any stage. It is running while it has a phase.
        self.step = _NO_STEP
        self._factories = factories
        self._evaluated = Counter() if evaluated is None else evaluated
        self._has_opened_writer = False
        self._has_probes = False
        #: The stages that have started and not ended, innermost last.
        self._stages: list[Stage] = []
        self._latest_steps: dict[Stage, Step] = {}
        self._windows: dict[Stage, Window] = {}
        self._starts_group = True
        #: The id of the latest exception to leave a step or a section, and what the loop was doing there.
        self._raised: tuple[int, Activity] | None = None
        self.watchdog = Watchdog(loop, self.writer, self._position)
        self._ending = Ending(loop, on_exit=self.failed)
        state = functools.partial(attrgetter("stopwatch.activity", "stopwatch.stage", "step.slowed_by"), self)
        self._sampler = StackSampler(loop, state, is_wanted=any(factory.samples_stacks for factory in factories))

    @property
    def stage(self) -> Stage | None:
        """The innermost stage that has started and not ended."""
        return next(iter(self._stages[-1:]), None)

    def _device_error(self) -> RuntimeError | None:
        return lasting_error(self._device)

    def _position(self) -> Position:
        """Where the loop is. The threads of the watchdog and the writer call this too."""
        step, activity = self.step, self.stopwatch.activity
        return Position(
            self.stage or ("setup" if step is _NO_STEP else "teardown"),
            self.loop.logger_step if self.loop.function == "fit" else max(0, step.number),
            activity.name or activity.phase or activity.bucket,
            step.number,
        )

    # The start of a stage.

    @never_raises
    def stage_started(self, stage: Stage) -> None:
        """Validation may start and end inside training."""
        self.abandon_batch()
        self._ending.forget()
        if not self._has_probes:
            self._start_probes()
        if stage == "train":
            self.writer.run.train_loaders = [describe_loader(loader) for loader in self.loop.train_loaders]
        self._stages.append(stage)
        self._windows[stage] = self._first_window(stage)
        self.schedule.stage_started()
        self._sampler.stage_changed(stage)
        self._probes.call(Probe.stage_started, stage)
        self.stopwatch.cut(stage)
        self.stopwatch.switch(self._between_batches())

    def _first_window(self, stage: Stage) -> Window:
        """Once a loop has begun to train, an evaluation is one row at the training step, where the user's rows are."""
        loop = self.loop
        if "train" in self._stages[:-1]:
            return Window(stage, self._windows["train"].step, epoch=loop.epoch)
        if loop.function == "fit" or loop.logger_step:
            return Window(stage, loop.logger_step, epoch=loop.epoch)
        return Window(stage, shared_step=0)

    def _start_probes(self) -> None:
        """Put off until a stage starts: before that the model may not be built, placed or restored."""
        self._has_probes = True
        self._device = self.loop.device
        self.stopwatch.use_device(self._device)
        self._open_writer()
        self._add_probes()
        add_charts(self.loop, self._probes)
        self.watchdog.start()
        self._sampler.start(self.writer)
        self.writer.start(self.watchdog.progress)

    def _add_probes(self) -> None:
        for factory in self._factories:
            self._probes.add(factory.name, functools.partial(factory.make, self))

    def add_check(self, name: str, make_probe: Callable[[], Probe]) -> None:
        """A callback's factory may add probes that log no metric. Each fails alone."""
        self._probes.add(name, make_probe)

    def _open_writer(self, *, has_failed: bool = False) -> None:
        if not self._has_opened_writer:
            self._has_opened_writer = True
            self.writer.open([factory.name for factory in self._factories], has_failed=has_failed)

    def _between_batches(self, *, is_logging_step: bool = False) -> Activity:
        if self._stages[-1:] == ["train"]:
            return PLAIN[self.loop.bucket_between_batches(is_logging_step)]
        # Outside any stage the loop is setting up, or undoing that, as when it moves the model off the device.
        return PLAIN["other" if self._stages else "startup"]

    # One batch.

    @never_raises
    def batch_started(self, batch: Any) -> None:
        """`batch` is None if the step fetches the batch itself. `batch_ended` then supplies it."""
        if self.step.phase is not None:
            self.abandon_batch()
        stage, self._raised = self._stages[-1], None
        before = self._latest_steps.get(stage, _NO_STEP)
        starts_group = self._starts_group or stage != "train"
        number, group = before.number + 1, before.group + starts_group
        step = Step(stage, batch, number, group, starts_group, first_node=private.next_node_number())
        self.step = self._latest_steps[stage] = step
        self.schedule.batch_started(step)
        self.stopwatch.batch_started()
        self._probes.call(Probe.batch_started, step)

    @never_raises
    def backward_started(self, loss: object) -> None:
        if (step := self.step).phase is not None:
            step.phase, step.forward_nodes = "backward", private.next_node_number() - step.first_node
            step.passes += 1
            self.stopwatch.backward_started()
            step.loss = loss
            self._probes.call(Probe.backward_started, step)
            step.loss = None

    @never_raises
    def backward_ended(self) -> None:
        if (step := self.step).phase is not None:
            step.phase = "after backward"
            self._probes.call(Probe.backward_ended, step)
            self.stopwatch.switch(OPTIMIZER)

    @never_raises
    def optimizer_started(self) -> None:
        if (step := self.step).phase is not None:
            step.phase = "optimizer"
            self.stopwatch.switch(OPTIMIZER)
            self._probes.call(Probe.optimizer_started, step)

    @never_raises
    def optimizer_ended(self) -> None:
        """Needed only where another forward may follow in the same batch."""
        if self.step.phase is not None:
            self._probes.call(Probe.optimizer_ended, self.step)
            self.stopwatch.switch(FORWARD)

    @never_raises
    def batch_ended(self, batch: Any, ends_group: bool = True, is_stopping: bool = False) -> None:
        """`ends_group` says that the optimizer has stepped. As in Lightning, `is_stopping` forces that step to log."""
        step, window = self.step, self._windows[self._stages[-1]]
        is_due = self._advance(window, ends_group, is_stopping)
        following = self._between_batches(is_logging_step=is_due)
        if step.phase is not None:  # Lightning ends a batch that is None without starting it.
            step.batch, step.ends_group = batch, ends_group
            self.schedule.batch_ended(step)
            # Monitoring's own time is worth measuring only at a logging step, or after a batch that is not steady.
            has_work = is_due or not step.steady
            self.stopwatch.batch_ended(step, window.times, window.step, PLAIN["monitoring"] if has_work else following)
            self._probes.call(Probe.batch_ended, step)
            step.end()
            if step.slowed_by == "recompilation":
                self.writer.run.recompilations = self.schedule.recompilations.describe()
            window.batches += 1
            window.steady_batches += step.steady
        if is_due:
            self._close_window(window.stage)
        if self.backlog.rows:
            self.backlog.write_ready()
        self.stopwatch.switch(following)

    def _advance(self, window: Window, ends_group: bool, is_stopping: bool) -> bool:
        """Move the window to the logger's step for the batch that is ending. True if that is a logging step."""
        if window.stage == "train":
            self._starts_group = ends_group
            window.step, window.epoch = self.loop.logger_step, self.loop.epoch
        elif window.shared_step is None:
            return False
        else:
            window.step, window.shared_step = self._evaluated[window.stage], self._evaluated.total()
            self._evaluated[window.stage] += 1
        every = self.loop.log_every_n_steps
        return ends_group and every > 0 and ((window.step + 1) % every == 0 or is_stopping)

    def _close_window(self, stage: Stage) -> None:
        window = self._windows[stage]
        if window.batches and stage != "sanity":
            self._windows[stage] = Window(stage, window.step, window.shared_step, window.epoch)
            self.backlog.add_window(window)

    @never_raises
    def group_ended(self) -> None:
        """The optimizer has stepped, although the last training batch ended with `ends_group` false."""
        if self._advance(self._windows["train"], ends_group=True, is_stopping=False):
            self._close_window("train")

    @never_raises
    def row_is_due(self) -> None:
        """Between training batches: the loop is about to log, on a step that may be none of our logging steps."""
        with self.stopwatch.during(PLAIN["monitoring"]):
            self._close_window("train")

    @never_raises
    def abandon_batch(self) -> None:
        """The running batch, if there is one, will not end."""
        if (step := self.step).phase is not None:
            self.stopwatch.batch_abandoned(self._between_batches())
            self._probes.call(Probe.batch_abandoned, step)
            step.end()

    # Time that belongs to no phase of a batch.

    def section(self, bucket: Bucket, name: str | None = None) -> "Section":
        """A context manager, which can be reused and nested, whose time goes to `bucket` and to the hook `name`."""
        return Section(self, Activity(bucket, name))

    @never_raises
    def enter_section(self, activity: Activity) -> None:
        self.stopwatch.enter(activity)

    @never_raises
    def leave_section(self) -> None:
        self.stopwatch.leave()

    @never_raises
    def switch_to(self, bucket: Bucket) -> None:
        """Between batches: until the next one starts, time that no section claims goes to `bucket`."""
        if self.step.phase is None:
            self.stopwatch.switch(PLAIN[bucket])

    @never_raises
    def epoch_ended(self) -> None:
        """Restarting the loader is a real cost, so the next wait goes into `clean_wait`, even after validation."""
        self.abandon_batch()
        self.stopwatch.cut(self.stage, ends_epoch=True)

    @never_raises
    def checkpoint_saving(self) -> None:
        """Lightning 2.2 has no span for some saves, so book the enclosing section or batch as a checkpoint."""
        if not self.stopwatch.reassign_section("checkpoints") and self.step.phase is not None:
            self.step.steady, self.step.slowed_by = False, "checkpoints"

    # The end of a stage.

    @never_raises
    def stage_ended(self) -> None:
        self.abandon_batch()
        stage = self._stages.pop()
        self._sampler.stage_changed("train")
        self.stopwatch.cut(self.stage)
        self.stopwatch.switch(PLAIN["monitoring"])
        self._close_window(stage)
        self._probes.call(Probe.stage_ended, stage)
        if self._stages or stage == "sanity":
            self.backlog.write_ready()
        else:
            self.backlog.write_until_last_window()
            self.stopwatch.cut(None)
            self.stopwatch.read(wait=True)
            self._stop_probes()
        self.stopwatch.switch(self._between_batches())

    @never_raises
    def end_stages(self) -> None:
        """End any stage that has not ended, while the loggers still take rows."""
        while self._stages and not self.is_off:
            self.stage_ended()

    @never_raises
    def start_again(self) -> None:
        """The loop has caught an error, and will train from its beginning. Steps that it repeats are restarts."""
        self.stopwatch.relabel(PLAIN["restarts"])
        self.end_stages()
        self.switch_to("restarts")
        self._latest_steps, self._starts_group = {}, True

    def _stop_probes(self) -> None:
        """Write every row that is left, with whatever is known of it, and take the probes off the model."""
        self.stopwatch.use_host()
        self._probes.run_ending()
        self.backlog.write_all()
        self._probes.close()
        self._has_probes = False
        self.backlog.write_all()  # A probe may add a last row as it closes.

    # The end of the run.

    def note_where_raised(self, exception: BaseException) -> None:
        """Call before an exception leaves a step or a section. Only its id is kept, since it holds tensors."""
        if type(exception) is not GeneratorExit and (self._raised is None or self._raised[0] != id(exception)):
            self._raised = id(exception), self.stopwatch.activity

    @never_raises
    def exception_rising(self, exception: BaseException) -> None:
        """The exception may yet be caught. It counts as the run's end if the process exits with no other event."""
        self._ending.record(exception, self._position(), self._device_error())

    @never_raises
    def failed(self, exception: BaseException | None) -> None:
        """The user's exception ends the run. Nothing here waits for the device, which may be what hangs."""
        self.watchdog.stop()
        if self._raised is not None and self._raised[0] == id(exception):
            self.stopwatch.relabel(self._raised[1])
        if isinstance(exception, KeyboardInterrupt):
            self.watchdog.interrupted(exception)
        if exception is not None:
            self.exception_rising(exception)
        self._open_writer(has_failed=True)
        if exception is not None and not self._has_probes:
            self.has_failed_early = True
            self._add_probes()
        self._probes.call(Probe.run_failed, exception)
        self._ending.write(self.writer.folder)
        try:
            self.abandon_batch()
            for stage in self._stages:
                self._close_window(stage)
            self._stop_probes()
        finally:
            self._close(self._ending.status)

    @never_raises
    def finished(self, status: Status = "finished") -> None:
        """The run is over with no exception, and so is any stage that has not ended."""
        self.end_stages()
        if (error := self._device_error()) is None:
            self._close(status)
        elif not self.is_off:  # The user's code has caught the error, or has made no CUDA call since it occurred.
            log.warn_once("device-failed", f"The GPU has failed, so the run counts as failed. {error}", this_rank=True)
            self.failed(error)

    def give_up(self, error: Exception) -> None:
        """An error of ours ends the monitoring, and not the training.

        A failed device is no error of ours. The session then stays open, to record the exception that the user's next
        CUDA call raises.
        """
        if self._device_error() is None:
            log.warn_of_failure("Monitoring", error)
            self.close()

    def close(self) -> None:
        """Release everything, although the run has not been seen to finish or fail. Safe to repeat."""
        with contextlib.suppress(Exception):
            self._close(self._ending.status)

    def _close(self, status: Status) -> None:
        if self.is_off:
            return
        self.is_off = True
        self._ending.cancel()
        self.watchdog.stop()
        self._sampler.close()
        self.step.end()
        self._probes.close()
        self.stopwatch.use_host()
        self.budget.close()
        self.writer.close(status)
        if status != "unknown":
            publish_report(self.loop, self.loop.loggers, self.writer.folder)
        if status == "finished":
            point_to_report(self.loop, self.writer.folder)


class Section:
    """The context manager that `Session.section` returns. Like the session's other events, it never raises."""

    def __init__(self, session: Session, activity: Activity) -> None:
        self._session, self._activity = session, activity

    def __enter__(self) -> None:
        self._session.enter_section(self._activity)

    def __exit__(self, kind: object = None, exception: BaseException | None = None, _: object = None) -> None:
        if exception is not None:
            self._session.note_where_raised(exception)
        self._session.leave_section()


class Backlog:
    """The queue of rows. A closed window waits here until the device has finished its work, so the host need not."""

    def __init__(self, loop: Loop, probes: ProbeSet, stopwatch: Stopwatch, writer: Writer) -> None:
        self._loop, self._probes, self._stopwatch, self._writer = loop, probes, stopwatch, writer
        self.rows: deque[Window] = deque()
        self._recent_epochs: deque[tuple[int, int | None]] = deque(maxlen=_MOST_WINDOWS_LATE)

    def add_window(self, window: Window) -> None:
        window.time = time.time()
        self._probes.collect(Probe.window_closed, window)
        self.rows.append(window)
        self._recent_epochs.append((window.step, window.epoch))

    def add_late(self, probe: Probe, step: int, metrics: Metrics) -> None:
        """More metrics for a training step whose window has been closed. Any thread may call this."""
        self.rows.append(Window("train", step, metrics={probe: dict(metrics)}))

    def write_ready(self) -> None:
        self._stopwatch.read()
        while self.rows and _is_ready(self.rows[0]):
            self._write(self.rows.popleft())

    def write_until_last_window(self) -> None:
        """Write all but the last window as the device finishes each, so each gets the NVML samples of its own time."""
        while sum(row.batches > 0 for row in self.rows.copy()) > 1:
            time.sleep(_POLL_S)
            self.write_ready()

    def write_all(self) -> None:
        """Write each row with whatever is known of it, whether or not the device has finished its work."""
        while self.rows:
            self._write(self.rows.popleft())

    def _write(self, row: Window) -> None:
        if row.batches:
            self._probes.collect(Probe.window_timed, row)
        else:
            row.time = time.time()
            row.epoch = next((epoch for step, epoch in reversed(self._recent_epochs) if step <= row.step), None)
        self._writer.write_window(row)
        with self._stopwatch.during(PLAIN["logging"]):
            log_window(self._loop, row)


def _is_ready(row: Window) -> bool:
    return not row.times.unread and all(has_arrived() for has_arrived in row.awaited)
