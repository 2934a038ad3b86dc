"""Measures a device's peak by timing matrix products. It waits for the device, so it runs only before training."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from lightning_gpustats._core.peaks import has_tf32
from lightning_gpustats._torch import private

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}
_SIZES = (128, 256, 512, 1024, 2048, 4096)
#: No larger size is tried once a product's own work takes this long, which keeps slow dtypes on a CPU brief.
_LONG_ENOUGH_S = 0.01
#: Each size is eight times the work of the last. A time that grows less than this is a wait, as for a busy core.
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
    # The device lacks this dtype, or has no memory for the next size.
    with contextlib.suppress(RuntimeError, ValueError):
        previous = math.inf
        for size in _SIZES:
            multiply = _product(size, dtype, device)
            _seconds_each(multiply, 1, device)  # Loads the kernel.
            repeats = min(int(_LONG_ENOUGH_S / _seconds_each(multiply, 1, device)) + 1, _MOST_REPEATS)
            trials = _TRIALS
            if device.type == "cpu":  # One at a time, so that some fit between other processes' turns.
                trials, repeats = trials * repeats, 1
            seconds = min(_seconds_each(multiply, repeats, device) for _ in range(trials))
            yield 2 * size**3 / seconds / 1e12
            if seconds >= _TOO_LONG_S or seconds >= max(_LONG_ENOUGH_S, _LEAST_GROWTH * previous):
                return
            previous = seconds


def _product(size: int, dtype: torch.dtype, device: torch.device) -> Callable[[], object]:
    # Random values, since constant ones draw less power and so run faster. A generator of our own leaves the run's.
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(size, size, generator=generator, device=device, dtype=torch.float32).to(dtype)
    if dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=device, dtype=torch.float32)
        return lambda: private.scaled_mm(matrix, matrix.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    result = torch.empty_like(matrix)
    return lambda: torch.mm(matrix, matrix.T, out=result)


def _seconds_each(multiply: Callable[[], object], repeats: int, device: torch.device) -> float:
    if device.type == "cuda":  # Events leave out the launch and the wake-up, which rival a fast product.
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
