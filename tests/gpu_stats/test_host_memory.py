"""The host's limits, the memory of the process and its workers, and the `host-memory` finding."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats import GPUStatsMonitor
from lightning_gpustats._gpu import host as host_memory
from lightning_gpustats._gpu.host import HostLimits
from tests.gpu_stats.workloads import idle_run
from tests.report.support import CARD, assert_quiet, findings, unchecked, window, write_run
from tests.report.workloads import Scripted
from tests.support import in_new_process, make_trainer, read_csv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="host memory is read from /proc")
MIB, GIB = 2**20, 2**30
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime - cgroup cgroup rw,memory\n"
V2_MOUNT = "46 36 0:42 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"


def version_1(folder, limit, used=0, cache=0):
    stat = f"active_file 1\ninactive_file 1\ntotal_active_file {cache // 2}\ntotal_inactive_file {cache // 2}\n"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/{name}": content for name, content in files.items()}


def version_2(folder, limit, used=0, cache=0):
    stat = f"anon 5\nfile {used}\nactive_file {cache // 2}\ninactive_file {cache // 2}\n"
    files = {"memory.max": limit, "memory.current": used, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "mounts", "files", "limit_gib", "available_gib"),
    [
        ("0::/\n", V2_MOUNT, version_2("", 8 * GIB, 7 * GIB, 4 * GIB), 8, 5),
        ("0::/job/step\n", V2_MOUNT, version_2("job", 16 * GIB, 6 * GIB) | version_2("job/step", "max", GIB), 16, 10),
        ("0::/pod/us\n", V2_MOUNT, version_2("pod", 16 * GIB, 15 * GIB) | version_2("pod/us", 8 * GIB, GIB), 8, 1),
        ("0::/user\n", V2_MOUNT, version_2("user", "max", GIB), 64, 40),
        ("0::/\n", V2_MOUNT, version_2("", 60 * GIB, GIB), 60, 40),
        ("4:memory:/docker/a\n", V1_MOUNT.format("/docker/a"), version_1("", 8 * GIB, 7 * GIB, 4 * GIB), 8, 5),
        ("4:memory:/slurm/7\n0::/\n", V1_MOUNT.format("/") + V2_MOUNT, version_1("slurm/7", 4 * GIB, GIB), 4, 3),
        ("4:memory:/\n", V1_MOUNT.format("/"), version_1("", 9223372036854771712, GIB), 64, 40),
        ("", "", {}, 64, 40),
    ],
    ids=[
        *("v2 container", "v2 parent", "v2 crowded parent", "v2 unlimited", "v2 crowded machine"),
        *("v1 container", "v1 beside v2", "v1 unlimited", "no cgroups"),
    ],
)
def test_the_limit_is_the_tightest_and_the_page_cache_is_available(
    tmp_path, monkeypatch, cgroup, mounts, files, limit_gib, available_gib
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=40 * GIB))
    for name, content in {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert HostLimits(tmp_path).read() == (limit_gib * GIB, available_gib * GIB)


class Data(Dataset):
    """Each worker takes 100 MiB for itself, and reads 200 MiB of the parent's and 100 MiB of shared memory."""

    def __init__(self):
        self.inherited, self.shared, self.own = np.ones(200 * MIB, np.uint8), torch.ones(25 * MIB).share_memory_(), None

    def __len__(self):
        return 60

    def __getitem__(self, index):
        if self.own is None:
            self.own = np.full(100 * MIB, self.inherited[::4096].max() + int(self.shared.max()), np.uint8)
        return torch.ones(4, 8)


