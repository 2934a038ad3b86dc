"""Every rule, by the id of its finding. Of findings that are otherwise equal, the earlier here comes first."""

from collections.abc import Callable

from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.endings import failed, killed, out_of_memory, stalled
from lightning_gpustats._report.rules.finding import Outcome
from lightning_gpustats._report.rules.gpu_idle import host_bound, host_sync
from lightning_gpustats._report.rules.hardware import hardware_errors, power_throttling, thermal_throttling
from lightning_gpustats._report.rules.memory import fragmentation, host_memory, memory_headroom, memory_leak
from lightning_gpustats._report.rules.speed import input_bound, low_mfu, padding, slow_precision, slowdown, straggler
from lightning_gpustats._report.rules.traced import (
    exposed_communication,
    pageable_copy,
    slow_attention,
    unfused_kernels,
)
from lightning_gpustats._report.rules.wall_clock import recompilation, slow_checkpoints, slow_evaluation, slow_hook

RULES: dict[str, Callable[[Run], Outcome]] = {
    "failed": failed,
    "killed": killed,
    "stalled": stalled,
    "out-of-memory": out_of_memory,
    "hardware-errors": hardware_errors,
    "memory-leak": memory_leak,
    "host-memory": host_memory,
    "straggler": straggler,
    "input-bound": input_bound,
    "slow-checkpoints": slow_checkpoints,
    "slow-evaluation": slow_evaluation,
    "slow-hook": slow_hook,
    "recompilation": recompilation,
    "host-sync": host_sync,
    "host-bound": host_bound,
    "slowdown": slowdown,
    "exposed-communication": exposed_communication,
    "pageable-copy": pageable_copy,
    "slow-attention": slow_attention,
    "unfused-kernels": unfused_kernels,
    "padding": padding,
    "slow-precision": slow_precision,
    "thermal-throttling": thermal_throttling,
    "power-throttling": power_throttling,
    "fragmentation": fragmentation,
    "low-mfu": low_mfu,
    "memory-headroom": memory_headroom,
}

#: The rules that can say why a run ended.
ENDING_RULES = ("failed", "killed", "stalled", "out-of-memory", "hardware-errors")
#: The rules that a profiler's trace is enough for.
TRACE_RULES = ("host-sync", "host-bound", "exposed-communication", "pageable-copy", "slow-attention", "unfused-kernels")
