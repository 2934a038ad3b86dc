"""The peak that MFU is measured against: given, measured or rated."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_gpustats._core.devices import describe_device
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.peaks import arithmetic_of, mixed_peak, rating_of
from lightning_gpustats._flops.measured_peak import measure_peaks
from lightning_gpustats._log import inform_once

_DTYPES_BY_PRECISION = {
    "16": torch.float16,
    "bf16": torch.bfloat16,
    "64": torch.float64,
    "transformer": torch.float8_e4m3fn,
}
_USUAL_DTYPES = {"cuda": ("fp32", "tf32", "fp16", "bf16", "fp8"), "cpu": ("fp32", "bf16")}


def expected_arithmetic(loop: Loop) -> str:
    """What the Trainer's precision and the weights suggest, for when no product has been seen."""
    dtype = _DTYPES_BY_PRECISION.get(loop.precision.partition("-")[0])
    if dtype is None:
        weights = (weight for weight in loop.module.parameters() if weight.is_floating_point())
        dtype = next((weight.dtype for weight in weights), torch.float32)
    return arithmetic_of(dtype, loop.device)


class Peak:
    def __init__(self, loop: Loop, setting: float | str | None) -> None:
        self._device_name = describe_device(loop.device).name
        rating = rating_of(loop.device)
        self._rated = {} if rating is None else rating.tflops
        self._given: float | None = None
        self._by_dtype = self._rated
        self._source = "rated"
        self._reference = None if rating is None else rating.reference
        if isinstance(setting, float):
            self._given, self._source, self._reference = setting, "given", "MFUMonitor(peak_tflops=...)"
        elif setting == "measure":
            self._measure(loop)

    def _measure(self, loop: Loop) -> None:
        dtypes = dict.fromkeys([*_USUAL_DTYPES.get(loop.device.type, ("fp32", "fp16")), expected_arithmetic(loop)])
        self._by_dtype = measure_peaks(loop.device, dtypes)
        rates = ", ".join(f"{dtype} {tflops:.3g}" for dtype, tflops in self._by_dtype.items())
        self._source, self._reference = "measured", f"square matrix products timed before training: {rates} TFLOP/s"
        inform_once(
            "peak:measured",
            f"The peak of {self._device_name} is measured, not rated ({rates} TFLOP/s), so this MFU is higher than "
            "one against a datasheet.",
        )

    def tflops(self, flops_by_dtype: Mapping[str, float]) -> float | None:
        peak = self._given or mixed_peak(flops_by_dtype, self._by_dtype)
        if peak is None:
            missing = " or ".join(sorted(flops_by_dtype.keys() - self._by_dtype.keys()))
            or_measure = "" if self._source == "measured" else ", or peak_tflops='measure'"
            inform_once(
                "peak:unknown",
                f"No {missing} peak is known for {self._device_name}, so FLOP/s are logged without MFU. Pass "
                f"MFUMonitor(peak_tflops=<its TFLOP/s>){or_measure}.",
            )
        return peak

    def describe(self, flops_by_dtype: Mapping[str, float]) -> dict[str, Any]:
        peak = self._given or mixed_peak(flops_by_dtype, self._by_dtype)
        return {
            "peak_tflops": peak,
            "peak_source": self._source if peak else None,
            "peak_reference": self._reference if peak else None,
            "rated_tflops": self._rated,
        }
