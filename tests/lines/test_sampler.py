"""The sampler beside real runs: what it finds, and that it leaves the process as it was."""

import _thread
import contextlib
import gc
import hashlib
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import sampling
from lightning_gpustats import GPUStatsMonitor, MFUMonitor, load_report, monitor
from lightning_gpustats._core import stack_sampler
from lightning_gpustats._core.garbage import Collections
from lightning_gpustats._format import schema
from lightning_gpustats._torch.threads import StackCopier, thread_stacks
from tests.report.support import assert_quiet, findings, report
from tests.support import ROOT, Repeat, Task, in_new_process, loader, make_trainer, read_run_file
from tests.time.test_syncs import Doing

STACKS = "stacks-rank0.jsonl"


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until: ...  # fmt: skip


SPIN = {"file": __file__, "line": spin.__code__.co_firstlineno + 2, "function": "spin"}


class Spinning(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        spin(0.03)
        return torch.ones(4, 8)


def fit(folder, task, data, *callbacks, validation=None, **options):
    make_trainer(folder, [GPUStatsMonitor(), *callbacks], **options).fit(task, data, validation)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["step", "workers"])
def test_short_stretches_of_python_between_torch_calls_are_seen(place):
    """A plain sampling thread gives them nothing. benchmarks/sampling.py takes enough samples to judge the shares."""
    true, found = sampling.planted_shares(place, 1000)["in_python"]
    assert true / 2 < found < (1 + true) / 2


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "process"), [(0, "main"), (1, "worker")])
def test_a_slow_data_set_is_named_by_its_line(tmp_path, workers, process):
    context = {"multiprocessing_context": "fork"} if workers else {}
    fit(tmp_path, Task(), DataLoader(Spinning(), batch_size=None, num_workers=workers, **context))

    finding, top = findings(tmp_path)["input-bound"], report(tmp_path)["hot_lines"][0]
    assert finding["place"] == SPIN
    assert "that line of spin" in finding["advice"][0]
    assert top.items() >= {**SPIN, "bucket": "data", "process": process}.items()
    assert not [note for note in report(tmp_path)["notes"] if "not sampled" in note]


@pytest.mark.slow
def test_the_report_says_that_spawned_workers_were_not_sampled(tmp_path):
    fit(tmp_path, Task(), DataLoader(Spinning(), batch_size=None, num_workers=1, multiprocessing_context="forkserver"))
    assert [note for note in report(tmp_path)["notes"] if "workers were not sampled" in note]
    assert "line" not in findings(tmp_path)["input-bound"]["place"]


class SlowValidation(Task):
    def validation_step(self, batch, batch_idx):
        spin(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["slow-code", "slow-hook", "slow-evaluation"])
def test_a_slow_line_is_named_by_the_finding_of_its_bucket(tmp_path, rule):
    task = {"slow-code": Doing(lambda _: spin(0.03)), "slow-hook": Task(), "slow-evaluation": SlowValidation()}[rule]
    hooks = [LambdaCallback(on_train_batch_end=lambda *_: spin(0.03))] * (rule == "slow-hook")
    fit(tmp_path, task, loader(40), *hooks, validation=loader(12))

    first = report(tmp_path)["findings"][0]
    assert (first["id"], first["place"]) == (rule, SPIN)
    assert f"spin (test_sampler.py:{SPIN['line']})" in report(tmp_path)["verdict"]


@pytest.mark.slow
def test_a_line_that_grows_is_named_for_a_slowdown(tmp_path):
    task = Doing(lambda _: spin(0.0012 * task.global_step))
    fit(tmp_path, task, loader(80))
    assert findings(tmp_path)["slowdown"]["place"] == SPIN