@pytest.mark.slow
def test_workers_are_counted_and_what_they_share_is_counted_once(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_LAST_REST_PER_COST", 0)

    def step(module, index):
        time.sleep(0.025)
        if index == 50:
            workers = [psutil.Process(child.pid) for child in multiprocessing.active_children()]
            truth["workers"] = sum(worker.memory_full_info().uss for worker in workers) / MIB
            own = psutil.Process().memory_info()
            truth["private"] = (own.rss - own.shared) / MIB

    truth = {}
    # Under DDP the other ranks are children of rank zero, and no part of its memory.
    code = "import sys; held = b'x' * (300 << 20); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdout.readline()
        loader = DataLoader(Data(), batch_size=None, num_workers=2, multiprocessing_context="fork")
        make_trainer(tmp_path, [GPUStatsMonitor(keys="all")]).fit(Scripted(step), loader)
    curves = read_csv(tmp_path)

    # Pages that we have written to since the fork leave their old copies to the workers, who share them.
    assert 2 * 100 <= curves["host/workers_mib"][54] == pytest.approx(truth["workers"], abs=80)
    assert curves["host/private_mib"][54] == pytest.approx(truth["private"], abs=20)
    shared = curves["host/total_mib"][54] - curves["host/private_mib"][54] - curves["host/workers_mib"][54]
    assert shared == pytest.approx(100, abs=10)
    assert curves["host/shm_mib"][54] >= 100
    assert 0 < curves["host/available_mib"][54] < curves["host/limit_mib"][54] <= psutil.virtual_memory().total / MIB


def test_it_is_read_off_the_training_thread(tmp_path, monkeypatch):
    threads, read = set(), host_memory.read_table

    def noting(path):
        threads.add(threading.current_thread().name)
        return read(path)

    monkeypatch.setattr(host_memory, "read_table", noting)
    assert list(idle_run(tmp_path, 10, accelerator="cpu")["host/total_mib"]) == [9]
    assert threads == {"gpustats-host"}
    assert "gpustats-host" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.usefixtures("debug_level")
def test_a_system_without_these_figures_is_told_so_once(tmp_path, monkeypatch, messages):
    monkeypatch.setattr(host_memory, "read_table", lambda path: {"Rss": 1})
    curves = idle_run(tmp_path, 10, accelerator="cpu")

    assert {key for key in curves if key.startswith("host/")} == {"host/cpu_pct", "host/rss_mib"}
    assert (len(messages.containing("Linux")), messages.warnings) == (1, [])
    assert "host-memory" in unchecked(tmp_path)


class Growing(Dataset):
    """Each sample takes 6 MiB more: of a cache in its worker, or of a mapped file."""

    def __init__(self, mapped=None):
        self.mapped, self.cache = mapped, []

    def __len__(self):
        return 70

    def __getitem__(self, index):
        if self.mapped is None:
            self.cache.append(b"x" * (6 * MIB))
        else:
            self.mapped[index].max()
        return torch.ones(4, 8)


def fit_growing(folder, where):
    mapped = None
    if where == "a mapped file":
        with open("data.bin", "wb") as file:
            file.truncate(70 * 6 * MIB)
        mapped = np.memmap("data.bin", np.uint8, "r", shape=(70, 6 * MIB))
        os.remove("data.bin")
    workers = {"num_workers": 2, "multiprocessing_context": "fork"} if "workers" in where else {}
    loader = DataLoader(Growing(mapped), batch_size=None, **workers)
    host_memory._LAST_REST_PER_COST = 0  # Workers are costly to read, and would be read too seldom for so short a run.
    make_trainer(folder, [GPUStatsMonitor(keys="all")]).fit(
        Scripted(lambda *_: time.sleep(0.04 if workers else 0.03)), loader
    )


@pytest.mark.parametrize("where", ["the training process", "the loader's workers"])
@pytest.mark.slow
def test_the_process_that_grows_is_named(tmp_path, where):
    in_new_process(fit_growing, tmp_path, where)

    for path in (tmp_path, tmp_path / "metrics.csv"):
        finding = findings(path)["host-memory"]
        assert (finding["title"], finding["evidence"]["process"]) == (f"Host memory keeps growing in {where}", where)
        assert finding["evidence"]["growth_mib_per_step"] == pytest.approx(6, rel=0.25)


@pytest.mark.slow
def test_a_mapped_data_set_grows_resident_memory_and_is_no_fault(tmp_path):
    in_new_process(fit_growing, tmp_path, "a mapped file")

    resident = read_csv(tmp_path)["host/rss_mib"]
    assert resident[69] - resident[4] > 0.8 * 65 * 6
    assert_quiet(tmp_path, "host-memory")


def write_growing(folder, key, mib_a_row, available, **description):
    """Twenty rows of ten steps of 0.1 s each."""
    changes = [{key: 1000 + mib_a_row * row, "host/available_mib": available} for row in range(20)]
    return findings(write_run(folder, [window(row, change) for row, change in enumerate(changes)], **description))


@pytest.mark.parametrize(
    ("available", "ranks", "severity"), [(10_000, 1, "critical"), (50_000, 1, "warning"), (50_000, 8, "critical")]
)
def test_the_steps_and_seconds_left_follow_from_what_is_available(tmp_path, available, ranks, severity):
    job = {"world_size": ranks, "devices": [{**CARD, "index": index} for index in range(ranks)]}
    finding = write_growing(tmp_path, "host/private_mib", 100, available, **job)["host-memory"]

    steps = available / (10 * ranks)
    assert (finding["severity"], finding["evidence"]["limit_mib"]) == (severity, 64_000)
    assert (finding["evidence"]["steps_left"], finding["evidence"]["seconds_left"]) == pytest.approx(
        (steps, steps / 10)
    )


@pytest.mark.parametrize(("available", "severity"), [(37_000, "info"), (35_000, "warning")])
def test_growth_is_only_a_suggestion_with_room_for_a_hundred_such_runs_and_an_hour(tmp_path, available, severity):
    assert write_growing(tmp_path, "host/private_mib", 10, available)["host-memory"]["severity"] == severity


def test_dev_shm_has_a_limit_of_its_own(tmp_path):
    finding = write_growing(tmp_path, "host/shm_mib", 100, 60_000, host={"shm_limit_mib": 4000})["host-memory"]

    assert (finding["evidence"]["process"], finding["evidence"]["steps_left"]) == ("/dev/shm", (4000 - 2900) / 10)
    assert "--shm-size" in finding["advice"][1]


@pytest.mark.parametrize(
    ("available", "shm_limit", "workers", "title"),
    [
        (2000, 8000, 2, "Host memory is nearly full"),
        (60_000, 1100, 2, "/dev/shm is nearly full"),
        (60_000, 1100, 0, None),
        (5000, 2000, 2, None),
    ],
)
def test_memory_that_is_nearly_full_without_growing(tmp_path, available, shm_limit, workers, title):
    description = {"host": {"shm_limit_mib": shm_limit}, "train_loaders": [{"num_workers": workers}]}
    found = write_growing(tmp_path, "host/shm_mib", 0, available, **description)

    assert found.get("host-memory", {}).get("title") == title
