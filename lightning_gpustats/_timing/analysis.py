"""Has a trace explained by another process, and stores the profile, while training goes on.

A thread of this process would not do: each operator that the training thread runs would then wait up to 5 ms for the
interpreter's lock.
"""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from lightning_gpustats._format import codec, runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import Profile
from lightning_gpustats._profile import worker

# The worker runs with -I and -S, so the user's environment variables and start-up files cannot reach it. That also
# leaves it without site-packages, so it is told where this package and msgspec are, behind the standard library.
_WORKER = f"import sys; sys.path += sys.argv[2:]; from {worker.__name__} import work; work(sys.argv[1])"
_IMPORT_PATHS = (str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1]))


class Analysis:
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
            self._folder.append_lines(runfiles.TIME.format(rank=self._heading.rank), [codec.to_dict(self.result)])

    def _read_profile(self) -> Profile:
        profile, heading = codec.decode((self._files / worker.PROFILE).read_bytes(), Profile), self._heading
        if profile is None:
            raise ValueError("its profile is unreadable")
        profile.step, profile.time, profile.rank = heading.step, heading.time, heading.rank
        profile.rated_tflops, profile.float32_as = heading.rated_tflops, heading.float32_as
        return profile
