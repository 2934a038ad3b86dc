"""A loop of Accelerate's, inside `monitor(model, optimizer)`."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from lightning_gpustats import monitor
from tests.hugging_face.kit import (
    BATCH,
    Texts,
    as_under_torchrun,
    llama,
    llama_flops,
)
from tests.support import read_run_file, read_tensorboard, run_ranks


def accelerate_loop(folder, watched, **options):
    accelerator = Accelerator(gradient_accumulation_steps=2, log_with="tensorboard", project_dir=folder, **options)
    accelerator.init_trackers("curves")
    model = llama()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(Texts(20 * BATCH), BATCH)
    )
    trackers = SimpleNamespace(log_metrics=accelerator.log)
    with (
        monitor(model, optimizer, log_dir=folder, loggers=trackers, log_every_n_steps=5)
        if watched
        else contextlib.nullcontext() as run
    ):
        for batch in loader:
            with run.step(batch) if watched else contextlib.nullcontext(), accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.end_training()
    return model.state_dict()


def check_accelerate_run(folder, steps, precision):
    run = read_run_file(folder)
    assert (run["model"], run["accumulate_grad_batches"], run["precision"]) == ("LlamaForCausalLM", 2, precision)
    expected = dict.fromkeys(steps, llama_flops())
    assert read_tensorboard(folder / "curves")["flops/per_batch"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("mixed_precision", "precision"), [("no", "32-true"), ("bf16", "bf16-mixed")])
def test_a_loop_of_accelerates(tmp_path, messages, mixed_precision, precision):
    options = {"cpu": True, "mixed_precision": mixed_precision}
    plain = accelerate_loop(tmp_path / "plain", False, **options)

    torch.testing.assert_close(accelerate_loop(tmp_path, True, **options), plain, rtol=0, atol=0)
    check_accelerate_run(tmp_path, [4, 9], precision)
    assert not messages.warnings


@pytest.mark.cuda
def test_a_loop_of_accelerates_on_a_card(tmp_path):
    accelerate_loop(tmp_path, True, mixed_precision="bf16")

    check_accelerate_run(tmp_path, [4, 9], "bf16-mixed")
    assert read_run_file(tmp_path)["accelerator"] == "cuda"


def accelerate_rank(folder):
    as_under_torchrun()
    accelerate_loop(folder, True, cpu=True)


@pytest.mark.slow
def test_a_loop_of_accelerates_on_two_ranks(tmp_path):
    run_ranks(accelerate_rank, tmp_path)

    check_accelerate_run(tmp_path, [4], "32-true")
    assert read_run_file(tmp_path)["data_parallel_size"] == 2
