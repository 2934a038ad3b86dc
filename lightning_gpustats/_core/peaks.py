"""Rated peaks: the dense TFLOP/s of one torch device, and the arithmetic in which it runs matmuls of each dtype."""

import csv
import functools
import re
from collections.abc import Mapping
from importlib import resources
from typing import Literal, NamedTuple

import torch

from lightning_gpustats._core.devices import card_name, tf32_settings

#: Which of torch's TF32 switches governs an operator.
MatmulKind = Literal["matmul", "convolution", "rnn"]

_DTYPE_NAMES = {
    torch.float64: "fp64",
    torch.complex128: "fp64",
    torch.float32: "fp32",
    torch.complex64: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.uint8: "int8",
}


def arithmetic_of(dtype: torch.dtype, device: torch.device, kind: MatmulKind = "matmul") -> str:
    """The column of the peak table for matmuls of this dtype, under torch's present settings."""
    name = _DTYPE_NAMES.get(dtype) or str(dtype).removeprefix("torch.")
    if name.startswith(("float8", "float4")):
        return f"fp{name[5]}"
    if name == "fp32" and has_tf32(device):
        # Without cuDNN, convolutions and RNNs become matmuls.
        return "tf32" if tf32_settings()[kind if torch.backends.cudnn.enabled else "matmul"] else name
    return name


def has_tf32(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    properties = torch.cuda.get_device_properties(device)
    return bool(properties.gcnArchName.startswith("gfx94") if torch.version.hip else properties.major >= 8)


# The table of rated peaks

_DTYPES = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8")
# Words of a card's name that do not affect its rate: the maker, the brand, the memory, and the socket of its default
# form. VF marks a card in a virtual machine, where the number of compute units shows whether it is the whole card.
_IGNORED_WORD = re.compile(r"NVIDIA|TESLA|GEFORCE|AMD|INSTINCT|GENERATION|\d+GB?|HBM\d*E?|3E|SXM\d*|OAM|AC|VF")
_MIG_PROFILE = re.compile(r"\s+MIG\s+(?:(\d+)c\.)?(\d+)g\.\S*$", re.IGNORECASE)
_MIG_SLICES = 7
#: A dtype with no rate is left out of a mixture if it has less than this share of the FLOPs.
_NEGLIGIBLE = 1e-3


class Rating(NamedTuple):
    tflops: dict[str, float]
    #: The table's row and where its figures came from.
    reference: str


def _model_words(name: str) -> frozenset[str]:
    """The words that identify a card. Matching substrings would take an L40 for an L4, and a GB200 for a B200."""
    return frozenset(word for word in re.findall(r"[A-Z0-9]+", name.upper()) if not _IGNORED_WORD.fullmatch(word))


@functools.cache
def _table() -> dict[frozenset[str], dict[str, str]]:
    text = resources.files(__package__).joinpath("peak_tflops.csv").read_text(encoding="utf-8")
    return {_model_words(row["name"]): row for row in csv.DictReader(text.splitlines())}


def _row_for(name: str, multiprocessors: int) -> dict[str, str] | None:
    """One name can stand for two cards, as "MI250X/MI250" does. Their numbers of compute units tell them apart."""
    rows = [_table().get(_model_words(model)) for model in name.split("/")]
    if len(rows) == 1:
        return rows[0]
    return next((row for row in rows if row and row["multiprocessors"] == str(multiprocessors)), None)


def rating_by_name(name: str, multiprocessors: int) -> Rating | None:
    """The card's rating, or None if unknown. `multiprocessors` matters only for a MIG slice and for AMD's cards."""
    profile = _MIG_PROFILE.search(name)
    row = _row_for(name[: profile.start()] if profile else name, multiprocessors)
    if row is None:
        return None
    share, reference, whole = 1.0, f"{row['name']}: {row['source']}", row["multiprocessors"]
    if profile:
        # MIG leaves some multiprocessors unused, so counting a slice in sevenths of the card overstates it a little.
        share = min(multiprocessors / int(whole) if whole else int(profile[1] or profile[2]) / _MIG_SLICES, 1.0)
        reference += f"; times {share:.3f} for the MIG slice"
    elif row["name"].startswith("AMD") and whole and multiprocessors < int(whole):
        # A partition of one of these cards keeps the whole card's name.
        share = multiprocessors / int(whole)
        reference += f"; times {share:.3f} for a partition with {multiprocessors} of {whole} compute units"
    return Rating({dtype: float(row[dtype]) * share for dtype in _DTYPES if row[dtype]}, reference)


def rating_of(device: torch.device) -> Rating | None:
    if device.type != "cuda":
        return None
    return rating_by_name(card_name(device), torch.cuda.get_device_properties(device).multi_processor_count)


def rated_peaks(device: torch.device) -> dict[str, float]:
    """Dense TFLOP/s by dtype, scaled for a MIG slice. Empty for an unknown device."""
    rating = rating_of(device)
    return {} if rating is None else rating.tflops


def mixed_peak(flops_by_dtype: Mapping[str, float], tflops: Mapping[str, float]) -> float | None:
    """The rate at which this work would run with each part at its own peak. None if a part has no peak."""
    rated = unrated = time = 0.0
    for dtype, flops in flops_by_dtype.items():
        if dtype in tflops:
            rated += flops
            time += flops / tflops[dtype]
        else:
            unrated += flops
    return rated / time if time and unrated <= _NEGLIGIBLE * rated else None
