"""The rules on memory: real Trainer runs on a simulated card, and other shapes of growth as records."""

import contextlib
import copy
import gc
import logging
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor
from lightning_gpustats._format.schema import Leak, SampleElements
from tests.report.records import allocated, memory_trace, rows, store, store_csv
from tests.report.support import assert_quiet, command, findings, report, unchecked
from tests.report.workloads import Batches, Scripted, hold
from tests.support import Messages, Repeat, Task, make_trainer

CARD_MIB = 8192
#: More than the simulator's default card has, so that running out needs no process with a small one.
TOO_MUCH_MIB = 90_000


def empty_the_allocator():
    """Leaves it as a new process would find it."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.memory_reserved() == 0


def start_with_small_card():
    os.environ["SIMGPU_MEMORY_MIB"] = str(CARD_MIB)
    torch.cuda.init()
    gc.freeze()  # Each later collection is then quick, since it skips all that was imported.


def call_on_empty_card(folder, function, *arguments):
    import simgpu

    os.chdir(folder)
    simgpu.foreign_memory(0)
    torch.cuda.set_per_process_memory_fraction(1.0)
    empty_the_allocator()
    messages = Messages()
    logging.getLogger("lightning_gpustats").addHandler(messages)
    result = function(*arguments)
    assert not messages.containing("failed and is off")
    return result


@pytest.fixture(scope="module")
def on_small_card():
    """Calls a function in a process whose card is small. The tests share that process, which is slow to start."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), start_with_small_card) as pool:
        yield lambda *call: pool.submit(call_on_empty_card, os.getcwd(), *call).result()


def leak(module, index):
    module.kept.append(hold(40))


def outgrow_the_cache(module, index):
    """Each block is a little larger than those that the allocator has kept."""
    hold(2500 + 4 * index)


def nothing(module, index):
    pass


def fit_script(folder, script, batches, tracer=False):
    """Returns the number of batches that it completed."""
    callbacks = [GPUStatsMonitor(sample_interval_s=0.02, keys="all"), *[MemoryTracerCallback()] * tracer]
    trainer = make_trainer(folder, callbacks, accelerator="cuda", log_every_n_steps=2, precision="bf16-mixed")
    with contextlib.suppress(torch.OutOfMemoryError):
        trainer.fit(Scripted(script), Repeat(torch.ones(4, 8, device="cuda"), batches, 0.004))
    return trainer.global_step


@pytest.mark.simulator
def test_a_leak_is_found_with_the_steps_left(tmp_path, on_small_card):
    on_small_card(fit_script, tmp_path / "short", leak, 30)
    survived = on_small_card(fit_script, tmp_path / "long", leak, 1000, True)

    for path in (tmp_path / "short", tmp_path / "short" / "metrics.csv"):
        finding = next(iter(findings(path).values()))
        assert (finding["id"], finding["severity"]) == ("memory-leak", "critical")
        assert finding["evidence"]["growth_mib_per_step"] == pytest.approx(40, rel=0.01)
        assert 30 + finding["evidence"]["steps_left"] == pytest.approx(survived, rel=0.03)
    ending, *others = findings(tmp_path / "long").values()
    assert (ending["id"], ending["evidence"]["cause"]) == ("out-of-memory", "growth")
    assert "memory-leak" in {finding["id"] for finding in ending["includes"]} - {finding["id"] for finding in others}


