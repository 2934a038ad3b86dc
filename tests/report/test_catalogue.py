"""Every rule has a run that it must report, and a near miss that it must not.

Each case is a function that stores a run, with an argument for the fault and one for the near miss. Where a rule has a
threshold, the two lie on either side of it.
"""

import time

import pytest
from msgspec import structs

from lightning_gpustats._format import schema
from lightning_gpustats._report.rules import RULES
from tests.report.records import allocated, budget, memory_trace, profile, rows, stack, store
from tests.report.support import assert_quiet, findings

CASES = {}


def case(rule, *, fault, near_miss):
    def register(write):
        CASES[rule] = write, fault, near_miss
        return write

    return register


@case("failed", fault="failed", near_miss="interrupted")
def failed(folder, status):
    return store(folder, rows(), status=status)


@case("killed", fault=130, near_miss=60)
def killed(folder, silent_s):
    return store(folder, rows(), schema.Heartbeat(time=time.time() - silent_s), status="running")


@case("stalled", fault=None, near_miss=1e9 + 5)
def stalled(folder, resumed):
    stall = schema.Stall(stage="train", step=40, phase="forward", since=1e9 + 4, resumed=resumed)
    return store(folder, rows(), stall, status="interrupted")


@case("out-of-memory", fault=[schema.OomReport(step=99)], near_miss=[])
def out_of_memory(folder, reports):
    return store(folder, rows(), *reports, status="failed", callbacks=["MemoryTracerCallback"])


@case("hardware-errors", fault=79, near_miss=63)
def hardware_errors(folder, xid):
    return store(folder, rows(), schema.CardErrorRow(step=40, card=0, kind="xid", xid=xid))


@case("non-finite-loss", fault=schema.LossCheck(40, 39), near_miss=schema.LossCheck())
def non_finite_loss(folder, check):
    return store(folder, rows(), loss_check=check)


@case("unused-gpu", fault=["NVIDIA H100"], near_miss=[])
def unused_gpu(folder, names):
    return store(folder, rows(), accelerator="cpu", devices=[], unused_gpus=schema.UnusedGpus(names))


@case("debug-mode", fault=["CUDA_LAUNCH_BLOCKING=1"], near_miss=[])
def debug_mode(folder, modes):
    return store(folder, rows(), debug_modes=modes)


@case("thread-contention", fault=2.1, near_miss=1.9)
def thread_contention(folder, waiting_s):
    use = schema.CoreUse(torch_threads=8, wall_s=10, waiting_s=waiting_s, other_threads_cpu_s=15)
    return store(folder, rows({"gpu0/utilization.gpu_pct": 50}), cpu_cores=2, core_use=use)


@case("needless-gradients", fault=6, near_miss=4)
def needless_gradients(folder, mib):
    return store(folder, rows(), gradients=schema.Gradients(100 << 20, mib << 20, {"teacher": mib << 20}))


@case("slow-checkpoints", fault=11, near_miss=9)
def slow_checkpoints(folder, seconds):
    return store(folder, rows(), time_budget=budget(training=100 - seconds, checkpoints=seconds))


@case("slow-evaluation", fault=26, near_miss=24)
def slow_evaluation(folder, seconds):
    return store(folder, rows(), time_budget=budget(training=100 - seconds, evaluation=seconds))


@case("slow-generation", fault=51, near_miss=49)
def slow_generation(folder, seconds):
    return store(folder, rows(), time_budget=budget(training=100 - seconds, generation=seconds))


@case("slow-hook", fault=11, near_miss=9)
def slow_hook(folder, seconds):
    return store(folder, rows(), time_budget=budget(training=100 - seconds, hooks=seconds - 4, logging=4))


@case("recompilation", fault=5, near_miss=4)
def recompilation(folder, count):
    seconds = structs.replace(budget(training=90, compilation=10), recompilation_s=6)
    return store(folder, rows(), time_budget=seconds, recompilations=[schema.Recompilation("forward", count)])


@case("lost-time", fault=61, near_miss=59)
def lost_time(folder, seconds):
    return store(folder, rows(), time_budget=budget(training=10, startup=seconds))


@case("input-bound", fault=16, near_miss=14)
def input_bound(folder, wait_ms):
    return store(folder, rows({"batch_time/inter_step_ms": wait_ms, "batch_time/intra_step_ms": 100 - wait_ms}))


@case("host-bound", fault=73, near_miss=75)
def host_bound(folder, busy_pct):
    return store(folder, rows({"gpu0/utilization.gpu_pct": busy_pct}))


@case("slow-code", fault=1.1, near_miss=0.9)
def slow_code(folder, seconds, doing="python"):
    stacks = [stack(seconds, 12, doing=doing), stack(10 - seconds, doing="model")]
    return store(folder, rows({"gpu0/utilization.gpu_pct": 80}), stacks=stacks, time_budget=budget(training=10))


