"""The findings `debug-mode`, `unused-gpu` and `thread-contention`, and the cores that are free for loader workers."""

import os
import sys
import time

import pytest
import torch
from msgspec import structs
from torch.utils.data import DataLoader

from lightning_gpustats import GPUStatsMonitor, monitor
from lightning_gpustats._format import schema
from lightning_gpustats._gpu.host import cpu_quota
from tests.gpu_stats.test_host_memory import V2_MOUNT
from tests.loops.kit import batches, network, train, train_step
from tests.report.records import rows, store
from tests.report.support import assert_quiet, findings
from tests.support import Task, in_new_process, loader, make_trainer, read_run_file


def fit(folder, data=None, **options):
    make_trainer(folder, [GPUStatsMonitor()], **options).fit(Task(), data or loader())


def test_the_trainers_anomaly_detection_is_named_even_after_a_sanity_check(tmp_path):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()], detect_anomaly=True, num_sanity_val_steps=1)
    trainer.fit(Task(), loader(), loader())
    assert findings(tmp_path)["debug-mode"]["place"] == {"setting": "Trainer(detect_anomaly=True)"}


@pytest.mark.parametrize(("steps_on", "modes"), [(6, ["torch.autograd.set_detect_anomaly(True)"]), (4, [])])
def test_anomaly_detection_inside_the_step_counts_if_most_steps_have_it(tmp_path, steps_on, modes):
    model, numbers = network(), iter(range(10))

    def step(*arguments):
        with torch.autograd.set_detect_anomaly(next(numbers) < steps_on):
            train_step(*arguments)

    train(tmp_path, model, torch.optim.SGD(model.parameters()), batches(10), step)
    assert read_run_file(tmp_path)["debug_modes"] == modes


@pytest.mark.cuda
@pytest.mark.parametrize(("device", "value", "is_on"), [("cuda", "1", True), ("cuda", "0", False), ("cpu", "1", False)])
def test_launch_blocking_counts_only_on_a_gpu(tmp_path, monkeypatch, device, value, is_on):
    torch.ones(1, device="cuda")  # CUDA has now read the variable, so later tests are not slowed.
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", value)
    fit(tmp_path, accelerator=device)
    assert read_run_file(tmp_path)["debug_modes"] == ["CUDA_LAUNCH_BLOCKING=1"] * is_on


def _loop_on_the_cpu(folder):
    import simgpu

    model = network()
    train(folder, model, torch.optim.SGD(model.parameters()), batches(5))
    return simgpu.has_context(0), torch.cuda.is_initialized(), simgpu.counter("nvml_users")


@pytest.mark.simulator
def test_a_model_that_was_never_moved_is_found_without_starting_cuda(tmp_path):
    assert in_new_process(_loop_on_the_cpu, tmp_path)[0] == (False, False, 0)
    finding = findings(tmp_path)["unused-gpu"]
    assert finding["place"] == {"setting": 'model.to("cuda")'}
    assert finding["evidence"] == {"cards": "1 x NVIDIA H100 80GB HBM3", "torch_cuda": "13.0", "driver_cuda": 13}


@pytest.mark.simulator
@pytest.mark.parametrize(("visible", "is_found"), [("0", True), ("", False), ("-1", False), ("1,0", False)])
def test_a_trainer_on_the_cpu_is_blamed_only_for_a_visible_card(tmp_path, monkeypatch, visible, is_found):
    torch.cuda.init()  # Later tests keep their card.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    fit(tmp_path)
    assert ("unused-gpu" in findings(tmp_path)) == is_found


@pytest.mark.cuda
def test_a_model_that_is_moved_after_monitoring_began_is_no_fault(tmp_path):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with monitor(model, optimizer, log_dir=tmp_path, callbacks=[GPUStatsMonitor()]) as run:
        model.cuda()
        for batch in batches(5, "cuda"):
            with run.step(batch):
                train_step(model, optimizer, batch)
    assert_quiet(tmp_path, "unused-gpu")


@pytest.mark.parametrize(("built_for", "first"), [(None, "Install a CUDA"), ("13.0", "Update the"), ("12.8", "Train")])
def test_a_build_that_cannot_use_the_card_is_named(built_for, first):
    machine = {"unused_gpus": schema.UnusedGpus(["NVIDIA L4"], 12), "versions": schema.Versions(cuda=built_for)}
    assert findings(store("run", rows(), accelerator="cpu", **machine))["unused-gpu"]["advice"][0].startswith(first)


