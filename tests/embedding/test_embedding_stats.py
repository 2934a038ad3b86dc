import copy
import gc
import pickle
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from lightning_gpustats import EmbeddingStatsMonitor
from tests.flops.models import Compilable
from tests.flops.running import Batches
from tests.support import Repeat, Task, loader, make_trainer, read_csv, watched_modules

MIB = 2**20
#: Ten batches of six ids, with repeats within and between them.
IDS = torch.randint(0, 50, (10, 2, 3), generator=torch.Generator().manual_seed(0))
SEEN = {4: len(set(IDS[:5].flatten().tolist())), 9: len(set(IDS.flatten().tolist()))}


@pytest.fixture(autouse=True)
def _no_compiled_code_left():
    yield
    torch.compiler.reset()


def fit(folder, module, batches=IDS, validation=None, others=(), every_n_steps=None, **options):
    trainer = make_trainer(folder, [EmbeddingStatsMonitor(every_n_steps=every_n_steps), *others], **options)
    trainer.fit(module, Batches(batches), validation)
    return {key.removeprefix("embedding/"): curve for key, curve in read_csv(folder).items() if key != "loss"}


def at_both_steps(value):
    return {4: value, 9: value}


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    ("sparse", "optimizer", "slots"),
    [
        (False, torch.optim.SGD, 1),
        (False, partial(torch.optim.SGD, momentum=0.9), 2),
        (False, torch.optim.AdamW, 3),
        (True, torch.optim.SGD, 1),
        (True, torch.optim.Adagrad, 2),
        (True, torch.optim.SparseAdam, 3),
    ],
)
@pytest.mark.usefixtures("debug_level")
def test_rows_and_memory(tmp_path, messages, layer, sparse, optimizer, slots):
    assert fit(tmp_path, Task(layer(1024, 64, sparse=sparse), optimizer)) == {
        "network/rows": at_both_steps(1024),
        "network/active_rows": SEEN,
        "network/weight_mib": at_both_steps(0.25),
        "network/all_slots_mib": at_both_steps(0.25 * slots),
    }
    assert not messages.warnings + messages.containing("active_rows")


def test_bags_called_by_keyword_with_offsets_and_int32_ids(tmp_path):
    class Bags(Task):
        def loss(self, batch):
            return self.network(input=batch.flatten().int(), offsets=torch.tensor([0, 2, 6], dtype=torch.int32)).sum()

    assert fit(tmp_path, Bags(nn.EmbeddingBag(50, 4, include_last_offset=True)))["network/active_rows"] == SEEN


def test_a_frozen_table_under_inference_mode(tmp_path):
    class Frozen(Task):
        def loss(self, batch):
            with torch.inference_mode(self.global_step % 2 == 0):
                vectors = self.network[0](batch)
            return self.network[1](vectors.clone()).sum()

    network = nn.Sequential(nn.Embedding.from_pretrained(torch.ones(50, 4)), nn.Linear(4, 1))
    curves = fit(tmp_path, Frozen(network, torch.optim.Adam))
    assert curves["network.0/active_rows"] == SEEN
    assert curves["network.0/all_slots_mib"] == curves["network.0/weight_mib"] == at_both_steps(800 / MIB)


def test_validation_lookups_are_not_counted(tmp_path):
    validation = Repeat(torch.arange(50, 100)[None], 2)
    curves = fit(
        tmp_path, Task(nn.Embedding(100, 4)), validation=validation, val_check_interval=3, num_sanity_val_steps=1
    )
    assert curves["network/active_rows"] == SEEN


class Tables(nn.ModuleDict):
    def forward(self, ids):
        return sum(table(ids).sum() for table in self.values())


def test_tables_that_share_a_weight_are_one(tmp_path):
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.source, self.target = nn.Embedding(50, 4), nn.Embedding(50, 4)
            self.target.weight = self.source.weight

        def forward(self, ids):
            return self.source(ids[0]) + self.target(ids[1])

    curves = fit(tmp_path, Task(Halves()))
    assert {key.partition("/")[0] for key in curves} == {"network.source"}
    assert curves["network.source/active_rows"] == SEEN


def test_keys_are_bounded_and_the_largest_tables_keep_their_names(tmp_path):
    curves = fit(tmp_path, Task(Tables({f"t{i}": nn.Embedding(50 + i, 2) for i in range(100)})))
    assert {key.partition("/")[0] for key in curves} == {"other-tables", *(f"network.t{i}" for i in range(68, 100))}
    assert curves["other-tables/rows"] == at_both_steps(sum(range(50, 118)))
    assert curves["other-tables/active_rows"] == {step: 68 * rows for step, rows in SEEN.items()}


