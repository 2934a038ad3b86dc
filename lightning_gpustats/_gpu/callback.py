"""Starts the sampling of this run's cards, and records their errors.

GPUStatsMonitor's work during a run: gathers NVML, allocator, time and host figures for each window.

GPUStatsMonitor.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import cast

import torch

from lightning_gpustats._core.arguments import flag, optional_time_limit, positive_number
from lightning_gpustats._core.budget import TimeBudget, WindowTimes
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.devices import allocator_reader, card_uuid
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Metrics, Probe, Stage, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import keys, runfiles
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import CardErrorKind, CardErrorRow
from lightning_gpustats._gpu.gauges import WindowMeans
from lightning_gpustats._gpu.host import HostMemorySampler, HostUsage, describe_host
from lightning_gpustats._gpu.ranks import AllRanks, OwnBackward, can_time_own_backward
from lightning_gpustats._gpu.sampler import Sampler
from lightning_gpustats._gpu.vendor import SENSORS, Vendor
from lightning_gpustats._log import inform_once, warn_once


def start_sampler(
    loop: Loop, folder: RunFolder | None, devices: list[torch.device], wanted: Collection[str], interval_s: float
) -> Sampler | None:
    """None if nothing is wanted of the cards, or no driver can read them. Otherwise their errors are watched too."""
    if not any(key in wanted for sensor in SENSORS for key in sensor.keys) or not (vendor := _vendor_of(devices[0])):
        return None
    uuids = {device.index: card_uuid(device) for device in devices}
    on_error = partial(_record_error, loop, folder, uuids)
    return Sampler(vendor, uuids, {*wanted, keys.ECC_ERRORS, keys.XID_ERRORS}, interval_s, on_error)


def _vendor_of(device: torch.device) -> Vendor | None:
    if device.type != "cuda" or torch.version.hip:
        hardware = "an AMD card" if device.type == "cuda" else device.type
        inform_once(
            "no-nvml",
            f"Running on {hardware}: utilisation, card memory, power, temperature and clocks come from NVIDIA's "
            "driver, so they are not logged.",
        )
        return None
    try:
        from lightning_gpustats._gpu.nvml import Nvml
    except ImportError as error:
        warn_once("no-nvml", f"NVML's readings are absent: install nvidia-ml-py ({error}).")
        return None
    return Nvml()


def _record_error(loop: Loop, folder: RunFolder | None, uuids: dict[int, str], error: CardError) -> None:
    """This runs on the sampler's thread and writes at once, since training may never come back from such an error."""
    step = loop.logger_step
    if error.blame != "nobody":
        warn_once(str(error), f"At step {step}, gpu{error.card} {error.what_happened}.", this_rank=True)
    if folder is not None:
        record = CardErrorRow(
            time=time.time(),
            step=step,
            uuid=uuids[error.card],
            card=error.card,
            kind=cast(CardErrorKind, error.kind),
            xid=error.xid,
        )
        folder.append_lines(runfiles.ERRORS.format(rank=loop.rank), [record])


