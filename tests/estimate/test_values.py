"""Shapes that follow from the batch's values are used, and those that follow from anything else are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from benchmarks.on_the_card import quick_estimate
from lightning_gpustats import estimate_memory
from lightning_gpustats._estimate import fake_tensors
from lightning_gpustats._format.units import MIB
from tests.estimate.support import ROW, WIDTH, Stack, near, peak, rows

#: The floats that `Picking` makes of each item that is picked.
SPREAD = MIB


class Picking(nn.Module):
    """Its peak is one tensor, with `SPREAD` floats for each row of `pick(activations, values)`."""

    def __init__(self, pick):
        super().__init__()
        self.scale, self.pick = nn.Parameter(torch.ones(())), pick

    def forward(self, values):
        picked = self.pick(self.scale * torch.ones(len(values)), values)
        return self.scale * torch.empty(len(picked), SPREAD).sum() + picked.sum()


def picked(pick, values):
    return peak(Picking(pick), values) / (4 * SPREAD)


#: Seven of these are not zero, and five are distinct. They add up to 28, and the largest is 9.
VALUES = torch.tensor([0, 3, 3, 0, 9, 1, 1, 0, 2, 9])


@pytest.mark.parametrize(
    ("pick", "count"),
    [
        (lambda x, values: x[values > 0], 7),
        (lambda x, values: x.masked_select(values > 0), 7),
        (lambda x, values: x[values.nonzero()[:, 0]], 7),
        (lambda x, values: x[torch.where(values > 2)], 4),
        (lambda x, values: x[values.unique()], 5),
        (lambda x, values: x[values.unique_consecutive()], 8),
        (lambda x, values: x.repeat_interleave(values), 28),
        (lambda x, values: torch.bincount(values[:4], x[:4].detach()), 4),
        (lambda x, values: x.new_zeros(int(values.sum()) + 1).index_add(0, values, x), 29),
        (lambda x, values: x[: values.max()], 9),
        (lambda x, values: functional.one_hot(values[:4]).T, 4),
        (lambda x, values: pack_padded_sequence(x[:, None].expand(-1, 10), values + 1, True, False).data, 38),
    ],
)
def test_shapes_follow_the_batchs_values(pick, count):
    assert picked(pick, VALUES) == near(count)


def test_a_lightning_module_gets_the_same_and_the_line_is_named():
    class Labelled(Stack):
        def training_step(self, batch, batch_idx):
            return self.layers(batch[0][batch[1] > 0]).sum()

    result = estimate_memory(Labelled, (rows(65536), torch.arange(65536) % 2), memory_gib=0.5)
    assert result.peak_bytes == near(peak(Stack, rows(32768)) + 65536 * ROW)
    line = f"{__file__}:{Labelled.training_step.__code__.co_firstlineno + 1}"
    assert f"Shapes follow the values in this batch, and another batch may need more: {line}." in result.limits


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, values: x[x > values],
        lambda x, values: values[x > 0],
        lambda x, values: x.masked_select((values > 0) & (x > 0)),
        lambda x, values: x[torch.rand(len(values)) < values],
        lambda x, values: x[: int(values[1] + torch.randint(5, ()))],
        lambda x, values: x[values.copy_(x.detach()) > 0],
        lambda x, values: x[: int(values.max() * x.max())],
        lambda x, values: pack_padded_sequence(x[:, None], x.long(), True).data,
        lambda x, values: values.to_sparse(),
    ],
)
def test_shapes_that_also_follow_activations_or_chance_are_refused(pick):
    values = VALUES.clone()
    with pytest.raises(ValueError, match=rf"Shapes depend on data at {__file__}:{pick.__code__.co_firstlineno}"):
        picked(pick, values)
    assert torch.equal(values, VALUES)


@pytest.mark.parametrize(
    "pick", [lambda x, values: x[values.abs().sum(1) > 0], lambda x, values: x[: int(values.sum(1).count_nonzero())]]
)
def test_large_tensors_of_the_batch_are_computed_once_a_shape_needs_them(pick):
    values = torch.zeros(256, 256)
    values[:200] = 1
    assert picked(pick, values) == near(200)


def test_a_tensor_that_is_too_large_to_compute_is_refused():
    with pytest.raises(ValueError, match=r"Shapes depend on data.*up to 256 MiB"):
        picked(lambda x, values: x[values[:, 0] > 0], torch.empty(2, 2**26))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(8, 16, 2, bidirectional=True)

    def forward(self, sequences, lengths):
        outputs, state = self.layers(pack_padded_sequence(sequences, lengths, batch_first=True))
        padded, lengths = pad_packed_sequence(outputs, batch_first=True)
        last = state[0] if isinstance(state, tuple) else state
        SHAPES.add((outputs.data.shape, padded.shape, last.shape, tuple(lengths.tolist())))
        return padded.sum() + last.sum()


SHAPES = set()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences_have_the_shapes_of_a_real_run(monkeypatch, kind):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    module, batch = Recurrent(kind), (torch.ones(4, 6, 8), torch.tensor([5, 3, 3, 1]))
    SHAPES.clear()
    module(*batch)
    real = SHAPES.pop()
    assert quick_estimate(module, batch, gpu="H100").fits == "borderline"  # As for any of cuDNN's recurrent layers.
    assert {real} == SHAPES


def most_that_fit(bytes_each, gib):
    """A little less than the card, without the CUDA context, holds."""
    room = gib * 1024 * MIB - 640 * MIB
    return range(int(0.6 * room / bytes_each), int(room / bytes_each))


@pytest.mark.slow
def test_a_larger_batch_repeats_the_samples_and_keeps_lengths_sorted():
    module = Picking(lambda x, lengths: pack_padded_sequence(x[:, None].expand(-1, 7), lengths, True).data)
    result = estimate_memory(module, torch.tensor([7, 4, 3, 2]), memory_gib=16)
    assert result.max_batch_size in most_that_fit(4 * 4 * SPREAD, 16)  # The mean length is four.
    assert any("repeat or drop" in limit for limit in result.limits)


@pytest.mark.slow
def test_values_stay_real_in_a_batch_that_outgrows_what_is_usually_computed():
    module = Picking(lambda x, values: x[: int(values[:, 0].sum())])
    result = estimate_memory(module, torch.ones(4, 256), memory_gib=16)
    assert result.max_batch_size in most_that_fit(4 * SPREAD, 16)


@pytest.mark.slow
def test_a_batch_with_too_many_values_ends_the_search_with_what_is_known(monkeypatch):
    monkeypatch.setattr(fake_tensors, "MOST_BYTES_COMPUTED", MIB)
    result = estimate_memory(Picking(lambda x, values: x[: int(values[:, 0].sum())]), torch.ones(4, 256), gpu="H100")
    assert result.max_batch_size is None
    assert any("fits with a batch of 256, and a larger one has too many values" in limit for limit in result.limits)


@pytest.mark.slow
def test_repeated_samples_cannot_stand_for_more_distinct_values():
    module = Picking(lambda x, values: values.unique())
    roomy, tight = (estimate_memory(module, torch.arange(1024), memory_gib=gib) for gib in (16, 4))
    assert (roomy.fits, roomy.max_batch_size) == ("yes", None)
    assert tight.max_batch_size in most_that_fit(4 * SPREAD, 4)


class Messages(nn.Module):
    """Its peak is one tensor, with `SPREAD` floats for each edge that is not a loop."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, nodes, edge_index):
        source, _ = edge_index[:, edge_index[0] != edge_index[1]]
        return self.scale * torch.empty(len(source), SPREAD).sum() + nodes[source].sum()


