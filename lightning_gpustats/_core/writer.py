"""Writes a run's rows, its run.json and its heartbeat. A thread does most of that, so training never waits for it."""

import contextlib
import copy
import math
import numbers
import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Sized
from functools import partial

import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_gpustats import __version__
from lightning_gpustats._core.background import Background
from lightning_gpustats._core.budget import TimeBudget
from lightning_gpustats._core.devices import describe_device, earlier_peak_mib, tf32_settings, uses_expandable_segments
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.modules import model_checksum
from lightning_gpustats._core.probe import Window
from lightning_gpustats._core.ranks import announce_log_dir, announced_log_dir
from lightning_gpustats._core.run_home import RunHome, base_folder
from lightning_gpustats._core.tensors import attributes_of
from lightning_gpustats._format import codec, handles, hyperparameters, options, runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import Heartbeat, Loader, Row, RunFile, SampledStack, Status, Tf32, Versions
from lightning_gpustats._log import warn_once

_TICK_S = 1.0
_LOCAL_FLUSH_S, _REMOTE_FLUSH_S = 1.0, 30.0
_LOCAL_HEARTBEAT_S, _REMOTE_HEARTBEAT_S = 5.0, 30.0
_STACKS_EVERY_S = 15.0
_JOIN_S = 5.0


