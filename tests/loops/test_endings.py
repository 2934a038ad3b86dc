"""How a run under `monitor()` ends, and what is said of it."""

import contextlib
import os
import signal
import time
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, load_report, monitor
from tests.loops.kit import FLOPS, Calls, batches, curves, loss_of, network, train, train_step, windows
from tests.support import in_new_process, read_run_file


def disturbed_loop(folder, place, action, callbacks=None):
    """Does `action` in one place of step 7."""

    def at(name):
        if (name, index) == (place, 7):
            action()

    model = network(Calls(lambda: at("forward"), lambda: at("backward")))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *_: at("optimizer"))
    with monitor(model, optimizer, log_dir=folder, log_every_n_steps=5, callbacks=callbacks) as run:
        for index, batch in enumerate(batches(10)):  # noqa: B007
            at("data")
            with run.section("checkpoints"):
                at("checkpoints")
            with run.step(batch):
                with run.section("transfer"):
                    at("transfer")
                train_step(model, optimizer, batch)


def finding_ids(folder):
    return [finding["id"] for finding in load_report(folder).findings]


def test_a_finished_run_points_to_its_report(tmp_path, messages):
    disturbed_loop(tmp_path, None, None)
    assert read_run_file(tmp_path)["status"] == "finished"
    assert len(messages.containing("lightning-gpustats report")) == 1
    assert not messages.warnings


@pytest.mark.parametrize("place", ["data", "checkpoints", "transfer", "forward", "backward", "optimizer"])
def test_a_failed_run_leads_with_its_exception_step_and_place(tmp_path, place):
    mine = KeyError("mine")

    def fail():
        raise mine

    with pytest.raises(KeyError) as caught:
        disturbed_loop(tmp_path, place, fail)
    assert caught.value is mine
    failure = read_run_file(tmp_path, "failure-rank0.json")
    assert (failure["exception"], failure["step"], failure["phase"]) == ("KeyError", 7, place)
    assert failure["place"]["function"] == "fail"
    assert finding_ids(tmp_path)[0] == "failed"
    assert windows(tmp_path) == [(4, 5), (6, 2)]


def test_ctrl_c_is_no_failure(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        disturbed_loop(tmp_path, "backward", lambda: signal.raise_signal(signal.SIGINT))
    assert read_run_file(tmp_path)["status"] == "interrupted"


@pytest.mark.parametrize("failing", [0, 1, 2, 9])
def test_a_batch_whose_exception_is_caught_is_left_out(tmp_path, failing):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path, log_every_n_steps=5) as run:
        for index, batch in enumerate(batches(10)):
            with contextlib.suppress(MemoryError), run.step(batch):
                loss_of(model, batch).backward()
                if index == failing:
                    raise MemoryError
                optimizer.step()
            optimizer.zero_grad()
    assert read_run_file(tmp_path)["status"] == "finished"
    assert windows(tmp_path) == [(4, 5), (8, 4)]
    assert set(curves(tmp_path)["flops/per_batch"].values()) == {FLOPS}
    assert len(read_run_file(tmp_path, "memory-rank0.jsonl")) == 1


def test_a_later_evaluation_keeps_the_status_of_the_training(tmp_path):
    model = network()
    train(tmp_path, model, torch.optim.SGD(model.parameters(), 0.1), batches(5))
    with pytest.raises(ZeroDivisionError), monitor(model, None, log_dir=tmp_path):
        raise ZeroDivisionError
    assert read_run_file(tmp_path)["calls"] == {"fit": "finished", "validate": "failed"}
    with pytest.raises(ZeroDivisionError):
        disturbed_loop(tmp_path, "forward", lambda: 1 / 0)
    with monitor(model, None, log_dir=tmp_path) as run, run.step(None, stage="test"):
        pass
    assert finding_ids(tmp_path)[0] == "failed"


@pytest.mark.parametrize("place", ["data", "backward", "checkpoints"])
def test_a_stall_is_found_while_it_lasts_and_clears_afterwards(tmp_path, place):
    during = []

    def hang():
        give_up_at = time.monotonic() + 30
        while "stalled" not in during and time.monotonic() < give_up_at:
            time.sleep(0.1)
            with contextlib.suppress(FileNotFoundError):
                if read_run_file(tmp_path, "stall-rank0.json")["step"] == 7:
                    during.extend(finding_ids(tmp_path))

    disturbed_loop(tmp_path, place, hang, [GPUStatsMonitor(stall_after_s=0.3)])
    stall = read_run_file(tmp_path, "stall-rank0.json")
    assert (stall["phase"], stall["step"], during[0]) == (place, 7, "stalled")
    assert "stalled" not in finding_ids(tmp_path)


def get_killed(folder):
    disturbed_loop(folder, "forward", lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.slow
def test_a_killed_run_is_told_from_a_running_one(tmp_path):
    with pytest.raises(BrokenProcessPool):
        in_new_process(get_killed, tmp_path)
    assert finding_ids(tmp_path)[0] == "killed"