V1_MOUNT = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/pod/us", {"pod/cpu.max": "250000 100000", "pod/us/cpu.max": "max 100000"}, 2.5),
        ("0::/pod/us", {"pod/cpu.max": "800000 100000", "pod/us/cpu.max": "50000 50000"}, 1),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("0::/", {}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroups(tmp_path, cgroup, files, cores):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in {"proc/self/cgroup": cgroup, "proc/self/mountinfo": V1_MOUNT + V2_MOUNT, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.rstrip() + "\n")
    assert cpu_quota(tmp_path) == cores


class Busy:
    """Each batch takes 10 ms of CPU time."""

    def __len__(self):
        return 60

    def __getitem__(self, index):
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass
        return torch.ones(4, 8)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the wait for a core is read from /proc")
def test_workers_on_the_training_threads_core_are_measured_over_epochs(tmp_path):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        fit(tmp_path, DataLoader(Busy(), batch_size=None, num_workers=3, multiprocessing_context="fork"), max_epochs=2)
    finally:
        os.sched_setaffinity(0, cores)
    use = read_run_file(tmp_path)["core_use"]
    # Up to 9 of the 120 batches are loaded before measuring starts, and /proc counts in steps of 10 ms.
    assert 1.0 < use["workers_cpu_s"] < use["wall_s"] + 0.1
    assert 0 < use["waiting_s"] < use["wall_s"]


CROWDED = schema.CoreUse(torch_threads=2, wall_s=10, waiting_s=5, other_threads_cpu_s=1, workers_cpu_s=12)
BUSY_THREADS = {"other_threads_cpu_s": 12, "workers_cpu_s": 0}


def crowded(workers=8, use=(), busy_pct=10, **description):
    description = {"cpu_cores": 2, "train_loaders": [schema.Loader(num_workers=workers)], **description}
    use = structs.replace(CROWDED, **dict(use))
    return store("run", rows({"gpu0/utilization.gpu_pct": busy_pct}), core_use=use, **description)


@pytest.mark.parametrize(
    ("run", "setting", "seconds"),
    [
        ({}, "num_workers=8", 4),
        ({"busy_pct": 70}, "num_workers=8", 3),
        ({"cpu_cores": 64, "host": schema.Host(cpu_quota=2.5)}, "num_workers=8", 5),
        ({"train_loaders": [], "loop": "plain", "use": {"workers": 6}}, "num_workers=6", 4),
        ({"use": BUSY_THREADS, "world_size": 4, "num_nodes": 2}, "OMP_NUM_THREADS", 5),
    ],
)
def test_contention_names_the_setting_and_costs_the_wait(run, setting, seconds):
    """The wait is 5 s of 10. The workers' 12 s of work still take two cores 6 s, so only 4 s can be saved there."""
    finding = findings(crowded(**run))["thread-contention"]
    assert (finding["place"], finding["seconds_lost"]) == ({"setting": setting}, pytest.approx(seconds))


@pytest.mark.parametrize(
    "run",
    [
        {"workers": 2},
        {"use": {"workers_cpu_s": 1.5}},
        {"busy_pct": 95},
        {"workers": 4, "cpu_cores": 16, "use": {"torch_threads": 16, **BUSY_THREADS}},
        {"workers": 0, "world_size": 4, "num_nodes": 1, "use": {"torch_threads": 1, **BUSY_THREADS}},
    ],
    ids=["a worker a core", "sleeping workers beside another job", "a busy GPU", "a thread a core", "a thread a rank"],
)
def test_a_wait_that_the_settings_do_not_explain_is_not_blamed_on_them(run):
    assert_quiet(crowded(**run), "thread-contention")


@pytest.mark.parametrize(
    ("machine", "workers", "advice"),
    [
        ({"cpu_cores": 1}, 0, "none free"),
        ({"cpu_cores": 3}, 0, "num_workers=2"),
        ({"cpu_cores": 64}, 0, "num_workers=4"),
        ({"cpu_cores": 64, "host": schema.Host(cpu_quota=1.5)}, 0, "none free"),
        ({"cpu_cores": 8, "world_size": 2, "num_nodes": 1}, 3, "none free"),
        ({"cpu_cores": 8, "world_size": 2, "num_nodes": 1}, 2, "Raise"),
    ],
)
def test_only_workers_that_have_a_core_are_advised(machine, workers, advice):
    waiting = rows({"batch_time/inter_step_ms": 50, "batch_time/intra_step_ms": 50})
    run = store("run", waiting, train_loaders=[schema.Loader(num_workers=workers)], **machine)
    assert advice in findings(run)["input-bound"]["advice"][0]
