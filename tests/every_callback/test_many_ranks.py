"""Real jobs of two processes, over gloo on the loopback interface."""

import json
import os
import subprocess
import sys

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.every_callback.job import LAG_S, main
from tests.every_callback.kit import BATCH_SIZE, assert_logged, assert_same_weights
from tests.support import ROOT, in_new_process, read_csv, read_run_file, run_ranks

pytestmark = pytest.mark.slow

STEPS = [9, 19, 29]


def as_a_script(folder, settings):
    """Lightning starts the second rank, by running the script again."""
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
    command = [sys.executable, "-m", "tests.every_callback.job", str(folder), json.dumps(settings)]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stdout + process.stderr


def as_a_node(folder, settings):
    os.environ.update(NODE_RANK=os.environ["LOCAL_RANK"], LOCAL_RANK="0")
    main(folder / f"node{os.environ['NODE_RANK']}", settings)


def assert_nothing_failed(folder):
    assert not [path for path in folder.rglob("gpustats-rank*.log") if "failed and is off" in path.read_text()]


def launch(folder, **settings):
    """Ranks are forked, as that is far quicker, unless the test is about how they start."""
    if settings.get("is_script"):
        as_a_script(folder, settings)
    elif settings["strategy"] == "spawn":
        in_new_process(main, folder, settings, MASTER_ADDR="127.0.0.1", SIMGPU_COUNT=2)
    else:
        run_ranks(main, folder, settings)
    assert_nothing_failed(folder)
    return read_csv(folder / "logs" / "version_0")


def facts(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


def assert_slow_rank_found(curves, rank):
    assert curves["ranks/reporting"] == dict.fromkeys(STEPS, 2)
    for step in STEPS[1:]:
        assert curves["ranks/slowest"][step] == rank
        assert curves["ranks/slowest_lag_ms"][step] == pytest.approx(1e3 * LAG_S, rel=0.35)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    launch(folder, strategy="ddp", monitored=False)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "ddp", "is_script": True},
        {"strategy": "ddp", "all_ranks": True, "slow": [1, "forward"]},
        {"strategy": "spawn", "all_ranks": True, "slow": [0, "loading"]},
    ],
    ids=["ddp", "ddp-all_ranks", "spawn-all_ranks"],
)
def test_same_weights_and_no_collective_on_cpu(tmp_path, plain, settings):
    curves = launch(tmp_path, **settings)
    assert_logged(curves)
    assert list(curves["batch_time/intra_step_ms"]) == list(curves["loss"]) == STEPS
    rate = curves["throughput/train_batches_per_s"][29]
    assert curves["throughput/samples_per_s"][29] == pytest.approx(2 * BATCH_SIZE * rate)
    for rank in (0, 1):
        assert_same_weights(
            *(torch.load(folder / f"weights{rank}.pt", weights_only=True) for folder in (tmp_path, plain))
        )
        assert facts(tmp_path, rank)["collectives"] == facts(plain, rank)["collectives"]
    assert [path.name for path in (tmp_path / "logs").iterdir()] == ["version_0"]
    assert read_run_file(tmp_path / "logs" / "version_0")["world_size"] == 2
    assert "Running on cpu" in (tmp_path / "gpustats-rank0.log").read_text()
    assert not (tmp_path / "gpustats-rank1.log").exists()
    if "slow" in settings:
        assert_slow_rank_found(curves, settings["slow"][0])
    else:
        assert not any(key.startswith("ranks/") for key in curves)


def test_two_nodes_on_loopback(tmp_path):
    settings = {"strategy": "ddp", "all_ranks": True, "slow": [1, "loading"], "trainer": {"devices": 1, "num_nodes": 2}}
    run_ranks(as_a_node, tmp_path, settings)
    assert_nothing_failed(tmp_path)
    assert_slow_rank_found(read_csv(tmp_path / "node0" / "logs" / "version_0"), 1)
    assert not (tmp_path / "node1" / "logs").exists()


def test_a_rank_that_stops_reporting_holds_nobody_up(tmp_path):
    curves = launch(tmp_path, strategy="ddp", all_ranks=True, leaves_early=True)
    assert curves["ranks/reporting"] == {9: 2, 19: 1, 29: 1}
    assert list(curves["ranks/slowest"]) == [9]
    assert max(curves["batch_time/inter_step_ms"].values()) < 100
    assert (tmp_path / "gpustats-rank0.log").read_text().count("Only 1 of 2 ranks reported") == 1


@pytest.mark.simulator
@pytest.mark.parametrize(("strategy", "place"), [("ddp", "forward"), ("fsdp", "loading"), ("spawn", "loading")])
def test_two_cards_with_a_slow_rank(tmp_path, strategy, place):
    curves = launch(tmp_path, strategy=strategy, all_ranks=True, slow=[1, place], trainer={"accelerator": "cuda"})
    assert_logged(curves)
    assert_slow_rank_found(curves, 1)
    temperatures = [curves[f"ranks/temperature.gpu_c_{summary}"][29] for summary in ("min", "mean", "max")]
    assert temperatures == pytest.approx([40, 40.5, 41])
    assert [curves[f"gpu{index}/temperature.gpu_c"][29] for index in (0, 1)] == pytest.approx([40, 41])
    assert "gpu1/torch.allocated_mib" not in curves
    assert facts(tmp_path, 0)["contexts"] == [0]  # It read card 1. (Torch itself touches card 0 from every rank.)
    assert not [key for key in curves if "_wrapped_" in key or "_forward_module" in key]