def held_by_step(mib_at, steps=60, every=2):
    """Rows in which `mib_at(step)` stay allocated on top of the model."""
    return rows(lambda number: allocated(100 + mib_at((number + 1) * every - 1)), steps // every, every)


@pytest.mark.parametrize("rate", [20, 0])
def test_a_leak_that_begins_late_is_found_and_leaves_no_headroom(tmp_path, rate):
    found = findings(store(tmp_path, held_by_step(lambda step: rate * max(0, step - 29)), memory_trace(2000)))

    assert list(found) == ["memory-leak" if rate else "memory-headroom"]
    if rate:
        assert found["memory-leak"]["evidence"]["growth_mib_per_step"] == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize(
    ("mib_at", "steps"),
    [
        (lambda step: 1000 * (step >= 30), 60),
        (lambda step: 20 * (step % 24 + 1), 48),
        (lambda step: 20 * min(step + 1, 20), 60),
        (lambda step: 200 * (step >= 20), 60),
        (lambda step: 600 * (step >= 20) + 100 * (step >= 40), 60),
    ],
    ids=["one jump", "outputs that each epoch frees", "a cache that fills", "after one epoch", "two unlike jumps"],
)
@pytest.mark.parametrize("every", [2, 5])
def test_growth_that_ends_is_no_leak(tmp_path, mib_at, steps, every):
    assert_quiet(store(tmp_path, held_by_step(mib_at, steps, every)), "memory-leak")


class EachEpoch(Task):
    """Keeps 200 MiB more as each epoch ends, or else unfreezes one more layer."""

    def __init__(self, leaks):
        super().__init__(nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3))), torch.optim.Adam)
        self.leaks, self.kept = leaks, []

    def on_train_epoch_start(self):
        if not self.leaks:
            self.network.requires_grad_(False)[2 - self.current_epoch :].requires_grad_(True)

    def on_train_epoch_end(self):
        if self.leaks:
            self.kept.append(hold(200))


def fit_three_epochs(folder, leaks):
    trainer = make_trainer(folder, [GPUStatsMonitor(keys="all"), MFUMonitor()], accelerator="cuda", max_epochs=3)
    trainer.fit(EachEpoch(leaks), Repeat(torch.ones(4, 2048, device="cuda"), 20))


def assert_leaks_each_epoch(path, batches):
    evidence = findings(path)["memory-leak"]["evidence"]
    # A jump is seen up to one row of five steps late.
    assert 200 / evidence["growth_mib_per_step"] == pytest.approx(batches, abs=2.5)
    assert evidence.get("steps_per_jump", 5) == pytest.approx(batches, abs=2.5)


@pytest.mark.simulator
def test_a_leak_once_an_epoch_is_found_by_the_third(tmp_path, on_small_card):
    on_small_card(fit_three_epochs, tmp_path, True)

    assert_leaks_each_epoch(tmp_path, 20)
    assert_leaks_each_epoch(tmp_path / "metrics.csv", 20)


