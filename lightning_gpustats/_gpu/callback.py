"""GPUStatsMonitor, and its probe, which gathers NVML, allocator, time and host figures for each window."""

import math
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import get_args

import torch

from lightning_gpustats._core.arguments import flag, optional_time_limit, positive_number
from lightning_gpustats._core.budget import TimeBudget, WindowTimes
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.devices import card_uuid
from lightning_gpustats._core.key_selection import as_patterns, checked_patterns, templates_of
from lightning_gpustats._core.probe import Metrics, Probe, Stage, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import keys, runfiles
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.schema import CardErrorRow
from lightning_gpustats._gpu import nvml
from lightning_gpustats._gpu.allocator import allocator_reader
from lightning_gpustats._gpu.gradients import GradientProbe
from lightning_gpustats._gpu.host import HostMemorySampler, HostUsage, describe_host
from lightning_gpustats._gpu.loss import LossProbe
from lightning_gpustats._gpu.ranks import AllRanks
from lightning_gpustats._gpu.sampler import Sampler, WindowMeans
from lightning_gpustats._gpu.settings import SettingsProbe
from lightning_gpustats._log import explain_once, warn_once

_SHORTEST_INTERVAL_S = 0.001
#: The metric keys that each flag turns on and off, as glob patterns. A key that matches none has no flag.
_PATTERNS = {
    "memory_utilization": ("gpu*/memory.*", "gpu*/utilization.memory_pct", "gpu*/torch.*"),
    "gpu_utilization": ("gpu*/utilization.gpu_pct", "gpu*/sm.*", "gpu*/tensor.*"),
    "intra_step_time": (keys.INTRA_STEP, keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER),
    "inter_step_time": (keys.INTER_STEP, "time/*"),
    "fan_speed": ("gpu*/fan.*",),
    "temperature": ("gpu*/temperature.*",),
    "power": ("gpu*/power.*", "gpu*/energy_j"),
    "clocks": ("gpu*/clocks.*", "gpu*/throttle.*"),
    "host": ("host/*",),
}
_FEW_KEYS = as_patterns(
    *(keys.GPU_UTILIZATION, keys.MEMORY_UTILIZATION, keys.MEMORY_USED, keys.MEMORY_FREE, keys.TORCH_PEAK),
    *(keys.GPU_TEMPERATURE, keys.POWER_DRAW, keys.GOODPUT, keys.HOST_CPU, keys.HOST_RSS),
    *(keys.INTRA_STEP, keys.INTER_STEP, keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER),
)
_LEGACY_KEYS = as_patterns(*keys.LEGACY_KEYS)
_RANK_KEYS = "ranks/*"
#: How the keys start that exist only in training, and so never have a stage's prefix.
_ONLY_IN_TRAINING = ("time/", "ranks/", keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER)


@cache
def _argument_for(key: str) -> str | None:
    """The name of the flag that turns a key, or a key's template, on and off. None if it has no flag."""
    return next((name for name, group in _PATTERNS.items() if any(fnmatchcase(key, glob) for glob in group)), None)


