"""Takes one trace with `torch.profiler`, and has another process explain it while training goes on."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn
from torch.profiler import ProfilerActivity

from lightning_gpustats._core.modules import TracedModule, safe_to_watch
from lightning_gpustats._format import codec, runfiles
from lightning_gpustats._format.blocks import MODULE_MARK, STEP_MARK, shared_names
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import Profile
from lightning_gpustats._profile import worker
from lightning_gpustats._torch import patch, private
from lightning_gpustats._torch.module_calls import watch_calls
from lightning_gpustats._torch.operators import custom_operators_dispatched, uncompiled


class _ModuleRanges:
    """Puts a profiler range around each module's forward. Autograd's sequence numbers link backward to the range."""

    def __init__(self, modules: Sequence[TracedModule]) -> None:
        self._names = {id(traced.called): MODULE_MARK + _as_json_text(traced.name) for traced in modules[1:]}
        #: For each thread, the modules that are running and their ranges.
        self._open: defaultdict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._enter, self._exit = private.enter_range, private.exit_range
        self._cancels = [
            watch_calls(safe_to_watch(modules), self),
            patch.before_compiling(self.stop),
        ]

    @uncompiled
    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (name := self._names.get(id(module))) is not None:
            self._open[threading.get_ident()].append((id(module), self._enter(name)))

    @uncompiled
    def module_left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        running = self._open[threading.get_ident()]
        if running and running[-1][0] == id(module):
            self._exit(running.pop()[1])

    def stop(self) -> None:
        """Safe to repeat."""
        while self._cancels:
            self._cancels.pop()()
        running = self._open[threading.get_ident()]
        while running:
            self._exit(running.pop()[1])


def blocks_of(modules: Sequence[TracedModule]) -> dict[str, str]:
    """Maps each repeated module to a shared name, such as `layers.*`. Repeats have the same class and weight shapes."""
    kinds = {_as_json_text(traced.name): _class_and_sizes(traced.module) for traced in modules[1:]}
    return {name: shared for name, shared in shared_names(kinds, kinds).items() if shared != name}


def _class_and_sizes(module: nn.Module) -> str:
    """Skips the parameters of a lazy module that has never been called, since they have no shapes yet."""
    shapes = [parameter.shape for parameter in module.parameters(recurse=False) if not nn.parameter.is_lazy(parameter)]
    return f"{type(module).__name__}{shapes}"


def _as_json_text(name: str) -> str:
    """Replaces with "_" the characters that would break the trace's JSON, since the profiler does not escape names."""
    return "".join(char if char.isprintable() and char not in '"\\' else "_" for char in name)


class Recording:
    """One run of the profiler, which ends early rather than get in the way of the user's profiler.

    Start one only where `profiler_is_free()`. Starting and stopping both wait for the device.
    """

    def __init__(self, device: torch.device, modules: Sequence[TracedModule]) -> None:
        self._device = device
        self._thread = threading.get_ident()
        self._step_range: Any = None
        self._cleanup = contextlib.ExitStack()
        self.is_on = True
        #: Whether the user's profiler has started since. Our results are then no longer safe to read.
        self.gave_way = False
        #: Whether the recording stopped inside a batch.
        self.is_partial = False
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        with contextlib.ExitStack() as cleanup:
            self._wait_for_device()  # Earlier steps' kernels would have no launch in the trace.
            self._profiler.start()
            cleanup.callback(self._stop_profiler)
            cleanup.callback(self.batch_ended)
            cleanup.enter_context(custom_operators_dispatched())
            cleanup.callback(_ModuleRanges(modules).stop)
            cleanup.callback(patch.before_fork(self._stop_early))
            for name in ("user_prepares_profiler", "user_enables_profiler"):
                cleanup.callback(patch.before_call(name, self._give_way))
            self._cleanup = cleanup.pop_all()

    def batch_started(self, number: int) -> None:
        self._step_range = private.enter_range(f"{STEP_MARK}{number}")

    def batch_ended(self) -> None:
        step_range, self._step_range = self._step_range, None
        if step_range is not None:
            private.exit_range(step_range)

    def stop(self) -> None:
        """Safe to repeat."""
        self.is_on = False
        self.is_partial |= self._step_range is not None
        self._cleanup.close()

    def export(self, path: str) -> None:
        self._profiler.export_chrome_trace(path)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _stop_profiler(self) -> None:
        try:
            self._wait_for_device()
        finally:
            # Stop torch from synchronizing again: on a failed device, the profiler would stay on and crash at exit.
            self._profiler.profiler.use_device = None  # type: ignore[union-attr]
            self._profiler.stop()

    def _give_way(self, *_: object) -> None:
        self.gave_way = True
        self._stop_early()

    def _stop_early(self) -> None:
        # Only the thread that started the profiler can stop it, and a fork from another thread does not inherit it.
        if threading.get_ident() == self._thread:
            with contextlib.suppress(Exception):  # This runs inside the user's code.
                self.stop()


