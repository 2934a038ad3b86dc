"""Turns a loop's steps, backward passes and optimizer steps into the session's events."""

import contextlib
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from lightning_gpustats import _log as log
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.loggers import finalize_loggers
from lightning_gpustats._core.probe import Stage
from lightning_gpustats._core.ranks import follow_rank_zero
from lightning_gpustats._core.timeline import OPTIMIZER, PLAIN
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._loops.adapter import Adapter
from lightning_gpustats._loops.plain import PlainLoop
from lightning_gpustats._loops.watch import BackwardWatch, UpdateWatch
from lightning_gpustats._torch.autograd import SavedTensors


class Driver(Adapter):
    """The adapter of a plain or a Fabric loop, in which a batch normally ends with its `with` block.

    In two states the batch stays open until the loop's next event. It "awaits its step" if the loop steps the optimizer
    after the block. It has "raised" if the block did, since the report of a failure needs the batch as it was.
    """

    def __init__(self, loop: PlainLoop, monitors: Sequence[Monitor] | None) -> None:
        super().__init__(loop, monitors)
        self._loop, self._progress = loop, loop.progress
        self._stopwatch = self._session.stopwatch
        self._stage: Stage | None = None
        self._state: Literal["none", "training", "evaluating", "awaits its step", "raised"] = "none"
        self._batch: Any = None
        self._is_in_closure = False
        self._steps_after_block = False
        self._has_seen_batch = self._has_seen_backward = False
        #: Reads the first training step's graph, which shows the loop's precision.
        self._saved = SavedTensors()
        self._start()

    @never_raises
    def _start(self) -> None:
        self._backward = BackwardWatch(self._backward_started, self._backward_ended, self._cleanup)
        self._updates = UpdateWatch(
            self._loop.optimizers, self._optimizer_started, self._optimizer_ended, self._cleanup
        )
        if self._loop.world_size > 1:
            follow_rank_zero(self._loop.rank)
        if self._loop.optimizers:
            self._saved.start()
            self._cleanup.callback(self._saved.stop)
            self._stage = "train"
            self._session.stage_started("train")
            self._stopwatch.relabel(PLAIN["startup"])

    @never_raises
    def step_entered(self, batch: Any, stage: Stage) -> None:
        self._end_open_batch("data")
        if stage != self._stage:
            self._change_stage(stage)
        self._batch, self._has_seen_batch, self._is_in_closure = batch, True, False
        self._state = "training" if stage == "train" else "evaluating"
        self._thread = threading.get_ident()
        self._session.batch_started(batch)
        if stage == "train":
            self._backward.thread = self._thread

    def _change_stage(self, stage: Stage) -> None:
        """End any evaluation stage and start `stage`. Training stays open, as during a Trainer's validation."""
        if self._stage is None:
            self._loop.function = "test" if stage == "test" else "predict" if stage == "predict" else "validate"
        if self._has_seen_batch:  # The loop has been fetching the new stage's first batch.
            self._stopwatch.hand_over(stage)
        if self._stage not in (None, "train"):
            self._session.stage_ended()
        if stage != "train":
            self._session.stage_started(stage)
        self._stage = stage

    @never_raises
    def step_left(self, exception: BaseException | None) -> None:
        self._backward.thread = None
        if exception is not None:
            self._session.note_where_raised(exception)
            self._state, self._batch = "raised", None
            self._stopwatch.switch(PLAIN["other"])
        elif self._state == "evaluating":
            batch, self._batch, self._state = self._batch, None, "none"
            self._session.batch_ended(batch)
            self._stopwatch.relabel(PLAIN["data"])  # The next batch may be a training one.
        elif self._steps_after_block and self._progress.expects_step and not self._updates.have_all_stepped:
            self._state = "awaits its step"
        else:
            self._end_training_batch()

    def _end_training_batch(self) -> None:
        progress = self._progress
        # As under a Trainer, a batch with no backward pass counts as a step, unless gradients are accumulating.
        ends_group = self._updates.is_step_over or not (progress.batches or self._session.step.passes)
        batch, self._batch, self._state = self._batch, None, "none"
        self._session.batch_ended(batch, ends_group)
        progress.batches += 1
        if ends_group:
            self._count_step()

    def _count_step(self) -> None:
        self._progress.step_ended()
        self._updates.forget()
        self._session.writer.run.accumulate_grad_batches = self._progress.usual_batches

    def _count_missed_step(self) -> None:
        """Notice a step that was taken, or skipped, after its last batch had ended."""
        if self._updates.is_step_over:
            if self._progress.batches:
                self._session.group_ended()
                self._count_step()
            self._updates.forget()

    @never_raises
    def _end_open_batch(self, bucket: Bucket) -> None:
        """End a batch that has outlasted its `with` block. Time spent awaiting an optimizer step goes to `bucket`."""
        if self._state == "awaits its step":
            self._stopwatch.relabel(PLAIN[bucket])
            self._end_training_batch()
        elif self._state == "raised":
            self._state = "none"
            self._session.abandon_batch()
        if self._state == "none":
            self._count_missed_step()

    @never_raises
    def _backward_started(self, outputs: Sequence[Any]) -> None:
        if self._progress.batches and self._session.step.phase == "forward":  # Many loops clear gradients only now.
            self._count_missed_step()
        if not self._has_seen_backward:
            self._has_seen_backward = True
            self._loop.first_backward_started(outputs, self._saved)
            self._saved.stop()
            self._session.writer.run.precision = self._loop.precision
        self._session.backward_started(next(iter(outputs), None))

    @never_raises
    def _backward_ended(self) -> None:
        self._updates.backward_ended()
        self._session.backward_ended()
        if self._is_in_closure:
            self._session.optimizer_started()

    def _optimizer_is_a_phase(self) -> bool:
        """Whether to time this update as a phase: not outside a training batch, in backward, or on another thread."""
        is_open = self._state in ("training", "awaits its step")
        return is_open and self._session.step.phase != "backward" and threading.get_ident() == self._thread

    @never_raises
    def _optimizer_started(self, has_closure: bool) -> None:
        if self._state == "none" and self._stage == "train":
            self._steps_after_block = True
            self._session.switch_to("training")
        elif self._optimizer_is_a_phase():
            self._is_in_closure = has_closure
            if not has_closure:
                self._session.optimizer_started()

    @never_raises
    def _optimizer_ended(self) -> None:
        if self._state == "none" and self._stage == "train":
            self._count_missed_step()
            self._session.switch_to("data")
        elif self._state == "awaits its step" and self._updates.have_all_stepped:
            self._end_training_batch()
        elif self._optimizer_is_a_phase():
            self._is_in_closure = False
            self._session.optimizer_ended()
            self._stopwatch.relabel(OPTIMIZER)  # If a backward pass follows, this time becomes forward.

    def section(self, bucket: Bucket, name: str | None) -> AbstractContextManager[None]:
        if threading.get_ident() != self._thread:
            return contextlib.nullcontext()
        self._end_open_batch("data")
        return self._session.section(bucket, name)

    def run_ended(self, exception: BaseException | None) -> None:
        with self._cleanup:
            self._end_session(exception)
        self._batch = None
        finalize_loggers(self._loop, "success" if exception is None else "failed")
        self._loop.release()

    def _end_session(self, exception: BaseException | None) -> None:
        if exception is None:
            self._end_open_batch("other")
            if self._has_seen_batch:  # No batch followed, so the loop was not waiting for one.
                self._stopwatch.hand_over("train")
                self._stopwatch.relabel(PLAIN["other"])
            self._warn_of_nothing_seen()
            self._session.finished()
        else:
            self._session.failed(exception)

    def _warn_of_nothing_seen(self) -> None:
        if self.is_off:
            return
        if not self._has_seen_batch:
            log.warn_once("loop:no-step", "monitor() saw no step. Put each batch's work in `with run.step(batch):`.")
        elif self._progress.batches and not self._progress.has_stepped:
            log.warn_once(
                "loop:no-update",
                f"monitor() saw {self._progress.batches} training batches and no optimizer step, so it logged only one "
                "row. Was it given the optimizer that the loop uses?",
            )
