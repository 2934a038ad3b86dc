"""The peak table, measured peaks, and MFU on the simulator, where its true value is known."""

import csv
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_gpustats import MFUMonitor
from lightning_gpustats._core import peaks
from lightning_gpustats._core.devices import tf32_settings
from lightning_gpustats._core.peaks import mixed_peak, rated_peaks, rating_by_name
from lightning_gpustats._estimate.settings import cards_called
from lightning_gpustats._flops import peak as measuring
from tests.flops.models import mlp, mlp_flops
from tests.flops.running import fit
from tests.support import Repeat, Task, in_new_process, loader

H100 = {"fp32": 67, "tf32": 494.7, "bf16": 989.4}


@pytest.mark.parametrize(
    ("name", "fp16"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA A10G", 70),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("NVIDIA H20", 148),
        ("NVIDIA H20-3e", 148),
        ("NVIDIA H200", 989.4),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA H100", 989.4),
        ("nvidia h100-sxm5-80gb", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100-PCIE-80GB", 756),
        ("NVIDIA GH200 144G HBM3e", 989.4),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("Tesla V100-SXM2-32GB", 125),
        ("Tesla V100-PCIE-32GB", 112),
        ("Tesla V100S-PCIE-32GB", 130),
        ("NVIDIA T4", 65),
        ("GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 3090 Ti", 80),
        ("NVIDIA RTX 6000 Ada", 364),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 2 * 234),
    ],
)
def test_spellings(name, fp16):
    assert rating_by_name(name, 1).tflops["fp16"] == fp16


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA RTX A4000 Laptop GPU",
        "NVIDIA RTX 4000 SFF Ada Generation",
        "NVIDIA GeForce RTX 3060 Ti",
        "NVIDIA GeForce RTX 5070",
        "NVIDIA RTX A1000",
        "NVIDIA T400",
        "Quadro RTX 6000",
        "GRID A100-10C",
        "AMD Instinct MI250X/MI250",
        "NVIDIA RTX Pro 6000 Blackwell DC-4Q",
        "NVIDIA",
        "",
    ],
)
def test_a_similar_name_gets_no_other_cards_figure(name):
    assert rating_by_name(name, 1) is None


@pytest.mark.parametrize(
    ("name", "multiprocessors", "ghz", "flops_a_clock"),
    [
        # A multiprocessor's fp16 FLOPs a clock. With FP32 accumulation, a GeForce has half of a workstation card's.
        ("Tesla P100-SXM2-16GB", 56, 1.48, 128),
        ("NVIDIA GeForce RTX 2080 Ti", 68, 1.635, 512),
        ("NVIDIA GeForce RTX 3060", 28, 1.777, 512),
        ("NVIDIA GeForce RTX 4060 Ti", 34, 2.535, 512),
        ("NVIDIA GeForce RTX 4070", 46, 2.475, 512),
        ("NVIDIA GeForce RTX 4070 Ti", 60, 2.61, 512),
        ("NVIDIA GeForce RTX 4090 D", 114, 2.52, 512),
        ("NVIDIA GeForce RTX 5070 Ti", 70, 2.452, 512),
        ("NVIDIA GeForce RTX 5080", 84, 2.617, 512),
        ("NVIDIA RTX A4000", 48, 1.56, 1024),
        ("NVIDIA RTX A5000", 64, 1.695, 1024),
        ("NVIDIA RTX 4000 Ada Generation", 48, 2.175, 1024),
        ("NVIDIA RTX 5000 Ada Generation", 100, 2.55, 1024),
        ("AMD Instinct MI210", 104, 1.7, 1024),
        ("AMD Instinct MI300A", 228, 2.1, 2048),
        ("AMD Instinct MI350X", 256, 2.2, 4096),
    ],
)
def test_ratings_are_dense_and_agree_with_the_cards_size_and_clock(name, multiprocessors, ghz, flops_a_clock):
    fp16 = rating_by_name(name, multiprocessors).tflops["fp16"]
    assert fp16 == pytest.approx(multiprocessors * flops_a_clock * ghz / 1e3, rel=4e-3)


@pytest.mark.parametrize(
    ("name", "mib"),
    [("GH200", [97871]), ("NVIDIA GH200 480GB", [97871]), ("GH200 144GB", []), ("B300", [275040]), ("A5000", [24564])],
)
def test_a_cards_size_is_found_by_its_usual_names(name, mib):
    assert [card.memory_bytes // 2**20 for card in cards_called(name)] == mib


def test_every_row_has_a_source_and_its_own_name():
    rows = list(csv.DictReader(Path(peaks.__file__).with_name("peak_tflops.csv").read_text().splitlines()))
    assert len(rows) > 40
    for row in rows:
        rating = rating_by_name(row["name"], int(row["multiprocessors"] or 1))
        assert row["source"]
        assert rating.reference == f"{row['name']}: {row['source']}"
        ladder = [rating.tflops[dtype] for dtype in ("fp64", "fp32", "tf32", "fp16", "fp8") if dtype in rating.tflops]
        assert ladder == sorted(ladder)


@pytest.mark.parametrize(
    ("name", "multiprocessors", "bf16"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 14, 312 * 14 / 108),
        ("NVIDIA A100 80GB PCIe MIG 1c.3g.40gb", 14, 312 * 14 / 108),
        ("NVIDIA A30 MIG 2g.12gb+me", 28, 165 / 2),
        ("NVIDIA GB200 MIG 2g.47gb", 36, 2500 * 2 / 7),
    ],
)
def test_mig_slices(name, multiprocessors, bf16):
    assert rating_by_name(name, multiprocessors).tflops["bf16"] == pytest.approx(bf16)


