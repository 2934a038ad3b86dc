"""What run.json says of the machine and the loop.

Records how a run ends: its status over several calls, and each rank's exception.

Writes a run's description, time budget and rows to its run files.
"""

import contextlib
import logging
import math
import multiprocessing.util
import numbers
import os
import platform
import re
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sized
from typing import Any

import msgspec
import torch
from torch.utils.data import DataLoader

from lightning_gpustats import __version__
from lightning_gpustats._core.budget import TimeBudget
from lightning_gpustats._core.devices import describe_device, earlier_peak_mib, tf32_settings
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.modules import model_checksum
from lightning_gpustats._core.probe import Metrics, Window
from lightning_gpustats._core.ranks import announce_log_dir, announced_log_dir
from lightning_gpustats._core.run_home import RunHome, base_folder
from lightning_gpustats._core.stacks import describe_exception
from lightning_gpustats._format import codec, runfiles, schema
from lightning_gpustats._format.memory import uses_expandable_segments
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._log import logger, say, warn_once
from lightning_gpustats._report.render.text import closing_lines


def describe_run(loop: Loop) -> dict[str, Any]:
    groups = [group for optimizer in loop.optimizers for group in getattr(optimizer, "param_groups", ())]
    description: dict[str, Any] = {
        "strategy": loop.strategy,
        "num_nodes": loop.num_nodes,
        **({} if loop.async_checkpoints is None else {"async_checkpoints": loop.async_checkpoints}),
        "versions": {
            "lightning_gpustats": __version__,
            **({} if loop.kind == "plain" else {"lightning": loop.lightning_version}),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
        },
        "loop": loop.kind,
        "model": type(loop.module).__name__,
        "model_checksum": model_checksum(loop.module),
        "accelerator": loop.device.type,
        "devices": [describe_device(device) for device in loop.node_devices],
        "precision": loop.precision,
        "world_size": loop.world_size,
        "data_parallel_size": loop.data_parallel_size,
        "log_every_n_steps": loop.log_every_n_steps,
        "accumulate_grad_batches": loop.accumulate_grad_batches,
        "fused_optimizer": bool(groups) and all(group.get("fused") for group in groups),
        "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    }
    if loop.device.type == "cuda":
        description["tf32"] = tf32_settings()
        description["expandable_segments"] = uses_expandable_segments()
    return description


def describe_loader(loader: object) -> dict[str, int]:
    settings = {
        name: getattr(loader, name, None) for name in ("batch_size", "num_workers", "pin_memory", "persistent_workers")
    }
    if isinstance(loader, DataLoader) and isinstance(loader.sampler, Sized) and loader.batch_size is not None:
        with contextlib.suppress(TypeError, NotImplementedError):  # The sampler asks the data set, which may not know.
            settings["samples"] = len(loader.sampler)
    return {
        name: value if isinstance(value, bool) else int(value)
        for name, value in settings.items()
        if isinstance(value, numbers.Integral)
    }


_ENDING_FILE = re.compile(r"heartbeat\.json|(failure|stall)-rank\d+\.json")
# Above those of multiprocessing itself, so that its queues and pools still work while the session closes.
_EXIT_PRIORITY = 50


def calls_that_still_count(earlier: Mapping[str, Any], function: str) -> dict[str, str]:
    """The status of each earlier call in run.json that a new call of `function` does not make good.

    A `fit` starts the account anew. Any other call replaces only its own kind, so a `test` cannot mend a `fit`.
    """
    calls = earlier.get("calls")
    if not isinstance(calls, dict):  # Release 0.1.0 kept one status for all.
        calls = {"fit": earlier.get("status")} if "fit" in earlier.get("functions", ()) else {}
    return {
        name: "killed" if status == "running" else str(status)
        for name, status in calls.items()
        if function not in ("fit", name)
    }


def overall_status(calls: Mapping[str, str]) -> str:
    return next((status for status in calls.values() if status != "finished"), "finished")


def remove_endings_made_good(folder: RunFolder, names: list[str], calls: Mapping[str, str]) -> None:
    """Remove a killed call's heartbeat, and the failures and stalls of all earlier calls but those in `calls`."""
    for name in filter(_ENDING_FILE.fullmatch, names):
        if str((folder.read_json(name) or {}).get("function")) not in calls:
            folder.remove(name)


class Ending:
    """Holds the exception that ends a session, also where the loop never reports it."""

    def __init__(self, on_exit: Callable[[BaseException | None], None]) -> None:
        """`on_exit` is called, with the exception if it is known, when the process exits before `cancel`."""
        #: "unknown" until an exception is noted: the session may also close because of an error of ours.
        self.status = "unknown"
        self._failure: dict[str, Any] | None = None
        # Lightning calls no hook when a spawned worker raises, and such a worker may skip `atexit`.
        self._at_exit = multiprocessing.util.Finalize(
            None, lambda: on_exit(_exception_at_exit()), exitpriority=_EXIT_PRIORITY
        )

    def note(self, exception: BaseException, position: Mapping[str, Any]) -> None:
        is_failure = isinstance(exception, Exception)
        self.status = "failed" if is_failure else "interrupted"
        self._failure = {"time": time.time(), **position, **describe_exception(exception)} if is_failure else None

    def forget(self) -> None:
        """The exception was caught, and the run goes on."""
        self.status, self._failure = "unknown", None

    def write(self, folder: RunFolder | None, rank: int) -> None:
        name = runfiles.FAILURE.format(rank=rank)
        # A file that is still there is of a call that nothing has made good, such as the `fit` before this `test`.
        if self._failure is not None and folder is not None and not folder.size(name):
            folder.write_json(name, {"rank": rank, **self._failure})

    def cancel(self) -> None:
        self._at_exit.cancel()


def _exception_at_exit() -> BaseException | None:
    """None in the workers of newer Pythons, which have cleared it by now."""
    exception = sys.exc_info()[1]
    if type(exception) is SystemExit and exception.__context__ is not None:
        return exception.__context__  # torch's launcher catches a worker's exception, and then exits.
    return exception


# After the first row, the files are brought up to date by the watchdog's thread, at most this often.
_LOCAL_FLUSH_S = 1.0
_REMOTE_FLUSH_S = 30.0


class Output:
    """Only rank zero writes rows and run.json. Any rank may write its own files to `folder`."""

    def __init__(self, loop: Loop, budget: TimeBudget) -> None:
        """Rank zero claims its folder here. A barrier between this and `open` lets every rank learn of it."""
        self._loop = loop
        self._budget = budget
        self._rows: deque[dict[str, Any]] = deque()
        self._writing = threading.RLock()
        self._flushed_at = -math.inf
        self._description: dict[str, Any] = {}
        self._has_news = False
        #: None until `open`, and where the loop wants no files.
        self.folder: RunFolder | None = None
        self._home: RunHome | None = None
        self.claim_folder(loop.optimizer_steps)

    def claim_folder(self, step: int) -> None:
        """Call again, on every rank and before the barrier, if a checkpoint of `step` has given the loop its mark."""
        loop = self._loop
        if loop.rank != 0 or (base := base_folder(loop)) is None:
            return
        if self._home is not None:
            self._home.release()
        self._home = RunHome(loop, base, step)
        if loop.world_size > 1:
            announce_log_dir(self._home.folder.log_dir)

    @property
    def _writes_rows(self) -> bool:
        return self.folder is not None and self._loop.rank == 0

    def open(self, callbacks: list[str], *, has_failed: bool = False) -> None:
        """Call once any checkpoint has been restored. A run that `has_failed` before that might have been a resume."""
        loop, home = self._loop, self._home
        if home is None:
            if loop.root_dir is not None and (log_dir := announced_log_dir()) is not None:
                self.folder = RunFolder(log_dir)
            return
        self.folder = home.folder
        if not loop.loggers and loop.kind == "trainer" and not has_failed:
            warn_once("no-logger", f"The Trainer has no logger, so metrics go only to {self.folder.location()}.")
        earlier = home.take_over(has_failed=has_failed)
        calls = calls_that_still_count(earlier, loop.function)
        remove_endings_made_good(self.folder, home.earlier_files if earlier else [], calls)
        current = describe_run(loop)
        if loop.function == "fit":
            current.update(began_at=loop.optimizer_steps, stopped_at=None)
            if loop.is_resuming or has_failed:
                with contextlib.suppress(msgspec.ValidationError):
                    stored = earlier.get("time_budget") or home.resumed.get("time_budget", {})
                    self._budget.continue_from(msgspec.convert(stored, schema.TimeBudget))
                if home.resumed and not earlier:
                    current["resumed_from"] = home.resumed.get("run")
        if "earlier_peak_mib" not in earlier:  # Once the run has begun, the mark may be its own.
            current["earlier_peak_mib"] = earlier_peak_mib(loop.device)
        keeps_training = loop.function != "fit" and "fit" in earlier.get("functions", ())
        self._description = {
            "run": uuid.uuid4().hex[:8],
            "started": time.time(),
            **({**current, **earlier} if keeps_training else {**earlier, **current}),
        }
        self.describe(
            loggers=home.loggers or earlier.get("loggers", []),
            functions=sorted({*earlier.get("functions", ()), loop.function}),
            callbacks=sorted({*earlier.get("callbacks", ()), *callbacks}),
            calls={**calls, loop.function: "running"},
            status="running",
            call_started=home.claimed_at,
            ended=None,
        )
        loop.run_mark = home.mark(self._description["run"])
        home.start_heartbeat()
        self.flush()
        home.release()

    def describe(self, **sections: Any) -> None:
        """Set top-level entries of run.json, for the next `flush` to write. It never waits for the disk."""
        self._description.update(sections)
        self._has_news = True

    def write_window(self, window: Window) -> None:
        metrics = {key: value for metrics in window.metrics.values() for key, value in metrics.items()}
        counts = {"batches": window.batches, "steady_batches": window.steady_batches, **window.totals}
        self._write({"time": window.time, "stage": window.stage, "step": window.step, **counts}, metrics)

    def write_late(self, step: int, metrics: Metrics) -> None:
        self._write({"time": time.time(), "stage": "train", "step": step}, metrics)

    def _write(self, heading: Mapping[str, Any], metrics: Metrics) -> None:
        if self._writes_rows:
            self._rows.append({"run": self._description["run"], **heading, "metrics": metrics})
            if self._flushed_at == -math.inf:  # Even a run that is killed at once has its first row.
                self.flush()

    def flush(self) -> None:
        """Write the rows that wait, and run.json with the time budget. Any thread may call this."""
        with self._writing:
            if self.folder is None or not self._writes_rows or not (self._rows or self._has_news):
                return
            self._has_news = False
            if self._rows:
                self._flushed_at = time.monotonic()
                self.folder.append_lines(runfiles.METRICS, [self._rows.popleft() for _ in range(len(self._rows))])
            budget = {"time_budget": codec.to_dict(self._budget.describe())} if self._loop.function == "fit" else {}
            self.folder.write_json(runfiles.RUN, {**self._description, **budget})

    def flush_if_due(self) -> None:
        every_s = _LOCAL_FLUSH_S if self.folder is None or self.folder.is_local else _REMOTE_FLUSH_S
        if time.monotonic() - self._flushed_at >= every_s:
            self.flush()

    def close(self, status: str) -> None:
        loop = self._loop
        if self._home is None:
            return
        if self.folder is None:
            self._home.release()
            return
        calls = {**self._description.get("calls", {}), loop.function: status}
        self.describe(calls=calls, status=overall_status(calls), ended=time.time())
        if loop.function == "fit":
            # A run that was cut short may have saved a checkpoint within its last step.
            self.describe(stopped_at=loop.optimizer_steps if status == "finished" else loop.logger_step + 1)
        self.flush()
        self.folder.send_unsent()
        self.folder.remove(runfiles.HEARTBEAT)  # Only now may another job take the folder.
        if status == "finished" and loop.function == "fit":
            _point_to_report(self.folder)


def _point_to_report(folder: RunFolder) -> None:
    if not (folder.is_local and logger.isEnabledFor(logging.INFO)):  # The report reads local folders only.
        return
    # A folder that holds other jobs' runs as well would stand for the newest of them.
    is_alone = len(folder.inner_folders()) == len(folder.names(runfiles.SET_ASIDE_FOLDER))
    if lines := closing_lines(folder.log_dir if is_alone else folder.location()):
        say(logging.INFO, lines)
