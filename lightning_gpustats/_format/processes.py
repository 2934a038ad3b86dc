"""Tells whether the process that wrote a run file still exists. That can be known only on its own Linux machine."""

import os
from pathlib import Path

from lightning_gpustats._format.schema import ProcessIdentity


def identify_this_process() -> ProcessIdentity:
    """Empty where there is no /proc."""
    try:
        return ProcessIdentity(machine=_machine(), pid=os.getpid(), started=_status(os.getpid())[1])
    except (OSError, IndexError):
        return ProcessIdentity()


def is_alive(identity: ProcessIdentity) -> bool | None:
    """None where this machine cannot tell."""
    pid = identity.pid
    try:
        if pid is None or identity.machine != _machine():
            return None
        os.kill(pid, 0)  # It sends nothing. Unlike /proc, it does not hide the processes of other users.
        state, started = _status(pid)
    except ProcessLookupError:
        return False
    except (OSError, IndexError):
        return None
    return state not in ("Z", "X") and started == identity.started  # A pid can be used again.


def _machine() -> str:
    """A pid means the same only within one boot and one container."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"


def _status(pid: int) -> tuple[str, str]:
    """The process's state and its start time, which are fields 3 and 22. Its name, before them, may hold anything."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
