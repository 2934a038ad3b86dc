"""Monitors Hugging Face's Trainer, which has no entry point, and says at exit if nothing was monitored.

`run` puts this folder first on PYTHONPATH, so Python imports this file before the script. A wrapper around the script
would change its `__main__` and its tracebacks, and a parent process would have to pass on signals.
"""

import atexit
import os
import sys

import wrapt

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def _say_if_unmonitored(process: int, marker: str, is_rank_zero: bool) -> None:
    if os.getpid() != process:  # A forked process inherits this handler.
        return
    try:
        os.rmdir(marker)
    except OSError:  # A process that monitors has removed it.
        return
    # A script that raised, or that only printed its help, may well have a Trainer.
    if is_rank_zero and not hasattr(sys, "last_value") and {"-h", "--help"}.isdisjoint(sys.argv) and sys.stderr:
        sys.stderr.write(
            "gpustats: Nothing was monitored, because the script ran no Lightning Trainer, nor Hugging Face's in its "
            "own process. For Fabric or any other loop, put `with lightning_gpustats.monitor(...)` around it.\n"
        )


wrapt.register_post_import_hook("lightning_gpustats._cli.launch:monitor_every_trainer", "transformers.trainer")
atexit.register(
    _say_if_unmonitored,
    os.getpid(),
    os.environ.get("GPUSTATS_RUN", ""),
    all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES),
)

# The script and its own processes get the user's path, and the `sitecustomize` that this file has hidden.
_here, _, _users_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
if _users_path:
    os.environ["PYTHONPATH"] = _users_path
sys.path.remove(_here)
del sys.modules[__name__]
__import__(__name__)  # If there is no other, Python's `site` ignores the ImportError.
