"""Every metric key with its unit and meaning. In a key, `{i}` is a CUDA index and `{name}` a module's name."""

import re
import zlib
from typing import Literal, NamedTuple, get_args

#: The buckets of the time budget.
Bucket = Literal[
    "training",
    "data",
    "transfer",
    "evaluation",
    "checkpoints",
    "compilation",
    "hooks",
    "logging",
    "startup",
    "restarts",
    "monitoring",
    "other",
]
BUCKETS: tuple[Bucket, ...] = get_args(Bucket)


class Metric(NamedTuple):
    key: str
    unit: str
    meaning: str


BY_CALLBACK: dict[str, list[Metric]] = {}


class _Keys:
    """Defines one callback's keys. Each call registers a key, for the report and for the test of docs/metrics.md."""

    def __init__(self, callback: str) -> None:
        self._metrics = BY_CALLBACK[callback] = []

    def __call__(self, key: str, unit: str, meaning: str) -> str:
        self._metrics.append(Metric(key, unit, meaning))
        return key


_key = _Keys("GPUStatsMonitor")
GPU_UTILIZATION = _key("gpu{i}/utilization.gpu_pct", "%", "Share of time with any kernel running")
MEMORY_UTILIZATION = _key("gpu{i}/utilization.memory_pct", "%", "Share of time with memory being read or written")
MEMORY_USED = _key("gpu{i}/memory.used_mib", "MiB", "Memory in use by all processes")
MEMORY_FREE = _key("gpu{i}/memory.free_mib", "MiB", "Memory that no process holds")
GPU_TEMPERATURE = _key("gpu{i}/temperature.gpu_c", "°C", "Core temperature")
MEMORY_TEMPERATURE = _key("gpu{i}/temperature.memory_c", "°C", "Memory temperature")
FAN_SPEED = _key("gpu{i}/fan.speed_pct", "%", "Target fan speed; may exceed 100")
POWER_DRAW = _key("gpu{i}/power.draw_w", "W", "Power drawn by the board")
POWER_LIMIT = _key("gpu{i}/power.limit_w", "W", "The power cap in force")
ENERGY = _key("gpu{i}/energy_j", "J", "Energy used since this `fit`, `validate`, `test` or `predict` began")
SM_CLOCK = _key("gpu{i}/clocks.sm_mhz", "MHz", "Multiprocessor clock")
THERMAL_THROTTLE = _key("gpu{i}/throttle.thermal_pct", "%", "Share of the window with a thermal slowdown flagged")
POWER_THROTTLE = _key("gpu{i}/throttle.power_pct", "%", "The same for a power cap, brake or other hardware slowdown")
SM_ACTIVE = _key("gpu{i}/sm.active_pct", "%", "Share of multiprocessors that were busy (cards with GPM)")
TENSOR_ACTIVE = _key("gpu{i}/tensor.active_pct", "%", "Share of time that tensor cores were busy (cards with GPM)")
ECC_ERRORS = _key("gpu{i}/errors.ecc", "count", "Uncorrected memory errors since the run began (cards with ECC)")
XID_ERRORS = _key("gpu{i}/errors.xid", "count", "Xid errors that the driver has reported since the run began")
TORCH_ALLOCATED = _key("gpu{i}/torch.allocated_mib", "MiB", "Memory in this process's tensors as the window ends")
TORCH_RESERVED = _key("gpu{i}/torch.reserved_mib", "MiB", "Memory that torch's allocator holds as the window ends")
TORCH_PEAK = _key(
    "gpu{i}/torch.peak_allocated_mib", "MiB", "The allocator's high-water mark, while that is this run's own"
)
TORCH_RETRIES = _key(
    "gpu{i}/torch.alloc_retries", "count", "Times in this run that the allocator had to empty its cache"
)
INTRA_STEP = _key("batch_time/intra_step_ms", "ms", "Forward, backward and the optimizer, on the device's timeline")
INTER_STEP = _key("batch_time/inter_step_ms", "ms", "Loading, copying, hooks and logging that the device waited for")
FORWARD = _key("batch_time/forward_ms", "ms", "Forward and loss, per batch")
BACKWARD = _key("batch_time/backward_ms", "ms", "Backward with its gradient exchange, per batch")
OPTIMIZER = _key("batch_time/optimizer_ms", "ms", "Clipping and the update, per batch")
GOODPUT = _key("time/goodput", "fraction", "Share of the wall clock so far that went into training steps")
BUCKET_SECONDS = _key("time/{bucket}_s", "s", "Seconds so far in each bucket of the time budget")
BUCKET_KEYS = {bucket: BUCKET_SECONDS.format(bucket=bucket) for bucket in BUCKETS}
HOST_CPU = _key("host/cpu_pct", "%", "CPU time of the training process, without loader workers; 100 is one core")
HOST_RSS = _key("host/rss_mib", "MiB", "Resident memory of the training process")
HOST_TOTAL = _key("host/total_mib", "MiB", "Process and workers: shared pages once, no mapped files")
HOST_PRIVATE = _key("host/private_mib", "MiB", "The training process's own memory, without shared memory")
HOST_WORKERS = _key("host/workers_mib", "MiB", "What the loader workers add, without shared memory")
HOST_SHM = _key("host/shm_mib", "MiB", "What all processes keep in /dev/shm")
HOST_LIMIT = _key("host/limit_mib", "MiB", "The container's memory limit, or else the machine's memory")
HOST_AVAILABLE = _key("host/available_mib", "MiB", "What all processes leave of `host/limit_mib`")
SLOWEST_RANK = _key("ranks/slowest", "rank", "The global rank that the others wait for most")
SLOWEST_LAG = _key("ranks/slowest_lag_ms", "ms", "How far the slowest rank lags the others' median, per batch")
RANKS_REPORTING = _key("ranks/reporting", "count", "Ranks whose figures arrived in time for this step")
RANKS_MIN = _key("ranks/{metric}_min", "as the metric", "Minimum over ranks")
RANKS_MEAN = _key("ranks/{metric}_mean", "as the metric", "Mean over ranks")
RANKS_MAX = _key("ranks/{metric}_max", "as the metric", "Maximum over ranks")

