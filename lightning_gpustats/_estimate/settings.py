"""What is to be estimated: the card, and the Trainer's settings. Bad arguments are refused here."""

import csv
import functools
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from lightning_gpustats._core import arguments
from lightning_gpustats._format.units import MIB
from lightning_gpustats._torch.estimating import selection_of
from lightning_gpustats._torch.lightning import checkpointing_options, ddp_options

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true")
_PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
STRATEGIES = ("auto", "ddp", "fsdp")
_DDP_NAMES = {
    f"ddp{start}{end}"
    for start in ("", "_spawn", "_fork", "_notebook")
    for end in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
}
#: A card that is known only by its size is taken to pick kernels as this one does.
_ASSUMED_CARD = "H100"
#: Words in a card's name that say nothing about its memory, and are ignored when names are matched.
_IGNORED_WORD = re.compile(r"NVIDIA|TESLA|GEFORCE|RTX|GENERATION|BLACKWELL|SERVER|EDITION|HBM\d*E?|SXM\d*|PCIE|AC")
_SIZE_WORD = re.compile(r"(\d+)G(?:I?B)?")
#: A size in a name is a round figure: the "24 GB" of an L4 are 22.5 GiB.
_SIZE_TOLERANCE = 0.08


#: Takes the root module, and returns some of its submodules.
Selection = Callable[[nn.Module], list[nn.Module]]


class CardSpec(NamedTuple):
    name: str
    #: The total that nvidia-smi shows.
    memory_bytes: int
    #: CUDA's compute capability.
    capability: tuple[int, int]
    multiprocessors: int


@dataclass(frozen=True)
class Settings:
    card: CardSpec
    precision: str = "32-true"
    strategy: Literal["single", "ddp", "fsdp"] = "single"
    devices: int = 1
    accumulation: int = 1
    #: None keeps the size of the given batch.
    batch_size: int | None = None
    #: The modules that FSDP gathers one at a time. Without any, it gathers the whole model at once.
    fsdp_wrapped: Selection | None = None
    checkpointed: Selection | None = None
    #: DDP's `gradient_as_bucket_view`.
    gradients_are_buckets: bool = False


@functools.cache
def known_cards() -> list[CardSpec]:
    """The cards that can be described without being present."""
    text = resources.files(__package__).joinpath("card_memory.csv").read_text(encoding="utf-8")
    cards = []
    for row in csv.DictReader(text.splitlines()):
        major, minor = row["capability"].split(".")
        nbytes = int(row["memory_mib"]) * MIB
        cards.append(CardSpec(row["name"], nbytes, (int(major), int(minor)), int(row["multiprocessors"])))
    return cards


def _read_name(name: str) -> tuple[set[str], list[int]]:
    """Splits a card's name into the words that identify the model, and any sizes in GB."""
    words = re.findall(r"[A-Z0-9]+", re.sub(r"(?<=RTX)(?=\d)", " ", re.sub(r"(?<=\d) (?=GI?B\b)", "", name.upper())))
    sizes = [int(size[1]) for size in map(_SIZE_WORD.fullmatch, words) if size]
    return {word for word in words if not _IGNORED_WORD.fullmatch(word) and not _SIZE_WORD.fullmatch(word)}, sizes


def cards_called(name: str) -> list[CardSpec]:
    """One card for each size that the name may mean: "A100" gives two, and "A100-80GB" one."""
    model, sizes = _read_name(name)
    found: dict[int, CardSpec] = {}
    for card in known_cards():
        cards_model, cards_sizes = _read_name(card.name)  # The size in a GH200's name is that of its CPU's memory.
        is_that_size = all(abs(size * 1024 * MIB / card.memory_bytes - 1) < _SIZE_TOLERANCE for size in sizes)
        if cards_model == model and (is_that_size or sizes == cards_sizes):
            if card.name.upper().endswith(name.upper()):
                return [card]
            found.setdefault(card.memory_bytes, card)
    return list(found.values())


def short_name(card: CardSpec) -> str:
    return re.sub(r"NVIDIA |Tesla |GeForce |-SXM\d| HBM3| Generation| Blackwell.*", "", card.name)


