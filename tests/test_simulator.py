"""The simulator's models of a blocking copy, a failed device, cuDNN's autotuner and kernels compiled at run time."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.simulator


@pytest.fixture
def simgpu():
    return pytest.importorskip("simgpu")


@pytest.mark.parametrize("is_pinned", [False, True])
def test_only_a_copy_to_pageable_memory_blocks(simgpu, monkeypatch, is_pinned):
    """The matmul before the copy takes 2 * 4,096**3 FLOPs at 0.5 TFLOP/s, which is 275 ms."""
    monkeypatch.setenv("SIMGPU_TFLOPS", "0.5")
    square, target = torch.empty(4096, 4096, device="cuda"), torch.empty(4096, pin_memory=is_pinned)
    syncs = simgpu.counter("sync")
    target.copy_((square @ square)[0], non_blocking=True)
    assert torch.cuda.current_stream().query() != is_pinned
    assert simgpu.counter("sync") - syncs == (not is_pinned)
    torch.cuda.synchronize()


def test_a_device_error_surfaces_at_the_chosen_call_and_stays(simgpu):
    values, event = torch.ones(4, device="cuda"), torch.cuda.Event()
    event.record()
    with simgpu.device_assert(after_calls=1):
        event.query()
        for call in (event.query, event.record, values.neg_, values.cpu, torch.cuda.synchronize):
            with pytest.raises(RuntimeError, match="device-side assert triggered"):
                call()
    values.neg_()


@pytest.mark.parametrize("benchmark", [False, True])
def test_the_autotuner_takes_its_workspace_once_for_each_shape(simgpu, monkeypatch, benchmark):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    convolution = nn.Conv2d(3, 4, 3).cuda()

    def gib_taken(run):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) >> 30

    def step(side):
        images, losses = torch.empty(2, 3, side, side, device="cuda"), []
        return gib_taken(lambda: losses.append(convolution(images).sum())), gib_taken(losses[0].backward)

    with simgpu.autotuner(30 * 1024):
        taken = [step(side) for side in (8, 8, 16)]
    assert taken == [(30 * benchmark,) * 2, (0, 0), (30 * benchmark,) * 2]
    assert not benchmark or torch.cuda.memory_reserved() < 30 << 30


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_fuses_two_activations_into_one_launch(simgpu):
    network, values = torch.jit.script(nn.Sequential(nn.GELU(), nn.Tanh())), torch.ones(4, 8, device="cuda")
    launches = []
    for _ in range(4):
        before = simgpu.counter("launch")
        network(values)
        launches.append(simgpu.counter("launch") - before)
    assert (launches[0], launches[-1]) == (2, 1)
