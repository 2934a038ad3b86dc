"""What is read from batches that mix tasks or hold very many tensors."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_gpustats import MemoryTracerCallback, MFUMonitor
from lightning_gpustats._core.tensors import BatchSizes, named_tensors, shapes_of, tensors_in
from tests.flops.running import Batches, fit
from tests.support import Task, make_trainer, read_run_file


class TwoTasks(Task):
    def __init__(self):
        super().__init__(nn.ModuleList([nn.Embedding(4, 10), nn.Linear(10, 4)]))

    def loss(self, batch):
        embed, project = self.network
        return project(embed(batch["input_ids"]) if "input_ids" in batch else batch["audio"].view(-1, 10)).mean()


def test_another_tasks_features_are_not_tokens():
    text = {"input_ids": torch.zeros(8, 10, dtype=torch.long)}
    batches = [text, {"audio": torch.ones(8, 1600)}, text, {"audio": torch.ones(8, 30)}] * 5
    run = fit(TwoTasks(), Batches(batches), log_every_n_steps=4)
    assert [(row["samples"], row["tokens"]) for row in run.rows] == 5 * [(4 * 8, 2 * 80)]


def test_a_batch_that_cannot_be_read_is_not_taken_for_one_without_tokens():
    sizes, text = BatchSizes(model_embeds_ids=True), {"input_ids": torch.zeros(8, 10, dtype=torch.long)}
    assert [sizes.of(batch, shapes_of(batch)) for batch in (text, iter([text]))] == [(8, 80), (None, None)]


class GraphStorage(collections.abc.Mapping):
    """It keeps its entries as PyTorch Geometric's does."""

    __getitem__ = __iter__ = __len__ = None

    def __init__(self, **entries):
        self._mapping, self._parent = entries, None


def test_the_samples_of_a_graph_batch_are_its_graphs():
    graph = {"x": torch.zeros(30, 9, dtype=torch.long), "edge_index": torch.zeros(2, 30, dtype=torch.long)}
    joined = {"batch": torch.zeros(30, dtype=torch.long), "ptr": torch.tensor([0, 5, 12, 20, 30])}
    for entries, samples in [(graph | joined, 4), (graph, None)]:
        batch = types.SimpleNamespace(_store=GraphStorage(**entries))
        assert BatchSizes(model_embeds_ids=True).of(batch, shapes_of(batch)) == (samples, None)


@pytest.mark.parametrize(("size", "samples"), [(4, [4, 4, 2]), (2, [2] * 5)])
def test_graphs_that_state_no_number_are_counted_by_their_labels(size, samples):
    def collate(labels):
        return {"x": torch.zeros(30, 9), "edge_index": torch.zeros(2, 50, dtype=torch.long)}, torch.stack(labels)

    loader, sizes = DataLoader(torch.ones(10, 1), size, collate_fn=collate), BatchSizes(model_embeds_ids=False)
    assert [sizes.of(batch, shapes_of(batch), [loader])[0] for batch in loader] == samples


@pytest.mark.parametrize(("widths", "tokens"), [([1, 1], [None, None]), ([2, 1], [16, 8])])
def test_a_column_of_categories_is_no_tokens(widths, tokens):
    sizes = BatchSizes(model_embeds_ids=True)
    batches = [(torch.zeros(8, width, dtype=torch.long), torch.ones(8, 20)) for width in widths]
    assert [sizes.of(batch, shapes_of(batch)) for batch in batches] == [(8, count) for count in tokens]


