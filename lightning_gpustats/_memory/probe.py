"""What MemoryTracerCallback does during a run."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from lightning_gpustats import _log as log
from lightning_gpustats._core.devices import capacity_bytes
from lightning_gpustats._core.modules import find_modules
from lightning_gpustats._core.probe import Metrics, Probe, Stage, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._format import keys, runfiles
from lightning_gpustats._format.memory import sample_elements
from lightning_gpustats._format.schema import SampleElements
from lightning_gpustats._format.units import MIB
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.choose_ledger import choose_ledger
from lightning_gpustats._memory.graph_recorder import GraphRecorder
from lightning_gpustats._memory.ledger import BrokenHistoryError
from lightning_gpustats._memory.oom_watch import OomWatch
from lightning_gpustats._memory.plan import RecordingPlan
from lightning_gpustats._memory.recorder import Recorder
from lightning_gpustats._memory.stats import MemStats
from lightning_gpustats._memory.storage_ledger import StorageLedger
from lightning_gpustats._memory.trace import Trace, describe_batch, heaviest, merge, trace_batch, weight_of
from lightning_gpustats._memory.tracefile import append_trace

# If this many recorded batches in a row compile, watching modules is taken to be the cause, and is left off.
_MOST_RECOMPILATIONS = 3

_FROM_RECORDING = "Later steps replay CUDA graphs, whose memory cannot be seen. This is the batch that recorded them."
_REPLAYS = (
    "MemoryTracerCallback leaves out steps that replay CUDA graphs: a replay allocates nothing, so its figures would "
    "be far too low."
)

_KEYS = {
    "model_data": keys.MODEL_DATA,
    "non_model_data": keys.NON_MODEL_DATA,
    "parameters": keys.PARAMETERS,
    "gradients": keys.GRADIENTS,
    "optimizer": keys.OPTIMIZER_STATE,
    "buffers": keys.BUFFERS,
    "activations": keys.ACTIVATIONS,
    "kept": keys.KEPT,
    "temporary": keys.TEMPORARY,
}


class TracerSettings(Protocol):
    """What the probe reads from MemoryTracerCallback, and where it leaves the latest trace."""

    warmup: int
    every_n_steps: int | None
    module_filter: Callable[[str, Any], bool] | None
    top_modules: int
    profile_cpu: bool
    stats: MemStats

    @property
    def _operator_hooks(self) -> Mapping[int, Any]: ...


class MemoryProbe(Probe):
    def __init__(self, tracer: TracerSettings, session: Session, *, traces: bool, reports_oom: bool) -> None:
        loop, writer = session.loop, session.writer
        self._tracer, self._loop, self._writer, self._schedule = tracer, loop, writer, session.schedule
        warmup = tracer.warmup if traces else None
        self._plan = RecordingPlan(loop, warmup=warmup, every_n_steps=tracer.every_n_steps, watches=reports_oom)
        self._recorder: Recorder | None = None
        #: The batches of this step that have been recorded so far.
        self._trace: Trace | None = None
        self._step_started = 0.0
        self._step_met_compiler = False
        self._step_replayed_graphs = False
        #: The latest batch that recorded CUDA graphs, until it is published in place of a step that replays them.
        self._graph_recording: Trace | None = None
        self._history_broke = False
        self._recompilations = 0
        self._logged_modules: list[str] | None = None
        self._metrics: Metrics | None = None
        self._notes_shapes = traces and loop.rank == 0 and loop.device.type == "cuda"
        self._latest_shapes: Shapes = ()
        #: The fewest and the most elements in one training sample, so far and as last written to run.json.
        self._extent = self._written_extent = (math.inf, 0.0)
        self._oom = OomWatch(loop, writer.folder, self._take_census) if reports_oom else None

    def stage_started(self, stage: Stage) -> None:
        if self._oom is not None:
            self._oom.stage_started(stage)

    def stage_ended(self, stage: Stage) -> None:
        if self._oom is not None:
            self._oom.stage_started("train" if self._loop.function == "fit" else stage)

    def batch_started(self, step: Step) -> None:
        if self._oom is not None:
            self._oom.batch_started(step)
        if step.stage != "train":
            return
        if self._notes_shapes and step.batch is not None and (shapes := step.arrays().shapes) != self._latest_shapes:
            self._note_shapes(shapes)
        if self._schedule.allows(step, "trace memory") and self._plan.records(step):
            self._schedule.claim(step)
            self._start_recording(step)

    def backward_started(self, step: Step) -> None:
        if self._recorder is not None:
            self._recorder.backward_started()

    def backward_ended(self, step: Step) -> None:
        if self._recorder is not None:
            self._recorder.backward_ended()

    def optimizer_started(self, step: Step) -> None:
        if self._recorder is not None:
            self._recorder.optimizer_started()

    def batch_ended(self, step: Step) -> None:
        if self._recorder is not None:
            self._finish_recording(self._recorder, step)

    def batch_abandoned(self, step: Step) -> None:
        self._stop_recording()

    def window_closed(self, window: Window) -> Metrics | None:
        if window.stage != "train":
            return None
        if self._extent != self._written_extent:
            fewest, most = self._written_extent = self._extent
            self._writer.run.sample_elements = SampleElements(fewest, most)
        metrics, self._metrics = self._metrics, None
        return metrics

    def run_failed(self, exception: BaseException | None) -> None:
        if self._oom is not None:
            self._oom.run_failed(exception)

    def close(self) -> None:
        if self._oom is not None:
            self._oom.close()
        self._stop_recording()

    def _note_shapes(self, shapes: Shapes) -> None:
        """Advice on the batch size must allow for the largest sample, which a traced step need not have."""
        self._latest_shapes = shapes
        if elements := sample_elements(shapes):
            self._extent = min(self._extent[0], elements), max(self._extent[1], elements)

    def _take_census(self) -> Census:
        loop = self._loop
        return Census(loop.device, find_modules(loop.module, self._tracer.module_filter), loop.optimizers)

    def _start_recording(self, step: Step) -> None:
        if step.starts_group or self._trace is None:
            self._trace, self._step_started = None, time.perf_counter()
            self._step_met_compiler = self._step_replayed_graphs = False
        hooks = list(self._tracer._operator_hooks.values()) if self._plan.is_tracing else []
        census = self._take_census()
        ledger = choose_ledger(
            census.device,
            profile_cpu=self._tracer.profile_cpu,
            is_first_batch=step.number == 0,
            history_broke=self._history_broke,
        )
        self._recorder = (
            GraphRecorder(census, ledger, hooks)
            if isinstance(ledger, StorageLedger)
            else Recorder(census, ledger, hooks)
        )
        self._recorder.record(step.batch, tells_modules_apart=self._recompilations < _MOST_RECOMPILATIONS)
        if self._oom is not None:
            self._oom.recorder = self._recorder

    def _stop_recording(self) -> None:
        recorder, self._recorder = self._recorder, None
        if self._oom is not None:
            self._oom.recorder = None
        if recorder is not None:
            recorder.stop()

    def _finish_recording(self, recorder: Recorder, step: Step) -> None:
        recorder.raise_failure()
        recorder.finish()
        self._stop_recording()
        batch = describe_batch(self._loop.device, step.batch, self._loop.train_loaders)
        try:
            trace = {**batch, **trace_batch(recorder, self._step_started)}
        except BrokenHistoryError:  # The trace is still due, and the next goes without the history.
            self._history_broke = True
            return
        self._step_replayed_graphs |= recorder.graphs.replayed_older
        if recorder.graphs.has_captured and not recorder.graphs.replayed_older:
            limits = [*trace["limits"], _FROM_RECORDING]
            self._graph_recording = {**trace, "step": self._loop.logger_step, "limits": limits}
        if self._oom is not None and not recorder.graphs.replayed_older:
            self._oom.remember(recorder, trace, step)
        self._step_met_compiler |= recorder.met_compiler
        if step.number > 0 and recorder.tells_modules_apart:
            self._recompilations = self._recompilations + 1 if recorder.met_compiler else 0
        self._trace = trace if self._trace is None else merge(self._trace, trace)
        if step.ends_group:
            trace, self._trace, self._history_broke = self._trace, None, False
            if self._plan.is_tracing and not (self._step_met_compiler and self._plan.tries_again()):
                self._plan.traced(step)
                if self._step_replayed_graphs:
                    self._publish_graph_recording(recorder.census)
                else:
                    self._publish(trace, recorder.census)

    def _publish_graph_recording(self, census: Census) -> None:
        trace, self._graph_recording = self._graph_recording, None
        if trace is not None:
            self._publish(trace, census)
        elif self._tracer.stats.step is None:
            log.warn_once("memory:graphs", _REPLAYS)

    def _publish(self, trace: Trace, census: Census) -> None:
        rank = self._loop.rank
        trace = {"step": self._loop.logger_step, "time": time.time(), "rank": rank, **trace}
        trace["capacity_bytes"] = capacity_bytes(self._loop.device)
        self._tracer.stats = MemStats._from_trace(trace, (member for unit in census.units for member in unit.members))
        self._metrics = self._as_metrics(trace)
        if self._writer.folder is not None:
            append_trace(self._writer.folder, runfiles.MEMORY.format(rank=rank), trace)
        for limit in trace["limits"]:
            log.inform_once(f"memory-limit:{limit}", f"MemoryTracerCallback: {limit}")
        log.say(logging.DEBUG, f"Traced the memory of step {trace['step']}: peak {trace['peak_bytes'] / MIB:.1f} MiB.")

    def _as_metrics(self, trace: Trace) -> Metrics:
        if self._logged_modules is None:  # A key that came later would make CSVLogger rewrite its whole file.
            self._logged_modules = [row["name"] for row in heaviest(trace["modules"], self._tracer.top_modules)]
        metrics = {keys.MEMORY_PEAK: trace["peak_bytes"] / MIB}
        metrics.update({key: trace["kinds"][kind] / MIB for kind, key in _KEYS.items() if kind in trace["kinds"]})
        logged = set(self._logged_modules)
        for row in trace["modules"]:
            if row["name"] in logged:
                metrics[keys.MODULE_MEMORY.format(name=keys.name_for_key(row["name"]))] = weight_of(row) / MIB
        return metrics
