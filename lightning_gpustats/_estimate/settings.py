"""What is to be estimated: the card, and the Trainer's settings. Bad arguments are refused here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from lightning_gpustats._core import arguments
from lightning_gpustats._estimate.card_memory import CardSpec, cards_called, known_cards, short_name
from lightning_gpustats._format.units import MIB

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

#: Given the whole module, it picks some of its submodules.
Selection = Callable[[nn.Module], list[nn.Module]]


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
    sharded_apart: Selection | None = None
    checkpointed: Selection | None = None
    #: DDP's `gradient_as_bucket_view`.
    gradients_are_buckets: bool = False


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
    parallelism = _read_strategy(strategy, devices)
    if parallelism["strategy"] == "fsdp" and name == "64-true":
        raise ValueError("FSDP does not support precision='64-true'")
    return Settings(card, name, devices=devices, accumulation=accumulation, **parallelism)


def _read_strategy(strategy: Any, devices: int) -> dict[str, Any]:
    if isinstance(strategy, str) and strategy in (*STRATEGIES, *_DDP_NAMES):
        return {"strategy": "fsdp" if strategy == "fsdp" else "single" if (strategy, devices) == ("auto", 1) else "ddp"}
    lineage = {cls.__name__ for cls in type(strategy).__mro__}
    if "DDPStrategy" in lineage and "DeepSpeedStrategy" not in lineage:
        return {"strategy": "ddp", "gradients_are_buckets": strategy._ddp_kwargs.get("gradient_as_bucket_view", False)}
    if "FSDPStrategy" not in lineage:
        choices = f"{', '.join(STRATEGIES)}, a DDPStrategy or an FSDPStrategy"
        raise ValueError(f"strategy={strategy!r} cannot be modelled. The choices are: {choices}")
    if (
        strategy.sharding_strategy.name != "FULL_SHARD"
        or strategy.cpu_offload.offload_params
        or strategy.mixed_precision
    ):
        raise ValueError("An FSDPStrategy is modelled only with FULL_SHARD, and without cpu_offload or mixed_precision")
    checkpointing = strategy._activation_checkpointing_kwargs
    return {
        "strategy": "fsdp",
        "sharded_apart": _selection(strategy.kwargs.get("auto_wrap_policy")),
        "checkpointed": _selection(checkpointing.get("auto_wrap_policy", checkpointing.get("check_fn"))),
    }


def _selection(policy: Any) -> Selection | None:
    if policy is None:
        return None
    if not hasattr(policy, "_run_policy"):
        raise ValueError("An FSDPStrategy's policies are modelled only as sets of classes, or as torch's CustomPolicy")
    return lambda root: list(policy._run_policy(root, set(), {}))