class Graphs:
    """Thirty nodes in any number of graphs, so that the shapes never change."""

    def __init__(self, graphs, device="cpu"):
        self.x, self.sizes = torch.zeros(30, 8, device=device), [30 // graphs] * graphs
        self.owners = torch.arange(graphs).repeat_interleave(30 // graphs).to(device)

    @property
    def num_graphs(self):
        return len(self.sizes)


class GraphsCountedOnTheDevice(Graphs):
    @property
    def num_graphs(self):
        return int(self.owners.max()) + 1


class OnGraphs(Task):
    def loss(self, batch):
        graphs = batch[0] if isinstance(batch, list | tuple) else batch
        return super().loss(graphs["x"] if isinstance(graphs, dict) else graphs.x)


@pytest.mark.parametrize(
    "make",
    [
        Graphs,
        GraphsCountedOnTheDevice,
        lambda graphs: (Graphs(graphs), torch.zeros(30)),
        lambda graphs: types.SimpleNamespace(x=torch.zeros(30, 8), num_graphs=graphs),
        lambda graphs: {"x": torch.zeros(30, 8), "num_graphs": graphs},
    ],
    ids=["property", "computed", "in a tuple", "attribute", "dict"],
)
def test_a_batch_that_states_num_graphs_has_that_many_samples(make):
    run = fit(OnGraphs(), Batches(map(make, [2, 3, 5, 6, 10, 15])), log_every_n_steps=3)
    assert [row["samples"] for row in run.rows] == [2 + 3 + 5, 6 + 10 + 15]


def test_dense_graphs_whose_num_graphs_raises_are_counted_by_their_shapes():
    class Dense:
        num_graphs = property(lambda self: 1 / 0)

        def __init__(self, graphs):
            self.x = torch.zeros(graphs, 7, 8)

    assert [row["samples"] for row in fit(OnGraphs(), Batches(map(Dense, [8, 8, 6])), log_every_n_steps=1).rows] == [
        8,
        8,
        6,
    ]


def test_a_list_of_samples_that_shows_no_array_is_counted_each_time():
    task = Task()
    task.loss = lambda batch: Task.loss(task, torch.zeros(len(batch), 8))
    loader = DataLoader([object()] * 22, batch_size=8, collate_fn=list)
    assert [row["samples"] for row in fit(task, loader, log_every_n_steps=1).rows] == [8, 8, 6]


@pytest.mark.simulator
@pytest.mark.parametrize(("kind", "samples"), [(Graphs, 6), (GraphsCountedOnTheDevice, None)])
def test_num_graphs_never_waits_for_the_device(kind, samples):
    import simgpu

    batch = kind(6, "cuda")
    waits = simgpu.counter("sync")
    assert BatchSizes(model_embeds_ids=False).of(batch, shapes_of(batch)) == (samples, None)
    assert simgpu.counter("sync") == waits


@pytest.mark.parametrize(
    "collate",
    [
        torch.stack,
        lambda samples: torch.stack(samples, dim=1),
        lambda samples: {"input_ids": torch.stack(samples, dim=1).long(), "lengths": torch.ones(len(samples))},
        list,
        lambda samples: [(sample, 1) for sample in samples],
        lambda samples: (samples, samples),
    ],
    ids=["samples first", "time first", "time first with ids", "list", "list of pairs", "pair of lists"],
)
@pytest.mark.parametrize("length", [2, 7])
def test_the_loaders_batch_size_shows_where_the_samples_are(collate, length):
    loader, sizes = DataLoader(torch.ones(10, length), 4, collate_fn=collate), BatchSizes(model_embeds_ids=True)
    assert [sizes.of(batch, shapes_of(batch), [loader])[0] for batch in loader] == [4, 4, 2]


def test_a_trainers_time_first_batches_are_logged_and_traced_by_their_samples(tmp_path):
    loader = DataLoader(torch.ones(20, 7, 8), 4, collate_fn=lambda samples: torch.stack(samples, dim=1))
    make_trainer(tmp_path, [MFUMonitor(), MemoryTracerCallback()]).fit(Task(), loader)
    assert sum(row.get("samples", 0) for row in read_run_file(tmp_path, "metrics.jsonl")) == 20
    assert read_run_file(tmp_path, "memory-rank0.jsonl")[0]["batch_size"] == 4


def test_the_work_of_sizing_a_batch_grows_with_its_tensors_and_no_faster():
    class Size(int):
        comparisons = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Size.comparisons += 1
            return int(self) == int(other)

    batch = [torch.empty(length % 500, 0) for length in range(2000)]
    shapes = tuple((Size(length), width) for length, width in shapes_of(batch))
    assert BatchSizes(model_embeds_ids=False).of(batch, shapes) == (None, None)
    assert Size.comparisons < 10 * len(batch)


def test_tensors_are_found_with_their_paths_and_cycles_end():
    a, b, c = torch.ones(1), torch.ones(2), torch.ones(3)
    pair = collections.namedtuple("Pair", "left right")
    box = dataclasses.make_dataclass("Box", ["content"])
    value = collections.UserDict(pair=pair(a, "text"), more=[1, box(b), *range(20), c], numbers=list(range(99)))
    assert list(named_tensors(value)) == [("pair.left", a), ("more.1.content", b), ("more.22", c)]
    assert shapes_of(value) == ((1,), (2,), (3,))
    cycle = [a]
    cycle.append(cycle)
    assert 0 < len(tensors_in(cycle)) < 10