@pytest.mark.slow
def test_a_plain_loop_is_sampled(tmp_path):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(model, optimizer, log_dir=tmp_path, log_every_n_steps=5) as run:
        for batch in DataLoader(Spinning(), batch_size=None):
            with run.step(batch):
                model(batch).sum().backward()
                optimizer.step()
    assert load_report(run).findings[0]["place"] == SPIN


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_collections_that_walk_a_large_heap_and_none_once_it_is_frozen(tmp_path, is_frozen):
    """The collection is called by another name, so that it counts as one that started by itself."""
    heap, sweep = [[] for _ in range(1_000_000)], gc.collect
    if is_frozen:
        gc.freeze()
    fit(tmp_path, Doing(lambda _: (sweep(), time.sleep(0.01))), loader(40))
    del heap

    if is_frozen:
        assert_quiet(tmp_path, "garbage-collection")
    else:
        assert findings(tmp_path)["garbage-collection"]["evidence"]["share"] > 0.3


@contextlib.contextmanager
def beside(work, times=sys.maxsize):
    """Repeats `work` on another thread."""
    done = threading.Event()

    def repeat():
        for _ in range(times):
            if done.is_set():
                return
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def sleep_in_turns():
    """Each turn gives up the GIL, as a call of torch does, though under no name of a wait."""
    for _ in range(10):
        signal.sigtimedwait([], 0.001)


@pytest.mark.slow
def test_a_thread_that_holds_the_gil_is_named_by_its_line(tmp_path):
    """benchmarks/sampling.py judges the share, which depends on what else the machine runs."""
    with beside(lambda: spin(0.1)):
        fit(tmp_path, Doing(lambda _: sleep_in_turns()), loader(80), log_every_n_steps=4, limit_val_batches=0)

    assert findings(tmp_path)["busy-thread"]["place"] == SPIN


WORDS = ["word"] * 100_000


def joins():
    return " ".join(WORDS)


@pytest.mark.slow
def test_a_thread_is_named_though_its_call_has_the_name_of_a_wait(tmp_path):
    with beside(joins):
        fit(tmp_path, Doing(lambda _: sleep_in_turns()), loader(80), log_every_n_steps=4, limit_val_batches=0)

    assert findings(tmp_path)["busy-thread"]["place"]["function"] == "joins"
    assert {line["on_other_thread"] for line in report(tmp_path)["hot_lines"] if line["function"] == "joins"} == {True}


