"""Has a trace explained and stored while training goes on.

A thread of this process would not do: each operator that the training thread runs would then wait up to 5 ms for the
interpreter's lock.
"""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_gpustats._format import runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._profile import worker

# The worker needs only the standard library, so it runs without the user's environment and start-up files.
_WORKER = f"import sys; sys.path.append(sys.argv[1]); from {worker.__name__} import work; work(sys.argv[2])"
_PACKAGE_HOME = str(Path(__file__).parents[2])


class Analysis:
    def __init__(
        self,
        export: Callable[[str], None],
        settings: Mapping[str, Any],
        heading: Mapping[str, Any],
        folder: RunFolder | None,
    ) -> None:
        """`export` writes the trace to a path. `heading` has the record's first fields, `rank` among them."""
        self._heading, self._folder = heading, folder
        #: The stored record, or the `problem`. Read it once `is_done`.
        self.result: dict[str, Any] = {"problem": "the run ended before the trace was explained"}
        self._scratch = tempfile.TemporaryDirectory(prefix="gpustats-", ignore_cleanup_errors=True)
        self._files = Path(self._scratch.name)
        try:
            export(str(self._files / worker.TRACE))
            (self._files / worker.SETTINGS).write_text(json.dumps(settings), encoding="utf-8")
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WORKER, _PACKAGE_HOME, self._scratch.name],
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
                self._store(json.loads((self._files / worker.RESULT).read_bytes()))
            elif not self._was_stopped:
                cause = complaint or f"exit status {self._process.returncode}"
                self.result = {"problem": f"the trace could not be explained ({cause})"}
        except Exception as error:
            self.result = {"problem": f"the trace could not be stored ({type(error).__name__}: {error})"}
        finally:
            self._scratch.cleanup()

    def _store(self, result: dict[str, Any]) -> None:
        self.result = result if "problem" in result else {**self._heading, **result}
        if self._folder is None:
            return
        rank, packed = self._heading["rank"], self._files / worker.PACKED_TRACE
        if packed.exists():
            self._folder.write_bytes(runfiles.TRACE.format(rank=rank), packed.read_bytes())
        if "problem" not in result:
            self._folder.append_lines(runfiles.TIME.format(rank=rank), [self.result])
