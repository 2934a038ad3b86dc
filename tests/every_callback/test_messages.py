"""How little a healthy run says, alone and as one of a sweep."""

import re
import time

import lightning.pytorch as pl
import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, load_report
from tests.every_callback.kit import Model, data
from tests.support import Repeat, Task, make_trainer

TrialPruned = type("TrialPruned", (Exception,), {"__module__": "optuna.exceptions"})


def three(**options):
    return [GPUStatsMonitor(), MFUMonitor(**options), MemoryTracerCallback()]


def lines_of(messages):
    return [line for _, message in messages.records for line in message.splitlines()]


class Busy(Task):
    """Each step takes 20 ms on the scripted clock."""

    def loss(self, batch):
        time.sleep(0.02)
        return super().loss(batch)


def test_a_healthy_fit_on_a_cpu_says_at_most_three_lines(tmp_path, messages, clock):
    make_trainer(tmp_path, three(peak_tflops=1)).fit(Busy(), Repeat(torch.ones(4, 8), 100))

    assert {finding["severity"] for finding in load_report(tmp_path).findings} == {"info"}
    took, suggestion, command = lines_of(messages)
    assert (took[:4], "low-mfu" in suggestion, command[:12]) == ("Took", True, "Full report:")
    assert suggestion.startswith("Suggestion: ")


@pytest.mark.simulator
def test_a_healthy_fit_on_a_card_with_no_fan_says_at_most_three_lines(tmp_path, messages):
    model = Task(torch.nn.Linear(4096, 4096))
    batches = Repeat(torch.ones(2**16, 4096, device="cuda"), 150)
    make_trainer(tmp_path, three(), accelerator="cuda", precision="bf16-mixed", log_every_n_steps=25).fit(
        model, batches
    )

    lines = lines_of(messages)
    assert lines[0].startswith("Took")
    assert len(lines) <= 3


def test_a_sweep_gives_each_notice_and_each_warning_once(tmp_path, messages):
    for trial in range(3):
        callbacks = three(every_n_steps=7, tokens_fn=lambda batch: 1 / 0)
        make_trainer(tmp_path / str(trial), callbacks, logger=False).fit(Model(), data())

    for text in ("not a multiple of log_every_n_steps", "ZeroDivisionError", "no logger"):
        assert len(messages.containing(text)) == 1, text
    assert len(messages.containing("Full report:")) == 3


def test_a_warning_comes_again_in_a_later_run_if_it_says_something_new(tmp_path, messages):
    for trial, fault in enumerate([lambda batch: 1 / 0, lambda batch: -1]):
        make_trainer(tmp_path / str(trial), [MFUMonitor(tokens_fn=fault)]).fit(Model(), data())
    assert len(messages.containing("lack the metrics that need it")) == 2


@pytest.mark.parametrize(
    ("ending", "has_failed"),
    [(TrialPruned, False), (type("Mine", (TrialPruned,), {}), False), (type("TrialPruned", (Exception,), {}), True)],
    ids=["Optuna's", "a subclass", "another class of that name"],
)
def test_a_pruned_trial_has_not_failed(tmp_path, ending, has_failed):
    class Prunes(pl.Callback):
        def on_train_epoch_end(self, *_):
            raise ending("at epoch 0")

    with pytest.raises(ending):
        make_trainer(tmp_path, [*three(), Prunes()], max_epochs=3).fit(Model(), data(30))

    report = load_report(tmp_path)
    assert report.to_dict()["run"]["status"] == ("failed" if has_failed else "pruned")
    assert ("critical" in [finding["severity"] for finding in report.findings]) == has_failed
    assert report.summary["steps"] == 30
    assert has_failed or not re.search("interrupted|not recorded|pruned", report.verdict)
