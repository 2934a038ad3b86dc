"""What `estimate_memory` returns."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_gpustats._estimate.verdict import Fits
from lightning_gpustats._format.blocks import worth_showing
from lightning_gpustats._format.units import percent, size
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION
from lightning_gpustats._report.render.terminal import Screen

_SHOWN_BLOCKS = 6
_VERDICTS = {
    "yes": ("It fits", "good"),
    "borderline": ("It may not fit", "warning"),
    "no": ("It does not fit", "critical"),
}


@dataclass(frozen=True)
class BlockMemory:
    """A module's part of the peak, with its children included."""

    name: str
    """The module's name. Repeated blocks share one, such as `layers.*.mlp`."""
    count: int
    """How many modules the name stands for."""
    memory_bytes: int
    """What all of them together hold at the peak."""


@dataclass(frozen=True)
class Alternative:
    """The same training with something changed."""

    change: str
    """What to change, in words."""
    devices: int
    """The number of cards."""
    batch_size: int | None
    """The batch size on each card, or None if the batch does not show one."""
    peak_bytes: int
    """What `torch.cuda.max_memory_allocated()` would give on each card."""
    fits: Fits
    """Either "yes", "borderline" or "no", as for the estimate itself."""


@dataclass(frozen=True, repr=False)
class MemoryEstimate:
    """The memory that training takes on each card. Printing it gives a short report."""

    gpu: str
    """The card's name."""
    capacity_bytes: int
    """The card's total memory, as nvidia-smi shows it."""
    batch_size: int | None
    """The first dimension of the batch's first tensor, or its number of graphs. None if it shows neither."""
    peak_bytes: int
    """What `torch.cuda.max_memory_allocated()` would give."""
    needed_bytes: tuple[int, int]
    """The least and the most that nvidia-smi would show, with the allocator's cache and the CUDA context."""
    fits: Fits
    """Either "yes", "borderline" or "no".

    It is "no" if the tensors and the smallest CUDA context overflow the card. It is "yes" if there is room for the
    allocator's gaps, a 640 MiB context, the driver's 2.3%, cuDNN's and NCCL's workspaces, and 4% more, and if
    nothing is `uncovered`.
    """
    max_batch_size: int | None
    """The largest batch that gets "yes", to within 2%. It is 0 if none does. If it is None, `limits` says why."""
    kinds: dict[str, int]
    """Bytes at the peak by kind of tensor, such as "parameters" and "activations". They add up to `peak_bytes`."""
    modules: list[BlockMemory]
    """Each block's part of the peak, largest first."""
    alternatives: list[Alternative]
    """The same training with mixed precision, checkpointing, accumulation, DDP or FSDP, and whether each fits."""
    limits: list[str]
    """What this estimate leaves out or assumes, as sentences."""
    uncovered: list[str]
    """The entries of `limits` that name memory which is known of but not counted. Any entry rules out "yes"."""

    def to_dict(self) -> dict[str, Any]:
        """Return every attribute as plain data, which is what `lightning-gpustats estimate --json` prints."""
        fields = {**dataclasses.asdict(self), "needed_bytes": list(self.needed_bytes)}
        return {"format_version": JSON_FORMAT_VERSION, **fields}

    def __repr__(self) -> str:
        show_estimate(self, screen := Screen())
        return screen.render().rstrip()


def show_estimate(estimate: MemoryEstimate, screen: Screen) -> None:
    words, style = _VERDICTS[estimate.fits]
    low, high = map(size, estimate.needed_bytes)
    batch = "" if estimate.batch_size is None else f" with a batch of {estimate.batch_size:,}"
    screen.paragraph(f"{words} on the {estimate.gpu}{batch}.", label=f"{estimate.fits}: ", label_style=style)
    capacity, peak = size(estimate.capacity_bytes), size(estimate.peak_bytes)
    screen.paragraph(f"It needs {low} to {high} of {capacity}. Tensors peak at {peak}.")
    for limit in estimate.uncovered:
        screen.paragraph(limit, label="Not counted: ", label_style="warning")
    if estimate.max_batch_size:
        screen.paragraph(f"The largest batch that safely fits is {estimate.max_batch_size:,}.")
    elif estimate.max_batch_size == 0:
        screen.paragraph("Not even a batch of 1 safely fits.")
    kinds = [(kind, nbytes) for kind, nbytes in sorted(estimate.kinds.items(), key=lambda item: -item[1]) if nbytes]
    shown = worth_showing({block.name: block.memory_bytes for block in estimate.modules}, _SHOWN_BLOCKS)
    blocks = [
        (block.name + (f" (x{block.count})" if block.count > 1 else ""), block.memory_bytes)
        for block in estimate.modules
        if block.name in shown
    ]
    for title, parts in (("At the peak, by kind", kinds), ("By block", blocks)):
        rows = [[name, size(nbytes), percent(nbytes / estimate.peak_bytes)] for name, nbytes in parts]
        screen.table([title, "", ""], rows, right=range(1, 3))
    rows = [
        [row.change, str(row.devices), f"{row.batch_size:,}" if row.batch_size else "-", size(row.peak_bytes), row.fits]
        for row in _until_each_fits(estimate.alternatives)
    ]
    screen.table(["What else would fit", "Cards", "Batch", "Peak", "Fits"], rows, right=range(1, 5))
    screen.gap()
    for limit in estimate.limits:
        if limit not in estimate.uncovered:
            screen.paragraph(limit, label="Limit: ", label_style="dim")


def _until_each_fits(alternatives: list[Alternative]) -> Iterator[Alternative]:
    """Drops a change's rows after the first that fits, since those for more cards tell nothing new."""
    fitting: set[str] = set()
    for row in alternatives:
        if row.change not in fitting:
            yield row
        if row.fits == "yes":
            fitting.add(row.change)
