"""A leak is traced to the attribute, variable or metric that holds it, or else to the line that allocates it."""

import collections
import ctypes
import gc
import inspect
import logging
import sys
import weakref
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, monitor
from lightning_gpustats._memory import holders, leaks
from lightning_gpustats._torch.autograd import shows_saved_tensors
from tests.memory.support import MIB
from tests.report.support import assert_quiet, findings
from tests.support import Repeat, Task, make_trainer, read_run_file

#: A batch, and so each layer's output, takes 1 MiB.
ROWS, WIDTH, STEPS = 4096, 64, 60
FILE = Path(__file__).name
KEPT = []


@pytest.fixture(autouse=True)
def _nothing_kept():
    gc.collect()
    if sys.platform == "linux":  # A leak into pages that earlier tests freed would not raise the process's memory.
        ctypes.CDLL(None).malloc_trim(0)
    yield
    KEPT.clear()
    vars(logging).pop("kept", None)


@pytest.fixture
def looks(monkeypatch):
    """The device of each search that is made."""
    made = []

    def counting(loop, device):
        made.append(device.type)
        return holders.find_holdings(loop, device)

    monkeypatch.setattr(leaks, "find_holdings", counting)
    return made


class Keeping(Task):
    """Passes each batch's output to `keep`."""

    def __init__(self, keep):
        super().__init__(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()))
        self.keep, self.outputs, self.by_id, self.total, self.state = keep, [], {}, 0, None
        self.metrics = nn.ModuleDict({"scores": torchmetrics.CatMetric(nan_strategy="disable")})

    def training_step(self, batch, batch_idx):
        self.keep(self, self.network(batch))
        return self.loss(batch)


class Collector(pl.Callback):
    def __init__(self):
        self.seen = collections.defaultdict(list)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.seen["batches"].append({"x": batch.clone()})


def fit(folder, task, *callbacks, device="cuda", steps=STEPS, **options):
    ours = [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]
    trainer = make_trainer(folder, [*ours, *callbacks], accelerator=device, **options)
    trainer.fit(task, Repeat(torch.ones(ROWS, WIDTH, device=device), steps))


def stored(folder, device="cuda"):
    return read_run_file(folder).get("leaks", {}).get(device)


def nothing(task, output):
    pass


def append(task, output):
    task.outputs.append(output.detach())


def append_loss(task, output):
    task.outputs.append(output.square().mean())


def by_id(task, output):
    task.by_id[f"patient-{len(task.by_id)}"] = output.detach()


def in_global(task, output):
    KEPT.append(output.detach())


def add_up(task, output):
    task.total += output.square().mean()


def update_metric(task, output):
    task.metrics["scores"].update(output.detach())


def carry_state(task, output):
    task.state = (output if task.state is None else task.state + output.detach()).tanh()
    task.latest = task.state.sum()  # This leads to the same graph, and is not what needs detaching.


def concatenate(task, output):
    task.network[0].bank = torch.cat([getattr(task.network[0], "bank", output[:0].detach()), output.detach()])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("keep", "holder", "advice"),
    [
        (append, "Keeping.outputs", "Empty Keeping.outputs"),
        (append_loss, "Keeping.outputs", "detach() or item() on what goes into Keeping.outputs"),
        (by_id, "Keeping.by_id", "Empty Keeping.by_id"),
        (in_global, "`KEPT`", "Empty `KEPT`"),
        (add_up, "Keeping.total", "detach() on what goes into Keeping.total"),
        (update_metric, "Keeping.metrics.scores", "reset() on Keeping.metrics.scores"),
        (carry_state, "Keeping.state", "detach() on what goes into Keeping.state"),
        (concatenate, "Keeping.network.0.bank", "Empty Keeping.network.0.bank"),
    ],
)
def test_the_holder_leads_the_finding(tmp_path, keep, holder, advice):
    task = Keeping(keep)
    task.table = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")  # Larger than the leak, but constant.
    fit(tmp_path, task)
    finding, leak = findings(tmp_path)["memory-leak"], stored(tmp_path)
    assert finding["title"] == f"Memory keeps growing in {holder}"
    assert finding["place"]["setting"] == holder.strip("`")
    assert advice in finding["advice"][0]
    assert leak["gained_bytes"] / leak["steps"] == pytest.approx(MIB, rel=0.01)
    assert not [path for path in (tmp_path / "gpustats").iterdir() if b"patient" in path.read_bytes()]


@pytest.mark.cuda
def test_a_callback_is_named_by_its_class(tmp_path):
    fit(tmp_path, Keeping(nothing), Collector())
    assert findings(tmp_path)["memory-leak"]["place"] == {"setting": "Collector.seen"}


