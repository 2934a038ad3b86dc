"""The records of every run file, for writers and the reader alike. `codec` turns them into JSON and back.

A field's name ends in its unit, and a `time` is a Unix time. A field's default is what a reader gets where the file
lacks it or it is damaged, so a field has no default only if the record is useless without it. Constraints are checked
on reading, never on writing. docs/run-files.md lists the files, and sends its readers here for their fields.

None is written as null, except in a class with `omit_defaults`, where it leaves the field out. In those classes,
`_always` marks the fields that are written whatever their value.
"""

import copy
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args

from msgspec import Meta, Struct, field, structs

from lightning_gpustats._format import keys
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.options import Launcher
from lightning_gpustats._format.units import MIB

#: No measurement comes near this, and products of a few values below it stay finite.
LARGEST = 1e30

#: A measurement: neither negative, NaN nor infinite.
Amount = Annotated[float, Meta(ge=0, lt=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

#: A call of a Trainer. Any other loop is one `fit`.
Function = Literal["fit", "validate", "test", "predict"]
LoopKind = Literal["trainer", "fabric", "plain", "transformers"]
#: The loops that a library runs. We see their loaders, hooks and calls, which a user's own loop does not show.
TRAINERS: tuple[LoopKind, ...] = ("trainer", "transformers")
Stage = Literal["train", "sanity", "val", "test", "predict"]
#: "unknown" means that our monitoring stopped before the run did.
Status = Literal["running", "finished", "failed", "interrupted", "pruned", "killed", "unknown"]
#: Memory that fits several kinds counts as the earliest in this list. "kept" is whatever else stays allocated from one
#: step to the next, such as a leak, and only a real run shows it.
MemoryKind = Literal["parameters", "buffers", "gradients", "optimizer", "activations", "temporary", "kept"]
TRACED_KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)
MEMORY_KINDS: tuple[str, ...] = TRACED_KINDS[:-1]
#: A kind of memory, or one of the two sums of kinds.
MemoryGroup = Literal[MemoryKind, "model_data", "non_model_data"]
#: Where work of two kinds overlaps, the time goes to the kind that is earlier in this list. "products" are matmuls.
TimeKind = Literal["products", "attention", "other_kernels", "communication", "copies", "idle"]
TIME_KINDS: tuple[TimeKind, ...] = get_args(TimeKind)
OomCause = Literal["size", "growth", "fragmentation", "cache", "other-process"]
#: A "closure" is a variable that a function, such as a hook, has captured.
HolderKind = Literal["attribute", "metric", "variable", "closure"]
CardErrorKind = Literal["ecc", "xid", "lost"]
DebugMode = Literal["Trainer(detect_anomaly=True)", "torch.autograd.set_detect_anomaly(True)", "CUDA_LAUNCH_BLOCKING=1"]

Plain = bool | int | float | str | None
Hyperparameter = Plain | list[Plain]

_T = TypeVar("_T")


def _always(default: _T, name: str | None = None) -> _T:
    """A field that is written even at its default, since `omit_defaults` never compares with a factory's result."""
    return field(default_factory=lambda: copy.copy(default), name=name)


# metrics.jsonl


class Row(Struct, omit_defaults=True, kw_only=True):
    """One logged window. A late row, such as that of `ranks/*`, has no counts."""

    run: str = _always("")
    #: When the host closed the window.
    time: Amount | None = None
    stage: Stage
    #: The loggers' step, which can repeat after a resume. A validation inside `fit` has the training step at which it
    #: ran. Releases up to 0.2.0 stored several rows for it, with steps that count validation batches.
    step: Count
    epoch: Count | None = None
    batches: Count | None = None
    #: The batches that warm-up, compiling, counting or tracing did not slow.
    steady_batches: Count | None = None
    #: This process's totals in the window.
    samples: Amount | None = None
    tokens: Amount | None = None
    metrics: dict[str, float]


def function_of(stage: str) -> str:
    """The Trainer's function that a stage is part of. "val" gives "fit", even if it came from `trainer.validate`."""
    return "fit" if stage in ("train", "val") else stage


class CardEnergy(Struct):
    """One card's energy over all calls, from a logged figure that starts again at zero with each call."""

    #: The energy of all calls before the latest, and of only those earlier calls that trained.
    earlier_j: Amount = 0.0
    earlier_training_j: Amount = 0.0
    #: The latest call: its last reading, its function, and whether it has trained.
    call_j: Amount = 0.0
    function: str = ""
    has_trained: bool = False

    @property
    def total_j(self) -> float:
        return self.earlier_j + self.call_j

    @property
    def training_j(self) -> float:
        return self.earlier_training_j + (self.call_j if self.has_trained else 0.0)

    def add(self, joules: float, stage: str, loop: LoopKind) -> None:
        """Add a reading. A new call has begun if it is lower than the last, or if its stage is another function's."""
        function = function_of(stage) if loop in TRAINERS else "fit"  # In other loops, one counter spans all stages.
        if joules < self.call_j or function != self.function:
            self.earlier_j, self.earlier_training_j, self.has_trained = self.total_j, self.training_j, False
        self.call_j, self.function = joules, function
        self.has_trained |= stage == "train"


class StageTotals(Struct):
    last_step: Count = 0
    #: The highest value of each `gpu{i}/torch.peak_allocated_mib`.
    peaks_mib: dict[str, Amount] = {}


_ENERGY, _PEAK = (f"/{keys.short_name(key)}" for key in (keys.ENERGY, keys.TORCH_PEAK))


@functools.lru_cache(maxsize=64)
def _running_keys(logged_keys: tuple[str, ...]) -> list[str]:
    """The energy and peak keys among `logged_keys`. It is cached, since most rows of a run have the same keys."""
    return [key for key in logged_keys if key.endswith((_ENERGY, _PEAK))]


class Totals(Struct):
    """The figures that need every row, so that the report can read only a sample of a long run's rows.

    What the writer does, on rank zero:

    - A new run starts with `Totals()` in `RunFile.totals`. A later call or a resume that goes on in the same files
      keeps the totals that it finds there. If it finds None, because an older release began the files, they stay None.
    - Each flush passes its rows to `add` in order, then appends them to metrics.jsonl, and then writes run.json.

    A kill can fall between those two writes, so the reader and a resume call `catch_up`. Where there are no
    totals, `codec.migrate` passes all the rows to `add`.
    """

    #: What rank zero trained on. None once a training window has had no count.
    samples: Amount | None = 0.0
    tokens: Amount | None = 0.0
    stages: dict[str, StageTotals] = {}
    #: Each card's energy, by its metric key, `gpu{i}/energy_j`.
    energy: dict[str, CardEnergy] = {}
    #: The `time` of the last window that was added.
    until: Amount = 0.0

    def add(self, row: Row, loop: LoopKind) -> None:
        self.add_readings(row.stage, row.metrics, loop)
        if not row.batches:
            return
        self.until, self.stages[row.stage].last_step = row.time or self.until, row.step
        if row.stage == "train":
            self.samples = None if self.samples is None or row.samples is None else self.samples + row.samples
            self.tokens = None if self.tokens is None or row.tokens is None else self.tokens + row.tokens

    def catch_up(self, newest_first: Iterable[Row], loop: LoopKind) -> None:
        """Add the rows that were written after these totals. Older rows may have later times, if a clock was reset."""
        windows = (row for row in newest_first if row.batches)
        for row in reversed(list(itertools.takewhile(lambda row: (row.time or 0.0) > self.until, windows))):
            self.add(row, loop)

    def add_readings(self, stage: str, metrics: Mapping[str, float], loop: LoopKind) -> None:
        """Add only the energy and the allocator's peak. Unlike the rest of `add`, this works with a CSV file's row."""
        peaks = self.stages.setdefault(stage, StageTotals()).peaks_mib
        for logged_key in _running_keys(tuple(metrics)):
            key, value = logged_key.removeprefix(f"{stage}/"), metrics[logged_key]
            if not 0 <= value < LARGEST:
                continue
            if key.endswith(_ENERGY):
                self.energy.setdefault(key, CardEnergy()).add(value, stage, loop)
            else:
                peaks[key] = max(value, peaks.get(key, 0.0))


# run.json


class Versions(Struct, frozen=True, omit_defaults=True):
    lightning_gpustats: str = _always("")
    #: Each of these two is given only if it ran the loop.
    lightning: str | None = None
    transformers: str | None = None
    torch: str = _always("")
    cuda: str | None = _always(None)
    python: str = _always("")


class LoggerIdentity(Struct):
    class_name: str = field(default="", name="class")
    #: The logger's name and id for this run.
    name: str | None = None
    id: str | None = None


class Device(Struct, omit_defaults=True):
    type: str = _always("")
    index: Count | None = _always(None)
    name: str = _always("")
    #: Only CUDA devices have the fields below.
    uuid: str | None = None
    memory_mib: Amount | None = None
    #: The major and the minor number.
    compute_capability: tuple[Count, Count] | None = None
    multiprocessors: Count | None = None


class Tf32(Struct, frozen=True):
    """Whether float32 work could use TF32 at the start of the run."""

    matmul: bool | None = None
    convolution: bool | None = None
    rnn: bool | None = None


class Loader(Struct, omit_defaults=True):
    batch_size: Count | None = None
    num_workers: Count | None = None
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    #: On this rank.
    samples: Count | None = None
    #: Only an iterable data set has this: how many workers it can be split among, or zero if that is not known.
    shards: Count | None = None


class Host(Struct, frozen=True, omit_defaults=True):
    shm_limit_mib: Amount | None = None
    #: The cores' worth of time that the job's cgroups allow it.
    cpu_quota: Amount | None = None


class CoreUse(Struct, frozen=True):
    """Rank zero's use of the cores in the latest `fit`, after its first batch."""

    torch_threads: Count = 0
    #: The most child processes that were seen at one time.
    workers: Count = 0
    wall_s: Amount = 0.0
    #: How long the training thread was ready to run, but had no core.
    waiting_s: Amount = 0.0
    other_threads_cpu_s: Amount = 0.0
    workers_cpu_s: Amount = 0.0


class UnusedGpus(Struct, frozen=True):
    """The cards that the driver showed to a run on the CPU. There are none if CUDA_VISIBLE_DEVICES hid them all."""

    names: list[str] = []
    #: The major version of the newest CUDA that the driver supports.
    newest_cuda: Count | None = None


class Gradients(Struct, frozen=True):
    """The gradients of one recent batch, and those among them whose parameters nothing trains."""

    total_bytes: Count = 0
    needless_bytes: Count = 0
    #: The needless bytes of the few modules that have most, largest first.
    modules: dict[str, Count] = {}
    #: Those of them that are in a plain list or dict, which hides their parameters from `parameters()`.
    unregistered: list[str] = []


class LossCheck(Struct, frozen=True):
    """Where rank zero's loss became NaN or infinite and stayed so. Both are None if it did not."""

    first_bad_step: Count | None = None
    last_finite_step: Count | None = None

    @property
    def onset(self) -> str:
        """When it began, in words. On a GPU not every step is checked."""
        bad, earliest = self.first_bad_step or 0, 0 if self.last_finite_step is None else self.last_finite_step + 1
        return f"step {bad:,}" if earliest >= bad or not earliest else f"a step between {earliest:,} and {bad:,}"


class SampleElements(Struct, frozen=True):
    """The elements in one sample of a training batch."""

    fewest: Amount = 0
    most: Amount = 0


class NvmlCard(Struct, omit_defaults=True):
    #: None until the sampler has opened the card.
    mig: bool | None = None
    nvml_index: Count | None = _always(None)
    max_sm_clock_mhz: Amount | None = _always(None)
    max_power_limit_w: Amount | None = None
    #: Why NVML could not supply a key.
    missing: dict[str, str] = _always({})


class Nvml(Struct, frozen=True):
    driver: str | None = None
    #: By CUDA index.
    cards: dict[str, NvmlCard] = {}


class HookTime(Struct):
    #: Such as "MyCallback.on_train_batch_end".
    name: str = ""
    seconds: Amount = 0.0


class TimeBudget(Struct):
    """Where the wall clock of `fit` went."""

    total_s: Amount = 0.0
    #: A budget that lacks any but a rare bucket is damaged, since it does not add up to the clock.
    seconds: dict[Bucket, Amount] = {}
    #: The slowest first.
    hooks: list[HookTime] = []
    #: The part of `compilation` that went into compiling functions again.
    recompilation_s: Amount = 0.0
    #: The part of `data` that came before the first batch of each epoch but the first.
    epoch_starts_s: Amount = 0.0
    #: One process's training batches, and the optimizer steps. Neither counts work repeated after a resume.
    batches: Count | None = None
    steps: Count | None = None
    #: The time up to which the budget accounts for the run.
    until: Amount | None = None

    @property
    def every_bucket(self) -> dict[Bucket, float] | None:
        """The seconds of all buckets, in order. None if the budget is damaged."""
        is_whole = {*self.seconds, *keys.RARE_BUCKETS} == set(keys.BUCKETS)
        return {bucket: self.seconds.get(bucket, 0.0) for bucket in keys.BUCKETS} if is_whole else None


class Recompilation(Struct):
    function: str = ""
    #: The batches in which the function was compiled again.
    count: Count = 0
    #: The last guard that failed.
    guard: str = ""


class TimeTracerState(Struct, frozen=True):
    #: Means of the batches that were not traced.
    step_ms: Amount | None = None
    wait_ms: Amount | None = None
    #: Why there is no trace.
    problem: str | None = None


class SyncPlace(Struct):
    """A place at which the host waits for the device."""

    #: The user's `file:line`, or the module in a trace. Empty if no code of the user's is on the stack.
    place: str = ""
    #: The library function that waited, or the operator in a trace. Empty if the user's own line waited.
    inside: str = ""
    per_step: Amount = 0.0
    #: The wait for each batch.
    wait_ms: Amount = 0.0


class HostSyncs(Struct, frozen=True, omit_defaults=True):
    """Only release 0.2.0 wrote this section."""

    steps: Count | None = None
    #: None where no step was watched.
    places: list[SyncPlace] | None = None
    problem: str | None = None


class Flops(Struct, frozen=True):
    peak_tflops: Amount | None = None
    peak_source: Literal["rated", "given", "measured"] | None = None
    peak_reference: str | None = None
    #: By dtype, such as "bf16".
    rated_tflops: dict[str, Amount] = {}
    share_by_dtype: dict[str, Amount] = {}
    uncounted_operators: list[str] = []
    counted_steps: Count = 0
    #: Why nothing was counted.
    absent_because: str | None = None
    #: The largest relative error of the FLOPs that were inferred from a batch's shapes.
    inference_error: Amount = 0.0
    #: Rows that have no FLOPs.
    windows_left_out: Count = 0
    source: Literal["counted", "given"] = "counted"


class Leak(Struct, frozen=True, omit_defaults=True):
    """What holds memory that keeps growing or, if no holder was found, the line that allocates it."""

    #: Such as "Model.outputs".
    holder: str = ""
    kind: HolderKind = "attribute"
    is_container: bool = False
    #: Where the variable or the line is.
    file: str = ""
    line: Count | None = None
    function: str = ""
    #: The growth over `steps`. The nodes are given only if an autograd graph is what grows.
    gained_bytes: Count = 0
    gained_nodes: Count = 0
    steps: Count = 0


class RunFile(Struct, omit_defaults=True):
    """The machine, the loop's settings and the run's status.

    A frozen section is left out of the file until a writer replaces its default, so a reader needs no test for None.
    """

    #: A random id, repeated in each row.
    run: str = ""
    status: Status | None = None
    #: The status of the latest `fit`, and of each other call since.
    calls: dict[Function, Status] = {}
    #: When the run began, and when its latest call began and ended.
    started: Amount | None = None
    call_started: Amount | None = None
    ended: Amount | None = _always(None)
    loggers: list[LoggerIdentity] = _always([])
    #: The id of the run that this one resumes, if that run has other files.
    resumed_from: str | None = None
    #: The optimizer steps between which the latest `fit` ran.
    began_at: Count | None = None
    stopped_at: Count | None = _always(None)
    #: A checksum of the parameters' names and shapes.
    model_checksum: str | None = None
    functions: list[Function] = []
    #: Names of this package's callbacks that the run used.
    callbacks: list[str] = _always([])
    #: What added the monitors that the script lacked, if anything did, and then those that the script made itself.
    launcher: Launcher | None = None
    own_callbacks: list[str] = []
    #: The arguments of `GPUStatsMonitor` that were False, each with the metric keys that it turns off.
    switched_off: dict[str, list[str]] | None = None
    versions: Versions = Versions()

    loop: LoopKind = _always("trainer")
    #: The module's class.
    model: str = ""
    #: The model's number of parameters. None if it is sharded or has lazy ones.
    parameters: Count | None = None
    #: What Lightning would log, as `hyperparameters.flattened` gives it. None in the runs of 0.2.0 and before.
    hyperparameters: dict[str, Hyperparameter] | None = None
    #: The device's type, such as "cuda".
    accelerator: str = ""
    strategy: str | None = _always(None)
    precision: str = ""
    world_size: Count | None = None
    num_nodes: Count | None = _always(None)
    data_parallel_size: Count | None = None
    log_every_n_steps: Count | None = None
    accumulate_grad_batches: Count = _always(1)

    fused_optimizer: bool = _always(False)
    expandable_segments: bool | None = None
    async_checkpoints: bool | None = None
    cpu_cores: Count | None = _always(None)
    host: Host = Host()
    tf32: Tf32 = Tf32()
    #: The allocator's high-water mark from before the run began.
    earlier_peak_mib: Amount | None = _always(None)
    train_loaders: list[Loader] | None = None
    sample_elements: SampleElements = SampleElements()
    #: The devices of rank zero's node.
    devices: list[Device] = []
    nvml: Nvml = Nvml()

    time_budget: TimeBudget | None = None
    recompilations: list[Recompilation] | None = None
    time_tracer: TimeTracerState = TimeTracerState()
    host_syncs: HostSyncs = HostSyncs()
    flops: Flops = Flops()
    #: What GPUStatsMonitor checked in the latest `fit`. Each is None if it could not be checked.
    debug_modes: list[DebugMode] | None = None
    unused_gpus: UnusedGpus | None = None
    core_use: CoreUse | None = None
    gradients: Gradients | None = None
    loss_check: LossCheck | None = None
    #: By the type of the device, "cuda" or "cpu".
    leaks: dict[str, Leak] = {}
    totals: Totals | None = None

    @property
    def has_trained(self) -> bool:
        return "fit" in self.functions

    @property
    def is_sharded(self) -> bool:
        """Whether the strategy may have replaced the model's parameters with flat or empty pieces."""
        return any(word in (self.strategy or "") for word in ("FSDP", "FullySharded", "DeepSpeed"))


# heartbeat.json and starting-*.json


class ProcessIdentity(Struct, omit_defaults=True):
    """Empty where the machine cannot identify a process."""

    #: Identifies the boot and the container, since a pid has a meaning only within them.
    machine: str | None = None
    pid: Annotated[int, Meta(gt=0, lt=2**31)] | None = None
    #: When the process started, in any form that tells it from a later process with the same pid.
    started: str | None = None


class SignOfLife(Struct, omit_defaults=True):
    time: Amount = _always(0.0)
    #: How soon the next sign is due.
    every_s: Amount | None = None
    process: ProcessIdentity | None = None
    #: The folder's inode, which tells a copy of the files from the original. Empty on a remote file system.
    inode: str | None = None


class Claim(SignOfLife):
    """A job's hold on a folder, from its setup until it has written run.json."""

    #: Set by the parent of spawned workers that failed and left no record of it. Such a claim keeps no job out.
    has_failed: bool = False


class Heartbeat(SignOfLife):
    """Rank zero's latest sign of life. Its position is given as in `RankEvent`, and the first heartbeat has none."""

    stage: str | None = None
    step: Count | None = None
    phase: str | None = None
    batch: int | None = None
    #: When the latest batch began.
    step_time: Amount | None = None
    #: None if the run looks for no stalls.
    stall_after_s: Amount | None = _always(None)


# failure-rank{r}.json, stall-rank{r}.json and errors-rank{r}.jsonl


class SourceLine(Struct):
    module: str = ""
    file: str = ""
    line: Count | None = None
    function: str = ""


class Place(SourceLine):
    """The innermost line outside Python's library, torch and Lightning, or else the innermost of all."""

    #: The user's own line, if this place is in a library such as a model zoo.
    caller: SourceLine | None = None


class RankEvent(Struct, omit_defaults=True):
    """Where one rank was as it failed or stalled."""

    rank: Count = _always(0)
    function: Function | None = None
    #: A `Stage`, "setup" or "teardown".
    stage: str = _always("")
    #: The loggers' step in `fit`, and otherwise the batch's number.
    step: Count | None = None
    #: A phase of the step, a bucket of the time budget, or a hook's name.
    phase: str = _always("")
    #: The number of the stage's latest batch, which is negative before the first.
    batch: int | None = None
    place: Place | None = _always(None)


_LOST_PEER = re.compile(r"Connection (closed|reset)|remote process exited|communicator was aborted|Broken pipe")


class Failure(RankEvent):
    time: Amount = _always(0.0)
    #: The exception's class.
    exception: str = _always("")
    message: str = _always("")
    #: The error with which the GPU had stopped working, if it had.
    device_error: str | None = None
    #: Outermost line first.
    traceback: list[str] = _always([])

    @property
    def lost_a_peer(self) -> bool:
        """Whether the exception looks like a result of another rank's end."""
        is_distributed = self.exception in ("RuntimeError", "DistBackendError", "DistNetworkError")
        return is_distributed and bool(_LOST_PEER.search(self.message))

    @property
    def lost_a_loader_worker(self) -> bool:
        return self.message.startswith("DataLoader worker")


class ThreadStack(Struct):
    name: str = ""
    #: Outermost line first.
    stack: list[str] = []


class SyncedMetric(Struct, frozen=True):
    """A name that `self.log` has been given in a way that makes every rank take part, as with `sync_dist=True`."""

    hook: str = ""
    name: str = ""


class Stall(RankEvent):
    #: When the rank last made progress, and when it went on, if it did.
    since: Amount = _always(0.0)
    resumed: Amount | None = None
    #: How many collectives the rank had started.
    collectives: Count | None = _always(None)
    in_collective: bool = _always(False)
    synced_metrics: list[SyncedMetric] = []
    #: The length of the rank's training loader, if it has one.
    epoch_batches: Count | None = None
    #: The training thread is first.
    threads: list[ThreadStack] = []

    @property
    def passed_after_s(self) -> float:
        """How long the stall lasted, or zero if it has not passed."""
        return max(0.0, (self.resumed or 0.0) - self.since)


class CardErrorRow(Struct, kw_only=True):
    time: Amount | None = None
    step: Count
    uuid: str = ""
    #: The CUDA index.
    card: Count
    kind: CardErrorKind
    xid: Count | None = None


# stacks-rank0.jsonl

#: What a sampled thread was doing. "model" is a call of a module, of backward or of the optimizer, and "operator" any
#: other call of torch. "sync" is a call that would wait for a GPU, and "workers" the wait for the loader's workers.
#: "thread" is the wait for another thread that holds the GIL, and the stack is then that thread's.
Doing = Literal["python", "operator", "model", "sync", "workers", "collection", "anomaly", "thread"]
Process = Literal["main", "worker"]


class StackFrame(Struct, frozen=True, omit_defaults=True):
    #: A library's file is given from its package on.
    file: str = _always("")
    line: Count | None = _always(None)
    function: str = _always("")
    is_library: bool = False


class SampledStack(Struct, kw_only=True):
    """One stack, and the host's time in it."""

    bucket: Bucket
    process: Process = "main"
    doing: Doing = "python"
    #: Outermost first: the user's frames, then those of libraries that the last one called, but torch and Lightning.
    frames: tuple[StackFrame, ...] = ()
    #: The library call that the innermost line of the user's was in, such as "time.sleep".
    inside: str = ""
    seconds: Amount = 0.0
    samples: Count = 0
    #: The mean of the loggers' step over that time, which is late in the run for a cost that grows.
    mean_step: Amount = 0.0

    @property
    def place(self) -> StackFrame | None:
        """The user's innermost line or, if the stack has none, the innermost outside torch and Lightning."""
        return max(reversed(self.frames), key=lambda frame: not frame.is_library, default=None)


# memory-rank{r}.jsonl and oom-rank{r}.json


def kind_label(kind: str) -> str:
    return "kept between steps" if kind == "kept" else kind


def sample_elements(shapes: Iterable[Sequence[float]]) -> float:
    """The elements in one sample of a batch with these shapes. It is the same for a short last batch."""
    return sum(math.prod(shape[1:]) for shape in shapes if len(shape) > 1)


class ModuleMemory(Struct, omit_defaults=True):
    """One module, without its children."""

    name: str = _always("")
    class_name: str = _always("", name="class")
    compiled: bool = _always(False)
    parameter_bytes: Count = _always(0)
    #: What the module keeps for backward.
    activation_bytes: Count = _always(0)
    #: While the module's own code ran, allocated memory reached `peak_bytes` and rose by at most `rise_bytes`.
    peak_bytes: Count = _always(0)
    rise_bytes: Count = _always(0)
    #: The names of the parameters that the module uses. An out-of-memory report leaves them out.
    uses: list[str] | None = None

    @property
    def parameter_mib(self) -> float:
        return self.parameter_bytes / MIB

    @property
    def activation_mib(self) -> float:
        return self.activation_bytes / MIB

    @property
    def peak_mib(self) -> float:
        return self.peak_bytes / MIB

    @property
    def total_mib(self) -> float:
        return self.parameter_mib + self.activation_mib


class MemoryEvents(Struct):
    """Columns of equal length, with a row for each start and end of a module's call."""

    #: The host's time since the step began.
    time_ms: list[Amount] = []
    #: An index into the trace's modules, or -1 for the optimizer.
    module: list[int] = []
    #: "forward", "backward", "recompute" or "optimizer".
    phase: list[str] = []
    #: "before" or "after".
    edge: list[str] = []
    allocated_bytes: list[Count] = []
    #: The most that was allocated since the previous event.
    peak_bytes: list[Count] = []
    model_data_bytes: list[Count] = []


class MemoryEvent(NamedTuple):
    """One row of `MemoryEvents`."""

    time_ms: float
    module: str
    phase: str
    edge: str
    allocated_mib: float
    peak_mib: float
    model_data_mib: float


class MemoryTrace(Struct):
    """One traced step."""

    step: Count = 0
    time: Amount = 0.0
    rank: Count = 0
    #: These three describe the batch that peaked. The shapes are by each tensor's path in the batch.
    batch_size: Count | None = None
    batch_shapes: dict[str, list[Count]] = {}
    batch_bytes: Count = 0
    device_type: str = ""
    #: How many of the step's batches were recorded.
    batches: Count = 1
    #: Allocated memory at the step's start and at its peak.
    start_bytes: Count = 0
    peak_bytes: Count = 0
    #: The most that the CUDA allocator could have held at the time.
    capacity_bytes: Count | None = None
    #: Where the peak is first reached. The module is None in the optimizer.
    peak_module: str | None = None
    peak_phase: str = ""
    #: Bytes: the maximum of each kind, the kinds at the peak, and the kinds at the end of its batch.
    kinds: dict[MemoryGroup, Count] = {}
    at_peak: dict[MemoryKind, Count] = {}
    at_end: dict[MemoryKind, Count] = {}
    #: The first is the root, which stands for the step's own code.
    modules: list[ModuleMemory] = []
    #: Maps each further name of a tied parameter to its first name.
    parameter_aliases: dict[str, str] = {}
    events: MemoryEvents = field(default_factory=MemoryEvents)
    #: Sentences on what the trace could not see.
    limits: list[str] = []

    @property
    def peak_mib(self) -> float:
        return self.peak_bytes / MIB

    def timeline(self) -> list[MemoryEvent]:
        names = {index: module.name for index, module in enumerate(self.modules)}
        rows = zip(*structs.astuple(self.events), strict=False)
        return [
            MemoryEvent(time_ms, names.get(module, ""), phase, edge, allocated / MIB, peak / MIB, model_data / MIB)
            for time_ms, module, phase, edge, allocated, peak, model_data in rows
        ]


class RepeatedBlock(Struct):
    """The repeated modules that keep the most for backward."""

    #: Such as "layers.*".
    name: str = ""
    count: Count = 1
    activation_share: Amount = 0.0


class OomReport(Struct, omit_defaults=True):
    """The moment at which the GPU ran out of memory."""

    rank: Count = _always(0)
    time: Amount = _always(0.0)
    step: Count | None = None
    stage: Literal[Stage, "setup"] = _always("train")
    #: A phase of the step, or "between batches". In setup, a hook, "moving the model" or "loading the checkpoint".
    phase: str = _always("")
    #: The module that was running.
    module: str | None = _always(None)
    batch_size: Count | None = _always(None)
    batch_shapes: dict[str, list[Count]] = _always({})
    batch_bytes: Count = _always(0)
    #: The size of the latest batch that was recorded.
    earlier_batch_bytes: Count | None = _always(None)
    #: None if a CUDA library ran out, and not torch's allocator.
    requested_bytes: Count | None = _always(None)
    #: What this process's allocator holds, and may hold.
    allocated_bytes: Count = _always(0)
    reserved_bytes: Count = _always(0)
    limit_bytes: Count = _always(0)
    #: The card's memory.
    free_bytes: Count | None = _always(None)
    total_bytes: Count = _always(0)
    #: Bytes, which add up to `allocated_bytes`.
    kinds: dict[MemoryKind, Count] = {}
    #: The whole model's size, given only in setup.
    model_bytes: Count | None = None
    #: The few heaviest modules. If their figures are from an earlier step, `limits` says so.
    modules: list[ModuleMemory] = _always([])
    repeated_block: RepeatedBlock | None = _always(None)
    limits: list[str] = _always([])
    #: Whether autograd was recording in a step of validation, testing or prediction.
    records_graph: bool = False
    cause: OomCause | None = None
    leak: Leak | None = None
    explanation: str = _always("")
    #: Best first.
    advice: list[str] = _always([])


# time-rank{r}.jsonl. Times are totals over the trace.


class ModuleTime(Struct):
    name: str = ""
    #: How many repeated blocks the row stands for.
    count: Count = 1
    forward_ms: Amount = 0.0
    backward_ms: Amount = 0.0
    #: These two leave out the module's children. `own_ms` is keyed by `TimeKind`, with "recomputation" and a
    #: DataLoader's "loading" split off.
    own_ms: dict[str, Amount] = {}
    own_launches: Count = 0

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms


class OperatorShapes(Struct, omit_defaults=True):
    """The calls of one operator that had the same shapes."""

    shapes: str = _always("")
    #: The module in which these calls spent most of their time.
    module: str = _always("")
    calls: Count = _always(0)
    ms: Amount = _always(0.0)
    tflops: Amount | None = None
    #: Only matmuls have these two. The misaligned sizes are those that suit tensor cores badly.
    dtype: str | None = None
    misaligned: list[Count] | None = None


class OperatorTime(Struct, omit_defaults=True):
    name: str = _always("")
    kind: TimeKind = _always("other_kernels")
    calls: Count = _always(0)
    #: Time in which several pieces of work overlap counts for only one of them.
    ms: Amount = _always(0.0)
    tflops: Amount | None = None
    by_shapes: list[OperatorShapes] = []
    #: The part of `ms` that lies between steps.
    between_steps_ms: Amount = 0.0


class Cause(Struct):
    """One place where a known cause of slowness occurs."""

    module: str = ""
    #: Such as a collective's name.
    what: str = ""
    count: Count = 0
    ms: Amount = 0.0
    #: The part of `ms` that a fix could take away.
    avoidable_ms: Amount = 0.0
    bytes: Count = 0


class Causes(Struct):
    """Each list has the worst place first."""

    pageable_copies: list[Cause] = []
    communication: list[Cause] = []
    unfused_kernels: list[Cause] = []
    unfused_attention: list[Cause] = []
    syncs: list[Cause] = []
    #: A DataLoader's spans. `what` is its iterator's class, and the avoidable part is what the device waited for.
    loading: list[Cause] = []


class Float32As(Struct):
    """The arithmetic that float32 matmuls and convolutions used, such as "tf32". Torch has a switch for each."""

    matmul: str = ""
    convolution: str = ""


class Profile(Struct):
    """What a profiler's trace shows. The first five fields are the time tracer's, and other traces lack them."""

    #: The loggers' step at which tracing began.
    step: Count | None = None
    time: Amount | None = None
    rank: Count = 0
    #: By dtype.
    rated_tflops: dict[str, Amount] = {}
    float32_as: Float32As = field(default_factory=Float32As)

    is_on_gpu: bool = False
    #: The card's name.
    device: str | None = None
    #: The batches in the trace. None if it does not mark them.
    steps: Count | None = None
    span_ms: Amount = 0.0
    kinds_ms: dict[TimeKind, Amount] = {}
    #: Both have the slowest first.
    modules: list[ModuleTime] = []
    operators: list[OperatorTime] = []
    causes: Causes = field(default_factory=Causes)
    #: False if kernels are missing from the trace, so that idle time is overstated.
    is_complete: bool = True
    #: Sentences on what the reader should know before trusting the figures.
    limits: list[str] = []


# Not a run file: what the process that examines the hardware tells `doctor`


class CardCheckup(Struct, omit_defaults=True, kw_only=True):
    """One of the `cards` that `doctor --json` prints. Whole numbers stay whole."""

    index: int
    name: str
    uuid: str
    memory_mib: int | float
    compute_capability: tuple[int, int]
    multiprocessors: int | None
    #: The rated dense rate, by dtype.
    peak_tflops: dict[str, int | float]
    #: The rest comes from NVML.
    nvml_index: int | None = _always(None)
    mig: bool | None = _always(None)
    max_sm_clock_mhz: int | float | None = _always(None)
    max_power_limit_w: int | float | None = None
    #: By a key's short name: the latest value, or else why there is none.
    readings: dict[str, int | float] = _always({})
    missing: dict[str, str] = _always({})


class Checkup(Struct):
    """What the examining process has found so far. It sends one after each stage."""

    #: The stage that starts next, which is to blame if no further record comes. None in the last record.
    next_stage: Literal["torch", "CUDA", "NVML"] | None
    cuda: str | None = None
    driver: str | None = None
    cards: list[CardCheckup] = []
