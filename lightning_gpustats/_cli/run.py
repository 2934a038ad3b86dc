"""`run`: starts a script with the variable set that makes each of its Trainers add our monitors."""

import importlib.metadata
import os
import subprocess
import sys

from lightning_gpustats._loops import environment as _entry_point
from lightning_gpustats._report.errors import ReportError


def run_script(command: list[str], *, traces_time: bool) -> int:
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ReportError("run needs a script, as in: lightning-gpustats run train.py --epochs 3")
    if not os.path.exists(command[0]):
        raise ReportError(
            f"{command[0]} does not exist. For a module or another launcher, set {_entry_point.VARIABLE}=1 instead."
        )
    factories = importlib.metadata.entry_points(group="lightning.pytorch.callbacks_factory")
    if not any(factory.module == _entry_point.__name__ for factory in factories):
        raise ReportError("Lightning finds our monitors only once the package is installed. Install it with pip.")
    arguments = [sys.executable, "--", *command]
    environment = {**os.environ, _entry_point.VARIABLE: _entry_point.TRACE_TIME if traces_time else "1"}
    if os.name == "nt":  # There, `exec` starts a second process and returns to the shell at once.
        return subprocess.call(arguments, env=environment)
    # The script takes this process's place, so its signals and its exit status need no passing on.
    os.execve(sys.executable, arguments, environment)
