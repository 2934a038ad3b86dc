"""What the user's code prepares during an estimate is real, and what is not real never reaches a file."""

import copy
import pickle

import numpy
import pytest
import torch
from torch import nn, save
from torch.utils.data import DataLoader

from benchmarks.on_the_card import quick_estimate
from lightning_gpustats._estimate.runner import build_with_fake_tensors
from lightning_gpustats._estimate.settings import checked_card
from tests.estimate.support import DEPTH, WEIGHT, WIDTH, WORKSPACES, Stack, rows

REFUSAL = r"(test_building|safetensors.torch).py:\d+ a tensor is saved or exported whose values were never computed"


def built(function):
    return build_with_fake_tensors(function, checked_card("T4", None))


def test_data_that_the_builder_makes_holds_its_values():
    _, data = built(lambda: (Stack(), torch.ones(1000, 512).mul_(2) + 1))
    assert torch.equal(data, torch.full((1000, 512), 3.0))


class Peeking(nn.Module):
    def __init__(self, fetch):
        super().__init__()
        self.batch = fetch()


@pytest.mark.slow
@pytest.mark.parametrize(
    "place", [lambda fetch: fetch(), lambda fetch: Peeking(fetch).batch], ids=["outside", "inside"]
)
def test_a_loaders_worker_gives_the_real_batch(place):
    samples = torch.arange(32 * 4096.0).view(32, 4096)
    batch = built(lambda: place(lambda: next(iter(DataLoader(samples, batch_size=8, num_workers=1, timeout=60)))))
    assert torch.equal(batch, samples[:8])


def save_gathered_outputs(module, path):
    features = torch.zeros(64, WIDTH)
    features[:32] = module.layers(torch.ones(32, WIDTH)).detach()
    torch.save(features * 2, path)


def save_safetensors(module, path):
    pytest.importorskip("safetensors.torch").save_file(module.state_dict(), path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda module, path: torch.save(module.state_dict(), path),
        lambda module, path: save({"loss": module.layers(torch.ones(2, WIDTH)).sum()}, path),
        lambda module, path: torch.save(copy.deepcopy(module.state_dict()), path),
        lambda module, path: path.write_bytes(pickle.dumps(module.layers)),
        lambda module, path: numpy.save(path, module.layers(torch.ones(2, WIDTH)).detach().numpy()),
        save_gathered_outputs,
        save_safetensors,
    ],
)
def test_a_builder_cannot_save_what_was_never_computed(tmp_path, write):
    (path := tmp_path / "kept.npy").write_bytes(b"older")
    with pytest.raises(ValueError, match=REFUSAL):
        built(lambda: write(Stack(), path))
    assert path.read_bytes() == b"older"


def test_nor_can_a_step(tmp_path):
    module = Stack(lambda module, features: torch.save(features.cpu(), tmp_path / "saved.pt") or features.sum())
    with pytest.raises(ValueError, match=REFUSAL):
        quick_estimate(module, rows(2), gpu="H100")
    assert list(tmp_path.iterdir()) == []


def test_a_network_among_the_hyperparameters_is_not_taken_to_be_saved():
    class Keeping(Stack):
        def __init__(self, head):
            super().__init__()
            self.save_hyperparameters()

    verdict = quick_estimate(lambda: Keeping(nn.Linear(256, 256)), rows(2), gpu="H100")
    assert verdict.peak_bytes == pytest.approx(5 * DEPTH * WEIGHT + WORKSPACES, rel=0.005)


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(WIDTH, WIDTH), lambda: nn.Linear(WIDTH, WIDTH, device="meta").to_empty(device="cpu")]
)
def test_weights_stay_unwritten_when_the_builder_converts_and_initialises_them(make):
    weight = built(lambda: nn.init.ones_(make().double().weight))
    assert (weight.dtype, weight.count_nonzero()) == (torch.float64, 0)