class Writer:
    """Only rank zero writes rows, run.json and the heartbeat. Any rank may write its own files to `folder`."""

    def __init__(self, loop: Loop, budget: TimeBudget) -> None:
        """Rank zero claims its folder here. With a barrier between this and `open`, every rank learns of the folder."""
        self._loop, self._budget = loop, budget
        #: The content of run.json, which `open` replaces. To change a section, assign a new one, as in
        #: `writer.run.flops = Flops(...)`. The next flush notices that, whereas it misses a change inside a section.
        self.run = RunFile()
        #: None until `open`, and where the loop wants no files.
        self.folder: RunFolder | None = None
        self._home: RunHome | None = None
        self._rows: deque[Row] = deque()
        self._flushing = threading.RLock()
        self._flushed_run: RunFile | None = None
        self._rows_flushed_at = -math.inf
        self._stacks: Callable[[], list[SampledStack]] = list
        self._thread = Background("gpustats-writer", "Updating the run files")
        options.tell_run_of_monitoring()
        self.claim_folder(loop.optimizer_steps)

    def claim_folder(self, step: int) -> None:
        """Claim the folder for a run that starts at optimizer step `step`.

        If a checkpoint sets the loop's `run_mark`, call this again with its step, on every rank and before the barrier.
        """
        loop = self._loop
        if loop.rank != 0 or (base := base_folder(loop)) is None:
            return
        if self._home is not None:
            self._home.release()
        self._home = RunHome(loop, base, step)
        if loop.world_size > 1:
            announce_log_dir(self._home.folder.log_dir)

    def open(self, callbacks: list[str], *, has_failed: bool = False) -> None:
        """Start the run's files, after any checkpoint is restored. `has_failed` is as in `RunHome.take_over`."""
        loop, home = self._loop, self._home
        if home is None:
            if loop.root_dir is not None and (log_dir := announced_log_dir()) is not None:
                self.folder = RunFolder(log_dir)
                self.attach_to_handle()
            return
        self.folder = home.folder
        if not loop.loggers and loop.kind == "trainer" and not has_failed:
            warn_once("no-logger", "The Trainer has no logger, so metrics go only to the run files in gpustats/.")
        run = self.run = home.take_over(has_failed=has_failed)
        if not run.functions:  # Once the run has begun, the allocator's high-water mark may be the run's own.
            run.earlier_peak_mib = earlier_peak_mib(loop.device)
        if loop.function == "fit" or not run.has_trained:  # A `test` after `fit` leaves the settings of training.
            _describe_loop(run, loop)
        if loop.function == "fit":
            run.began_at, run.stopped_at = loop.optimizer_steps, None
            self._budget.continue_from(run.time_budget)
        run.functions = sorted({*run.functions, loop.function})
        run.callbacks = sorted({*run.callbacks, *callbacks})
        run.calls = {**run.calls, loop.function: "running"}
        run.status, run.ended = "running", None
        # The heartbeat keeps other jobs out, so it must exist before run.json says "running" and the claim is released.
        home.write_heartbeat(Heartbeat(every_s=0.0))
        self.flush()
        home.release()
        self.attach_to_handle()

    def attach_to_handle(self) -> None:
        """Call again if the loop has replaced its handle."""
        if (folder := self.folder) is None:
            return
        path = folder.path if folder.is_local else folder.log_dir
        handles.attach(self._loop.handle, handles.Address(path, self.run.run, self._loop.function == "fit"), self)

    def write_window(self, window: Window) -> None:
        """A late row is a window with no batches, and is stored without counts."""
        if self.folder is None or self._home is None:
            return
        self._rows.append(
            Row(
                run=self.run.run,
                time=window.time,
                stage=window.stage,
                step=window.step,
                epoch=window.epoch,
                batches=window.batches or None,
                steady_batches=window.steady_batches if window.batches else None,
                samples=window.samples,
                tokens=window.tokens,
                metrics={key: value for metrics in window.metrics.values() for key, value in metrics.items()},
            )
        )
        if self._rows_flushed_at == -math.inf:  # Even a run that is killed at once has its first row.
            self.flush()

    def flush(self) -> None:
        """Write the queued rows, and then run.json, if there is anything new. Any thread may call this."""
        with self._flushing:
            if self.folder is None or self._home is None or not (self._rows or self.run != self._flushed_run):
                return
            if rows := [self._rows.popleft() for _ in range(len(self._rows))]:
                self._rows_flushed_at = time.monotonic()
                if (totals := self.run.totals) is not None:
                    for row in rows:
                        totals.add(row, self._loop.kind)
                self.folder.append_lines(runfiles.METRICS, rows)
            if self._loop.function == "fit":
                self.run.time_budget = self._budget.describe()
            self._flushed_run = copy.copy(self.run)  # The training thread may set a section meanwhile.
            self.folder.write_json(runfiles.RUN, self._flushed_run)

    def keep_stacks(self, stacks: Callable[[], list[SampledStack]]) -> list[SampledStack]:
        """Store what `stacks` returns, now and then and at the end. Returns the stacks that the run has so far."""
        self._stacks = stacks
        stored = self.folder and self.folder.read_bytes(runfiles.STACKS)
        return list(codec.decode_lines((stored or b"").splitlines(), SampledStack))

    def _write_stacks(self) -> None:
        if self.folder is not None and (stacks := self._stacks()):
            self.folder.write_bytes(runfiles.STACKS, b"".join(map(codec.encode_line, stacks)))

    def start(self, progress: Callable[[], Heartbeat]) -> None:
        """Start the thread that flushes and writes heartbeats. It calls `progress` for a heartbeat's position."""
        if self.folder is not None and self._home is not None:
            self._thread.start(partial(self._run, self._home, progress))

    def _run(self, home: RunHome, progress: Callable[[], Heartbeat]) -> None:
        flush_s = _LOCAL_FLUSH_S if home.folder.is_local else _REMOTE_FLUSH_S
        every_s = _LOCAL_HEARTBEAT_S if home.folder.is_local else _REMOTE_HEARTBEAT_S
        before, beat_at, pause_s = Heartbeat(), -math.inf, 0.0
        stacks_at = time.monotonic()
        try:
            while self._thread.sleep(pause_s):
                if time.monotonic() - self._rows_flushed_at >= flush_s:
                    self.flush()
                beat = progress()
                has_new_batch = (beat.stage, beat.batch) != (before.stage, before.batch)
                beat.every_s, beat.step_time = every_s, time.time() if has_new_batch else before.step_time
                if time.monotonic() - beat_at >= every_s:
                    beat_at = time.monotonic()
                    home.write_heartbeat(beat)
                if time.monotonic() - stacks_at >= max(flush_s, _STACKS_EVERY_S):
                    stacks_at = time.monotonic()
                    self._write_stacks()
                before, pause_s = beat, _TICK_S
        except Exception:
            # A stale heartbeat would make the report think that the run had died, so remove it.
            home.folder.remove(runfiles.HEARTBEAT)
            raise

    def close(self, status: Status) -> None:
        loop, run = self._loop, self.run
        self._thread.stop(_JOIN_S)
        if self._home is None:
            return
        if self.folder is None:
            self._home.release()
            return
        self._write_stacks()
        with self._flushing:
            run.calls = {**run.calls, loop.function: status}
            run.status = next((ending for ending in run.calls.values() if ending != "finished"), "finished")
            run.ended = time.time()
            if loop.function == "fit":
                # A run that was cut short may have saved a checkpoint within its last step.
                run.stopped_at = loop.optimizer_steps if status == "finished" else loop.logger_step + 1
            self.flush()
        self.folder.send_unsent()
        self.folder.remove(runfiles.HEARTBEAT)  # Only now may another job take the folder.


