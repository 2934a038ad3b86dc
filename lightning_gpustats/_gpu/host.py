"""The training process's use of the host: its CPU time, its memory with that of its loader workers, and the limits.

All but the CPU time and the resident memory come from Linux's /proc and cgroups, on a thread of their own. psutil has
neither the cgroups nor the split of a process's proportional size into anonymous and shared memory.
"""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

from lightning_gpustats._core.background import Background
from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import CoreUse, Host
from lightning_gpustats._format.units import MIB
from lightning_gpustats._log import explain_once
from lightning_gpustats._torch import private

# Reading the resident memory opens a file in /proc, which costs more than all the rest of a logging step.
_RSS_FRESH_S = 0.1

# With loader workers, a reading makes the kernel walk every page, at about 20 ms a GiB. So the thread then sleeps for a
# multiple of the CPU time that the reading took. The multiple starts low, so that a short run still gets several
# readings, and rises by one a second up to its limit. After the first 90 s, the thread uses at most 1% of a core.
_FIRST_REST_PER_COST, _LAST_REST_PER_COST = 15, 100
# Where readings are cheap, the thread sleeps for a twentieth of the run's age instead, within these bounds.
_PAUSE_PER_AGE = 0.05
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
_LONGEST_WAIT_S = 0.25
_SHARED_MEMORY = "/dev/shm"


class HostUsage:
    """CPU use from one `take` to the next, leaving out the time between `pause` and `resume`. It starts paused."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cpu_s = self._wall_s = 0.0
        self._start: tuple[float, float] | None = None
        self._rss_mib = self._rss_fresh_until = 0.0

    def resume(self) -> None:
        self._start = (time.process_time(), time.perf_counter())

    def pause(self) -> None:
        self._accumulate()
        self._start = None

    def _accumulate(self) -> None:
        if (start := self._start) is not None:
            self._start = cpu_s, wall_s = time.process_time(), time.perf_counter()
            self._cpu_s += cpu_s - start[0]
            self._wall_s += wall_s - start[1]

    def take(self) -> dict[str, float]:
        self._accumulate()
        if (now := time.monotonic()) >= self._rss_fresh_until:
            self._rss_mib, self._rss_fresh_until = self._process.memory_info().rss / MIB, now + _RSS_FRESH_S
        metrics = {keys.HOST_RSS: self._rss_mib}
        if self._wall_s > 0:
            metrics[keys.HOST_CPU] = 100 * self._cpu_s / self._wall_s
        self._cpu_s = self._wall_s = 0.0
        return metrics


class Allowance(NamedTuple):
    """A memory limit and what is left of it, in bytes. Page cache counts as free, since the kernel can drop it."""

    limit: int
    available: int


class _Names(NamedTuple):
    """What a version of cgroups calls its files, and the entries of memory.stat that hold the page cache."""

    limit: str
    usage: str
    cache: tuple[str, str]


_VERSION_1 = _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_VERSION_2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))


def read_table(path: Path) -> dict[str, int]:
    """A file of lines such as `MemTotal:  16 kB` or `active_file 4096`, in bytes."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text(encoding="ascii", errors="replace"), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


class HostLimits:
    """Reads the tightest of the memory limits of the machine, the process's cgroup and each cgroup above that."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._cgroups: list[tuple[Path, _Names]] = []
        with contextlib.suppress(OSError, ValueError):  # The kernel has no cgroups.
            self._cgroups = [
                (folder, _VERSION_2 if is_v2 else _VERSION_1) for folder, is_v2 in _cgroups(root, "memory")
            ]

    def read(self) -> Allowance:
        machine = psutil.virtual_memory()
        limit, available = machine.total, machine.available
        for folder, names in self._cgroups:
            with contextlib.suppress(OSError, ValueError):  # A cgroup with no limit has no such file, or "max" in it.
                # Version 1 writes "no limit" as a huge number.
                if (allowed := int((folder / names.limit).read_text())) < machine.total:
                    limit = min(limit, allowed)
                    stat = read_table(folder / "memory.stat")
                    used = int((folder / names.usage).read_text()) - sum(stat.get(name, 0) for name in names.cache)
                    available = min(available, allowed - used)
        return Allowance(limit, max(0, min(available, limit)))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota of this process's cgroup and those above it, in cores. None if there is none."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):  # The kernel has no cgroups.
        for folder, is_v2 in _cgroups(root, "cpu"):
            files = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            with contextlib.suppress(OSError, ValueError):  # With no quota, there is no file, or "max" or -1 in it.
                allowed, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                quotas += [allowed / period] if allowed > 0 else []
    return min(quotas, default=None)


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The mounted folders of this process's cgroup and of those above it, each with whether it is of version 2."""
    paths = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, options = system.split()[0], system.split()[-1].split(",")
        if kind == "cgroup2" and "" in paths:
            own = paths[""]
        elif kind == "cgroup" and controller in options and controller in paths:
            own = paths[controller]
        else:
            continue
        # A container often has its own cgroup mounted as the top one, while its path is still the host's.
        top, mount_point = mount.split()[3:5]
        inside = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
        for level in (inside, *inside.parents):
            yield root / mount_point.lstrip("/") / level, kind == "cgroup2"


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8", errors="surrogateescape").splitlines()


