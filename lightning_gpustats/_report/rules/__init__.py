"""The rules, each a function from a `Run` to an `Outcome`.

To add one, write the function in the file of its subject, and give it a line in `RULES`, a section in docs/findings.md
and a case in tests/report/test_catalogue.py.
"""

from collections.abc import Callable
from typing import NamedTuple

from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules import (
    endings,
    hardware,
    host,
    loading,
    memory,
    ranks,
    settings,
    speed,
    traced,
    wall_clock,
)
from lightning_gpustats._report.rules.finding import Outcome


class Rule(NamedTuple):
    check: Callable[[Run], Outcome]
    #: The rule is skipped for a run that is known to have had no GPU.
    gpu_only: bool = False
    #: The rule can say why a run ended, so it matters even if the run failed before its first row.
    explains_ending: bool = False
    #: The rule can judge a profiler's trace that comes with no run.
    reads_trace: bool = False
    #: The fault distorts all the run's times, so it is shown before those that have a larger measured cost.
    comes_first: bool = False


#: By the id of the finding. Findings that are equally urgent are shown in this order.
RULES = {
    "failed": Rule(endings.failed, explains_ending=True),
    "killed": Rule(endings.killed, explains_ending=True),
    "stalled": Rule(endings.stalled, explains_ending=True),
    "out-of-memory": Rule(endings.out_of_memory, explains_ending=True),
    "hardware-errors": Rule(hardware.hardware_errors, explains_ending=True),
    "non-finite-loss": Rule(settings.non_finite_loss),
    "unused-gpu": Rule(settings.unused_gpu, comes_first=True),
    "debug-mode": Rule(settings.debug_mode, comes_first=True),
    "thread-contention": Rule(settings.thread_contention),
    "needless-gradients": Rule(settings.needless_gradients),
    "memory-leak": Rule(memory.memory_leak),
    "host-memory": Rule(memory.host_memory),
    "straggler": Rule(ranks.straggler),
    "uneven-ranks": Rule(ranks.uneven_ranks),
    "input-bound": Rule(loading.input_bound, reads_trace=True),
    "slow-checkpoints": Rule(wall_clock.slow_checkpoints),
    "slow-evaluation": Rule(wall_clock.slow_evaluation),
    "slow-generation": Rule(wall_clock.slow_generation),
    "slow-hook": Rule(wall_clock.slow_hook),
    "recompilation": Rule(wall_clock.recompilation),
    "lost-time": Rule(wall_clock.lost_time),
    "slow-code": Rule(host.slow_code),
    "garbage-collection": Rule(host.garbage_collection),
    "busy-thread": Rule(host.busy_thread),
    "host-sync": Rule(host.host_sync, gpu_only=True, reads_trace=True),
    "host-bound": Rule(host.host_bound, gpu_only=True, reads_trace=True),
    "slowdown": Rule(speed.slowdown),
    "exposed-communication": Rule(traced.exposed_communication, reads_trace=True),
    "pageable-copy": Rule(traced.pageable_copy, gpu_only=True, reads_trace=True),
    "slow-attention": Rule(traced.slow_attention, reads_trace=True),
    "unfused-kernels": Rule(traced.unfused_kernels, gpu_only=True, reads_trace=True),
    "padding": Rule(speed.padding),
    "slow-precision": Rule(speed.slow_precision, gpu_only=True),
    "thermal-throttling": Rule(hardware.thermal_throttling, gpu_only=True),
    "power-throttling": Rule(hardware.power_throttling, gpu_only=True),
    "fragmentation": Rule(memory.fragmentation, gpu_only=True),
    "low-mfu": Rule(speed.low_mfu),
    "memory-headroom": Rule(memory.memory_headroom, gpu_only=True),
}
