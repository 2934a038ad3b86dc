"""The metric keys that the report reads, or that several parts share. docs/metrics.md gives units and meanings.

Any other key is declared beside the code that computes it. In a key's template, `{i}` is a CUDA index and `{name}`
is a module's name.
"""

import re
import zlib
from functools import partial
from typing import Literal, get_args

#: The buckets of the time budget.
Bucket = Literal[
    "training",
    "generation",
    "data",
    "transfer",
    "ranks",
    "evaluation",
    "checkpoints",
    "compilation",
    "hooks",
    "logging",
    "startup",
    "restarts",
    "stalled",
    "monitoring",
    "other",
]
BUCKETS: tuple[Bucket, ...] = get_args(Bucket)
#: Few runs fill these, so the files and the loggers leave them out while they are empty.
RARE_BUCKETS: tuple[Bucket, ...] = ("generation", "ranks", "stalled")


Callback = Literal[
    "GPUStatsMonitor", "MFUMonitor", "MemoryTracerCallback", "TimeTracerCallback", "EmbeddingStatsMonitor"
]

#: Each key's template, with the callback that logs it. A callback's keys are all here once its class is imported.
DECLARED: dict[str, Callback] = {}


def declare(callback: Callback, template: str) -> str:
    """Add a key to those that `callback` can log, and return it. Call this at the top level of a module."""
    DECLARED[template] = callback
    return template


_key = partial(declare, "GPUStatsMonitor")
GPU_UTILIZATION = _key("gpu{i}/utilization.gpu_pct")
MEMORY_UTILIZATION = _key("gpu{i}/utilization.memory_pct")
MEMORY_USED = _key("gpu{i}/memory.used_mib")
MEMORY_FREE = _key("gpu{i}/memory.free_mib")
GPU_TEMPERATURE = _key("gpu{i}/temperature.gpu_c")
MEMORY_TEMPERATURE = _key("gpu{i}/temperature.memory_c")
FAN_SPEED = _key("gpu{i}/fan.speed_pct")
POWER_DRAW = _key("gpu{i}/power.draw_w")
POWER_LIMIT = _key("gpu{i}/power.limit_w")
ENERGY = _key("gpu{i}/energy_j")
SM_CLOCK = _key("gpu{i}/clocks.sm_mhz")
THERMAL_THROTTLE = _key("gpu{i}/throttle.thermal_pct")
POWER_THROTTLE = _key("gpu{i}/throttle.power_pct")
ECC_ERRORS = _key("gpu{i}/errors.ecc")
XID_ERRORS = _key("gpu{i}/errors.xid")
TORCH_ALLOCATED = _key("gpu{i}/torch.allocated_mib")
TORCH_RESERVED = _key("gpu{i}/torch.reserved_mib")
TORCH_PEAK = _key("gpu{i}/torch.peak_allocated_mib")
TORCH_RETRIES = _key("gpu{i}/torch.alloc_retries")
INTRA_STEP = _key("batch_time/intra_step_ms")
INTER_STEP = _key("batch_time/inter_step_ms")
FORWARD = _key("batch_time/forward_ms")
BACKWARD = _key("batch_time/backward_ms")
OPTIMIZER = _key("batch_time/optimizer_ms")
GOODPUT = _key("time/goodput")
BUCKET_SECONDS = _key("time/{bucket}_s")
BUCKET_KEYS = {bucket: BUCKET_SECONDS.format(bucket=bucket) for bucket in BUCKETS}
HOST_CPU = _key("host/cpu_pct")
HOST_RSS = _key("host/rss_mib")
HOST_TOTAL = _key("host/total_mib")
HOST_PRIVATE = _key("host/private_mib")
HOST_WORKERS = _key("host/workers_mib")
HOST_SHM = _key("host/shm_mib")
HOST_LIMIT = _key("host/limit_mib")
HOST_AVAILABLE = _key("host/available_mib")
SLOWEST_RANK = _key("ranks/slowest")
SLOWEST_LAG = _key("ranks/slowest_lag_ms")
IMBALANCE = _key("ranks/imbalance_ms")
#: The part of the imbalance that each cause explains.
IMBALANCE_BY = {cause: _key(f"ranks/imbalance_{cause}_ms") for cause in ("collections", "loading", "sizes")}
RANKS_MIN = _key("ranks/{metric}_min")
RANKS_MEAN = _key("ranks/{metric}_mean")
RANKS_MAX = _key("ranks/{metric}_max")