def read_host_memory(limits: HostLimits) -> dict[str, float]:
    """The `host/` memory figures. Mapped files are left out, since the kernel drops their pages when it needs room."""
    own = read_table(Path("/proc/self/status"))
    in_workers, shared = _read_workers()
    allowance = limits.read()
    sizes = {
        keys.HOST_TOTAL: own["RssAnon"] + in_workers + max(own["RssShmem"], shared),
        keys.HOST_PRIVATE: own["RssAnon"],
        keys.HOST_WORKERS: in_workers,
        keys.HOST_LIMIT: allowance.limit,
        keys.HOST_AVAILABLE: allowance.available,
    }
    with contextlib.suppress(OSError):
        sizes[keys.HOST_SHM] = shutil.disk_usage(_SHARED_MEMORY).used
    return {key: nbytes / MIB for key, nbytes in sizes.items()}


def describe_host() -> Host:
    """The `host` section of run.json."""
    with contextlib.suppress(OSError):
        return Host(shutil.disk_usage(_SHARED_MEMORY).total / MIB, cpu_quota())
    return Host(cpu_quota=cpu_quota())


def _read_workers() -> tuple[int, int]:
    """The bytes that the workers add to this process's own, and the shared memory of this process and the workers."""
    workers = []
    for pid in _workers():
        try:
            workers.append(read_table(Path(f"/proc/{pid}/smaps_rollup")))
        except OSError as error:
            if not isinstance(error, ProcessLookupError) and psutil.pid_exists(pid):
                raise  # The worker has not ended, so a total without it would be wrong.
    if not (workers := [worker for worker in workers if worker]):
        return 0, 0
    own = read_table(Path("/proc/self/smaps_rollup"))
    # The proportional sizes (Pss) charge each process an equal part of what it shares, so their sum counts each page
    # once. The sum beyond this process's own pages is the workers', including the pages that they copied on write.
    beyond_ours = sum(process["Pss_Anon"] for process in (own, *workers)) - own["Anonymous"]
    # That sum is too low if this process was forked and shares pages with its parent, so take a second lower bound.
    unshared = sum(max(0, worker["Anonymous"] - worker["Shared_Dirty"]) for worker in workers)
    return max(beyond_ours, unshared), sum(process["Pss_Shmem"] for process in (own, *workers))


def _workers() -> list[int]:
    """The children that `multiprocessing` started, by any method.

    psutil's children would not do: they include the other ranks, and a fork server's workers are not among them.
    """
    pids = []
    for child in private.child_processes():
        with contextlib.suppress(ValueError):  # The `Process` has been closed.
            pids.append(child.pid)
    return pids


class CoreMeter:
    """Measures, from its creation, how long the calling thread waits for a core, and who uses the cores meanwhile."""

    def __init__(self) -> None:
        self._most_workers = 0
        self._start = self._totals()

    def read(self) -> CoreUse | None:
        """None where the kernel does not count the waiting."""
        if self._start is None or (now := self._totals()) is None:
            return None
        seconds = (max(0.0, after - before) for before, after in zip(self._start, now, strict=True))
        return CoreUse(torch.get_num_threads(), self._most_workers, *seconds)

    def _totals(self) -> tuple[float, float, float, float] | None:
        """The four times of `CoreUse`, in its order."""
        try:
            waiting_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
        except OSError:
            return None
        times, workers = os.times(), _workers()
        self._most_workers = max(self._most_workers, len(workers))
        workers_s = times.children_user + times.children_system  # These are the workers of earlier epochs.
        for pid in workers:
            with contextlib.suppress(psutil.Error):  # The worker has ended.
                workers_s += sum(psutil.Process(pid).cpu_times()[:2])
        return time.monotonic(), waiting_ns / 1e9, time.process_time() - time.thread_time(), workers_s


class HostMemorySampler:
    def __init__(self) -> None:
        #: The latest `host/` memory figures. The dict is replaced whole, and is empty where they cannot be read.
        self.latest: dict[str, float] = {}
        self._has_read = threading.Event()
        self._thread = Background("gpustats-host", "Reading host memory")

    def start(self) -> None:
        """Waits a moment for the first reading, so that every row has one."""
        if self._thread.may_start:
            self._thread.start(self._run)
            self._has_read.wait(_LONGEST_WAIT_S)

    def stop(self) -> None:
        self._thread.stop(_LONGEST_WAIT_S)

    def _run(self) -> None:
        try:
            self._sample_until_stopped(HostLimits())
        except Exception:
            self.latest = {}
            raise
        finally:
            self._has_read.set()

    def _sample_until_stopped(self, limits: HostLimits) -> None:
        started, pause_s = time.monotonic(), 0.0
        while self._thread.sleep(pause_s):
            worked_s = time.thread_time()
            try:
                self.latest = read_host_memory(limits)
            except (OSError, KeyError) as error:
                self.latest = {}
                explain_once(
                    f"{keys.HOST_TOTAL} and the host's limits are left out where they cannot be read. They need the "
                    f"/proc of Linux 5.3 or later ({type(error).__name__}: {error})."
                )
            self._has_read.set()
            age_s, cost_s = time.monotonic() - started, time.thread_time() - worked_s
            rest_s = cost_s * min(_FIRST_REST_PER_COST + age_s, _LAST_REST_PER_COST)
            pause_s = max(rest_s, min(max(_PAUSE_PER_AGE * age_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
