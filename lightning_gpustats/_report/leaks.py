"""Puts a leak's holder into words, for the report's findings and for the message at an out-of-memory error."""

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import file_name, line_in_words
from lightning_gpustats._format.schema import Leak


def _name(leak: Leak) -> str:
    """A variable is quoted, since its name may read as a plain word."""
    return f"`{leak.holder}`" if leak.holder.isidentifier() else leak.holder


def culprit(leak: Leak) -> str:
    """The end of a title, such as "in Model.outputs" or "from train.py:12"."""
    return f"in {_name(leak)}" if leak.holder else f"from {file_name(leak.file)}:{leak.line}"


def describe(leak: Leak) -> str:
    file = file_name(leak.file)
    if not leak.holder:
        size = units.size(leak.gained_bytes)
        return f"{line_in_words(leak.function, file, leak.line)} allocated {size} in one step that was never freed."
    subject = f"The metric {_name(leak)}" if leak.kind == "metric" else _name(leak)
    if leak.function:
        subject += f", in {leak.function} ({file}),"
    elif leak.kind == "variable":
        subject += f", a global of {file}," if file else ", a global,"
    gain = units.size(leak.gained_bytes) if leak.gained_bytes else units.counted(leak.gained_nodes, "node")
    verb = "keeps an autograd graph that grew" if leak.gained_nodes else "grew"
    # The holder is watched for fewer steps than the memory is, so only their rates can be compared.
    rate = f", or {units.size(leak.gained_bytes / leak.steps)} a step" if leak.gained_bytes and leak.steps > 1 else ""
    return f"{subject} {verb} by {gain} in {units.counted(leak.steps, 'step')}{rate}."


def advise(leak: Leak, *, is_on_card: bool) -> list[str]:
    name = _name(leak)
    if not leak.holder:
        return [
            f"Find what keeps the result of {file_name(leak.file)}:{leak.line}, or a tensor computed from it "
            "without detach(). No attribute or variable of yours was seen to, so look at the libraries that receive it."
        ]
    if leak.kind == "metric":
        advice = [f"Call reset() on {name} once you have read it, at the latest after each epoch."]
        if leak.gained_nodes:
            advice.insert(0, f"Pass detached tensors to {name}.")
        return advice + ["If one epoch's inputs are too many for the card, give it compute_on_cpu=True."] * is_on_card
    if leak.gained_nodes and not leak.is_container:
        return [
            f"Call detach() on what goes into {name}, such as each term of a running total, or a state that is carried "
            "to the next step."
        ]
    if leak.gained_nodes:
        return [f"Call detach() or item() on what goes into {name}: each tensor there keeps its step's whole graph."]
    smaller = "move what goes into it to the CPU" if is_on_card else "write what goes into it to disk"
    advice = [f"Empty {name} once you have used it, at the latest after each epoch, or {smaller}."]
    if leak.kind == "closure":
        advice.append(f"If {leak.function} is a hook, call remove() on its handle once you have what you need.")
    return advice
