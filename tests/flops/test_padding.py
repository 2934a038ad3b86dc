"""`throughput/padding`, and the finding that follows from it."""

import time

import pytest
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MFUMonitor
from tests.flops.running import Batches, fit
from tests.report.support import assert_quiet, findings, report
from tests.support import Task, make_trainer

PADDING = "throughput/padding"


class Text(Task):
    def __init__(self, step_s=0.0):
        super().__init__(nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8)))
        self.step_s = step_s

    def loss(self, batch):
        time.sleep(self.step_s)
        return self.network(batch["input_ids"]).mean()


def mask_of(lengths, width=None):
    return torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]


def padded(lengths, width=None):
    mask = mask_of(lengths, width).long()
    return {"input_ids": torch.zeros_like(mask), "attention_mask": mask}


MASK = mask_of([8, 4, 2, 2])


@pytest.mark.parametrize(
    ("masks", "share"),
    [
        ({"attention_mask": MASK.long()}, 0.5),
        ({"attention_mask": MASK.float()}, 0.5),
        ({"text": {"input_mask": MASK}}, 0.5),
        ({"src_key_padding_mask": ~mask_of([8, 8, 4, 4])}, 0.25),
        ({"attention_mask": MASK, "decoder_attention_mask": mask_of([2, 2, 2, 2])}, 16 / 40),
        ({"attention_mask": MASK * torch.tensor([1, 1, 1, 2, 2, 3, 3, 3])}, 0.5),
        ({"attention_mask": torch.ones(4, 8)}, 0),
        ({"attention_mask": torch.zeros(4, 8).masked_fill(~MASK, -torch.inf)}, None),
        ({"attention_mask": torch.ones(4, 1, 8, 8).tril()}, None),
        ({"loss_mask": MASK, "mask": MASK, "attention_mask": ["a", "b"]}, None),
    ],
    ids=["int", "float", "nested", "torch's", "two", "packed", "none padded", "additive", "causal", "other masks"],
)
def test_each_kind_of_mask(masks, share):
    run = fit(Text(), Batches([{"input_ids": torch.zeros(4, 8).long(), **masks}] * 10))
    assert run.curves.get(PADDING) == (None if share is None else pytest.approx({4: share, 9: share}))


def test_slow_steps_are_all_counted_and_weighted_by_their_size(clock):
    batches = [padded([2, 2]), padded([10, 2]), padded([4, 1]), padded([1, 1])] * 2
    run = fit(Text(0.025), Batches(batches), MFUMonitor(every_n_steps=4, keys="all"), log_every_n_steps=2)
    assert run.values(PADDING) == 2 * [pytest.approx((8 + 3) / (4 + 20 + 8 + 2))]


def test_a_mask_that_the_step_takes_and_changes_is_counted_as_it_came():
    class Taking(Text):
        def loss(self, batch):
            batch.pop("attention_mask").fill_(1)
            return super().loss(batch)

    assert fit(Taking(), Batches(padded([8, 4, 2, 2]) for _ in range(5))).values(PADDING) == [0.5]


def test_the_users_profiler_sees_no_operator_of_ours():
    def operators(name):
        batches = Batches([{"input_ids": torch.zeros(4, 8).long(), name: MASK}] * 5)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run = fit(Text(), batches, MFUMonitor(flops_per_batch=1, keys="all"))
        assert (PADDING in run.curves) == (name == "attention_mask")
        return sorted(event.name for event in profile.events() if event.name.startswith("aten::"))

    assert operators("attention_mask") == operators("unrelated")


@pytest.mark.cuda
def test_on_a_card_the_figure_is_the_same(tmp_path):
    assert fit(Text(), Batches([padded([8, 4, 2, 2])] * 10), accelerator="cuda").values(PADDING) == [0.5, 0.5]


@pytest.mark.simulator
def test_on_a_card_nothing_waits_and_nothing_is_allocated():
    import simgpu

    class Watched(Text):
        def on_train_batch_end(self, *_):
            self.seen.append((simgpu.counter("sync"), torch.cuda.memory_stats()["allocation.all.allocated"]))

    def rises(name):
        batch = {"input_ids": torch.zeros(4, 8).long().cuda(), name: MASK.cuda()}
        module = Watched(0.025)
        module.seen = []
        run = fit(module, Batches([batch] * 15), accelerator="cuda")
        assert (PADDING in run.curves) == (name == "attention_mask")
        return [later - earlier for earlier, later in zip(module.seen[5], module.seen[-1], strict=True)]

    syncs, allocations = rises("attention_mask")
    assert (syncs, allocations) == (0, rises("unrelated")[1])


def fit_text(folder, batches):
    make_trainer(folder, [GPUStatsMonitor(), MFUMonitor()]).fit(Text(0.025), Batches(batches))
    return folder


@pytest.mark.parametrize("fixed", [True, False], ids=["to a fixed length", "to the longest"])
def test_much_padding_is_a_finding_with_advice_that_fits(tmp_path, fixed, clock):
    lengths = [8 * (1 + index // 5) for index in range(20)]
    fit_text(tmp_path, [padded([16] * 4, 32) if fixed else padded([n, n // 2, n // 4, n // 4]) for n in lengths])

    finding = findings(tmp_path)["padding"]
    assert (finding["title"], finding["evidence"]["padding"]) == ("50% of the tokens are padding", 0.5)
    assert ("padded to 32 tokens" in finding["advice"][0]) == fixed
    summary = report(tmp_path)["summary"]
    in_model = (summary["forward_ms"] + summary["backward_ms"]) / summary["batch_ms"]
    assert finding["max_speedup"] == pytest.approx(1 / (1 - in_model / 2))


def test_a_little_padding_is_no_fault(tmp_path, clock):
    assert_quiet(fit_text(tmp_path, [padded([10, 8, 8, 6])] * 10), "padding")