class GPUStatsProbe(Probe):
    def __init__(
        self,
        session: Session,
        *,
        wanted: Collection[str],
        sample_interval_s: float,
        all_ranks: bool,
        legacy_names: bool,
    ) -> None:
        loop = self._loop = session.loop
        self._writer = session.writer
        self._budget = session.budget if keys.GOODPUT in wanted else None
        self._is_fitting = loop.function == "fit"
        self._wanted = wanted
        self._sample_interval_s = sample_interval_s
        self._devices = loop.node_devices if loop.rank == 0 else [loop.device]
        self._read_allocator = allocator_reader(loop.device) if keys.TORCH_ALLOCATED in wanted else None
        self._host: dict[Stage, HostUsage] | None = defaultdict(HostUsage) if keys.HOST_CPU in wanted else None
        self._legacy_keys = _legacy_keys(self._devices) if legacy_names else None
        self._means: dict[Stage, WindowMeans] = {}
        self._sampler: Sampler | None = None
        self._host_memory: HostMemorySampler | None = None
        self._has_described = False
        self._all_ranks = AllRanks(loop, session.backlog) if all_ranks else None
        self._own_backward = OwnBackward(loop) if all_ranks and can_time_own_backward(loop) else None

    def stage_started(self, stage: Stage) -> None:
        if not self._means:  # Not in the constructor: if that fails, nothing closes the probe.
            self._sampler = start_sampler(
                self._loop, self._writer.folder, self._devices, self._wanted, self._sample_interval_s
            )
            if self._host is not None and self._loop.rank == 0:
                self._host_memory = HostMemorySampler()
                self._writer.run.host = describe_host()
            gauges = {} if self._sampler is None else self._sampler.gauges
            self._means = {name: WindowMeans(gauges) for name in ("train", "sanity", "val", "test", "predict")}
        self._charge_time_to(stage)

    def stage_ended(self, stage: Stage) -> None:
        if stage not in ("train", "sanity") and self._is_fitting:
            self._charge_time_to("train")

    def _charge_time_to(self, stage: Stage) -> None:
        for means in self._means.values():
            means.pause()
        self._means[stage].resume()
        if self._host is not None:
            for usage in self._host.values():
                usage.pause()
            self._host[stage].resume()

    def backward_started(self, step: Step) -> None:
        if self._own_backward is not None and step.stage == "train":
            self._own_backward.backward_started(step)

    def batch_ended(self, step: Step) -> None:
        if self._own_backward is not None:
            self._own_backward.batch_ended(step)
        if self._sampler is not None:
            self._sampler.check_for_hang()
        if self._read_allocator is not None and torch.backends.cudnn.benchmark:
            self._read_allocator()  # This tells a batch that raised the peak from one in which cuDNN was autotuned.

    def window_closed(self, window: Window) -> None:
        metrics = {} if self._read_allocator is None else self._read_allocator()
        if self._host is not None:
            metrics.update(self._host[window.stage].take())
        if self._host_memory is not None:
            metrics.update(self._host_memory.latest)
        own_backward = self._own_backward if window.stage == "train" else None
        window.carried[self] = metrics, [] if own_backward is None else own_backward.close_window()

    def window_timed(self, window: Window) -> Metrics:
        # NVML's window ends here and not at the logging step, because only now has the device done that work.
        metrics = self._means[window.stage].take(time.monotonic())
        if metrics and not self._has_described:
            self._describe()
        at_closing, backward_stamps = window.carried[self]
        metrics.update(at_closing)
        times = _batch_times(window.times, has_phases=window.stage == "train")
        if (
            self._own_backward is not None
            and not window.times.unread
            and (own_ms := self._own_backward.mean_ms(backward_stamps))
        ):
            times[keys.OWN_BACKWARD] = own_ms
        if self._all_ranks is not None and window.stage == "train":
            self._all_ranks.send(window, metrics, times)
        metrics.update({key: value for key, value in times.items() if key in self._wanted})
        if self._budget is not None and window.stage == "train":
            metrics.update(_budget_metrics(self._budget))
        prefix = keys.STAGE_PREFIXES[window.stage]
        return {prefix + key: value for key, value in metrics.items()} if prefix else metrics

    def for_loggers(self, metrics: dict[str, float]) -> Metrics:
        if self._legacy_keys is None:
            return metrics
        return {self._legacy_keys[key]: value for key, value in metrics.items() if key in self._legacy_keys}

    def run_ending(self) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        if self._host_memory is not None:
            self._host_memory.stop()

    def close(self) -> None:
        if self._own_backward is not None:
            self._own_backward.remove_hook()
        self.run_ending()
        if self._all_ranks is not None:
            self._all_ranks.close()
        self._describe()

    def _describe(self) -> None:
        self._has_described = True
        if self._sampler is not None:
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


_SHORTEST_INTERVAL_S = 0.001
_KEYS_BY_ARGUMENT = {
    "memory_utilization": (
        keys.MEMORY_USED,
        keys.MEMORY_FREE,
        keys.MEMORY_UTILIZATION,
        keys.TORCH_ALLOCATED,
        keys.TORCH_RESERVED,
        keys.TORCH_PEAK,
        keys.TORCH_RETRIES,
    ),
    "gpu_utilization": (keys.GPU_UTILIZATION, keys.SM_ACTIVE, keys.TENSOR_ACTIVE),
    "intra_step_time": (keys.INTRA_STEP, keys.FORWARD, keys.BACKWARD, keys.OPTIMIZER),
    "inter_step_time": (keys.INTER_STEP, keys.GOODPUT),
    "fan_speed": (keys.FAN_SPEED,),
    "temperature": (keys.GPU_TEMPERATURE, keys.MEMORY_TEMPERATURE),
    "power": (keys.POWER_DRAW, keys.POWER_LIMIT, keys.ENERGY),
    "clocks": (keys.SM_CLOCK, keys.THERMAL_THROTTLE, keys.POWER_THROTTLE),
    "host": (keys.HOST_CPU, keys.HOST_RSS),
}