_key = partial(declare, "MFUMonitor")
TRAIN_BATCH_RATE = _key("throughput/train_batches_per_s")
EVAL_BATCH_RATE = _key("throughput/eval_batches_per_s")
BATCH_RATE = _key("throughput/batches_per_s")
SAMPLE_RATE = _key("throughput/samples_per_s")
TOKEN_RATE = _key("throughput/tokens_per_s")
PADDING = _key("throughput/padding")
FLOPS_PER_BATCH = _key("flops/per_batch")
TFLOPS = _key("flops/tflops")
PEAK_TFLOPS = _key("flops/peak_tflops")
MFU = _key("flops/mfu")
HFU = _key("flops/hfu")
#: If inferred FLOPs may be off by more than this fraction, the log and the report state the error.
FLOPS_TOLERANCE = 0.02

_key = partial(declare, "MemoryTracerCallback")
MEMORY_PEAK = _key("memory/peak_mib")
PARAMETERS = _key("memory/parameters_mib")
GRADIENTS = _key("memory/gradients_mib")
OPTIMIZER_STATE = _key("memory/optimizer_mib")
BUFFERS = _key("memory/buffers_mib")
ACTIVATIONS = _key("memory/activations_mib")
KEPT = _key("memory/kept_mib")
TEMPORARY = _key("memory/temporary_mib")
MODULE_MEMORY = _key("memory_by_module/{name}_mib")

_key = partial(declare, "TimeTracerCallback")
STEP_TIME = _key("step_time/{kind}_ms")

_key = partial(declare, "EmbeddingStatsMonitor")
EMBEDDING_ROWS = _key("embedding/{name}/rows")
EMBEDDING_ACTIVE_ROWS = _key("embedding/{name}/active_rows")
EMBEDDING_WEIGHT = _key("embedding/{name}/weight_mib")
EMBEDDING_ALL_SLOTS = _key("embedding/{name}/all_slots_mib")

#: The keys above, which are all that the report knows. It never imports the callbacks that declare the others.
SHARED = DECLARED.copy()

#: Backward's time until this rank has its own gradients, without the wait for other ranks. Logged only in `ranks/`.
OWN_BACKWARD = "batch_time/own_backward_ms"

#: What `all_ranks` compares. `{metric}` in a `ranks/` key is the part of one of these after its slash.
ACROSS_RANKS = (
    GPU_UTILIZATION,
    MEMORY_USED,
    TORCH_PEAK,
    GPU_TEMPERATURE,
    POWER_DRAW,
    INTRA_STEP,
    INTER_STEP,
    FORWARD,
    BACKWARD,
    OPTIMIZER,
    OWN_BACKWARD,
)

#: The keys of Lightning 1.6's GPUStatsMonitor. Its "MB" were nvidia-smi's MiB.
LEGACY_KEYS = {
    GPU_UTILIZATION: "device_id: {i}/utilization.gpu (%)",
    MEMORY_USED: "device_id: {i}/memory.used (MB)",
    MEMORY_FREE: "device_id: {i}/memory.free (MB)",
    MEMORY_UTILIZATION: "device_id: {i}/utilization.memory (%)",
    FAN_SPEED: "device_id: {i}/fan.speed (%)",
    GPU_TEMPERATURE: "device_id: {i}/temperature.gpu (°C)",
    MEMORY_TEMPERATURE: "device_id: {i}/temperature.memory (°C)",
    INTRA_STEP: "batch_time/intra_step (ms)",
    INTER_STEP: "batch_time/inter_step (ms)",
}

STAGE_PREFIXES = {"train": "", "val": "val/", "test": "test/", "predict": "predict/"}
#: The names that messages use for the stages other than training.
STAGE_NAMES = {"sanity": "sanity check", "val": "validation", "test": "test", "predict": "prediction"}

# MLflow refuses keys over 250 characters, and its file store makes each part of a key a file name.
_LONGEST_NAME = 160


def short_name(key: str) -> str:
    """A key without its group: `utilization.gpu_pct` for `gpu0/utilization.gpu_pct`."""
    return key.rpartition("/")[2]


def across_ranks(key: str) -> tuple[str, str, str]:
    """The keys of the lowest, the mean and the highest value that the ranks have for `key`."""
    metric = short_name(key)
    return RANKS_MIN.format(metric=metric), RANKS_MEAN.format(metric=metric), RANKS_MAX.format(metric=metric)


def name_for_key(name: str) -> str:
    """A user's name in a form that every logger accepts. A checksum keeps altered names apart."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-_LONGEST_NAME:].strip(".")
    if safe and safe == name:
        return name
    return f"{safe}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
