"""What to change when a step is too large for the card, each with what it would save."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._memory.model_data import Foreseen
from lightning_gpustats._report.advice import Wording

#: A change that frees less than this share of what the step needed is not worth proposing.
_WORTHWHILE_SHARE = 0.1
_ESTIMATE = "`lightning-gpustats estimate` says what would fit, without the card."


class Setup(NamedTuple):
    """How the run trains."""

    precision: str
    wording: Wording
    world_size: int = 1
    is_sharded: bool = False
    has_bfloat16: bool = True
    #: Given in the first training step only. After that, what is allocated shows the same.
    foreseen: Foreseen = Foreseen()


class _Remedy(NamedTuple):
    #: A sentence, with `{}` for the saving.
    text: str
    saving: float


def model_data_bytes(report: Mapping[str, Any], setup: Setup) -> int:
    """Weights, gradients and optimizer state, which no batch size changes."""
    kinds, foreseen = report["kinds"], setup.foreseen
    return int(kinds["parameters"] + max(kinds["gradients"], foreseen.gradients) + _state_bytes(report, setup))


def _state_bytes(report: Mapping[str, Any], setup: Setup) -> int:
    asked_for = (report["requested_bytes"] or 0) if _is_making_state(report) else 0
    return int(setup.foreseen.state or report["kinds"]["optimizer"] + asked_for)


def _is_making_state(report: Mapping[str, Any]) -> bool:
    kinds = report["kinds"]
    return bool(report["phase"] == "optimizer" and report["step"] == 0 and kinds["optimizer"] < 2 * kinds["gradients"])


def advice_for_model_data(report: Mapping[str, Any], setup: Setup) -> list[str]:
    """Where the card could not hold the step even with no batch at all."""
    return _in_words(list(_for_model_data(report, setup)), model_data_bytes(report, setup))


def advice_for_size(report: Mapping[str, Any], setup: Setup) -> list[str]:
    if report["phase"] == "between batches":
        return [
            "See the traceback: if it is in a hook, such as one that joins an epoch's outputs or computes a metric, "
            "do that work on the CPU or in pieces.",
            "If it is in moving a batch to the GPU, lower the batch size.",
            *_in_words(list(_keep_less(report, setup)), report["allocated_bytes"]),
        ]
    if report["stage"] == "setup" and report["phase"] != "moving the model":
        return ["See the traceback, and keep what that line makes on the CPU until a step needs it.", _ESTIMATE]
    remedies = list(
        _for_a_model_that_does_not_fit(report, setup) if report["stage"] == "setup" else _remedies(report, setup)
    )
    advice = _in_words(remedies, report["allocated_bytes"] + (report["requested_bytes"] or 0))
    if report["stage"] not in ("train", "setup"):
        return [*advice, "Do not keep the steps' outputs on the GPU."]
    return advice or ["No usual change would free much here. See the traceback and the snapshot for what holds memory."]


def _in_words(remedies: list[_Remedy], needed: int) -> list[str]:
    worthwhile = [remedy for remedy in remedies if remedy.saving >= _WORTHWHILE_SHARE * needed]
    # The batch size is the easiest to change, so it keeps its place at the top.
    worthwhile.sort(key=lambda remedy: (not remedy.text.startswith("Lower the batch"), -remedy.saving))
    return [remedy.text.replace("{}", units.size(remedy.saving)) for remedy in worthwhile]


def _for_a_model_that_does_not_fit(report: Mapping[str, Any], setup: Setup) -> Iterator[_Remedy]:
    weights = report["model_bytes"]
    if not setup.is_sharded:
        yield _shard(weights, setup, "; build it in configure_model(), and wrap each block")
    if not setup.precision.endswith("16-true"):
        yield _Remedy('Keep the weights in half precision, with precision="bf16-true", which saves {}.', weights / 2)


def _remedies(report: Mapping[str, Any], setup: Setup) -> Iterator[_Remedy]:
    """Savings of activations are of those held or asked for when memory ran out. The whole step would save more."""
    kinds, size, requested = report["kinds"], report["batch_size"], report["requested_bytes"] or 0
    is_updating = report["phase"] == "optimizer"
    growing = 0 if is_updating else kinds["activations"] + report["batch_bytes"] + requested

    yield from _keep_less(report, setup)
    if size != 1:
        smaller = "Lower the batch size" + (f" from {size} to {size // 2}" if size else " by half")
        if report["stage"] != "train":
            yield _Remedy(f"{smaller} in this stage's loader, which saves about {{}}.", growing / 2)
            return
        yield _Remedy(f"{smaller}, which saves about {{}}, and {setup.wording.accumulate_more} to match.", growing / 2)
    if report["stage"] != "train":
        return
    if not is_updating:
        yield _checkpoint(report)
    if setup.precision.startswith("32"):
        half = setup.wording.bfloat16 if setup.has_bfloat16 else setup.wording.float16
        # Autocast halves most activations, and adds a half-size copy of the weights.
        yield _Remedy(f"Use {half}, which saves up to {{}}.", (growing - kinds["parameters"]) / 2)
    if is_updating and not _is_making_state(report):
        text = "Give the optimizer `fused=True` or `foreach=False`, which saves the copy that it makes, up to {}."
        yield _Remedy(text, max(requested, kinds["gradients"]))
    yield from _for_model_data(report, setup)


def _keep_less(report: Mapping[str, Any], setup: Setup) -> Iterator[_Remedy]:
    if (kept := report["kinds"]["kept"]) < _WORTHWHILE_SHARE * report["limit_bytes"]:
        return  # Every run keeps a little, such as cuBLAS's workspaces.
    text = "Move what stays on the GPU between steps to the CPU, such as stored outputs, data or a copy of the model"
    if setup.world_size > 1 and not setup.is_sharded:
        text += ", and give DDP `gradient_as_bucket_view=True`"
    yield _Remedy(f"{text}, which saves up to {{}}.", kept)


def _for_model_data(report: Mapping[str, Any], setup: Setup) -> Iterator[_Remedy]:
    yield _shard(model_data_bytes(report, setup), setup)
    yield _Remedy("Use an optimizer with less state. 8-bit Adam saves about {}.", 0.75 * _state_bytes(report, setup))


def _shard(model_data: float, setup: Setup, how: str = "") -> _Remedy:
    if setup.is_sharded:
        return _Remedy(
            f"Shard the model over {2 * setup.world_size} GPUs, which saves about {{}} on each.", model_data / 2
        )
    cards = max(2, setup.world_size)
    text = f"Shard the model with {setup.wording.shard}{how}. Over {cards} GPUs that saves up to {{}} on each."
    return _Remedy(text, model_data * (1 - 1 / cards))


def _checkpoint(report: Mapping[str, Any]) -> _Remedy:
    """One checkpointed part is recomputed at a time, so its own activations are not saved."""
    activations = report["kinds"]["activations"]
    if block := report["repeated_block"]:
        saving = activations * block["activation_share"] * (1 - 1 / block["count"])
        return _Remedy(f"Use activation checkpointing on each {block['name']}, which saves up to {{}}.", saving)
    most = max((row["activation_bytes"] for row in report["modules"]), default=0)
    text = "Use activation checkpointing on the first half of the model, which saves up to {}."
    return _Remedy(text, min(activations / 2, activations - most))
