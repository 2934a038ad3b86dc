"""The peak that MFU is measured against: given, rated, or measured by timing matmuls."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Literal

import torch

from lightning_gpustats._core.devices import describe_device
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.peaks import arithmetic_of, has_tf32, mixed_peak, rating_of
from lightning_gpustats._log import explain_once, inform_once
from lightning_gpustats._torch import private

_DTYPES_BY_PRECISION = {
    "16": torch.float16,
    "bf16": torch.bfloat16,
    "64": torch.float64,
    "transformer": torch.float8_e4m3fn,
}
_USUAL_DTYPES = {"cuda": ("fp32", "tf32", "fp16", "bf16", "fp8"), "cpu": ("fp32", "bf16")}


def expected_arithmetic(loop: Loop) -> str:
    """Guesses the matmuls' dtype from the Trainer's precision or the weights, for when no matmul has been seen."""
    dtype = _DTYPES_BY_PRECISION.get(loop.precision.partition("-")[0])
    if dtype is None:
        weights = (weight for weight in loop.module.parameters() if weight.is_floating_point())
        dtype = next((weight.dtype for weight in weights), torch.float32)
    return arithmetic_of(dtype, loop.device)


class Peak:
    def __init__(self, loop: Loop, setting: float | str | None) -> None:
        self._device_name = describe_device(loop.device).name
        self._spell = partial(loop.spelling.argument, "MFUMonitor", "peak_tflops")
        self._is_cpu = loop.device.type == "cpu"
        rating = rating_of(loop.device)
        #: TFLOP/s by dtype.
        self.rated = self._by_dtype = {} if rating is None else rating.tflops
        self._given: float | None = None
        self.source: Literal["rated", "given", "measured"] = "rated"
        self.reference = None if rating is None else rating.reference
        if isinstance(setting, float):
            self._given, self.source, self.reference = setting, "given", self._spell()
        elif setting == "measure":
            self._measure(loop)

    def _measure(self, loop: Loop) -> None:
        dtypes = dict.fromkeys([*_USUAL_DTYPES.get(loop.device.type, ("fp32", "fp16")), expected_arithmetic(loop)])
        self._by_dtype = measure_peaks(loop.device, dtypes)
        rates = ", ".join(f"{dtype} {tflops:.3g}" for dtype, tflops in self._by_dtype.items())
        self.source, self.reference = "measured", f"square matmuls timed before training: {rates} TFLOP/s"
        explain_once(
            f"The peak of {self._device_name} is measured, not rated ({rates} TFLOP/s), so MFU will be higher than "
            "it would be against the datasheet's peak."
        )

    def tflops(self, flops_by_dtype: Mapping[str, float]) -> float | None:
        """The peak for this mixture of dtypes. None if one of them has no peak."""
        return self._given or mixed_peak(flops_by_dtype, self._by_dtype)

    def explain_absence(self, flops_by_dtype: Mapping[str, float]) -> None:
        missing = " or ".join(sorted(flops_by_dtype.keys() - self._by_dtype.keys()))
        or_measure = "" if self.source == "measured" else f", or {self._spell('measure')}"
        message = (
            f"No {missing} peak is known for {self._device_name}, so FLOP/s are logged without MFU. Pass "
            f"{self._spell()} with its TFLOP/s{or_measure}."
        )
        if self._is_cpu:  # No CPU has a rating, so this is no news.
            explain_once(message)
        else:
            inform_once("peak:unknown", message)


# Measuring a peak. It waits for the device, so it runs only before training.

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}
_SIZES = (128, 256, 512, 1024, 2048, 4096)
#: We try no larger size once one matmul computes for this long, so that measuring a slow CPU dtype ends quickly.
_LONG_ENOUGH_S = 0.01
#: Each size is 8 times the work of the last. If the time grows less than this, it is mostly waiting, as for a busy
#: core, so we go on to the next size unless the time has reached `_TOO_LONG_S`.
_LEAST_GROWTH = 4
_TOO_LONG_S = 0.25
_TRIALS = 3
_MOST_REPEATS = 50


def measure_peaks(device: torch.device, dtypes: Iterable[str]) -> dict[str, float]:
    """The best TFLOP/s seen for each dtype that the device can multiply."""
    peaks = {}
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for name in dtypes:
            if name == "fp8" and private.scaled_mm is None:
                continue
            if name in _DTYPES and (name != "tf32" or has_tf32(device)):
                with _tf32_allowed(name == "tf32") if has_tf32(device) else contextlib.nullcontext():
                    if best := max(_rates(device, _DTYPES[name]), default=None):
                        peaks[name] = best
    return peaks


def _rates(device: torch.device, dtype: torch.dtype) -> Iterator[float]:
    """The TFLOP/s of ever larger matmuls. It ends early if the device lacks the dtype, or memory for the next size."""
    with contextlib.suppress(RuntimeError, ValueError):
        previous = math.inf
        for size in _SIZES:
            multiply = _matmul(size, dtype, device)
            _seconds_each(multiply, 1, device)  # Loads the kernel.
            repeats = min(int(_LONG_ENOUGH_S / _seconds_each(multiply, 1, device)) + 1, _MOST_REPEATS)
            trials = _TRIALS
            if device.type == "cpu":  # Time matmuls singly, so that other processes leave some uninterrupted.
                trials, repeats = trials * repeats, 1
            seconds = min(_seconds_each(multiply, repeats, device) for _ in range(trials))
            yield 2 * size**3 / seconds / 1e12
            if seconds >= _TOO_LONG_S or seconds >= max(_LONG_ENOUGH_S, _LEAST_GROWTH * previous):
                return
            previous = seconds


def _matmul(size: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    # Constant inputs draw less power and so run too fast. A private generator leaves the run's RNG state unchanged.
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=device, dtype=torch.float32).to(dtype)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=device, dtype=torch.float32)
        return lambda: private.scaled_mm(matrix, matrix.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    result = torch.empty_like(matrix)
    return lambda: torch.mm(matrix, matrix.T, out=result)


def _seconds_each(multiply: Callable[[], object], repeats: int, device: torch.device) -> float:
    if device.type == "cuda":  # CUDA events leave out the launch and the wake-up, which rival a fast matmul.
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        multiply()
        start.record(stream)
        for _ in range(repeats):
            multiply()
        end.record(stream)
        end.synchronize()
        return max(float(start.elapsed_time(end)), 1e-6) / 1e3 / repeats
    wait = getattr(torch, device.type).synchronize
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        multiply()
    wait()
    return (time.perf_counter() - started) / repeats


@contextlib.contextmanager
def _tf32_allowed(allowed: bool) -> Iterator[None]:
    if hasattr(torch.backends, "fp32_precision"):
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision
        matmul.fp32_precision = "tf32" if allowed else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = before
    else:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if allowed else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
