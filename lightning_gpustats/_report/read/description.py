"""What run.json says, with every part optional: a bare CSV file has none of it."""

from dataclasses import dataclass
from typing import Any

from lightning_gpustats._report.advice import wording_for
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.host_syncs import sync_places
from lightning_gpustats._report.read.time_budget import StoredBudget


@dataclass(frozen=True)
class DeviceDescription:
    index: int | None
    name: str
    memory_mib: float | None
    compute_capability: int | None
    max_clock_mhz: float | None
    max_power_limit_w: float | None
    #: Why NVML could not supply a key.
    missing: dict[str, str]


@dataclass(frozen=True)
class RecompiledFunction:
    function: str
    times: int
    #: The last one that failed.
    guard: str


class RunDescription:
    def __init__(self, record: dict[str, Any]) -> None:
        self.exists = bool(record)
        self.run_id = fields.text(record.get("run"))
        self.status = fields.text(record.get("status"))
        self.started = fields.number(record.get("started"))
        #: When the latest `fit`, `validate`, `test` or `predict` was set up.
        self.call_started = fields.number(record.get("call_started"))
        self.ended = fields.number(record.get("ended"))
        self.has_trained = "fit" in fields.sequence(record.get("functions"))
        self.loop = fields.text(record.get("loop")) or "trainer"
        self.wording = wording_for(self.loop)
        self.model = fields.text(record.get("model"))
        self.accelerator = fields.text(record.get("accelerator"))
        self.strategy = fields.text(record.get("strategy"))
        self.precision = fields.text(record.get("precision"))
        self.world_size = fields.integer(record.get("world_size"))
        self.data_parallel_size = fields.integer(record.get("data_parallel_size")) or self.world_size
        self.accumulation = fields.integer(record.get("accumulate_grad_batches")) or 1
        self.callbacks = [fields.text(name) for name in fields.sequence(record.get("callbacks"))]
        self.versions = {
            fields.text(name): version
            for name, entry in fields.mapping(record.get("versions")).items()
            if (version := fields.text(entry))
        }
        #: The keys that GPUStatsMonitor was told not to log, each with the argument that was False.
        self.switched_off = {
            fields.text(key): fields.text(argument)
            for argument, group in fields.mapping(record.get("switched_off")).items()
            for key in fields.sequence(group)
        }
        self.loaders = [fields.mapping(loader) for loader in fields.sequence(record.get("train_loaders"))]
        self.shm_limit_mib = fields.number(fields.mapping(record.get("host")).get("shm_limit_mib"))
        extent = fields.numbers(record.get("sample_elements"))
        #: The elements in one sample of a training batch, at their fewest and their most. Zeros if unknown.
        self.sample_elements = extent.get("fewest", 0.0), extent.get("most", 0.0)
        self.matmul_tf32 = fields.mapping(record.get("tf32")).get("matmul")
        self.log_every_n_steps = fields.integer(record.get("log_every_n_steps"))
        self.has_fused_optimizer = record.get("fused_optimizer") is True
        self.has_expandable_segments = record.get("expandable_segments") is True
        #: The allocator's high-water mark from before the run began.
        self.earlier_peak_mib = fields.number(record.get("earlier_peak_mib"))
        self.cpu_cores = fields.integer(record.get("cpu_cores"))
        self.async_checkpoints = record.get("async_checkpoints")
        self.time_budget = StoredBudget.from_description(fields.mapping(record.get("time_budget")))
        self.recompilations = [
            RecompiledFunction(
                fields.text(entry.get("function")),
                fields.integer(entry.get("count")) or 0,
                fields.text(entry.get("guard")),
            )
            for entry in map(fields.mapping, fields.sequence(record.get("recompilations")))
        ]

        flops = fields.mapping(record.get("flops"))
        self.peak_source = fields.text(flops.get("peak_source"))
        self.peak_tflops = fields.number(flops.get("peak_tflops"))
        self.share_by_dtype = fields.numbers(flops.get("share_by_dtype"))
        self.rated_tflops = fields.numbers(flops.get("rated_tflops"))
        self.flops_absent_because = fields.text(flops.get("absent_because"))
        self.counted_steps = fields.integer(flops.get("counted_steps")) or 0
        self.inference_error = fields.number(flops.get("inference_error")) or 0.0
        self.windows_without_flops = fields.integer(flops.get("windows_left_out")) or 0
        operators = flops.get("uncounted_operators")
        self.uncounted_operators = [
            fields.text(name) for name in fields.sequence(operators) or fields.mapping(operators)
        ]

        syncs = fields.mapping(record.get("host_syncs"))
        #: None where no step was watched for them.
        self.host_syncs = sync_places(syncs["places"]) if "places" in syncs else None
        self.host_syncs_problem = fields.text(syncs.get("problem"))

        tracer = fields.mapping(record.get("time_tracer"))
        self.time_tracer_problem = fields.text(tracer.get("problem"))
        #: "step_ms" and "wait_ms" of the batches that the time tracer left alone.
        self.ordinary_batch = fields.numbers(tracer)

        cards = fields.mapping(fields.mapping(record.get("nvml")).get("cards"))
        self.devices = [_device(fields.mapping(entry), cards) for entry in fields.sequence(record.get("devices"))]

    def device(self, index: int | None) -> DeviceDescription | None:
        return next((device for device in self.devices if device.index == index), None)

    def loader_setting(self, name: str) -> int | None:
        """The lowest value that a training loader has for it."""
        values = [loader.get(name) for loader in self.loaders]
        return min((int(value) for value in values if isinstance(value, int) and 0 <= value < 2**63), default=None)


def _device(record: dict[str, Any], cards: dict[str, Any]) -> DeviceDescription:
    index = fields.integer(record.get("index"))
    card = fields.mapping(cards.get(str(index)))
    return DeviceDescription(
        index,
        fields.text(record.get("name")),
        fields.number(record.get("memory_mib")),
        fields.integer(next(iter(fields.sequence(record.get("compute_capability"))), None)),
        fields.number(card.get("max_sm_clock_mhz")),
        fields.number(card.get("max_power_limit_w")),
        {key: fields.text(reason) for key, reason in fields.mapping(card.get("missing")).items()},
    )