# The worker runs with -I and -S, so the user's environment variables and start-up files cannot reach it. That also
# hides site-packages, so the paths of this package and msgspec are appended to its `sys.path`.
_WORKER = f"import sys; sys.path += sys.argv[2:]; from {worker.__name__} import work; work(sys.argv[1])"
_IMPORT_PATHS = (str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1]))


class Analysis:
    """Has a worker process explain a trace, and stores the profile.

    A thread of this process would not do: each operator on the training thread would wait up to 5 ms for the GIL.
    """

    def __init__(
        self, export: Callable[[str], None], settings: worker.Settings, heading: Profile, folder: RunFolder | None
    ) -> None:
        """`export` writes the trace to a path. `heading` has the fields of the profile that no trace shows."""
        self._heading, self._folder = heading, folder
        #: The profile, or else why there is none. Read it once `is_done`.
        self.result: Profile | str = "the run ended before the trace was explained"
        self._scratch = tempfile.TemporaryDirectory(prefix="gpustats-", ignore_cleanup_errors=True)
        self._files = Path(self._scratch.name)
        try:
            export(str(self._files / worker.TRACE))
            (self._files / worker.SETTINGS).write_bytes(msgspec.json.encode(settings))
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WORKER, self._scratch.name, *_IMPORT_PATHS],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
            )
        except BaseException:
            self._scratch.cleanup()
            raise
        self._was_stopped = False
        self._thread = threading.Thread(target=self._collect, name="gpustats-trace", daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def finish(self, within_s: float) -> None:
        """Waits for the worker, and kills it if it takes longer."""
        try:
            self._thread.join(within_s)
        finally:
            self._was_stopped = True
            self._process.kill()
        self._thread.join(within_s)

    def _collect(self) -> None:
        try:
            complaint = self._process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
            if self._process.returncode == 0:
                self._store()
            elif not self._was_stopped:
                cause = complaint or f"exit status {self._process.returncode}"
                self.result = f"the trace could not be explained ({cause})"
        except Exception as error:
            self.result = f"the trace could not be stored ({type(error).__name__}: {error})"
        finally:
            self._scratch.cleanup()

    def _store(self) -> None:
        problem, packed = self._files / worker.PROBLEM, self._files / worker.PACKED_TRACE
        self.result = problem.read_text(encoding="utf-8") if problem.exists() else self._read_profile()
        if self._folder is None:
            return
        if packed.exists():
            self._folder.write_bytes(runfiles.TRACE.format(rank=self._heading.rank), packed.read_bytes())
        if isinstance(self.result, Profile):
            self._folder.append_lines(runfiles.TIME.format(rank=self._heading.rank), [self.result])

    def _read_profile(self) -> Profile:
        profile, heading = codec.decode((self._files / worker.PROFILE).read_bytes(), Profile), self._heading
        if profile is None:
            raise ValueError("its profile is unreadable")
        profile.step, profile.time, profile.rank = heading.step, heading.time, heading.rank
        profile.rated_tflops, profile.float32_as = heading.rated_tflops, heading.float32_as
        return profile
