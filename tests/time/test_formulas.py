"""A trace's recorded arguments give the FLOPs that MFUMonitor counts from live operators."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from lightning_gpustats import MFUMonitor, load_report
from tests.support import Repeat, Task, make_trainer, read_csv


class Matmuls(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(4, 6, (3, 2), stride=2, padding=1, dilation=(2, 1)),
            nn.Conv2d(6, 6, 3, padding=1, groups=3),
            nn.ConvTranspose2d(6, 4, 3, stride=2),
        )
        self.along = nn.Conv1d(4, 8, 5, stride=3)
        self.linear = nn.Linear(8, 32)

    def forward(self, images):
        tokens = self.linear(self.along(self.convolutions(images).flatten(2)).transpose(1, 2))
        heads = tokens.unflatten(-1, (2, 16)).transpose(1, 2)
        mixed = scaled_dot_product_attention(heads, heads[:, :, :5], heads[:, :, :5]).flatten(0, 1)
        return torch.baddbmm(mixed[:, :1, :1], mixed, mixed.transpose(1, 2)) @ mixed


def test_the_formulas_agree(tmp_path):
    images = torch.randn(2, 4, 11, 9)
    make_trainer(tmp_path, [MFUMonitor()]).fit(Task(Matmuls()), Repeat(images, 5))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        Matmuls()(images).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    operators = load_report(tmp_path / "trace.json").to_dict()["profile"]["operators"]
    rated = [operator for operator in operators if "tflops" in operator]
    flops = sum(operator["tflops"] * operator["ms"] * 1e9 for operator in rated)
    assert flops == pytest.approx(read_csv(tmp_path)["flops/per_batch"][4], rel=1e-3)
