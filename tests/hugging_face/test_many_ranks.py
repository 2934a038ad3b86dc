"""Two ranks under DDP and FSDP, and two cards under DataParallel."""

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report
from tests.hugging_face import kit
from tests.hugging_face.kit import (
    BATCH,
    Plan,
    Texts,
    as_under_torchrun,
    curve,
    findings,
    llama,
    llama_flops,
    make_trainer,
    seconds,
    stored,
    train,
)
from tests.support import in_new_process, run_ranks


def with_a_slow_loader(folder, slow_rank, all_ranks):
    plan = Plan(**{"data": 0.02} if as_under_torchrun() == slow_rank else {})
    data = Texts(on_read=lambda: plan.spend("data"))
    trainer = make_trainer(folder, data=data, ddp_backend="gloo", max_steps=40, average_tokens_across_devices=True)
    train(trainer, callbacks=[GPUStatsMonitor(all_ranks=all_ranks), MFUMonitor()])


@pytest.mark.slow
@pytest.mark.parametrize("all_ranks", [False, True])
def test_a_wait_for_another_rank_is_not_loading(tmp_path, all_ranks):
    """The Trainer gathers the number of tokens inside `get_batch_samples`."""
    run_ranks(with_a_slow_loader, tmp_path, 1, all_ranks)

    report, planted_s = load_report(tmp_path), 40 * BATCH * 0.02
    assert seconds(tmp_path)["ranks"] > 0.9 * planted_s > 9 * seconds(tmp_path)["data"]
    assert "input-bound" not in findings(report)
    if all_ranks:
        assert findings(report)["straggler"]["place"]["rank"] == 1
        assert "waiting for data" in findings(report)["straggler"]["advice"][0]
    else:
        assert report.verdict.startswith("Rank 0 waits for the other ranks")
        assert "GPUStatsMonitor(all_ranks=True)" in findings(report)["lost-time"]["advice"][0]


@pytest.mark.slow
def test_rank_zeros_own_loader_is_loading(tmp_path):
    run_ranks(with_a_slow_loader, tmp_path, 0, False)

    assert "input-bound" in findings(load_report(tmp_path))
    assert seconds(tmp_path)["data"] > 0.9 * 40 * BATCH * 0.02 > 4 * seconds(tmp_path)["ranks"]


def on_two_cards(folder, options):
    as_under_torchrun()
    settings = {"ddp_backend": "gloo", "use_cpu": False, "gradient_accumulation_steps": 2, "max_steps": 10}
    train(make_trainer(folder, llama(), eval_strategy="steps", eval_steps=5, **settings, **options))


@pytest.mark.simulator
@pytest.mark.parametrize("version", [None, 1, 2], ids=["DDP", "FSDP1", "FSDP2"])
def test_on_two_cards(tmp_path, version):
    config = {"fsdp_version" if kit.IS_VERSION_4 else "version": version}
    sharding = {"fsdp": "full_shard auto_wrap" if kit.IS_VERSION_4 else True, "fsdp_config": config}
    run_ranks(on_two_cards, tmp_path, sharding if version else {})

    run, summary = stored(tmp_path), load_report(tmp_path).summary
    assert (run["status"], run["strategy"]) == ("finished", "FSDP" if version else "DistributedDataParallel")
    assert (run["model"].removeprefix("FSDP"), run["data_parallel_size"], len(run["devices"])) == (
        "LlamaForCausalLM",
        2,
        2,
    )
    assert list(curve(tmp_path, "flops/per_batch").values()) == pytest.approx([llama_flops()] * 2, rel=0.01)
    assert summary["samples_per_s"] == pytest.approx(2 * BATCH * 1e3 / summary["batch_ms"], rel=0.05)
    weights = 4 * sum(weight.numel() for weight in llama().parameters())
    held = stored(tmp_path, "memory-rank0.jsonl")[-1]["kinds"]["optimizer"]
    assert held == pytest.approx(weights if version else 2 * weights, rel=0.5)


def with_no_launcher(folder):
    """The simulator has no NCCL, so the weights and the gradients are copied from card to card."""

    def broadcast(tensors, cards, *_):
        return [[tensor.to(f"cuda:{card}", copy=True) for tensor in tensors] for card in cards]

    torch.nn.parallel.comm.broadcast_coalesced = broadcast
    torch.cuda.nccl.is_available = lambda _: False
    train(make_trainer(folder, use_cpu=False))


@pytest.mark.simulator
def test_under_data_parallel_flops_and_the_batch_size_are_one_cards_and_rates_are_the_jobs(tmp_path):
    in_new_process(with_no_launcher, tmp_path, SIMGPU_COUNT=2)

    run, summary = stored(tmp_path), load_report(tmp_path).summary
    assert (run["strategy"], len(run["devices"])) == ("DataParallel", 2)
    assert curve(tmp_path, "flops/per_batch")[19] == pytest.approx(llama_flops(), rel=0.01)
    assert stored(tmp_path, "memory-rank0.jsonl")[-1]["batch_size"] == BATCH
    assert summary["tokens_per_s"] == pytest.approx(2 * BATCH * kit.LENGTH * 1e3 / summary["batch_ms"], rel=0.05)
