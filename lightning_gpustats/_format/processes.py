"""Tells whether the process that wrote a run file still exists. That can be known only on its own Linux machine."""

import os
from pathlib import Path

import psutil

from lightning_gpustats._format.schema import ProcessIdentity


def identify_this_process() -> ProcessIdentity:
    """A record by which `is_alive` can later find this process. Empty where there is no /proc."""
    try:
        return ProcessIdentity(machine=_machine(), pid=os.getpid(), started=_started(os.getpid()))
    except (OSError, psutil.Error):
        return ProcessIdentity()


def is_alive(identity: ProcessIdentity) -> bool | None:
    """Whether the process still runs. None where this machine cannot tell."""
    pid = identity.pid
    try:
        if pid is None or identity.machine != _machine():
            return None
        os.kill(pid, 0)  # This sends nothing. psutil would take a process that /proc hides for one that has ended.
        has_ended = psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return not has_ended and _started(pid) == identity.started  # A pid can be used again.
    except ProcessLookupError:
        return False
    except (OSError, psutil.Error):
        return None


def _machine() -> str:
    """An id for this boot and pid namespace, since a pid has a meaning only within one boot and one container."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"


def _started(pid: int) -> str:
    """The process's start in clock ticks since boot. A Unix time would move whenever the machine's clock is set."""
    booted = psutil.boot_time()  # This comes first, since it refreshes the value that older releases of psutil cache.
    return str(round((psutil.Process(pid).create_time() - booted) * os.sysconf("SC_CLK_TCK")))