def test_any_name_makes_a_safe_and_distinct_key(tmp_path):
    curves = fit(tmp_path, Task(Tables({name: nn.Embedding(50, 2) for name in ["a b", "a/b", "a_b", "{ü}"]})))
    assert len(curves) == 16
    assert all(key.isascii() and key.count("/") == 1 and not set(key) & set(" {}") for key in curves)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_subclass_that_maps_its_ids_is_read_from_its_gradient(tmp_path, sparse):
    class Hashed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % 50)

    assert fit(tmp_path, Task(Hashed(50, 4, sparse=sparse)), IDS + 1000)["network/active_rows"] == SEEN


@pytest.mark.parametrize("padding_idx", [None, 99])
@pytest.mark.usefixtures("debug_level")
def test_a_penalty_on_the_whole_weight_is_not_taken_for_lookups(tmp_path, messages, padding_idx):
    class Penalised(Task):
        def loss(self, batch):
            weight = self.network.weight
            rows = weight[batch] if self.uses_weight else self.network(batch)
            return rows.sum() + (self.global_step == 7) * weight.square().sum()

    for uses_weight, expected in [(False, SEEN), (True, {4: SEEN[4]})]:
        task = Penalised(nn.Embedding(100, 4, padding_idx=padding_idx))
        task.uses_weight = uses_weight
        assert fit(tmp_path / str(uses_weight), task)["network/active_rows"] == expected
    assert (len(messages.containing("every row a gradient")), messages.warnings) == (1, [])


def test_a_table_that_grows_keeps_its_marks(tmp_path):
    class Grow(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 5:
                module.network.weight = nn.Parameter(torch.ones(200, 4))

    curves = fit(tmp_path, Task(nn.Embedding(50, 4)), [*IDS[:5], *[torch.tensor([[199]])] * 5], others=[Grow()])
    assert curves["network/rows"] == {4: 50, 9: 200}
    assert curves["network/active_rows"] == {4: SEEN[4], 9: SEEN[4] + 1}


class HashTable(nn.Module):
    def __init__(self, report=None):
        super().__init__()
        self.values, self.slots, self.report = nn.Embedding(64, 4), {}, report

    def forward(self, ids):
        return self.values(
            torch.tensor([self.slots.setdefault(key, len(self.slots)) for key in ids.flatten().tolist()])
        )

    def embedding_stats(self):
        if self.report is not None:
            return self.report()
        return {
            "capacity": 64,
            "live_ids": torch.tensor(len(self.slots)),
            "weight_bytes": MIB,
            "all_slots_bytes": 3 * MIB,
        }


def test_a_hash_table_reports_itself(tmp_path):
    assert fit(tmp_path, Task(HashTable()), IDS * 10**9) == {
        "network/rows": at_both_steps(64),
        "network/active_rows": SEEN,
        "network/weight_mib": at_both_steps(1),
        "network/all_slots_mib": at_both_steps(3),
    }


@pytest.mark.parametrize(
    ("report", "fault", "kept"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError", []),
        (lambda: (1, 2), "must return a dict", []),
        (lambda: {"capacity": 8, "live": 2}, "returned ['live']", ["network.hashed/rows"]),
        (lambda: {"capacity": 8, "live_ids": "many"}, "gave 'many' for live_ids", ["network.hashed/rows"]),
        (lambda: {"capacity": -1}, "gave -1 for capacity", []),
    ],
)
def test_a_faulty_report_costs_only_its_own_figures(tmp_path, messages, report, fault, kept):
    curves = fit(tmp_path, Task(Tables({"hashed": HashTable(report), "plain": nn.Embedding(50, 4)})))
    assert [key for key in curves if "hashed" in key] == kept
    assert curves["network.plain/active_rows"] == SEEN
    assert len(messages.warnings) == 1
    assert f"network.hashed {fault}" in messages.warnings[0]


def test_every_n_steps_and_a_last_point(tmp_path):
    curves = fit(tmp_path, Task(nn.Embedding(50, 4)), every_n_steps=4, log_every_n_steps=2)
    assert list(curves["network/active_rows"]) == [3, 7, 9]
    assert curves["network/active_rows"][9] == SEEN[9]


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_interval(value, error):
    with pytest.raises(error, match="every_n_steps"):
        EmbeddingStatsMonitor(every_n_steps=value)


def test_a_model_without_tables_is_told_so_once(tmp_path, messages):
    assert fit(tmp_path, Task(), loader()) == {}
    assert len(messages.containing("found no nn.Embedding")) == 1


def test_copies_of_the_model_are_inert_and_no_hook_is_left(tmp_path):
    class Copy(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.pickled = pickle.dumps(module.network)
            for network in (copy.deepcopy(module.network), pickle.loads(self.pickled)):
                assert network(torch.arange(100)).shape == (100, 4)

    module, copier = Task(nn.Embedding(100, 4)), Copy()
    assert fit(tmp_path, module, others=[copier])["network/active_rows"] == SEEN
    assert b"gpustats" not in copier.pickled
    assert not watched_modules(module)


def test_an_id_out_of_range_is_the_users_own_error(tmp_path):
    module = Task(nn.Embedding(5, 4))
    with pytest.raises(IndexError, match="index out of range in self"):
        fit(tmp_path, module)
    assert not watched_modules(module)


def _whole(task):
    return torch.compile(task, backend="aot_eager")


def _submodule(task):
    task.network = torch.compile(task.network, backend="aot_eager", fullgraph=True)
    return task


def _function(task):
    task.loss = torch.compile(task.loss, backend="aot_eager", fullgraph=True)
    return task


@pytest.mark.slow
@pytest.mark.parametrize("compile_it", [_whole, _submodule, _function])
def test_compiled_code_is_unchanged_and_rows_come_from_the_gradient(tmp_path, compile_it):
    outcomes = []
    for callbacks in ([], [EmbeddingStatsMonitor()]):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        task = Compilable(nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 2)))
        make_trainer(tmp_path / str(len(callbacks)), callbacks).fit(compile_it(task), Batches(IDS))
        outcomes.append((dict(counters["stats"]), [weight.tolist() for weight in task.parameters()]))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0]["unique_graphs"] > 0
    assert read_csv(tmp_path / "1")["embedding/network.0/active_rows"] == SEEN


