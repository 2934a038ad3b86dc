"""Checks our figures against independent ones on the same card: nvidia-smi, and timed matmuls."""

import json
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger

from benchmarks.harness import Workload
from lightning_gpustats import GPUStatsMonitor, MFUMonitor

SIZE = 8192
#: nvidia-smi's field: our key, and the absolute and relative difference that sampling at other moments may explain.
FIELDS = {
    "utilization.gpu": ("utilization.gpu_pct", 5, 0),
    "memory.used": ("memory.used_mib", 64, 0.02),
    "memory.free": ("memory.free_mib", 64, 0.02),
    "temperature.gpu": ("temperature.gpu_c", 3, 0),
    "power.draw": ("power.draw_w", 5, 0.1),
    "power.limit": ("power.limit_w", 1, 0),
    "clocks.sm": ("clocks.sm_mhz", 0, 0.05),
    "fan.speed": ("fan.speed_pct", 5, 0),
}


class TwoMatmuls(pl.LightningModule):
    """A step is two square matmuls: forward, and the weight's gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(SIZE, SIZE, bias=False, device="cuda", dtype=torch.float16)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.layer(batch.half()).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.0)


class SecondWindow(pl.Callback):
    """Times the second logging window by the host's clock, and polls nvidia-smi during it."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []
        self.readings: list[list[str]] = []
        self._done = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % self.steps == 0:
            torch.cuda.synchronize()
            self.times.append(time.perf_counter())
            if len(self.times) == 1:
                self._poller.start()
            else:
                self._done.set()

    def _poll(self) -> None:
        card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
        command = ["nvidia-smi", card, f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits"]
        while shutil.which("nvidia-smi") and not self._done.wait(0.3):
            done = subprocess.run(command, capture_output=True, text=True, timeout=20, check=False)
            if done.returncode == 0 and not self._done.is_set():
                self.readings.append(done.stdout.strip().split(", "))


def matmul_tflops() -> float:
    matrix = torch.randn(SIZE, SIZE, device="cuda", dtype=torch.float16)
    for repeats in (5, 50):  # The first round warms up.
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            matrix @ matrix
        torch.cuda.synchronize()
    return repeats * 2 * SIZE**3 / (time.perf_counter() - started) / 1e12


def check() -> list[dict[str, Any]]:
    """One record a comparison. `agrees` is None where the reference has no figure."""
    bare_tflops = matmul_tflops()
    step_tflop = 2 * 2 * SIZE**3 / 1e12
    steps = max(20, round(4.0 * bare_tflops / step_tflop))
    window = SecondWindow(steps)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cuda",
            devices=1,
            callbacks=[window, GPUStatsMonitor(), MFUMonitor()],
            logger=CSVLogger(folder, name="", version=""),
            max_epochs=1,
            log_every_n_steps=steps,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(TwoMatmuls(), Workload("cuda", 2 * steps, width=SIZE, rows=SIZE))
        ours = json.loads(Path(folder, "gpustats", "metrics.jsonl").read_text().splitlines()[-1])["metrics"]

    records = []
    for column, (field, (key, absolute, relative)) in enumerate(FIELDS.items()):
        values = [float(row[column]) for row in window.readings if not row[column].startswith("[")]
        reference = statistics.mean(values) if values else None
        records.append(_compare(f"{field} against nvidia-smi", ours.get(f"gpu0/{key}"), reference, absolute, relative))
    timed_tflops = steps * step_tflop / (window.times[1] - window.times[0])
    records.append(_compare("TFLOP/s against the same steps, timed", ours.get("flops/tflops"), timed_tflops, 0, 0.03))
    peak = ours.get("flops/peak_tflops")
    bare_share = bare_tflops / peak if peak else None
    # A step also casts, reduces and updates, so it stays somewhat below a bare matmul.
    records.append(_compare("MFU against a timed matmul's share of peak", ours.get("flops/mfu"), bare_share, 0, 0.4))
    # A well-fed matmul reaches 30% to 120% of a correct rating.
    records.append(_compare("a timed matmul's share of peak", bare_share, 0.75 if peak else None, 0.45, 0))
    return records


def _compare(
    name: str, ours: float | None, reference: float | None, absolute: float, relative: float
) -> dict[str, Any]:
    agrees = None
    if reference is not None:
        agrees = ours is not None and abs(ours - reference) <= max(absolute, relative * reference)
    return {"name": name, "ours": ours, "reference": reference, "agrees": agrees}