_key = _Keys("MFUMonitor")
TRAIN_BATCH_RATE = _key("throughput/train_batches_per_s", "1/s", "Training batches of this process, waits included")
EVAL_BATCH_RATE = _key("throughput/eval_batches_per_s", "1/s", "Validation, test or prediction batches of this process")
BATCH_RATE = _key("throughput/batches_per_s", "1/s", "Batches of both kinds over the time of both")
SAMPLE_RATE = _key("throughput/samples_per_s", "1/s", "Training samples of the whole job")
TOKEN_RATE = _key("throughput/tokens_per_s", "1/s", "Training tokens of the whole job, padding included")
PADDING = _key("throughput/padding", "fraction", "The share of this process's tokens that are padding")
FLOPS_PER_BATCH = _key("flops/per_batch", "FLOP", "Model FLOPs of forward and backward on this device")
TFLOPS = _key("flops/tflops", "TFLOP/s", "Model FLOPs a second on this device")
PEAK_TFLOPS = _key("flops/peak_tflops", "TFLOP/s", "This device's dense peak for the dtypes in use")
MFU = _key("flops/mfu", "fraction", "Model FLOPs a second over the peak")
HFU = _key("flops/hfu", "fraction", "MFU with recomputed FLOPs added")
#: Inferred FLOPs that may be further off than this come with their error, in the log and in the report.
FLOPS_TOLERANCE = 0.02

_key = _Keys("MemoryTracerCallback")
MEMORY_PEAK = _key("memory/peak_mib", "MiB", "Most memory allocated in the traced step")
MODEL_DATA = _key("memory/model_data_mib", "MiB", "Most held by parameters, gradients and optimizer state together")
NON_MODEL_DATA = _key("memory/non_model_data_mib", "MiB", "Most held by everything else together")
PARAMETERS = _key("memory/parameters_mib", "MiB", "Most held by parameters")
GRADIENTS = _key("memory/gradients_mib", "MiB", "Most held by parameters' gradients")
OPTIMIZER_STATE = _key("memory/optimizer_mib", "MiB", "Most held by optimizer state")
BUFFERS = _key("memory/buffers_mib", "MiB", "Most held by modules' buffers")
ACTIVATIONS = _key("memory/activations_mib", "MiB", "Most held by what forward leaves for backward")
KEPT = _key("memory/kept_mib", "MiB", "On CUDA, most held by whatever else stays allocated between steps")
TEMPORARY = _key("memory/temporary_mib", "MiB", "Most held by anything else")
MODULE_MEMORY = _key("memory_by_module/{name}_mib", "MiB", "Parameters plus activations of one of the heaviest modules")

_key = _Keys("TimeTracerCallback")
STEP_TIME = _key("step_time/{kind}_ms", "ms", "A traced batch's time in each kind of work, and idle")
STEP_SYNCS = _key("step_time/syncs", "count", "A traced batch's waits for the GPU")

_key = _Keys("EmbeddingStatsMonitor")
EMBEDDING_ROWS = _key("embedding/{name}/rows", "count", "Rows in the table")
EMBEDDING_ACTIVE_ROWS = _key("embedding/{name}/active_rows", "count", "Rows looked up so far")
EMBEDDING_WEIGHT = _key("embedding/{name}/weight_mib", "MiB", "Memory of the weight")
EMBEDDING_ALL_SLOTS = _key("embedding/{name}/all_slots_mib", "MiB", "Memory of the weight and its optimizer state")

#: Backward until this rank has all its own gradients, without the wait for the others. It is logged only in `ranks/`.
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
#: What sentences call the stages other than training.
STAGE_NAMES = {"sanity": "sanity check", "val": "validation", "test": "test", "predict": "prediction"}

# MLflow refuses keys over 250 characters, and its file store makes each part of a key a file name.
_LONGEST_NAME = 160


def short_name(key: str) -> str:
    """A key without its group: `utilization.gpu_pct` for `gpu0/utilization.gpu_pct`."""
    return key.rpartition("/")[2]


def name_for_key(name: str) -> str:
    """A user's name in a form that every logger accepts. A checksum keeps altered names apart."""
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[-_LONGEST_NAME:].strip(".")
    if safe and safe == name:
        return name
    return f"{safe}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