class GPUStatsMonitor(Monitor):
    """Logs what the GPU is doing through the Trainer's loggers. It is a callback, not a logger.

    It logs `gpu<i>/*`, `batch_time/*`, `time/*` and `host/*` every `log_every_n_steps`. Rates, times and readings are
    means since the last row. Nothing waits for the device or the driver during training. What cannot be read on this
    machine is left out and explained once.

    Args:
        memory_utilization: Log used and free memory and torch's allocator, in MiB, and memory traffic. Default: True.
        gpu_utilization: Log utilisation in percent, and on cards with GPM the activity of multiprocessors and tensor
            cores. Default: True.
        intra_step_time: Log a step's time and its forward, backward and optimizer parts, in ms. Default: True.
        inter_step_time: Log the wait for each batch, in ms, and the time budget, in seconds. Default: True.
        fan_speed: Log the fan's speed, in percent. Default: True.
        temperature: Log the core's and the memory's temperature, in °C. Default: True.
        power: Log the power draw and its limit, in watts, and energy, in joules. Default: True.
        clocks: Log the multiprocessor clock, in MHz, and how much of the time it is throttled. Default: True.
        host: Log the process's CPU use, and the memory of it and its loader workers, in MiB. Default: True.
        sample_interval_s: Seconds between NVML samples, at least 0.001. Below 0.05 the driver's locks can slow
            training. Default: 0.1.
        all_ranks: Also log the minimum, mean and maximum over all ranks, and which is the slowest. Default: False.
        legacy_names: Give the loggers the keys of Lightning 1.6's GPUStatsMonitor, and only those. Default: False.
        stall_after_s: After this many seconds without progress, warn once and write each rank's Python stacks. The run
            is never ended. `math.inf` turns this off. The default, None, is the larger of 180 and five times the
            longest wait so far.
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    def __init__(
        self,
        memory_utilization: bool = True,
        gpu_utilization: bool = True,
        intra_step_time: bool = True,
        inter_step_time: bool = True,
        fan_speed: bool = True,
        temperature: bool = True,
        *,
        power: bool = True,
        clocks: bool = True,
        host: bool = True,
        sample_interval_s: float = 0.1,
        all_ranks: bool = False,
        legacy_names: bool = False,
        stall_after_s: float | None = None,
    ) -> None:
        self.memory_utilization = flag("memory_utilization", memory_utilization)
        self.gpu_utilization = flag("gpu_utilization", gpu_utilization)
        self.intra_step_time = flag("intra_step_time", intra_step_time)
        self.inter_step_time = flag("inter_step_time", inter_step_time)
        self.fan_speed = flag("fan_speed", fan_speed)
        self.temperature = flag("temperature", temperature)
        self.power = flag("power", power)
        self.clocks = flag("clocks", clocks)
        self.host = flag("host", host)
        self.sample_interval_s = positive_number("sample_interval_s", sample_interval_s)
        if self.sample_interval_s < _SHORTEST_INTERVAL_S:
            raise ValueError(f"sample_interval_s must be at least {_SHORTEST_INTERVAL_S}, not {sample_interval_s!r}")
        self.all_ranks = flag("all_ranks", all_ranks)
        self.legacy_names = flag("legacy_names", legacy_names)
        self.stall_after_s = optional_time_limit("stall_after_s", stall_after_s)

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        session.watchdog.stall_after_s = self.stall_after_s
        session.writer.run.switched_off = {
            name: list(group) for name, group in _KEYS_BY_ARGUMENT.items() if not getattr(self, name)
        }
        all_ranks = self.all_ranks and loop.function == "fit"
        if loop.rank != 0 and not all_ranks:
            return None
        return GPUStatsProbe(
            session,
            wanted={key for argument, group in _KEYS_BY_ARGUMENT.items() if getattr(self, argument) for key in group},
            sample_interval_s=self.sample_interval_s,
            all_ranks=all_ranks,
            legacy_names=self.legacy_names,
        )