@pytest.mark.usefixtures("debug_level")
def test_a_compiled_table_tied_to_the_head_gets_no_made_up_count(tmp_path, messages):
    network = nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 100))
    network[1].weight = network[0].weight
    assert fit(tmp_path / "eager", Task(network))["network.0/active_rows"] == SEEN
    assert "network.0/active_rows" not in fit(tmp_path / "compiled", _submodule(Task(network)))
    assert len(messages.containing("No lookup has been seen yet in network.0")) == 1


class Counters(pl.Callback):
    def __init__(self, read):
        self.read, self.values = read, []

    def on_train_batch_end(self, *_):
        self.values.append(self.read())


@pytest.mark.simulator
@pytest.mark.parametrize("sparse", [False, True])
def test_no_sync_even_at_logging_steps_and_every_point_arrives(tmp_path, sparse):
    import simgpu

    syncs, ids = Counters(lambda: simgpu.counter("sync")), IDS.cuda()
    network = nn.Sequential(nn.Embedding(1024, 4096, sparse=sparse), nn.Linear(4096, 4096))
    plain = Counters(syncs.read)
    batches = [ids[0].repeat(4096, 1)] * 10
    make_trainer(tmp_path / "plain", [plain], accelerator="cuda").fit(Task(network), Batches(batches))
    curves = fit(tmp_path / "watched", Task(network), batches, others=[syncs], accelerator="cuda", log_every_n_steps=2)
    assert syncs.values[-1] - syncs.values[0] == plain.values[-1] - plain.values[0]
    assert list(curves["network.0/active_rows"]) == [1, 3, 5, 7, 9]
    assert set(curves["network.0/weight_mib"].values()) == {16}


@pytest.mark.cuda
def test_bookkeeping_is_one_byte_a_row(tmp_path):
    def allocated(callbacks):
        gc.collect()  # Earlier runs' tensors must not be freed during this one.
        memory = Counters(torch.cuda.memory_allocated)
        module = Task(nn.Embedding(2**23, 1, sparse=True, device="cuda"))
        before = torch.cuda.memory_allocated()
        make_trainer(tmp_path / str(len(callbacks)), [*callbacks, memory], accelerator="cuda").fit(module, Batches(IDS))
        return max(memory.values) - before

    assert allocated([EmbeddingStatsMonitor()]) - allocated([]) == 2**23


@pytest.mark.physical
def test_rows_are_counted_on_a_real_card(tmp_path):
    table = nn.Embedding(2**23, 1, sparse=True)
    assert fit(tmp_path, Task(table), IDS * 160_000, accelerator="cuda")["network/active_rows"] == SEEN


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -5, -0.5e3])
def test_a_reported_tensor_that_is_not_a_count_is_left_out(tmp_path, messages, value):
    class Table(nn.Linear):
        def embedding_stats(self):
            return {"capacity": torch.tensor(7.0), "live_ids": torch.tensor(value)}

    make_trainer(tmp_path, [EmbeddingStatsMonitor()]).fit(Task(Table(8, 8)), Repeat(torch.ones(4, 8), 10))
    curves = {key: curve for key, curve in read_csv(tmp_path).items() if key.startswith("embedding/")}
    assert curves == {"embedding/network/rows": {4: 7, 9: 7}}
    assert len(messages.warnings) == len(messages.containing("not a count")) == 1
