"""What a module gets when it turns to the dry run's Trainer: the card in `setup`, other cards, and the rest."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpustats import estimate_memory
from tests.estimate.support import DEPTH, ROW, WEIGHT, WIDTH, WORKSPACES, Block, Stack, near, peak, rows, with_hook

MODEL = DEPTH * WEIGHT


def card_of(module):
    return module.trainer.strategy.root_device


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (lambda module: torch.zeros(WIDTH, WIDTH, device=card_of(module)), 1),
        (lambda module: torch.zeros(WIDTH, WIDTH, device="cuda").exp(), 1),  # The operand is freed again.
        (lambda module: torch.zeros(WIDTH, WIDTH).cuda(), 1),
        (lambda module: nn.Sequential(Block(), Block()).to(card_of(module)), 2),
        (lambda module: module.layers.to(card_of(module)), 0),
        (lambda module: torch.zeros(WIDTH, WIDTH).exp().to(torch.device("cpu")), 0),
        (lambda module: Block(), 0),
    ],
)
def test_what_setup_puts_on_the_card_is_counted(make, weights):
    assert peak(with_hook("setup", make)) == near(5 * MODEL + weights * WEIGHT + WORKSPACES)


def test_fsdp_shards_weights_that_setup_has_moved():
    moved = with_hook("setup", lambda module: module.layers.to(card_of(module)))
    assert peak(moved, strategy="fsdp", devices=8) == near((3 + 3 / 8) * MODEL + WORKSPACES)


def test_the_step_finds_its_tensors_on_the_modules_device():
    alike = set()
    peak(lambda: Stack(lambda module, x: alike.add(x.device == module.device) or x.sum()), strategy="fsdp", devices=2)
    assert alike == {True}


def test_all_gather_gives_every_cards_tensor():
    seen = set()

    def finish(module, features):
        both = [module.all_gather(features, sync_grads=sync) for sync in (False, True)]
        seen.add((module.trainer.world_size, *[(tuple(one.shape), one.requires_grad) for one in both]))
        return both[1].sum()

    peak(lambda: Stack(finish), devices=4)
    assert seen == {(4, ((4, 2, WIDTH), False), ((4, 2, WIDTH), True))}


@pytest.mark.slow
def test_each_row_of_fsdp_gathers_from_its_own_number_of_cards():
    def finish(module, features):
        module.all_gather(features.new_empty(2**30, dtype=torch.uint8))
        return features.sum()

    result = estimate_memory(lambda: Stack(finish), rows(2), memory_gib=0.5, precision="bf16-true")
    gibs = {row.devices: row.peak_bytes >> 30 for row in result.alternatives if row.change.startswith("FSDP with")}
    # Its own GiB, one from each card, and their stack. All else is less than one.
    assert gibs == {cards: 1 + 2 * cards for cards in (2, 4, 8, 16, 32, 64)}


@pytest.mark.slow
def test_a_step_that_calls_torch_distributed_sees_one_card_and_that_is_a_limit():
    def finish(module, features):
        if module.trainer.world_size > 1:
            torch.distributed.all_reduce(features.detach())
        return features.sum()

    result = estimate_memory(lambda: Stack(finish), rows(2), memory_gib=0.5, devices=2)
    assert result.peak_bytes == near(6 * MODEL + WORKSPACES)
    assert "calls torch.distributed" in result.uncovered[0]


def test_max_steps_and_the_log_folder_can_be_used():
    found = []

    def use(module):
        (note := Path(module.logger.log_dir, "note.txt")).write_text("Begun")
        found.append((note, module.trainer.max_steps))

    peak(with_hook("on_train_start", use))
    [(note, steps)] = found
    assert (note.exists(), steps > 3) == (False, True)


@pytest.mark.parametrize(
    ("ask", "is_blamed"),
    [
        (lambda module: module.trainer.datamodule.train_dataloader(), True),
        (lambda module: module.trainer.train_dataloader.dataset, True),
        (lambda module: module.misspelt, False),
    ],
)
def test_an_error_says_what_the_trainer_lacks(ask, is_blamed):
    with pytest.raises(ValueError, match="raised AttributeError") as caught:
        peak(with_hook("on_train_start", ask))
    assert ("a dry run has a Trainer of its own" in str(caught.value)) == is_blamed


def test_a_loader_is_not_a_batch():
    with pytest.raises(TypeError, match=r"one batch, such as next\(iter\(loader\)\), not a DataLoader"):
        peak(Stack, DataLoader(rows(4)))


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 2])
def test_memory_that_grows_from_step_to_step_is_a_limit(accumulation):
    module = Stack(lambda module, features: module.kept.append(features.detach()) or features.sum())
    module.kept = []
    limits = estimate_memory(module, rows(4096), memory_gib=0.5, accumulate_grad_batches=accumulation).limits
    assert limits[0].startswith(f"Memory grows by {accumulation * 4096 * ROW / 2**20:.1f} MiB a step")
    assert limits[1].startswith(f"It covers the first {'three' if accumulation == 1 else 'two optimizer'} steps")