@pytest.mark.parametrize("batches", [5, 23], ids=["one row an epoch", "epochs that end between rows"])
def test_a_leak_once_an_epoch_is_found_wherever_the_rows_fall(tmp_path, batches):
    logged = held_by_step(lambda step: 200 * (step // batches), 3 * batches, every=5)

    assert_leaks_each_epoch(store(tmp_path / "run", logged), batches)
    assert_leaks_each_epoch(store_csv("bare.csv", logged), batches)


@pytest.mark.simulator
def test_unfreezing_a_layer_each_epoch_is_no_leak(tmp_path, on_small_card):
    on_small_card(fit_three_epochs, tmp_path, False)

    assert_quiet(tmp_path, "memory-leak")


def fit_sizes(folder, sizes):
    batches = Batches(lambda index: torch.empty(sizes[index], 1024, device="cuda"), len(sizes))
    trainer = make_trainer(folder, [GPUStatsMonitor()], accelerator="cuda", log_every_n_steps=2)
    trainer.fit(Task(nn.Linear(1024, 1024)), batches)


@pytest.mark.simulator
@pytest.mark.parametrize("order", ["growing", "shuffled"])
def test_changing_batch_sizes_are_no_fault(tmp_path, on_small_card, order):
    sizes = [4096 + 256 * index for index in range(60)]
    if order == "shuffled":
        random.Random(0).shuffle(sizes)
    on_small_card(fit_sizes, tmp_path, sizes)

    assert_quiet(tmp_path, "memory-leak")
    assert_quiet(tmp_path, "fragmentation")


def fit_and_count_retries(folder, script):
    fit_script(folder, script, 30)
    return torch.cuda.memory_stats()["num_alloc_retries"]


@pytest.mark.simulator
def test_allocator_retries_are_fragmentation(tmp_path, on_small_card):
    retries = on_small_card(fit_and_count_retries, tmp_path, outgrow_the_cache)

    assert retries >= 9
    assert findings(tmp_path)["fragmentation"]["evidence"]["retries"] == retries
    assert "expandable_segments" in findings(tmp_path)["fragmentation"]["advice"][0]


def strand_blocks(module, index):
    if index < 6:
        hold(900 + 120 * index)


@pytest.mark.simulator
def test_a_card_full_of_blocks_too_small_to_use_is_fragmentation(tmp_path, on_small_card):
    assert on_small_card(fit_and_count_retries, tmp_path, strand_blocks) == 0

    # Six blocks of 900 to 1,500 MiB are reserved, and only the largest was ever needed at once.
    assert findings(tmp_path)["fragmentation"]["evidence"]["unusable_mib"] == pytest.approx(7200 - 1500, rel=0.02)


def test_a_full_card_that_reuses_its_blocks_is_not_fragmented(tmp_path):
    full = {"gpu0/torch.reserved_mib": 78_000, "gpu0/memory.free_mib": 1000}
    store(tmp_path, rows(full | allocated(1000, working_mib=76_000)))

    assert_quiet(tmp_path, "fragmentation")


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def mlp(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def transformer(container=nn.Sequential):
    return container(*(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(4)))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.MaxPool2d(2))


# The network, a sample's shape, a first batch size of which the card holds under 16, and the Trainer's options.
MODELS = {
    "mostly weights": (lambda: mlp(4096, 12), (64, 4096), 16, {}),
    "mostly weights, bf16": (lambda: mlp(4096, 12), (64, 4096), 32, {"precision": "bf16-mixed"}),
    "transformer": (transformer, (256, 512), 16, {}),
    "accumulating, bf16": (transformer, (256, 512), 32, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
    "checkpointed": (lambda: transformer(Checkpointed), (256, 512), 48, {}),
    "wide head": (lambda: nn.Sequential(transformer(), nn.Linear(512, 32_000)), (256, 512), 4, {}),
    "cnn": (cnn, (3, 224, 224), 16, {}),
}


def fit_model(folder, name, batch_size, callbacks):
    """Returns the share of the card that was still free at the peak, as nvidia-smi would show it."""
    make_network, shape, _, options = MODELS[name]
    with torch.device("cuda"):
        model = Task(make_network(), torch.optim.AdamW)
    callbacks = copy.deepcopy(callbacks)  # Lightning gives each callback a reference that keeps the model alive.
    trainer = make_trainer(folder, callbacks, accelerator="cuda", log_every_n_steps=2, max_steps=5, **options)
    trainer.strategy.teardown = lambda: None  # It would copy the model and the optimizer's state to the host.
    trainer.fit(model, Batches(lambda _: torch.empty(batch_size, *shape, device="cuda"), 10))
    free, total = torch.cuda.mem_get_info()
    return (free + torch.cuda.memory_reserved() - torch.cuda.max_memory_reserved()) / total


def fit_and_follow_the_advice(folder, name, batch_size, callbacks, foreign_mib=0, share=1.0):
    """Fits in `folder`, and then in `large` with the advised batch size. Returns what that left free."""
    import simgpu

    simgpu.foreign_memory(foreign_mib)
    torch.cuda.set_per_process_memory_fraction(share)
    fit_model(folder, name, batch_size, callbacks)
    advised = findings(folder)["memory-headroom"]["evidence"]["estimated_batch_size"]
    empty_the_allocator()
    return fit_model(folder / "large", name, advised, callbacks)


@pytest.mark.simulator
@pytest.mark.parametrize(("name", "foreign_mib"), [*((name, 0) for name in MODELS), ("transformer", 3000)])
def test_the_headroom_estimate_fits_and_leaves_under_a_fifth_of_the_card(tmp_path, on_small_card, name, foreign_mib):
    callbacks = [GPUStatsMonitor(sample_interval_s=0.02), MemoryTracerCallback()]
    unused = on_small_card(fit_and_follow_the_advice, tmp_path, name, MODELS[name][2], callbacks, foreign_mib)

    estimate = findings(tmp_path)["memory-headroom"]["evidence"]["estimated_batch_size"]
    print(f"{name}: batch {MODELS[name][2]} -> {estimate}, {unused:.1%} of the card unused")
    assert 0 < unused < 0.2
    assert_quiet(tmp_path / "large", "memory-headroom")


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("foreign_mib", "share", "callbacks"),
    [
        (CARD_MIB // 2, 1.0, []),
        (CARD_MIB // 2, 1.0, [GPUStatsMonitor(sample_interval_s=60)]),
        (0, 0.5, [GPUStatsMonitor()]),
    ],
    ids=["NVML is not read", "NVML was read before memory grew", "the process has a limit"],
)
def test_the_advised_batch_fits_in_half_a_card(tmp_path, on_small_card, foreign_mib, share, callbacks):
    callbacks = [*callbacks, MemoryTracerCallback()]
    on_small_card(fit_and_follow_the_advice, tmp_path, "transformer", 8, callbacks, foreign_mib, share)

    capacity_mib = findings(tmp_path)["memory-headroom"]["evidence"]["capacity_mib"]
    assert CARD_MIB / 2 - 1024 < capacity_mib <= CARD_MIB / 2  # The context takes under a GiB.


def run_out(module, index):
    if index == 7:
        hold(TOO_MUCH_MIB)


def run_out_at_once(module, index):
    hold(TOO_MUCH_MIB)


def run_out_and_recover(module, index):
    with contextlib.suppress(torch.OutOfMemoryError):
        run_out(module, index)


@pytest.mark.simulator
def test_running_out_of_memory_comes_first(tmp_path):
    fit_script(tmp_path, run_out, 20, tracer=True)
    (tmp_path / "gpustats" / "oom-rank0.pickle").write_bytes(b"cno_such_module\nno_such_name\n.")

    result = report(tmp_path)
    finding = result["findings"][0]
    assert (finding["id"], finding["severity"]) == ("out-of-memory", "critical")
    expected = {"step": 7, "phase": "forward", "cause": "size", "requested_mib": TOO_MUCH_MIB, "batch_size": 4}
    assert {name: finding["evidence"][name] for name in expected} == expected
    assert "memory-headroom" not in findings(tmp_path)
    text = command("report", tmp_path).out
    assert text.startswith("The run ran out of memory at step 7.")
    assert "at the peak in the steps that fitted" in text
    assert finding["explanation"].startswith("It was in ")


@pytest.mark.simulator
def test_running_out_before_any_row_is_still_reported(tmp_path):
    fit_script(tmp_path, run_out_at_once, 20, tracer=True)

    assert findings(tmp_path)["out-of-memory"]["evidence"]["step"] == 0


@pytest.mark.simulator
def test_an_oom_that_the_user_handles_is_not_reported(tmp_path):
    assert fit_script(tmp_path, run_out_and_recover, 20, tracer=True) == 20

    assert_quiet(tmp_path, "out-of-memory")


def test_a_failed_run_without_the_tracer_is_told_of_it(tmp_path):
    store(tmp_path, rows(count=3), status="failed", callbacks=["GPUStatsMonitor"])

    assert unchecked(tmp_path)["out-of-memory"] == "add MemoryTracerCallback()"


def fail_and_resume(folder):
    for script, resume in ((run_out, None), (nothing, folder / "last.ckpt")):
        saver = ModelCheckpoint(folder, save_last=True, every_n_train_steps=5, save_top_k=0)
        callbacks = [GPUStatsMonitor(), MemoryTracerCallback(), saver]
        trainer = make_trainer(folder, callbacks, accelerator="cuda", enable_checkpointing=True)
        with contextlib.suppress(torch.OutOfMemoryError):
            trainer.fit(Scripted(script), Repeat(torch.ones(4, 8, device="cuda"), 20), ckpt_path=resume)


@pytest.mark.simulator
def test_an_oom_that_a_resume_got_past_is_history(tmp_path):
    fail_and_resume(tmp_path)

    finding = findings(tmp_path)["out-of-memory"]
    assert (finding["severity"], finding["title"]) == ("info", "An earlier attempt ran out of memory at step 7")
    assert "at the peak, " in command("report", tmp_path).out


def small_fits_around_a_large_one():
    for folder, samples in (("before", 2048), ("large", 200_000), ("after", 2048)):
        gc.collect()
        batches = Repeat(torch.empty(samples, 1024), 10)
        monitors = [GPUStatsMonitor(), MemoryTracerCallback()]
        make_trainer(folder, monitors, accelerator="cuda").fit(Task(nn.Linear(1024, 1024)), batches)
        if folder == "before":
            truth = torch.cuda.max_memory_allocated() / 2**20
    return truth, torch.cuda.max_memory_allocated() / 2**20


@pytest.mark.simulator
def test_a_fit_after_a_larger_one_reports_its_own_peak(tmp_path, on_small_card):
    small, large = on_small_card(small_fits_around_a_large_one)
    before, during, after = (report(tmp_path / folder) for folder in ("before", "large", "after"))
    assert large > 20 * small
    assert before["summary"]["peak_memory_mib"] == small
    assert during["summary"]["peak_memory_mib"] == large
    assert after["summary"]["peak_memory_mib"] == pytest.approx(small, rel=0.1)
    assert ["dates from before this run" in " ".join(run["notes"]) for run in (before, during, after)] == [0, 0, 1]


@pytest.mark.parametrize(("key", "is_named"), [("host/private_mib", True), ("host/workers_mib", False)])
def test_a_holder_on_the_host_is_named_unless_the_workers_grow(tmp_path, key, is_named):
    leaks = {"cpu": Leak("Model.outputs", is_container=True, gained_bytes=2**30, steps=100)}
    finding = findings(store(tmp_path, rows(lambda number: {key: 2000 + 100 * number}), leaks=leaks))["host-memory"]
    assert (finding["title"] == "Host memory keeps growing in Model.outputs") == is_named
    assert (
        finding["explanation"].startswith("Model.outputs grew by 1.00 GiB in 100 steps, or 10.2 MiB a step. ")
        == is_named
    )
    assert finding["advice"][0].startswith("Empty Model.outputs") == is_named
    assert finding["place"] == ({"setting": "Model.outputs"} if is_named else {})


def test_a_holder_on_the_host_is_not_blamed_for_the_card(tmp_path):
    leaks = {"cpu": Leak("Model.outputs", gained_bytes=2**30, steps=100)}
    finding = findings(store(tmp_path, rows(lambda number: allocated(1000 + 100 * number)), leaks=leaks))["memory-leak"]
    assert (finding["title"], finding["place"]) == ("Memory keeps growing", {})


@pytest.mark.parametrize(("most_elements", "is_found"), [(64, True), (640, False)])
def test_a_holder_that_grows_with_the_samples_is_no_leak(tmp_path, most_elements, is_found):
    def memory(number):
        return {"gpu0/torch.allocated_mib": 1000 + 100 * number, "gpu0/torch.peak_allocated_mib": 2000 + 200 * number}

    leaks = {"cuda": Leak("Model.features", gained_bytes=2**30, steps=100)}
    store(tmp_path, rows(memory), leaks=leaks, sample_elements=SampleElements(64, most_elements))
    assert ("memory-leak" in findings(tmp_path)) == is_found