class GPUStatsMonitor(Monitor):
    """Logs what the GPU is doing through the Trainer's loggers. It is a callback, not a logger.

    Every `log_every_n_steps` it logs each card's utilisation, memory, temperature and power under `gpu<i>/`, and
    `batch_time/*`, `time/goodput`, `host/cpu_pct` and `host/rss_mib`. Rates, times and readings are means since the
    last row. Nothing waits for the device or the driver during training. What cannot be read is left out.

    Each flag from `memory_utilization` to `host` stands for a group of keys. True gives the loggers the whole group,
    and False stops measuring it. With None the run files get the group, and the loggers get what `keys` says.

    Args:
        memory_utilization: Used and free memory and torch's allocator, in MiB, and memory traffic. Default: None.
        gpu_utilization: Utilisation in percent, and on cards with GPM the activity of multiprocessors and tensor
            cores. Default: None.
        intra_step_time: A step's time and its forward, backward and optimizer parts, in ms. Default: None.
        inter_step_time: The wait for each batch, in ms, and the time budget, in seconds. Default: None.
        fan_speed: The fan's speed, in percent. Default: None.
        temperature: The core's and the memory's temperature, in °C. Default: None.
        power: The power draw and its limit, in watts, and energy, in joules. Default: None.
        clocks: The multiprocessor clock, in MHz, and how much of the time it is throttled. Default: None.
        host: The process's CPU use, and the memory of it and its loader workers, in MiB. Default: None.
        sample_interval_s: Seconds between NVML samples, at least 0.001. Below 0.05 the driver's locks can slow
            training. Default: 0.1.
        all_ranks: Also log the minimum, mean and maximum over all ranks, and which is the slowest. Default: False.
        legacy_names: Give the loggers the keys of Lightning 1.6's GPUStatsMonitor, and only those. Default: False.
        stall_after_s: After this many seconds without progress, warn once and write each rank's Python stacks. The run
            is never ended. `math.inf` turns this off. The default, None, is the larger of 180 and five times the
            longest wait so far.
        sample_stacks: Sample the Python stacks of training and of the loader's workers, so that the report can name
            the lines that the device waits for. Default: True.
        keys: What the loggers get: "all", or glob patterns such as ["gpu*/power.*", "val/gpu*/memory.*"]. The default,
            None, is seven keys for each card and eight more. The run files get every key.
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    # Whether each group is measured. The constructor sets all nine by name.
    memory_utilization: bool
    host: bool

    def __init__(
        self,
        memory_utilization: bool | None = None,
        gpu_utilization: bool | None = None,
        intra_step_time: bool | None = None,
        inter_step_time: bool | None = None,
        fan_speed: bool | None = None,
        temperature: bool | None = None,
        *,
        power: bool | None = None,
        clocks: bool | None = None,
        host: bool | None = None,
        sample_interval_s: float = 0.1,
        all_ranks: bool = False,
        legacy_names: bool = False,
        stall_after_s: float | None = None,
        sample_stacks: bool = True,
        keys: str | Sequence[str] | None = None,
    ) -> None:
        groups = {
            "memory_utilization": memory_utilization,
            "gpu_utilization": gpu_utilization,
            "intra_step_time": intra_step_time,
            "inter_step_time": inter_step_time,
            "fan_speed": fan_speed,
            "temperature": temperature,
            "power": power,
            "clocks": clocks,
            "host": host,
        }
        for name, value in groups.items():
            setattr(self, name, value is None or flag(name, value))
        self.sample_interval_s = positive_number("sample_interval_s", sample_interval_s)
        if self.sample_interval_s < _SHORTEST_INTERVAL_S:
            raise ValueError(f"sample_interval_s must be at least {_SHORTEST_INTERVAL_S}, not {sample_interval_s!r}")
        self.all_ranks = flag("all_ranks", all_ranks)
        self.legacy_names = flag("legacy_names", legacy_names)
        self.stall_after_s = optional_time_limit("stall_after_s", stall_after_s)
        self.sample_stacks = flag("sample_stacks", sample_stacks)
        few = _LEGACY_KEYS if self.legacy_names else _FEW_KEYS
        asked_for = [pattern for name, value in groups.items() if value for pattern in _PATTERNS[name]]
        asked_for += [_RANK_KEYS] * self.all_ranks
        self._select_keys((*checked_patterns(keys, few, _loggable_templates(self)), *asked_for))

    def _samples_stacks(self) -> bool:
        return self.sample_stacks

    def _make_probe(self, session: Session) -> Probe | None:
        session.watchdog.stall_after_s = self.stall_after_s
        switched_off = session.writer.run.switched_off = {
            argument: [key for key in keys.DECLARED if _argument_for(key) == argument]
            for argument in _PATTERNS
            if not getattr(self, argument)
        }
        if session.loop.function == "fit":
            session.add_check("Checking the loss", partial(LossProbe, session))
            if session.loop.rank == 0:
                session.add_check("Checking gradients", partial(GradientProbe, session))
                session.add_check("Checking settings", partial(SettingsProbe, session, reads_host=self.host))
        all_ranks = self.all_ranks and session.loop.function == "fit"
        return (
            GPUStatsProbe(session, self, set(switched_off), all_ranks) if session.loop.rank == 0 or all_ranks else None
        )


def _loggable_templates(monitor: GPUStatsMonitor) -> list[str]:
    """The keys that the monitor's other arguments leave it, with each stage's prefix."""
    measured = [
        template
        for template in (keys.LEGACY_KEYS if monitor.legacy_names else templates_of("GPUStatsMonitor"))
        if ((argument := _argument_for(template)) is None or getattr(monitor, argument))
        and (monitor.all_ranks or not fnmatchcase(template, _RANK_KEYS))
    ]
    return [
        prefix + template
        for prefix in keys.STAGE_PREFIXES.values()
        for template in measured
        if not (prefix and template.startswith(_ONLY_IN_TRAINING))
    ]


def _cards_to_sample(devices: list[torch.device], wanted: list[str]) -> dict[int, str]:
    """Each card's UUID by its index. Empty unless NVML is usable and at least one flag for an NVML reading is on.

    If one is, readings that have no flag are sampled too.
    """
    if not any(map(_argument_for, wanted)):
        return {}
    if (kind := devices[0].type) != "cuda" or torch.version.hip:
        explain_once(
            f"Running on {'an AMD card' if kind == 'cuda' else kind}: utilisation, card memory, power, temperature "
            "and clocks come from NVIDIA's driver, so they are not logged."
        )
        return {}
    if nvml.IMPORT_ERROR is not None:
        warn_once("no-nvml", f"NVML's readings are absent: install nvidia-ml-py ({nvml.IMPORT_ERROR}).")
        return {}
    return {device.index: card_uuid(device) for device in devices}


class GPUStatsProbe(Probe):
    def __init__(self, session: Session, monitor: GPUStatsMonitor, off: set[str], all_ranks: bool) -> None:
        """`off` holds the names of the arguments that are False."""
        loop = self._loop = session.loop
        self._writer, self._budget, self._off = session.writer, session.budget, off
        devices = loop.node_devices if loop.rank == 0 else [loop.device]
        self._legacy_keys = _legacy_keys(devices) if monitor.legacy_names else None
        self._read_allocator = allocator_reader(loop.device) if monitor.memory_utilization else None
        self._host_usage = {stage: HostUsage() for stage in get_args(Stage) if monitor.host}
        self._host_memory = HostMemorySampler()
        if monitor.host and loop.rank == 0:
            self._writer.run.host = describe_host()
        wanted = [key for key in nvml.sensor_keys() if _argument_for(key) not in off]
        self._uuids = _cards_to_sample(devices, wanted)
        self._has_described = False

        # Threads start last, since nothing would stop them if the constructor failed.
        self._all_ranks = AllRanks(session, partial(session.backlog.add_late, self)) if all_ranks else None
        self._sampler = Sampler(self._uuids, wanted, monitor.sample_interval_s, self._record_error)
        self._means = {stage: WindowMeans(self._sampler.gauges) for stage in get_args(Stage)}

    def stage_started(self, stage: Stage) -> None:
        if self._host_usage and self._loop.rank == 0:
            self._host_memory.start()
        self._charge_time_to(stage)

    def _record_error(self, error: CardError) -> None:
        """This runs on the sampler's thread and writes at once, since training may hang after such an error."""
        step, card = self._loop.logger_step, error.card
        if error.blame != "nobody":
            warn_once(str(error), f"At step {step}, gpu{card} {error.what_happened}.", this_rank=True)
        if (folder := self._writer.folder) is not None:
            row = CardErrorRow(
                time=time.time(), step=step, uuid=self._uuids[card], card=card, kind=error.kind, xid=error.xid
            )
            folder.append_lines(runfiles.ERRORS.format(rank=self._loop.rank), [row])

    def stage_ended(self, stage: Stage) -> None:
        if stage not in ("train", "sanity") and self._loop.function == "fit":
            self._charge_time_to("train")

    def _charge_time_to(self, stage: Stage) -> None:
        for meters in (self._means, self._host_usage):
            for own_stage, meter in meters.items():
                meter.pause()
                if own_stage == stage:
                    meter.resume()

    def batch_ended(self, step: Step) -> None:
        self._sampler.check_for_hang()
        if self._read_allocator is not None and torch.backends.cudnn.benchmark:
            self._read_allocator()  # A reading for each batch tells a real peak from one caused by cuDNN's autotuner.

    def window_closed(self, window: Window) -> None:
        """Reads the allocator's and the host's figures at the logging step, for `window_timed` to return later."""
        metrics = {} if self._read_allocator is None else self._read_allocator()
        if self._host_usage:
            metrics |= self._host_usage[window.stage].take() | self._host_memory.latest
        window.carried[self] = metrics

    def window_timed(self, window: Window) -> Metrics:
        # NVML's window ends here and not at the logging step, because only now has the device done that work.
        metrics = self._means[window.stage].take(time.monotonic())
        if metrics and not self._has_described:
            self._describe()
        metrics.update(window.carried[self])
        times = _batch_times(window.times, has_phases=window.stage == "train")
        if self._all_ranks is not None and window.stage == "train":
            self._all_ranks.send(window, metrics, times)
        metrics.update(times)
        if window.stage == "train":
            metrics.update(_budget_metrics(self._budget))
        return self._as_logged(metrics, window.stage)

    def _as_logged(self, metrics: dict[str, float], stage: Stage) -> Metrics:
        """Drops the keys that an argument has switched off, and gives the others their stage's prefix."""
        if self._off:
            metrics = {key: value for key, value in metrics.items() if _argument_for(key) not in self._off}
        prefix = keys.STAGE_PREFIXES[stage]
        return {prefix + key: value for key, value in metrics.items()} if prefix else metrics

    def for_loggers(self, metrics: dict[str, float]) -> Metrics:
        if self._legacy_keys is None:
            return metrics
        return {self._legacy_keys[key]: value for key, value in metrics.items() if key in self._legacy_keys}

    def run_ending(self) -> None:
        self._sampler.stop()
        self._host_memory.stop()

    def close(self) -> None:
        self.run_ending()
        if self._all_ranks is not None:
            self._all_ranks.close()
        self._describe()

    def _describe(self) -> None:
        self._has_described = True
        if self._uuids:
            self._writer.run.nvml = self._sampler.description()


def _budget_metrics(budget: TimeBudget) -> dict[str, float]:
    seconds = budget.seconds()
    metrics = {keys.BUCKET_KEYS[bucket]: value for bucket, value in seconds.items()}
    metrics[keys.GOODPUT] = seconds["training"] / (sum(seconds.values()) or math.inf)
    return metrics


def _batch_times(times: WindowTimes, *, has_phases: bool) -> dict[str, float]:
    steps = times.most_telling
    figures = {keys.INTRA_STEP: steps.step.value, keys.INTER_STEP: times.wait_ms}
    if has_phases:
        figures[keys.FORWARD] = steps.phase_mean("forward")
        figures[keys.BACKWARD] = steps.phase_mean("backward")
        figures[keys.OPTIMIZER] = steps.phase_mean("optimizer")
    return {key: value for key, value in figures.items() if value is not None}


def _legacy_keys(devices: list[torch.device]) -> dict[str, str]:
    return {
        prefix + modern.format(i=device.index): prefix + legacy.format(i=device.index)
        for prefix in keys.STAGE_PREFIXES.values()
        for device in devices
        for modern, legacy in keys.LEGACY_KEYS.items()
    }