@pytest.mark.slow
def test_a_wait_for_a_threads_result_goes_to_that_threads_line(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        fit(tmp_path, Doing(lambda _: pool.submit(spin, 0.05).result()), loader(80), limit_val_batches=0)

    assert findings(tmp_path)["busy-thread"]["place"] == SPIN


@pytest.mark.slow
def test_a_thread_that_works_without_the_gil_is_not_blamed_for_the_steps_own_sleep(tmp_path):
    data = bytes(20_000_000)
    with beside(lambda: hashlib.sha256(data)):
        fit(tmp_path, Doing(lambda _: sleep_in_turns()), loader(200), limit_val_batches=0)

    assert_quiet(tmp_path, "busy-thread")
    assert findings(tmp_path)["slow-code"]["place"]["function"] == "sleep_in_turns"


@pytest.mark.slow
def test_sampling_goes_on_once_a_busy_thread_has_ended(tmp_path, messages):
    with beside(lambda: spin(1.3), times=1):
        fit(tmp_path, Doing(lambda _: time.sleep(0.05)), loader(60), limit_val_batches=0)

    sampled_s = sum(stack["seconds"] for stack in read_run_file(tmp_path, STACKS))
    assert sampled_s == pytest.approx(report(tmp_path)["summary"]["duration_s"], rel=0.2)
    assert not messages.warnings


def on_the_card(folder, action, rows):
    """On the simulator at 1 TFLOP/s, each of a step's two matmuls takes a millisecond for 30 rows."""
    task = Doing(action, nn.Linear(4096, 4096, bias=False))
    fit(folder, task, Repeat(torch.zeros(rows, 4096, device="cuda"), 70), accelerator="cuda", limit_val_batches=0)


@pytest.mark.simulator
def test_a_line_is_blamed_only_for_time_that_the_gpu_waited(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGPU_TFLOPS", "1")
    on_the_card(tmp_path / "hidden", lambda _: spin(0.02), rows=750)
    on_the_card(tmp_path / "exposed", lambda _: spin(0.05), rows=300)

    assert_quiet(tmp_path / "hidden", "slow-code")
    hidden, exposed = report(tmp_path / "hidden"), report(tmp_path / "exposed")
    assert sum(line["seconds"] for line in hidden["hot_lines"]) < 0.1 * hidden["summary"]["duration_s"]
    finding = exposed["findings"][0]
    assert (finding["id"], finding["place"]) == ("slow-code", SPIN)
    assert finding["max_speedup"] == pytest.approx(exposed["summary"]["batch_ms"] / 20, rel=0.15)
    assert_quiet(tmp_path / "exposed", "host-bound")


@pytest.mark.simulator
def test_a_sync_is_named_by_its_line_if_the_gpu_then_idles(tmp_path, monkeypatch):
    def read_and_work(loss):
        loss.item()
        spin(0.02)

    monkeypatch.setenv("SIMGPU_TFLOPS", "1")
    on_the_card(tmp_path / "idles", read_and_work, rows=600)
    on_the_card(tmp_path / "harmless", lambda loss: loss.item(), rows=750)

    assert findings(tmp_path / "idles")["host-sync"]["place"]["line"] == read_and_work.__code__.co_firstlineno + 1
    assert_quiet(tmp_path / "harmless", "host-sync")


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        spin(0.04)
        return gradient


@pytest.mark.cuda
def test_python_on_autograds_own_thread_is_sampled(tmp_path):
    task = Task()
    task.loss = lambda batch: SlowBackward.apply(task.network(batch[0]).sum())
    fit(tmp_path, task, loader(50), accelerator="cuda")

    heaviest = max(read_run_file(tmp_path, STACKS), key=lambda stack: stack["seconds"])
    assert [frame["function"].rpartition(".")[2] for frame in heaviest["frames"]] == ["backward", "spin"]


def test_a_copy_keeps_no_frame_and_so_no_tensor_alive():
    copier = StackCopier([threading.get_ident()], int)

    def step():
        tensor = torch.ones(1)
        return weakref.ref(tensor), copier.at(0)

    tensor, snapshot = step()
    assert tensor() is None
    assert step.__code__ in [code for code, _, _ in snapshot.stacks[0]]


@pytest.mark.slow
def test_the_workers_of_validation_count_as_evaluation(tmp_path):
    fit(
        tmp_path,
        Task(),
        loader(),
        validation=DataLoader(Spinning(), None, num_workers=1, multiprocessing_context="fork"),
    )
    assert findings(tmp_path)["slow-evaluation"]["place"] == SPIN


def test_a_refusal_to_show_frames_leaves_the_collector_and_forking_as_they_were():
    thresholds = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        StackCopier([], lambda: 1 / 0).at(0)
    other = threading.Thread(target=thread_stacks, daemon=True)
    other.start()
    other.join(10)
    assert (gc.get_threshold(), other.is_alive()) == (thresholds, False)


@pytest.mark.slow
def test_the_process_is_left_as_it_was(tmp_path):
    """Earlier tests may have left an audit hook, under which a copy of the stacks is no single step."""
    in_new_process(check_process_state, tmp_path)


def check_process_state(tmp_path):
    def state():
        threads = [thread.name for thread in threading.enumerate() if thread.name == "gpustats-stacks"]
        handlers = [signal.getsignal(number) for number in (signal.SIGALRM, signal.SIGPROF)]
        return sys.getswitchinterval(), gc.get_threshold(), list(gc.callbacks), threads, handlers

    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.002)
    try:
        before, thresholds = state(), set()
        fit(tmp_path, Doing(lambda _: [thresholds.add(gc.get_threshold()) for _ in range(100_000)]), loader(20))
        assert state() == before
    finally:
        sys.setswitchinterval(usual)
    assert thresholds == {before[1]}
    assert read_run_file(tmp_path, STACKS)


def test_a_switch_interval_that_the_user_sets_in_mid_run_stays(tmp_path):
    usual = sys.getswitchinterval()
    try:
        fit(tmp_path, Doing(lambda _: (sys.setswitchinterval(0.125), time.sleep(0.01))), loader(20))
        assert sys.getswitchinterval() == pytest.approx(0.125)
    finally:
        sys.setswitchinterval(usual)


def test_a_short_switch_interval_that_the_user_saves_and_sets_again_still_stands_for_their_own():
    usual = sys.getswitchinterval()
    saved = StackCopier([], sys.getswitchinterval).at(0).also
    for interval in (0.5, saved):
        sys.setswitchinterval(interval + 1e-7)
        StackCopier([], int).at(0)
    assert saved < sys.getswitchinterval() == usual


@pytest.mark.parametrize("callback", [GPUStatsMonitor(sample_stacks=False), MFUMonitor()])
def test_nothing_is_sampled_unless_the_gpu_monitor_wants_it(tmp_path, callback):
    threads = set()
    task = Doing(lambda _: threads.update(thread.name for thread in threading.enumerate()))
    make_trainer(tmp_path, [callback]).fit(task, loader())
    assert "gpustats-stacks" not in threads
    assert not list(tmp_path.rglob(STACKS))


def test_a_resume_adds_to_the_samples(tmp_path):
    first = make_trainer(tmp_path, [GPUStatsMonitor()])
    first.fit(Doing(lambda _: spin(0.02)), loader(20))
    first.save_checkpoint("one.ckpt")
    before = read_run_file(tmp_path, STACKS)
    make_trainer(tmp_path, [GPUStatsMonitor()], max_epochs=2).fit(Task(), loader(20), ckpt_path="one.ckpt")

    def spun(stacks):
        return sum(stack["seconds"] for stack in stacks if SPIN["line"] in [frame["line"] for frame in stack["frames"]])

    assert spun(read_run_file(tmp_path, STACKS)) == spun(before) > 0


def test_memory_stays_flat_and_no_time_is_lost_however_many_stacks_there_are():
    sampler = stack_sampler.StackSampler(None, None, is_wanted=False)
    for line in range(20 * stack_sampler.MOST_STACKS):
        for number, seconds in ((line, 0.5), (None, 1.0)):
            sampler._add(
                schema.SampledStack(bucket="data", frames=(schema.StackFrame("a.py", number),), seconds=seconds)
            )
    sampler.close()

    stacks = sampler.stacks()
    assert len(stacks) <= stack_sampler.MOST_STACKS
    assert sum(stack.seconds for stack in stacks) == 30 * stack_sampler.MOST_STACKS
    assert max(stacks, key=lambda stack: stack.seconds).place.line is None


def test_ctrl_c_during_a_collection_is_not_lost():
    """A finalizer that is a built-in function raises the signal, so no Python code runs until the collection ends."""
    gc.collect()  # The finalizers of other garbage would lose it.
    others, gc.callbacks[:] = gc.callbacks[:], []  # Hypothesis has a callback that does lose it.
    collections = Collections()
    cycle = type("Cycle", (), {"__del__": staticmethod(_thread.interrupt_main)})()
    cycle.me = cycle
    del cycle
    try:
        with pytest.raises(KeyboardInterrupt):
            gc.collect()
    finally:
        gc.callbacks[:] = others
    assert collections.take()


# As in tests/test_frames.py, each round moves the start of the next collection on by one allocation.
COLLECTION_AT_EVERY_POINT = """
import gc, threading
from lightning_gpustats._torch.threads import StackCopier

for allocations in range(1, 120):
    done = threading.Event()
    threads = [threading.Thread(target=done.wait) for _ in range(8)]
    for thread in threads:
        thread.start()
    gc.collect(0)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(allocations)
    assert len(StackCopier([threads[0].ident], int).at(0).threads) == 9
    assert gc.get_threshold()[0] == allocations
    gc.set_threshold(700)
    done.set()
    for thread in threads:
        thread.join()
"""


@pytest.mark.slow
def test_a_collection_that_falls_due_in_a_sample_does_not_deadlock():
    subprocess.run([sys.executable, "-c", COLLECTION_AT_EVERY_POINT], cwd=ROOT, check=True, timeout=60)