@pytest.mark.cuda
def test_a_hook_that_stores_activations(tmp_path):
    task, activations = Keeping(nothing), []

    def store(module, args, output):
        activations.append(output.detach())

    task.network[0].register_forward_hook(store)
    fit(tmp_path, task)
    finding = findings(tmp_path)["memory-leak"]
    assert finding["place"] == {"file": __file__, "function": "store", "setting": "activations"}
    assert finding["explanation"].startswith(f"`activations`, in store ({FILE}), grew by ")
    assert "If store is a hook, call remove()" in finding["advice"][1]


@pytest.mark.cuda
@pytest.mark.parametrize("keep", [append, nothing])
def test_a_buffer_that_is_made_late_is_not_blamed(tmp_path, keep):
    def keep_and_make(task, output):
        keep(task, output)
        if task.global_step in (4, 6):
            setattr(task, f"table_{task.global_step}", output.new_empty(task.global_step, 2 * MIB))

    fit(tmp_path, Keeping(keep_and_make), steps=120)
    if keep is append:
        assert findings(tmp_path)["memory-leak"]["place"] == {"setting": "Keeping.outputs"}
    else:
        assert_quiet(tmp_path, "memory-leak")


@pytest.mark.cuda
def test_a_list_that_each_epoch_empties_is_not_blamed(tmp_path):
    class Gathering(Keeping):
        def on_train_epoch_end(self):
            self.outputs.clear()

    def gather_and_leak(task, output):
        task.outputs.append(output.detach().repeat(3, 1))
        in_global(task, output)

    fit(tmp_path, Gathering(gather_and_leak), steps=20, max_epochs=6)
    assert findings(tmp_path)["memory-leak"]["place"]["setting"] == "KEPT"


def give_to_a_library(task, output):
    doubled = output.detach() * 2
    vars(logging).setdefault("kept", []).append(doubled)


@pytest.mark.cuda
def test_the_allocating_line_is_named_where_no_holder_is_found(tmp_path):
    fit(tmp_path, Keeping(give_to_a_library))
    finding, line = findings(tmp_path)["memory-leak"], inspect.getsourcelines(give_to_a_library)[1] + 1
    assert finding["title"] == f"Memory keeps growing from {FILE}:{line}"
    assert finding["place"] == {"file": __file__, "line": line, "function": "give_to_a_library"}
    assert stored(tmp_path)["gained_bytes"] == MIB
    assert not torch._C._cuda_isHistoryEnabled()


@pytest.mark.cuda
@pytest.mark.parametrize("first_step", range(8, 24, 3))
def test_the_users_own_memory_history_stays_on(tmp_path, first_step):
    def record_too(task, output):
        if task.global_step == first_step:
            torch.cuda.memory._record_memory_history(stacks="python")
        give_to_a_library(task, output)

    try:
        fit(tmp_path, Keeping(record_too), steps=30)
        assert torch._C._cuda_isHistoryEnabled()
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


@pytest.mark.cuda
@pytest.mark.parametrize("stage", ["train", "val"])
def test_running_out_of_memory_leads_with_the_holder(tmp_path, messages, stage):
    class Evaluating(Keeping):
        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch.repeat(16, 1))

    def leak(task, output):
        task.total += output.repeat(16, 1).square().mean()

    task, batch = Evaluating(leak if stage == "train" else nothing), torch.ones(ROWS, WIDTH, device="cuda")
    trainer = make_trainer(tmp_path, [GPUStatsMonitor(), MemoryTracerCallback()], accelerator="cuda")
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 600 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            trainer.fit(task, Repeat(batch, 200 if stage == "train" else 3), Repeat(batch, 200))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    name, finding = next(iter(findings(tmp_path).items()))
    holder = "Evaluating.total" if stage == "train" else "Evaluating.outputs"
    assert (name, finding["evidence"]["cause"], finding["place"]["setting"]) == ("out-of-memory", "growth", holder)
    assert finding["title"].endswith(f", with a leak in {holder}")
    assert all(holder in advice for advice in finding["advice"])
    assert messages.containing(holder)


@pytest.mark.cuda
def test_level_memory_is_never_searched(tmp_path, looks):
    fit(tmp_path, Keeping(nothing))
    assert "cuda" not in looks
    assert stored(tmp_path) is None
    assert_quiet(tmp_path, "memory-leak")


@pytest.mark.cuda
def test_a_leak_is_searched_for_a_few_times(tmp_path, looks):
    fit(tmp_path, Keeping(append), steps=300)
    assert looks.count("cuda") == 5  # After rises of 2, 4, 32 and 256 MiB, and at the end.