def _describe_loop(run: RunFile, loop: Loop) -> None:
    """Fill in what run.json says of the machine, the model and the loop's settings."""
    run.versions = Versions(
        lightning_gpustats=__version__,
        lightning=None if loop.kind == "transformers" else loop.version,
        transformers=loop.version if loop.kind == "transformers" else None,
        torch=str(torch.__version__),
        cuda=torch.version.cuda,
        python=platform.python_version(),
    )
    run.loop = loop.kind
    run.launcher, run.own_callbacks = loop.spelling.launcher, list(loop.spelling.own_callbacks)
    run.model = type(loop.module).__name__
    run.model_checksum = model_checksum(loop.module)
    run.accelerator = loop.device.type
    run.devices = [describe_device(device) for device in loop.node_devices]
    run.strategy = loop.strategy
    parameters = list(loop.module.parameters())
    is_countable = not (run.is_sharded or any(map(torch.nn.parameter.is_lazy, parameters)))
    run.parameters = sum(parameter.numel() for parameter in parameters) if is_countable else None
    run.hyperparameters = hyperparameters.flattened(loop.hyperparameters)
    run.precision = loop.precision
    run.world_size = loop.world_size
    run.num_nodes = loop.num_nodes
    run.data_parallel_size = loop.data_parallel_size
    run.log_every_n_steps = max(0, loop.log_every_n_steps)
    run.accumulate_grad_batches = loop.accumulate_grad_batches
    run.async_checkpoints = loop.async_checkpoints
    groups = [group for optimizer in loop.optimizers for group in getattr(optimizer, "param_groups", ())]
    run.fused_optimizer = bool(groups) and all(group.get("fused") for group in groups)
    run.cpu_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if loop.device.type == "cuda":
        tf32 = tf32_settings()
        run.tf32 = Tf32(matmul=tf32["matmul"], convolution=tf32["convolution"], rnn=tf32["rnn"])
        run.expandable_segments = uses_expandable_segments()


def describe_loader(loader: object) -> Loader:
    """A loader may be any iterable, so each of its settings may be absent or of any type."""
    if isinstance(loader, Loader):
        return loader
    samples = None
    if isinstance(loader, DataLoader) and isinstance(loader.sampler, Sized) and loader.batch_size is not None:
        with contextlib.suppress(TypeError, NotImplementedError):  # The sampler asks the data set, which may not know.
            samples = len(loader.sampler)
    return Loader(
        batch_size=_as_count(getattr(loader, "batch_size", None)),
        num_workers=_as_count(getattr(loader, "num_workers", None)),
        pin_memory=_as_bool(getattr(loader, "pin_memory", None)),
        persistent_workers=_as_bool(getattr(loader, "persistent_workers", None)),
        samples=samples,
        shards=_shards_of(getattr(loader, "dataset", None)),
    )


def _shards_of(dataset: object) -> int | None:
    if not isinstance(dataset, IterableDataset):
        return None
    # A stream of Hugging Face's `datasets` gives each worker its own shards. Accelerate may have wrapped it.
    streams = (dataset, attributes_of(dataset).get("dataset"))
    known = (stream for stream in streams if type(stream).__module__.startswith("datasets."))
    return _as_count(getattr(next(known, None), "num_shards", 0))


def _as_count(value: object) -> int | None:
    return int(value) if isinstance(value, numbers.Integral) and int(value) >= 0 else None


def _as_bool(value: object) -> bool | None:
    return bool(value) if isinstance(value, numbers.Integral) else None