@pytest.mark.parametrize(
    ("name", "compute_units", "flops_a_clock", "ghz"),
    [
        ("AMD Instinct MI250X/MI250", 110, 1024, 1.7),
        ("AMD Instinct MI250X/MI250", 104, 1024, 1.7),
        ("AMD Instinct MI250X / MI250", 110, 1024, 1.7),
        ("AMD Instinct MI300X OAM", 304, 2048, 2.1),
        ("AMD Instinct MI300X VF", 304, 2048, 2.1),
        ("AMD Instinct MI300X VF", 38, 2048, 2.1),
    ],
)
def test_amd_cards_are_rated_by_the_compute_units_that_torch_sees(name, compute_units, flops_a_clock, ghz):
    bf16 = rating_by_name(name, compute_units).tflops["bf16"]
    assert bf16 == pytest.approx(compute_units * flops_a_clock * ghz / 1e3, rel=1e-3)


def test_under_rocm_convolutions_do_not_follow_cudnns_tf32_switch(monkeypatch):
    assert tf32_settings()["convolution"]
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert (tf32_settings()["convolution"], tf32_settings()["rnn"]) == (False, False)


def test_a_mixture_takes_each_part_at_its_own_rate():
    assert mixed_peak({"bf16": 300, "fp32": 100}, {"bf16": 100, "fp32": 20}) == 400 / (3 + 5)
    assert mixed_peak({"bf16": 300, "fp8": 100}, {"bf16": 100}) is None
    assert mixed_peak({"bf16": 1e6, "fp64": 1}, {"bf16": 100}) == 100


@pytest.mark.usefixtures("debug_level")
def test_a_cpu_gets_flops_but_no_mfu_and_one_message(messages):
    run = fit(Task(), loader(20))
    assert {key for key in run.curves if key.startswith("flops/")} == {"flops/per_batch", "flops/tflops"}
    assert len(messages.containing('peak_tflops="measure"')) == 1
    assert run.description == {
        "peak_tflops": None,
        "peak_source": None,
        "peak_reference": None,
        "rated_tflops": {},
        "share_by_dtype": {"fp32": 1.0},
        "uncounted_operators": [],
        "absent_because": None,
        "counted_steps": 2,
        "inference_error": 0,
        "windows_left_out": 0,
        "source": "counted",
    }
    assert rated_peaks(torch.device("cpu")) == {}


def test_mfu_above_one_is_logged_with_one_warning(messages):
    run = fit(Task(), loader(20), MFUMonitor(peak_tflops=1e-12))
    assert run.values("flops/mfu") == pytest.approx([tflops / 1e-12 for tflops in run.values("flops/tflops")])
    assert len(run.values("flops/mfu")) == 4
    assert len(messages.warnings) == len(messages.containing("above 1")) == 1
    assert run.description["peak_source"] == "given"


@pytest.mark.usefixtures("debug_level")
def test_measuring_a_cpu_leaves_the_random_stream_and_says_so(messages):
    module, batches = Task(), Repeat(torch.ones(4, 8), 5)
    before = torch.get_rng_state()
    run = fit(module, batches, MFUMonitor(peak_tflops="measure", keys="all"))
    assert torch.equal(torch.get_rng_state(), before)
    assert 1e-4 < run.description["peak_tflops"] < 100
    assert run.values("flops/peak_tflops") == [pytest.approx(run.description["peak_tflops"])]
    assert run.description["peak_source"] == "measured"
    assert len(messages.containing("measured, not rated")) == 1


@pytest.mark.parametrize(("tflops", "stall_s"), [(0.1, 0.0), (0.1, 0.02), (0.001, 0.0), (0.0001, 0.0)])
def test_a_busy_cpu_is_measured_on_matmuls_that_outlast_its_stalls(tflops, stall_s, monkeypatch):
    spent = []

    def seconds_each(size, repeats, device):
        seconds = stall_s + 2 * size**3 / (tflops * 1e12)
        spent.append(seconds * repeats)
        return seconds

    monkeypatch.setattr(measuring, "_matmul", lambda size, dtype, device: size)
    monkeypatch.setattr(measuring, "_seconds_each", seconds_each)
    assert measuring.measure_peaks(torch.device("cpu"), ["fp32"]) == {"fp32": pytest.approx(tflops, rel=0.15)}
    assert sum(spent) < 2.5


