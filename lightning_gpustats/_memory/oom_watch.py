"""Notices that the GPU has run out of memory, and reports it if that ends the run."""

import contextlib
import logging
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch

from lightning_gpustats import _log as log
from lightning_gpustats._core.devices import allocator_stats
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Stage, Step
from lightning_gpustats._format import runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._memory import oom_observer, oom_scene
from lightning_gpustats._memory.baseline import Baselines
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.ledger import BrokenHistoryError
from lightning_gpustats._memory.model_data import foresee
from lightning_gpustats._memory.oom_advice import Setup
from lightning_gpustats._memory.oom_cause import explain
from lightning_gpustats._memory.oom_observer import Refusal
from lightning_gpustats._memory.recorder import Recorder
from lightning_gpustats._memory.trace import Trace, describe_batch
from lightning_gpustats._report.advice import wording_for
from lightning_gpustats._report.fit import has_bfloat16
from lightning_gpustats._torch import private


class _Held(NamedTuple):
    report: dict[str, Any]
    snapshot: dict[str, Any] | None
    #: How far the run had come. Any other value later shows that it went on.
    progress: object
    #: How many requests the allocator had met by then.
    allocations: int


class OomWatch:
    """Looks when the allocator refuses, since the step's memory is freed as the exception rises.

    The user may catch that exception, so the report is held back, and dropped if the run goes on.
    """

    def __init__(self, loop: Loop, folder: RunFolder | None, take_census: Callable[[], Census]) -> None:
        self._loop, self._folder, self._take_census = loop, folder, take_census
        #: Set while a batch is being recorded.
        self.recorder: Recorder | None = None
        self._stage: Stage | Literal["setup"] = "setup"
        #: The latest batch, which may have ended.
        self._step: Step | None = None
        self._recorded: oom_scene.RecordedBatch | None = None
        self._baselines = Baselines()
        self._allocated_at_start = 0
        self._held: _Held | None = None
        self._stop_observing = oom_observer.observe(loop.device, self._allocator_refused)

    def stage_started(self, stage: Stage) -> None:
        self._stage, self._held = stage, None

    def batch_started(self, step: Step) -> None:
        self._step, self._held = step, None
        self._allocated_at_start = allocator_stats(self._loop.device)["allocated_bytes"]["all"]["current"]
        if step.starts_group:
            self._baselines.step_started(step.stage, step.group, self._allocated_at_start)

    def remember(self, recorder: Recorder, trace: Trace, step: Step) -> None:
        self._recorded = oom_scene.RecordedBatch.of(recorder, trace, self._loop.logger_step, step.forward_nodes)

    def run_failed(self, exception: BaseException | None) -> None:
        with self._failure_as_warning():
            # With no exception to go by, a report that is still held is all the evidence.
            if exception is None or any(map(self._explains, _causes(exception))):
                self._report()
            self._held = None

    def _explains(self, error: BaseException) -> bool:
        """Whether the error is for lack of memory. If so, a report on it is held."""
        device, held = self._loop.device, self._still_held()
        if isinstance(error, torch.OutOfMemoryError) and held is not None:
            return True
        is_certain = oom_observer.says_out_of_memory(error)
        if not (is_certain or oom_observer.may_mean_out_of_memory(error)):
            return False
        # cuDNN catches the allocator's error, may get one smaller workspace, and then finds no engine that fits in it.
        if not is_certain and held is not None and _allocations(allocator_stats(device)) <= held.allocations + 1:
            return True
        if is_certain or oom_observer.is_full(device):
            # The allocator may have no observers, and it hears nothing when a library asks the driver itself.
            self._look(oom_observer.refusal_in(error, device), oom_scene.frames_of(error), is_late=True)
            return True
        return False

    def close(self) -> None:
        self._stop_observing()
        self._step = self._held = self.recorder = None

    def _progress(self) -> object:
        step = self._step
        return None if step is None else (step.number, step.phase, step.passes)

    def _still_held(self) -> _Held | None:
        return self._held if self._held is not None and self._held.progress == self._progress() else None

    def _allocator_refused(self, refusal: Refusal) -> None:
        with self._failure_as_warning():  # An exception of ours would take the place of the user's.
            self._look(refusal, oom_scene.frames_above(sys._getframe()), is_late=False)

    @contextlib.contextmanager
    def _failure_as_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warn_of_failure("The out-of-memory report", error)
            self._stop_observing()

    def _look(self, refusal: Refusal, frames: Iterator[FrameType], *, is_late: bool) -> None:
        loop = self._loop
        step = self._step if self._step is not None and self._step.phase is not None else None
        phase = (step and step.phase) or "between batches"
        snapshot = None
        with contextlib.suppress(RuntimeError, private.MissingTorchName):  # Only the native allocator has snapshots.
            snapshot = private.memory_snapshot()
        stats = allocator_stats(loop.device)
        allocated = stats["allocated_bytes"]["all"]["current"]
        batch = describe_batch(
            loop.device,
            None if step is None else loop.fetched_batch() if step.batch is None else step.batch,
            loop.train_loaders if self._stage == "train" else (),
        )
        scene = None
        if self._stage == "setup":
            scene = oom_scene.before_training(self._take_census(), frames, loop.module, allocated)
        elif self.recorder is not None and self.recorder.is_on and not is_late:
            with contextlib.suppress(BrokenHistoryError):
                scene = oom_scene.from_recorder(self.recorder, frames, phase)
                allocated = sum(scene["kinds"].values())  # The garbage collector may have run since that reading.
        if scene is None:
            first_node, forward_nodes = (0, 0) if step is None else (step.first_node, step.forward_nodes)
            held_at_start = self._allocated_at_start - batch["batch_bytes"]
            accumulates = step is not None and not step.starts_group
            moment = oom_scene.Moment(
                self._stage, phase, first_node, forward_nodes, is_late, held_at_start, accumulates
            )
            scene = oom_scene.reconstruct(
                self._take_census(), frames, moment, allocated, batch["batch_bytes"], self._recorded
            )
        report = {
            "rank": loop.rank,
            "time": time.time(),
            "step": loop.logger_step,
            "stage": self._stage,
            **batch,
            "earlier_batch_bytes": None if self._recorded is None else self._recorded.batch_bytes,
            "requested_bytes": refusal.requested,
            "allocated_bytes": allocated,
            "reserved_bytes": stats["reserved_bytes"]["all"]["current"],
            "free_bytes": refusal.free,
            "total_bytes": refusal.total,
            "limit_bytes": refusal.limit,
            **scene,
        }
        report |= explain(report, self._baselines, self._setup())
        self._held = _Held(report, snapshot, self._progress(), _allocations(stats))

    def _setup(self) -> Setup:
        loop = self._loop
        is_sharded = re.search("FSDP|Sharded|DeepSpeed|ModelParallel", loop.strategy or "") is not None
        bfloat16 = has_bfloat16(torch.cuda.get_device_capability(loop.device))
        # Inside a step, a sharded model's parameters may have the size of the whole.
        is_foreseeable = self._stage == "train" and loop.logger_step == 0 and not is_sharded
        foreseen = foresee(loop.device, loop.optimizers if is_foreseeable else ())
        return Setup(loop.precision, wording_for(loop.kind), loop.world_size, is_sharded, bfloat16, foreseen)

    def _report(self) -> None:
        held, self._held = self._still_held(), None
        if held is None:
            return
        report, snapshot = held.report, held.snapshot
        lines = [report["explanation"], *(f"  Try: {advice}" for advice in report["advice"][:2])]
        if self._folder is not None:
            name = runfiles.OOM.format(rank=report["rank"])
            snapshot_name = runfiles.OOM_SNAPSHOT.format(rank=report["rank"])
            if self._folder.write_json(name, report):
                lines.append(f"  Details: {self._folder.location(name)}")
            if snapshot is not None and self._folder.write_bytes(snapshot_name, pickle.dumps(snapshot)):
                lines.append(f"  For pytorch.org/memory_viz: {self._folder.location(snapshot_name)}")
        log.say(logging.ERROR, "\n".join(lines), this_rank=True)


def _allocations(stats: dict[str, Any]) -> int:
    return int(stats["allocation"]["all"]["allocated"])


def _causes(exception: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that led to it. Nothing leads to Ctrl-C, whatever was being handled at the time."""
    seen = set()
    while exception is not None and id(exception) not in seen and not isinstance(exception, KeyboardInterrupt):
        seen.add(id(exception))
        yield exception
        exception = exception.__cause__ or exception.__context__
