"""Uncorrected memory errors, Xids and lost cards, from the driver to the report."""

import json
import os
import signal
import time
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_gpustats import GPUStatsMonitor
from tests.gpu_stats.workloads import At, idle_run, last
from tests.report.support import assert_quiet, findings, report, unchecked, window, write_run
from tests.support import Repeat, Task, in_new_process, make_trainer, read_run_file

STEP = 12
EACH_ROUND = "nvmlDeviceGetUtilizationRates"


def plant(fault, *arguments):
    """The step lasts until the sampler has asked about everything again, so the error is seen in that very step."""
    import simgpu

    getattr(simgpu, fault)(*arguments)
    # The slowest sensor is read in one round of ten, and each round reads the utilisation.
    rounds, give_up_at = simgpu.counter(EACH_ROUND), time.monotonic() + 0.6
    while simgpu.counter(EACH_ROUND) < rounds + 13 and time.monotonic() < give_up_at:
        time.sleep(0.01)


def fit_with(folder, *fault):
    return idle_run(folder, 20, {STEP: lambda: plant(*fault)})


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (("ecc_errors", 3, 1), "ecc", "had an uncorrected memory error"),
        (("xid", 79, 1), "xid", "reported Xid 79 (the card fell off the bus)"),
        (("lose_card", 1), "lost", "was lost to its driver"),
    ],
    ids=["ecc", "xid", "lost"],
)
@pytest.mark.simulator
def test_an_error_is_reported_with_its_card_and_step(tmp_path, fault, kind, words):
    # CUDA's first card is NVML's second.
    curves, messages = in_new_process(fit_with, tmp_path, *fault, SIMGPU_COUNT=2, SIMGPU_REVERSED=1)

    assert messages.warnings == [f"At step {STEP}, gpu0 {words}."]
    assert (curves["gpu0/errors.ecc"][9], curves["gpu0/errors.xid"][9]) == (0, 0)
    assert report(tmp_path)["verdict"] == f"At step {STEP}, gpu0 {words}."
    finding = findings(tmp_path)["hardware-errors"]
    assert (finding["severity"], finding["evidence"]["kind"], finding["evidence"]["step"]) == ("critical", kind, STEP)
    assert "GPU-a1515151" in finding["advice"][0]
    if kind != "lost":
        assert last(curves[f"gpu0/errors.{kind}"]) == {"ecc": 3, "xid": 1}[kind]
        evidence = findings(tmp_path / "metrics.csv")["hardware-errors"]["evidence"]
        assert (evidence["kind"], evidence["card"], evidence["step"]) == (kind, 0, 19)


def fit_after_old_errors(folder):
    import simgpu

    simgpu.ecc_errors(4)
    simgpu.xid(48)
    return fit_with(folder, "xid", 79, 1)


@pytest.mark.simulator
def test_errors_from_before_the_run_or_on_a_card_that_it_does_not_use_are_no_fault(tmp_path):
    curves, messages = in_new_process(fit_after_old_errors, tmp_path, SIMGPU_COUNT=2)

    assert (last(curves["gpu0/errors.ecc"]), last(curves["gpu0/errors.xid"]), messages.warnings) == (0, 0, [])
    assert_quiet(tmp_path, "hardware-errors")


@pytest.mark.simulator
def test_an_xid_of_another_mig_slice_is_not_ours(tmp_path):
    curves, _ = in_new_process(fit_with, tmp_path, "xid", 94, 0, 2, SIMGPU_MIG=3)

    assert last(curves["gpu0/errors.xid"]) == 0
    assert_quiet(tmp_path, "hardware-errors")


@pytest.mark.simulator
def test_an_xid_that_needs_no_action_is_recorded_without_a_warning(tmp_path, messages):
    curves = fit_with(tmp_path, "xid", 63)

    assert (last(curves["gpu0/errors.xid"]), messages.warnings) == (1, [])
    assert [record["xid"] for record in read_run_file(tmp_path, "errors-rank0.jsonl")] == [63]


