"""Memory that stays allocated from one step to the next is neither activations nor temporary."""

import gc

import pytest
import torch
from torch import nn

from lightning_gpustats import MemoryTracerCallback, load_report, monitor
from tests.memory.support import MIB, Spike, fit
from tests.support import Repeat, Task, make_trainer, read_csv, read_run_file

pytestmark = pytest.mark.cuda

TOO_MUCH = 2**40
LEAK = 32 * MIB
#: Weights, and so gradients, of 64 MiB, and a batch and each layer's output of 16 MiB.
WIDTH, ROWS, OUTPUT = 4096, 1024, 16 * MIB


@pytest.fixture
def standing():
    """What the process holds anyway, with the workspaces that cuBLAS takes in forward and in backward."""
    nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda")).sum().backward()
    gc.collect()
    return torch.cuda.memory_allocated()


class Leaking(nn.Module):
    def __init__(self, nbytes=LEAK):
        super().__init__()
        self.nbytes, self.kept = nbytes, []

    def forward(self, x):
        self.kept.append(torch.empty(self.nbytes, dtype=torch.uint8, device="cuda"))
        return x


def network(phase, step, leak=LEAK):
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH, bias=False, device="cuda"), Spike(TOO_MUCH, phase, step), Leaking(leak)
    )


def batch():
    return torch.empty(ROWS, WIDTH, device="cuda")


@pytest.mark.parametrize("leak", [LEAK, 0])
@pytest.mark.parametrize("step", [2, 118], ids=["traced", "not recorded"])
def test_the_failed_batch_is_not_blamed_for_a_leak(tmp_path, standing, step, leak):
    trainer = make_trainer(tmp_path, [MemoryTracerCallback()], accelerator="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        trainer.fit(Task(network("forward", step, leak)), Repeat(batch(), 200))
    kinds = read_run_file(tmp_path, "oom-rank0.json")["kinds"]
    expected = {"kept": standing + step * leak, "activations": 2 * OUTPUT, "temporary": OUTPUT}
    assert {kind: kinds[kind] for kind in expected} == pytest.approx(expected, abs=MIB)


@pytest.mark.parametrize("step", [10, 11], ids=["starts a step", "accumulates"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_gradients_are_not_kept_in_a_loop_that_clears_them_after_the_update(tmp_path, standing, phase, step):
    model, rows = network(phase, step).cuda(), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        with monitor(model, optimizer, callbacks=[MemoryTracerCallback()], log_dir=tmp_path) as run:
            for index in range(20):
                with run.step(rows):
                    model(rows).sum().backward()
                    if index % 2:
                        optimizer.step()
                        optimizer.zero_grad()

    with pytest.raises(torch.OutOfMemoryError):
        train()
    (path,) = tmp_path.rglob("oom-rank0.json")
    kinds = read_run_file(path.parent.parent, path.name)["kinds"]
    assert kinds["kept"] == pytest.approx(standing + step * LEAK, abs=MIB)


def test_a_trace_and_its_report_show_a_leak_as_kept(tmp_path, standing):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False, device="cuda"), Leaking())
    trace = fit(tmp_path, model, batch(), 20, MemoryTracerCallback(warmup=19))
    assert trace["at_peak"]["kept"] == trace["kinds"]["kept"] == pytest.approx(standing + 19 * LEAK, abs=MIB)
    assert trace["kinds"]["temporary"] < 10 * OUTPUT
    report = load_report(tmp_path)
    assert report.summary["kept_mib"] == read_csv(tmp_path)["memory/kept_mib"][19] == trace["kinds"]["kept"] / MIB
    assert "kept between steps" in str(report)


@pytest.mark.parametrize(("share", "is_advised"), [(0.5, True), (0.01, False)])
def test_data_that_stays_on_the_card_is_named_where_it_matters(tmp_path, share, is_advised):
    card = torch.cuda.get_device_properties(0).total_memory
    task = Task(nn.Sequential(nn.Linear(8, 8), Spike(card, first_call=5)))
    task.table = torch.empty(int(share * card), dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        make_trainer(tmp_path, [MemoryTracerCallback()], accelerator="cuda").fit(task, Repeat(torch.ones(4, 8), 8))
    del task.table
    report = load_report(tmp_path)
    (finding,) = (found for found in report.to_dict()["findings"] if found["id"] == "out-of-memory")
    assert any("stays on the GPU between steps" in advice for advice in finding["advice"]) == is_advised
    assert "(kept between steps " in finding["explanation"]
    report.save_html(tmp_path / "report.html")
    assert '<i class="kept"></i>kept between steps' in (tmp_path / "report.html").read_text().split("failed-step")[-1]
