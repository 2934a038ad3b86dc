"""Reads the settings that slow a whole run: a debugging mode, a GPU that is left unused, and too few cores."""

import os
import time

import torch

from lightning_gpustats._core.background import Background
from lightning_gpustats._core.probe import Probe, Stage, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import schema
from lightning_gpustats._gpu import nvml
from lightning_gpustats._gpu.host import CoreMeter
from lightning_gpustats._log import explain_once
from lightning_gpustats._torch import private

#: Reading the cores' use opens a file for each loader worker, so it is done no more often than this.
_CORES_EVERY_S = 5.0
_DRIVER_WAIT_S = 1.0


class SettingsProbe(Probe):
    def __init__(self, session: Session, *, reads_host: bool) -> None:
        self._loop, self._writer = session.loop, session.writer
        run = self._writer.run
        run.debug_modes = run.unused_gpus = run.core_use = None
        self._anomaly_setting: schema.DebugMode = "torch.autograd.set_detect_anomaly(True)"
        self._passes = self._anomaly_passes = 0
        self._reads_host = reads_host
        self._cores: CoreMeter | None = None
        self._cores_due = 0.0
        self._is_on_cpu = self._loop.device.type == "cpu"
        self._gpus: schema.UnusedGpus | None = None
        self._search = Background("gpustats-nvml", "Looking for an unused GPU")

    def stage_started(self, stage: Stage) -> None:
        if stage != "train":
            return
        # A Trainer sets the mode to its own argument just before this, whatever the script had set.
        if self._loop.kind == "trainer" and torch.is_anomaly_enabled():
            self._anomaly_setting = "Trainer(detect_anomaly=True)"
        if self._is_on_cpu and nvml.IMPORT_ERROR is None:
            self._search.start(self._find_gpus)

    def _find_gpus(self) -> None:
        """Asks NVML, since asking CUDA would keep forked processes from using it. NVML may hang, hence the thread."""
        try:
            with nvml.opened():
                names = nvml.card_names()
                self._gpus = schema.UnusedGpus(names if _is_any_visible(len(names)) else [], nvml.newest_cuda())
        except Exception as error:
            explain_once(f"NVML cannot say whether this machine has a GPU ({nvml.explain(error).reason}).")

    def backward_started(self, step: Step) -> None:
        self._passes += 1
        self._anomaly_passes += torch.is_anomaly_enabled()
        if self._passes == 1 and isinstance(step.loss, torch.Tensor):
            # A model that looked to be on the CPU may have offloaded weights, or may have been moved since.
            with private.without_torch_function():
                self._is_on_cpu &= step.loss.is_cpu

    def batch_ended(self, step: Step) -> None:
        if self._reads_host and step.number == 0 and step.stage == "train":  # Starting up is left out.
            self._cores, self._cores_due = CoreMeter(), time.monotonic() + _CORES_EVERY_S

    def window_closed(self, window: Window) -> None:
        if window.stage == "train":
            self._store()

    def run_ending(self) -> None:
        self._search.stop(_DRIVER_WAIT_S)
        self._cores_due = 0.0
        self._store()

    def _store(self) -> None:
        run = self._writer.run
        run.debug_modes = [self._anomaly_setting] if 2 * self._anomaly_passes > self._passes else []
        if self._loop.device.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING", "").strip() == "1":
            run.debug_modes = [*run.debug_modes, "CUDA_LAUNCH_BLOCKING=1"]
        run.unused_gpus = self._gpus if self._is_on_cpu else None
        if self._cores is not None and (now := time.monotonic()) >= self._cores_due:
            self._cores_due = now + _CORES_EVERY_S
            run.core_use = self._cores.read()


def _is_any_visible(cards: int) -> bool:
    """CUDA stops reading CUDA_VISIBLE_DEVICES at its first bad entry, so "" and "-1" hide every card."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    return first.startswith(("GPU-", "MIG-")) or (first.isdecimal() and int(first) < cards)