EDGES = torch.tensor([[0, 1, 2, 2, 0], [1, 2, 0, 2, 2]])


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(rows(3), EDGES), {"edge_index": EDGES, "nodes": rows(3)}])
def test_a_graphs_rows_are_not_samples(batch):
    result = estimate_memory(Messages, batch, gpu="H100")
    assert (result.fits, result.peak_bytes) == ("yes", near(4 * 4 * SPREAD + 3 * ROW))
    assert (result.batch_size, result.max_batch_size) == (None, None)
    assert "its rows are not samples" in result.limits[-1]


@pytest.mark.slow
def test_nor_are_those_of_a_packed_sequence_or_of_tensors_that_differ_in_length():
    class Unpacking(nn.Linear):
        def forward(self, packed):
            return super().forward(pad_packed_sequence(packed)[0]).sum()

    packed = estimate_memory(Unpacking(WIDTH, 1), pack_sequence([rows(3), rows(2)]), gpu="H100")
    assert (packed.fits, packed.batch_size, packed.max_batch_size) == ("yes", None, None)

    class Transposed(Messages):
        def forward(self, nodes, edges):
            return super().forward(nodes, edges.T)

    listed = estimate_memory(Transposed, (rows(3), EDGES.T), gpu="H100")
    assert (listed.max_batch_size, "differ in length" in listed.limits[-1]) == (None, True)


class Graphs:
    """Has the part of the interface of PyTorch Geometric's `Batch` that an estimate uses."""

    def __init__(self, num_graphs):
        self.num_graphs, self.nodes = num_graphs, torch.ones(3 * num_graphs, 1)
        self.edge_index = torch.cat([EDGES + 3 * index for index in range(num_graphs)], 1)

    @classmethod
    def from_data_list(cls, graphs):
        return cls(len(graphs))

    def to_data_list(self):
        return [EDGES] * self.num_graphs


@pytest.mark.slow
def test_a_batch_of_graphs_is_collated_again_for_other_sizes():
    class OnGraphs(Messages):
        def forward(self, graphs):
            return super().forward(graphs.nodes, graphs.edge_index)

    result = estimate_memory(OnGraphs, Graphs(8), memory_gib=16)
    assert (result.batch_size, result.peak_bytes) == (8, near(8 * 4 * 4 * SPREAD))
    assert result.max_batch_size in most_that_fit(4 * 4 * SPREAD, 16)
