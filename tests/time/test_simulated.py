"""The time tracer against the simulator's closed forms, and the gains that follow its advice."""

import os
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from lightning_gpustats import GPUStatsMonitor, TimeTracerCallback
from tests.report.support import report
from tests.support import Repeat, Task, in_new_process, make_trainer, read_csv, read_run_file, run_ranks
from tests.time.models import ROWS, TFLOPS, UNIT_MS, WIDTH, Network, assert_closed_form, traced_fit, units_by_module

pytestmark = pytest.mark.simulator

CAUSES = {"pageable-copy", "exposed-communication", "unfused-kernels", "slow-attention"}


def causes_in(result):
    return {finding["id"]: finding for finding in result["findings"] if finding["id"] in CAUSES}


@pytest.mark.parametrize("variant", ["plain", "checkpointed", "reentrant checkpointed", "compiled"])
def test_matmuls_and_modules_take_their_closed_form(tmp_path, monkeypatch, variant):
    monkeypatch.setenv("SIMGPU_TFLOPS", str(TFLOPS))
    result = traced_fit(tmp_path, Network(variant), torch.empty(ROWS, WIDTH, device="cuda"))
    profile = result["profile"]
    assert_closed_form(profile, variant)
    assert (profile["steps"], profile["syncs"], causes_in(result)) == (2, 0, {})
    heaviest = profile["operators"][0]["by_shapes"][0]
    assert (heaviest["tflops"], heaviest["peak_tflops"]) == pytest.approx((TFLOPS, 2 * TFLOPS), rel=0.02)

    # The matmuls run at half the peak. How long the card idles depends on this machine's load.
    waterfall = result["waterfall"]
    parts = {part["name"]: part for part in [*waterfall["parts"], waterfall["rest"]]}
    useful = sum(units_by_module("plain")["network"])
    assert sum(part["share"] for part in parts.values()) == pytest.approx(1)
    assert parts["mfu"]["share"] == pytest.approx(result["summary"]["mfu"])
    assert [parts[name]["ms"] / UNIT_MS for name in ("mfu", "products_below_peak", "recomputation")] == pytest.approx(
        [useful / 2, useful / 2, sum(units_by_module(variant)["network"]) - useful], rel=0.05
    )


class Late(Task):
    """Rank 1 keeps the exchange of gradients waiting."""

    def __init__(self, seconds):
        super().__init__(Network())
        self.seconds = seconds

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.seconds:
            torch.cuda.synchronize()
            time.sleep(self.seconds)
        return self.loss(torch.empty(ROWS, WIDTH, device=self.device))


def late_and_then_prompt():
    os.environ["SIMGPU_TFLOPS"] = str(TFLOPS)
    with open("stderr", "a") as file:  # Torch's C++ warnings can bypass Python.
        os.dup2(file.fileno(), 2)
    for name, seconds in (("late", 0.5), ("prompt", 0)):
        callbacks = [GPUStatsMonitor(), TimeTracerCallback(warmup=7, steps=4, all_ranks=bool(seconds))]
        options = {"accelerator": "cuda", "devices": 2, "strategy": DDPStrategy(process_group_backend="gloo")}
        make_trainer(Path(name), callbacks, **options).fit(Late(seconds), Repeat(torch.zeros(1), 16))


def test_under_ddp_modules_keep_their_times_and_a_late_exchange_is_found(tmp_path):
    run_ranks(late_and_then_prompt)
    assert "synchronizing" not in (tmp_path / "stderr").read_text()
    late, prompt = report(tmp_path / "late"), report(tmp_path / "prompt")
    assert_closed_form(late["profile"], "plain")
    assert_closed_form(prompt["profile"], "plain")
    found = causes_in(late)["exposed-communication"]
    assert found["evidence"]["collective"] == "gloo:all_reduce"
    # Gloo's own work is on the host and stays exposed, so only the difference follows from the fix.
    remaining_ms = next(part["ms"] for part in prompt["waterfall"]["parts"] if part["name"] == "communication")
    gained_ms = late["summary"]["batch_ms"] - prompt["summary"]["batch_ms"]
    assert found["evidence"]["avoidable_ms"] - remaining_ms == pytest.approx(gained_ms, rel=0.2)
    assert [len(list(tmp_path.glob(f"{name}/gpustats/t*-rank*"))) for name in ("late", "prompt")] == [4, 2]


class Copying(nn.Module):
    def __init__(self, is_fixed):
        super().__init__()
        self.table = torch.empty(2**30, dtype=torch.uint8, device="cuda" if is_fixed else "cpu")

    def forward(self, inputs):
        self.table.to("cuda", non_blocking=True)
        return inputs