@pytest.mark.cuda
def test_a_list_that_outgrows_the_search_stays_named_beside_a_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr(holders, "MOST_OF_ONE_HOLDER", 12)
    task = Keeping(append)
    task.data = [{"x": torch.ones(1)} for _ in range(1000)]
    fit(tmp_path, task)
    leak = stored(tmp_path)
    assert (leak["holder"], leak["gained_bytes"]) == ("Keeping.outputs", leak["steps"] * MIB)


def train_plainly(folder, device):
    """Leaks 4 MiB a step. Returns whether each step's `scratch` was freed as soon as it was deleted."""
    model, batch = nn.Linear(WIDTH, WIDTH, device=device), torch.ones(4 * ROWS, WIDTH, device=device)
    optimizer, outputs, freed = torch.optim.SGD(model.parameters(), 0.01), [], []
    with monitor(model, optimizer, log_dir=folder, log_every_n_steps=5) as run:
        for _ in range(STEPS):
            scratch = torch.ones(1)
            reference = weakref.ref(scratch)
            with run.step(batch):
                outputs.append(batch.clone())
                model(batch[:8]).square().mean().backward()
                optimizer.step()
            del scratch
            freed.append(reference() is None)
    return freed


def test_a_local_list_of_a_plain_loop(tmp_path, device):
    assert all(train_plainly(tmp_path, device))
    leak = stored(tmp_path, device)
    assert (leak["holder"], leak["function"], leak["file"]) == ("outputs", "train_plainly", __file__)
    assert leak["gained_bytes"] == leak["steps"] * 4 * MIB


@pytest.mark.parametrize("as_array", [False, True])
def test_a_leak_on_the_host(tmp_path, device, as_array):
    def keep_on_host(task, output):
        kept = torch.ones(MIB, device="cpu")
        task.outputs.append(kept.numpy()[1:] if as_array else kept)

    fit(tmp_path, Keeping(keep_on_host), device=device)
    leak = stored(tmp_path, "cpu")
    assert (leak["holder"], leak["gained_bytes"]) == ("Keeping.outputs", leak["steps"] * 4 * MIB)
    assert stored(tmp_path, "cuda") is None


def test_a_graph_on_the_host_is_named_on_any_torch_and_runs_no_hook(tmp_path):
    unpacked = []

    def add_up_with_hooks(task, output):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpacked.append):
            task.total += output.repeat(4, 1).square().mean()

    fit(tmp_path, Keeping(add_up_with_hooks), device="cpu")
    leak = stored(tmp_path, "cpu")
    assert (leak["holder"], unpacked) == ("Keeping.total", [])
    assert leak["gained_nodes"] > leak["steps"]
    assert leak.get("gained_bytes", 0) == leak["steps"] * 5 * MIB * shows_saved_tensors()


def test_a_graph_that_only_changes_hands_is_not_blamed_for_another_leak(tmp_path):
    def pass_on_a_graph(task, output):
        task.outputs.append("x" * (4 * MIB + task.global_step))  # The search does not weigh text.
        for _ in range(50):
            output = output[:1].sin()
        task.state, task.total = (output, 0) if task.global_step < 20 else (None, output)

    fit(tmp_path, Keeping(pass_on_a_graph), device="cpu", steps=40)
    assert stored(tmp_path, "cpu") is None


def test_the_search_runs_none_of_the_users_code(tmp_path):
    called = []

    def spying(base):
        def spy(name):
            return lambda self, *arguments: called.append(name) or getattr(base, name)(self, *arguments)

        names = ["__iter__", "__len__", "__getitem__", "__getattribute__", "__eq__", "__repr__", "values", "items"]
        members = {name: spy(name) for name in names if hasattr(base, name)}
        return type("Spy", (base,), {**members, "size": property(lambda self: called.append("size"))})()

    spies = [spying(base) for base in (list, dict, collections.deque, set, object)]
    task = Keeping(lambda task, output: list.append(task.spies[0], output.detach().repeat(4, 1)))
    task.spies = spies
    spies.append(spies)
    fit(tmp_path, task, device="cpu")
    assert (stored(tmp_path, "cpu")["holder"], called) == ("Keeping.spies", [])


@pytest.mark.cuda
@pytest.mark.plants_failure
def test_a_failed_search_costs_one_warning(tmp_path, monkeypatch, messages):
    monkeypatch.setattr(leaks, "find_holdings", lambda *_: 1 / 0)
    fit(tmp_path, Keeping(append))
    assert len(messages.containing("The search for a leak's holder")) == 1
    assert findings(tmp_path)["memory-leak"]["title"] == "Memory keeps growing"
    assert read_run_file(tmp_path, "memory-rank0.jsonl")