def fit_until_a_bad_address(folder):
    import simgpu

    def fail():
        simgpu.xid(31)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(RuntimeError, match="illegal"):
        idle_run(folder, 20, {STEP: fail})


@pytest.mark.simulator
def test_an_xid_that_a_kernel_causes_is_seen_as_the_run_fails_and_does_not_blame_the_card(tmp_path):
    fit_until_a_bad_address(tmp_path)

    finding = findings(tmp_path)["hardware-errors"]
    assert (finding["severity"], finding["evidence"]["xid"], finding["evidence"]["step"]) == ("warning", 31, STEP)
    assert "CUDA_LAUNCH_BLOCKING" in finding["advice"][0]


def run_with_xids(folder, *xids):
    write_run(folder, [window(n, {"gpu0/errors.xid": len(xids)}) for n in range(10)])
    records = [{"format_version": 1, "time": 1e9, "step": 5, "card": 0, "kind": "xid", "xid": xid} for xid in xids]
    (folder / "gpustats" / "errors-rank0.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


@pytest.mark.parametrize(
    ("xids", "severity", "named", "advice"),
    [
        ([64], "critical", 64, "Train on other cards"),
        ([63, 45, 48], "critical", 48, "Train on other cards"),
        ([11], "info", 11, "CUDA_LAUNCH_BLOCKING"),
        ([13, 8], "warning", 8, "If it comes back"),
        ([999], "warning", 999, "If it comes back"),
    ],
)
def test_an_xid_is_blamed_as_nvidias_catalogue_says(tmp_path, xids, severity, named, advice):
    finding = findings(run_with_xids(tmp_path, *xids))["hardware-errors"]
    assert (finding["severity"], finding["evidence"]["xid"]) == (severity, named)
    assert advice in finding["advice"][0]


@pytest.mark.parametrize("xid", [63, 92, 121])
def test_an_xid_that_needs_no_action_is_no_fault(tmp_path, xid):
    assert_quiet(run_with_xids(tmp_path, xid), "hardware-errors")


def test_a_bare_count_of_xids_does_not_blame_the_card(tmp_path):
    write_run(tmp_path, [window(number, {"gpu0/errors.xid": 1}) for number in range(10)])

    assert findings(tmp_path)["hardware-errors"]["severity"] == "warning"


def fit_until_killed(folder):
    def die():
        plant("lose_card")
        os.kill(os.getpid(), signal.SIGKILL)

    idle_run(folder, 20, {STEP: die})


@pytest.mark.simulator
def test_an_error_is_on_disk_though_the_step_never_ends(tmp_path):
    with pytest.raises(BrokenProcessPool):
        in_new_process(fit_until_killed, tmp_path)

    assert findings(tmp_path)["hardware-errors"]["evidence"]["step"] == STEP


def fit_two_ranks(folder):
    # Each process has its own copy of the cards, so both plant the error, and both see it.
    callbacks = [GPUStatsMonitor(all_ranks=True, sample_interval_s=0.01), At({STEP: lambda: plant("xid", 48, 1)})]
    strategy = DDPStrategy(start_method="fork", process_group_backend="gloo")
    trainer = make_trainer(folder, callbacks, accelerator="cuda", devices=2, strategy=strategy)
    trainer.fit(Task(), Repeat(torch.ones(4, 8), 15, 0.01))


@pytest.mark.simulator
def test_an_error_that_two_ranks_see_is_told_once(tmp_path):
    in_new_process(fit_two_ranks, tmp_path, SIMGPU_COUNT=2)

    assert [len(read_run_file(tmp_path, f"errors-rank{rank}.jsonl")) for rank in (0, 1)] == [1, 1]
    explanation = findings(tmp_path)["hardware-errors"]["explanation"]
    assert explanation == f"At step {STEP}, gpu1 reported Xid 48 (a double-bit memory error)."


def test_other_nodes_are_not_called_sound_unless_they_were_watched(tmp_path):
    write_run(tmp_path, [window(number) for number in range(10)], world_size=2)

    assert "all_ranks=True" in unchecked(tmp_path)["hardware-errors"]