def checked_card(gpu: Any, memory_gib: Any) -> CardSpec:
    nbytes = None if memory_gib is None else round(arguments.positive_number("memory_gib", memory_gib) * 1024 * MIB)
    choices = ", ".join(map(short_name, known_cards()))
    if gpu is None:
        if nbytes is not None:
            return cards_called(_ASSUMED_CARD)[0]._replace(name=f"{memory_gib:g} GiB card", memory_bytes=nbytes)
        if not torch.cuda.is_available():
            raise ValueError(f"There is no card here, so give memory_gib, or one of these as gpu: {choices}")
        present = torch.cuda.get_device_properties(0)
        return CardSpec(
            present.name, present.total_memory, (present.major, present.minor), present.multi_processor_count
        )
    if not isinstance(gpu, str):
        raise TypeError(f"gpu must be a card's name, not {gpu!r}. The choices are: {choices}")
    cards = cards_called(gpu)
    if not cards:
        raise ValueError(f"gpu={gpu!r} is not a known card. Give memory_gib instead, or one of: {choices}")
    if nbytes is not None:
        return cards[0]._replace(memory_bytes=nbytes)
    if len(cards) > 1:
        raise ValueError(f"gpu={gpu!r} comes in several sizes. Name one of: {', '.join(map(short_name, cards))}")
    return cards[0]


def checked_settings(card: CardSpec, precision: Any, strategy: Any, devices: Any, accumulation: Any) -> Settings:
    if (name := _PRECISION_ALIASES.get(str(precision), str(precision))) not in PRECISIONS:
        raise ValueError(f"precision={precision!r} is not known. The choices are: {', '.join(PRECISIONS)}")
    devices = arguments.whole_number("devices", devices, minimum=1)
    accumulation = arguments.whole_number("accumulate_grad_batches", accumulation, minimum=1)
    settings = _with_strategy(Settings(card, name, devices=devices, accumulation=accumulation), strategy)
    if settings.strategy == "fsdp" and name == "64-true":
        raise ValueError("FSDP does not support precision='64-true'")
    return settings


def _with_strategy(settings: Settings, strategy: Any) -> Settings:
    if isinstance(strategy, str) and strategy in (*STRATEGIES, *_DDP_NAMES):
        is_single = strategy == "auto" and settings.devices == 1
        return replace(settings, strategy="fsdp" if strategy == "fsdp" else "single" if is_single else "ddp")
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    if "DDPStrategy" in lineage and "DeepSpeedStrategy" not in lineage:
        are_buckets = ddp_options(strategy).get("gradient_as_bucket_view", False)
        return replace(settings, strategy="ddp", gradients_are_buckets=are_buckets)
    if "FSDPStrategy" not in lineage:
        choices = f"{', '.join(STRATEGIES)}, a DDPStrategy or an FSDPStrategy"
        raise ValueError(f"strategy={strategy!r} cannot be modelled. The choices are: {choices}")
    is_offloaded = strategy.cpu_offload.offload_params
    if strategy.sharding_strategy.name != "FULL_SHARD" or is_offloaded or strategy.mixed_precision:
        raise ValueError("An FSDPStrategy is modelled only with FULL_SHARD, and without cpu_offload or mixed_precision")
    options = checkpointing_options(strategy)
    fsdp_wrapped = _checked_policy(strategy.kwargs.get("auto_wrap_policy"))
    checkpointed = _checked_policy(options.get("auto_wrap_policy", options.get("check_fn")))
    return replace(settings, strategy="fsdp", fsdp_wrapped=fsdp_wrapped, checkpointed=checkpointed)


def _checked_policy(policy: Any) -> Selection | None:
    if (selection := selection_of(policy)) is None and policy is not None:
        raise ValueError("An FSDPStrategy's policies are modelled only as sets of classes, or as torch's CustomPolicy")
    return selection


def disabled_scaler(precision: str) -> torch.amp.GradScaler | None:
    """For a precision plugin. Given none, Lightning makes a scaler for CUDA, which warns where there is no card."""
    return torch.amp.GradScaler("cpu", enabled=False) if precision == "16-mixed" else None


def lightning_of(module: object) -> Any:
    """Whichever of Lightning's two packages a LightningModule was written for. For a plain model, either one."""
    imported = list(filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning"))))
    return next((package for package in imported if isinstance(module, package.LightningModule)), imported[0])