class Syncs(pl.Callback):
    """Counts from the second step, since Inductor's first waits for the device as it tunes its kernels."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            self.start = self.read()
        self.during_training = self.read() - self.start

    def read(self):
        import simgpu

        return simgpu.counter("sync")


class HeadStart(pl.Callback):
    """Queues 0.3 s of copies in the first step, which is not timed, so that a busy host cannot leave the card idle."""

    def on_after_backward(self, trainer, module):
        if not trainer.global_step:
            for _ in range(7):
                torch.empty(2**30, dtype=torch.uint8).to("cuda", non_blocking=True)


def gpu_bound_run(precision="32-true", tf32=False, compiled=False, peak_tflops=None):
    """At 2 simulated TFLOP/s, a step is 43 ms of matmuls and well under 0.1 ms of anything else."""
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    network = mlp(2048, 2048, 2048)
    task, syncs = Task(torch.compile(network) if compiled else network), Syncs()
    batches = Repeat(torch.ones(2048, 2048, device="cuda"), 24)
    monitor = MFUMonitor(peak_tflops=peak_tflops)
    options = {"accelerator": "cuda", "precision": precision, "log_every_n_steps": 12}
    run = fit(task, batches, monitor, others=[syncs, HeadStart()], **options)
    return run, syncs.during_training


@pytest.fixture
def _tf32_restored():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.simulator
@pytest.mark.usefixtures("_tf32_restored")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "Inductor"])
@pytest.mark.parametrize(("dtype", "precision"), [("fp32", "32-true"), ("tf32", "32-true"), ("bf16", "bf16-mixed")])
def test_mfu_is_the_value_known_by_construction(dtype, precision, compiled, monkeypatch, messages):
    monkeypatch.setenv("SIMGPU_TFLOPS", "2")
    run, syncs = gpu_bound_run(precision, dtype == "tf32", compiled)
    assert run.flops == 2 * [mlp_flops(2048, 2048, 2048, 2048)]
    assert run.values("flops/mfu") == 2 * [pytest.approx(2 / H100[dtype], rel=0.02)]
    assert run.description["share_by_dtype"] == {dtype: 1}
    assert run.description["peak_source"] == "rated"
    assert syncs == 0
    assert not messages.warnings


def measured_run():
    torch.cuda.init()
    before = torch.cuda.get_rng_state().tolist(), tf32_settings(), torch.get_float32_matmul_precision()
    run, _ = gpu_bound_run("bf16-mixed", peak_tflops="measure")
    return run, before == (torch.cuda.get_rng_state().tolist(), tf32_settings(), torch.get_float32_matmul_precision())


@pytest.mark.simulator
def test_the_measured_peak_is_the_simulators_speed():
    (run, left_alone), _ = in_new_process(measured_run, SIMGPU_TFLOPS=2, SIMGPU_NAME="Unheard Of")
    assert run.description["peak_tflops"] == pytest.approx(2, rel=0.02)
    assert run.values("flops/mfu")[-1] == pytest.approx(1, rel=0.02)
    assert left_alone


def short_run(precision="32-true", tf32=False, flops_per_batch=None):
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    monitor = MFUMonitor(flops_per_batch=flops_per_batch)
    return fit(Task(), loader(10), monitor, accelerator="cuda", precision=precision)


@pytest.mark.simulator
@pytest.mark.usefixtures("_tf32_restored")
@pytest.mark.parametrize(
    ("card", "settings", "peak"),
    [
        ({"SIMGPU_NAME": "Unheard Of"}, (), None),
        ({"SIMGPU_NAME": "Tesla T4", "SIMGPU_SM": 75}, ("32-true", True), 8.1),
        ({"SIMGPU_NAME": "Tesla T4"}, ("bf16-mixed",), None),
        ({"SIMGPU_MIG": 3}, ("bf16-mixed",), 989.4 * 48 / 132),
        ({}, ("bf16-mixed", False, 1e6), 989.4),
        ({}, ("32-true", True, 1e6), 494.7),
    ],
    ids=["unknown", "no TF32 before Ampere", "no bf16 rating", "MIG", "given FLOPs in bf16", "given FLOPs in TF32"],
)
def test_the_peak_of_each_card(card, settings, peak, messages):
    run, messages = in_new_process(short_run, *settings, **card) if card else (short_run(*settings), messages)
    assert run.description["peak_tflops"] == pytest.approx(peak)
    assert "flops/tflops" in run.curves
    assert ("flops/mfu" in run.curves) == (peak is not None)
    assert len(messages.containing("without MFU")) == (peak is None)


@pytest.mark.physical
def test_cudnn_convolutions_run_in_tf32_while_matmuls_do_not():
    network = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Linear(16, 8))
    run = fit(Task(network), Repeat(torch.ones(2, 4, 16, 16), 5), accelerator="cuda")
    convolution, matmul = 2 * (2 * 2 * 256 * 4 * 8), 3 * (2 * 2 * 8 * 16 * 16 * 8)
    share = convolution / (convolution + matmul)
    expected = {"tf32": share, "fp32": 1 - share} if torch.cuda.get_device_capability() >= (8, 0) else {"fp32": 1}
    assert run.description["share_by_dtype"] == pytest.approx(expected)