@case("garbage-collection", fault=0.55, near_miss=0.45)
def garbage_collection(folder, seconds):
    return slow_code(folder, seconds, "collection")


@case("busy-thread", fault=1.1, near_miss=0.9)
def busy_thread(folder, seconds):
    return slow_code(folder, seconds, "thread")


@case("slowdown", fault=27, near_miss=23)
def slowdown(folder, extra_ms):
    return store(folder, rows(lambda number: {"batch_time/intra_step_ms": 99 + extra_ms * (number > 10)}, count=21))


@case("straggler", fault=11, near_miss=9)
def straggler(folder, lag_ms):
    lagging = {"ranks/slowest": 1, "ranks/slowest_lag_ms": lag_ms, "ranks/own_backward_ms_max": 50}
    return store(folder, rows(lagging), world_size=2)


@case("uneven-ranks", fault=11, near_miss=9)
def uneven_ranks(folder, ms):
    level = {"ranks/slowest": 1, "ranks/slowest_lag_ms": 1, "ranks/own_backward_ms_max": 50}
    return store(folder, rows({**level, "ranks/imbalance_ms": ms}), world_size=2)


@case("padding", fault=0.26, near_miss=0.24)
def padding(folder, share):
    return store(folder, rows({"throughput/padding": share}))


@case("slow-precision", fault=0.26, near_miss=0.24)
def slow_precision(folder, share):
    flops = schema.Flops(share_by_dtype={"fp32": share, "bf16": 1 - share}, rated_tflops={"fp32": 67, "bf16": 989})
    return store(folder, rows(), flops=flops)


@case("thermal-throttling", fault=0.84, near_miss=0.86)
def thermal_throttling(folder, share):
    return store(folder, rows({"gpu0/throttle.thermal_pct": 100, "gpu0/clocks.sm_mhz": share * 1980}))


@case("power-throttling", fault=0.69, near_miss=0.71)
def power_throttling(folder, share):
    return store(folder, rows({"gpu0/throttle.power_pct": 100, "gpu0/clocks.sm_mhz": share * 1980}))


@case("low-mfu", fault=0.49, near_miss=0.51)
def low_mfu(folder, mfu):
    return store(folder, rows({"flops/mfu": mfu}))


@case("host-sync", fault={"syncs": 1}, near_miss={})
def host_sync(folder, causes):
    return store(folder, rows(), profile(**causes))


@case("pageable-copy", fault=6, near_miss=4)
def pageable_copy(folder, ms):
    return store(folder, rows(), profile(pageable_copies=ms))


@case("exposed-communication", fault=12, near_miss=9)
def exposed_communication(folder, ms):
    return store(folder, rows(), profile(communication=ms), world_size=2)


@case("unfused-kernels", fault=16, near_miss=14)
def unfused_kernels(folder, ms):
    return store(folder, rows(), profile(unfused_kernels=ms))


@case("slow-attention", fault=6, near_miss=4)
def slow_attention(folder, ms):
    return store(folder, rows(), profile(unfused_attention=ms))


@case("memory-leak", fault=17, near_miss=15)
def memory_leak(folder, growth_mib):
    """The rule leaves out the first row, and compares the first and the last fifth of the other five."""
    return store(folder, rows(lambda number: allocated(100 + growth_mib * number / 4), count=6))


@case("host-memory", fault=130, near_miss=126)
def host_memory(folder, growth_mib):
    return store(folder, rows(lambda number: {"host/private_mib": 2000 + growth_mib * number / 4}, count=6))


@case("fragmentation", fault=3, near_miss=2)
def fragmentation(folder, retries):
    return store(folder, rows(lambda number: {"gpu0/torch.alloc_retries": min(number, retries)}))


@case("memory-headroom", fault=32_000, near_miss=35_000)
def memory_headroom(folder, activation_mib):
    """The activations are one tensor. 1.5 times that, and half of it again to spare, must fit in 75,600 MiB."""
    return store(folder, rows(), memory_trace(activation_mib))


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_reports_its_fault_and_not_its_near_miss(rule):
    write, fault, near_miss = CASES[rule]

    finding = findings(write("fault", fault))[rule]
    assert all([finding["title"], finding["explanation"], finding["evidence"], finding["advice"]])
    assert_quiet(write("near-miss", near_miss), rule)


@pytest.mark.parametrize(
    ("rule", "setting"), [("fragmentation", "PYTORCH_CUDA_ALLOC_CONF"), ("memory-headroom", "batch_size")]
)
def test_a_finding_about_a_setting_names_it(rule, setting):
    write, fault, _ = CASES[rule]

    assert findings(write("fault", fault))[rule]["place"] == {"setting": setting}


def test_the_run_that_the_cases_start_from_has_no_finding():
    assert findings(store("run", rows(), time_budget=budget(training=10))) == {}


@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if rule.gpu_only])
def test_a_rule_about_cards_is_skipped_on_a_cpu(rule):
    assert_quiet(store("run", [], accelerator="cpu", devices=[]), rule)