class Elementwise(nn.Module):
    def __init__(self, is_fixed):
        super().__init__()
        if is_fixed:
            self.compile()

    def forward(self, inputs):
        for _ in range(12):
            inputs = inputs.sin()
        return inputs


class Attention(nn.Module):
    def __init__(self, is_fixed):
        super().__init__()
        self.is_fixed = is_fixed

    def forward(self, inputs):
        heads = inputs.view(-1, 1, 64, 64)
        for _ in range(3):
            if self.is_fixed:
                heads = scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True)
            else:
                mask = torch.empty(64, 64, dtype=torch.bool, device=heads.device)
                scores = (
                    (heads @ heads.transpose(2, 3) / 8).masked_fill(mask, -torch.inf).masked_fill(mask[0], -torch.inf)
                )
                heads = torch.dropout(scores.softmax(-1), 0.1, True) @ heads
        return heads.view_as(inputs)


class Summing(Task):
    """Its loss has no small kernels to spare, so that the planted cause is the only one."""

    def loss(self, batch):
        return self.network(batch).sum()


def with_part(part, is_fixed):
    linear = partial(nn.Linear, WIDTH, bias=False)
    layers = {"before": linear(WIDTH), "part": part(is_fixed), "after": linear(32 * WIDTH)}
    network = nn.Sequential()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return Summing(network)


def with_optimizer(is_fixed):
    task = with_part(lambda _: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))), is_fixed)
    task.optimizer_class = partial(torch.optim.AdamW, **({"fused": True} if is_fixed else {"foreach": False}))
    return task


PLANTED = {
    "copy": ("pageable-copy", "network.part", partial(with_part, Copying)),
    "elementwise": ("unfused-kernels", "network.part", partial(with_part, Elementwise)),
    "optimizer": ("unfused-kernels", "(optimizer)", with_optimizer),
    "attention": ("slow-attention", "network.part", partial(with_part, Attention)),
}


def before_and_after_the_fix(name):
    batch = torch.empty(ROWS, WIDTH, device="cuda")
    return [traced_fit(Path(str(is_fixed)), PLANTED[name][2](is_fixed), batch, 15) for is_fixed in (False, True)]


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_cause_is_named_and_its_fix_gains_what_was_predicted(name):
    rule, place, _ = PLANTED[name]
    (planted, fixed), _ = in_new_process(before_and_after_the_fix, name, SIMGPU_KERNEL_US=1000, SIMGPU_TFLOPS=TFLOPS)
    found = causes_in(planted)
    assert ({rule: finding["evidence"]["module"] for rule, finding in found.items()}, causes_in(fixed)) == (
        {rule: place},
        {},
    )
    saved_share = 1 - fixed["summary"]["batch_ms"] / planted["summary"]["batch_ms"]
    assert saved_share == pytest.approx(1 - 1 / found[rule]["max_speedup"], rel=0.2)


def test_an_empty_gpu_trace_is_said_to_be_so_and_is_never_idle(tmp_path, messages):
    class OnTheHost(Task):
        def training_step(self, batch, batch_idx):
            torch.ones(8).sum()

    tracer = TimeTracerCallback(warmup=1, steps=1)
    make_trainer(tmp_path, [tracer], accelerator="cuda").fit(OnTheHost(), Repeat("no tensor", 5))
    assert len(messages.containing("holds none of the GPU's kernels")) == 1
    result = report(tmp_path)
    assert (result["profile"], result["waterfall"]) == (None, None)
    assert (
        "none of the GPU's kernels" in {entry["id"]: entry["reason"] for entry in result["unchecked"]}["pageable-copy"]
    )
    assert not [key for row in read_run_file(tmp_path, "metrics.jsonl") for key in row["metrics"]]


def test_it_waits_only_around_its_own_steps_and_counts_the_users_waits(tmp_path):
    import simgpu

    class Counting(Task):
        def training_step(self, batch, batch_idx):
            counts.append((simgpu.counter("sync") - 2 * batch_idx, simgpu.counter("cupti_kinds") > 0))
            (loss := self.loss(batch)).item()
            torch.cuda.synchronize()
            return loss

    counts = []
    tracer = TimeTracerCallback(warmup=3, steps=2)
    make_trainer(tmp_path, [tracer], accelerator="cuda").fit(Counting(), Repeat(torch.empty(4, 8, device="cuda"), 10))
    assert [step for step in range(1, 10) if counts[step][0] != counts[step - 1][0]] == [3, 5]
    assert [step for step in range(10) if counts[step][1]] == [3, 4]
    assert list(read_csv(tmp_path)["step_time/syncs"].values()) == [2]
