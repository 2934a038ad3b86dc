"""A network whose every matmul has a known time on the simulator, and what the time tracer's tests share."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, TimeTracerCallback
from tests.report.support import report
from tests.support import Repeat, Task, make_trainer

ROWS, WIDTH, TFLOPS = 16_384, 256, 4
#: A matmul of the batch with a square weight, at `SIMGPU_TFLOPS`.
UNIT_MS = 2 * ROWS * WIDTH**2 / TFLOPS / 1e9


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, inputs):
        return self.down(self.up(inputs)).relu()


class Network(nn.Module):
    def __init__(self, variant="plain"):
        super().__init__()
        self.variant = variant
        self.stem = nn.Linear(WIDTH, WIDTH, bias=False)
        self.blocks = nn.ModuleList(torch.compile(Block()) if variant == "compiled" else Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 8 * WIDTH, bias=False)

    def forward(self, inputs):
        hidden = self.stem(inputs)
        for block in self.blocks:
            if self.variant.endswith("checkpointed"):
                hidden = checkpoint(block, hidden, use_reentrant=self.variant.startswith("reentrant"))
            else:
                hidden = block(hidden)
        return self.head(hidden)


def units_by_module(variant):
    """Forward and backward of a batch. Backward has two matmuls for each, but the stem's input needs no gradient."""
    again = variant.endswith("checkpointed")
    layer = (3 * 4, 3 * 4 * (2 + again))
    inside = {} if variant == "compiled" else {"network.blocks.*.up": layer, "network.blocks.*.down": layer}
    blocks = (2 * layer[0], 2 * layer[1])
    return {
        "network": (1 + blocks[0] + 8, 1 + blocks[1] + 16),
        "network.stem": (1, 1),
        "network.blocks": blocks,
        "network.blocks.*": blocks,
        "network.head": (8, 16),
        **inside,
    }


def assert_closed_form(profile, variant):
    expected, steps = units_by_module(variant), profile["steps"]
    assert profile["kinds_ms"]["products"] == pytest.approx(steps * UNIT_MS * sum(expected["network"]), rel=0.02)
    found = {row["name"]: (row["forward_ms"], row["backward_ms"]) for row in profile["modules"]}
    assert {name: times for name, times in found.items() if not name.startswith("(")} == {
        name: pytest.approx([steps * UNIT_MS * units for units in passes], rel=0.02)
        for name, passes in expected.items()
    }


def traced_fit(folder, task, batch, batches=20, **options):
    """The report of a run on a GPU."""
    task = task if isinstance(task, Task) else Task(task)
    callbacks = [GPUStatsMonitor(), MFUMonitor(peak_tflops=2 * TFLOPS), TimeTracerCallback(warmup=5, steps=2)]
    make_trainer(folder, callbacks, accelerator="cuda", **options).fit(task, Repeat(batch, batches))
    return report(folder)
