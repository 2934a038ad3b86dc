"""Units, and numbers as people read them: about three significant digits, in a unit of fitting size."""

import math

MIB = 2**20


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def figure(value: float) -> str:
    if value >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(value * 1.0005))}f}" if value >= 1e-4 else f"{value:.1e}"


def count(value: float) -> str:
    return f"{value:,.0f}"


def counted(value: float, noun: str, plural: str = "") -> str:
    return f"{count(value)} {noun if round(value) == 1 else plural or noun + 's'}"


def _scaled(value: float, units: dict[str, float]) -> str:
    """`units` go from the smallest to the largest."""
    unit = next((unit for unit, scale in reversed(units.items()) if value >= scale * 0.9995), next(iter(units)))
    return f"{figure(value / units[unit])} {unit}"


def percent(fraction: float) -> str:
    if 0 < fraction < 0.0005:
        return "<0.1%"
    return f"{fraction:.1%}" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def memory(mib: float) -> str:
    if mib < 2**-10:
        return f"{mib * MIB:.0f} B"
    return _scaled(mib, {"KiB": 2**-10, "MiB": 1, "GiB": 2**10})


def size(nbytes: float) -> str:
    return memory(nbytes / MIB)


def seconds(value: float) -> str:
    return duration(value * 1e3)


def duration(ms: float) -> str:
    if ms == 0:
        return "0 ms"
    return _scaled(ms, {"µs": 1e-3, "ms": 1, "s": 1e3, "min": 6e4, "h": 3.6e6})


def part_of(part_ms: float, whole_ms: float, whole: str) -> str:
    """Such as "2.00 ms of each 8.00 ms batch (25%)", where `whole` is "each {} batch"."""
    return f"{duration(part_ms)} of {whole.format(duration(whole_ms))} ({percent(part_ms / (whole_ms or 1.0))})"


def energy(joules: float) -> str:
    return _scaled(joules, {"µJ": 1e-6, "mJ": 1e-3, "J": 1, "kJ": 1e3, "kWh": 3.6e6})


def flop_rate(tflops: float) -> str:
    return _scaled(tflops, {"MFLOP/s": 1e-6, "GFLOP/s": 1e-3, "TFLOP/s": 1})


def speedup(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:,.1f}x"
