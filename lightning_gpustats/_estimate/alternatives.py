"""What else would fit. Each row is a rehearsal of its own, apart from FSDP's, which can share one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_gpustats._estimate.errors import NoEstimate
from lightning_gpustats._estimate.limits import uncovered, verdict_on
from lightning_gpustats._estimate.rehearsal import Rehearsal, Rehearser
from lightning_gpustats._estimate.repeated import repeated_blocks
from lightning_gpustats._estimate.result import Alternative
from lightning_gpustats._estimate.settings import Settings
from lightning_gpustats._report.fit import has_bfloat16

_CARD_COUNTS = (2, 4, 8, 16, 32, 64)


def alternatives(
    rehearser: Rehearser, settings: Settings, given: Rehearsal, largest_batch: int | None, limits: list[str]
) -> list[Alternative]:
    """A change that cannot be rehearsed is explained in `limits`."""
    is_partial = any(uncovered(given))

    def rows_for(change: str, changed: Settings, card_counts: tuple[int, ...] = ()) -> list[Alternative]:
        verdicts, rehearsal = {}, None
        for count in card_counts or (changed.devices,):
            on_these_cards = replace(changed, devices=count)
            try:
                if rehearsal is None or rehearsal.has_gathered:  # What is gathered grows with the number of cards.
                    rehearsal = rehearser.rehearse(on_these_cards)
            except NoEstimate as error:
                limits.append(f"There is no figure for: {change}. {error}")
                return []
            verdicts[count] = verdict_on(rehearsal, on_these_cards)
            if not is_partial:  # Otherwise every row has a reason for getting no `yes` already.
                limits.extend(f"With {change}: {gap}" for gap in uncovered(rehearsal) if gap not in "".join(limits))
        size = changed.batch_size or rehearser.batch_size
        return [Alternative(change, count, size, one.peak_bytes, one.fits) for count, one in verdicts.items()]

    rows = []
    savings = dict(_savings(settings, given))
    for change, changed in (*savings.items(), *_smaller_batches(rehearser, settings, given, largest_batch)):
        rows += rows_for(change, replace(settings, **changed))
    if settings.precision != "64-true":
        block = given.repeated_class
        sharding = f"FSDP with auto_wrap_policy={{{block}}}" if block and not settings.sharded_apart else "FSDP"
        sharded = replace(settings, strategy="fsdp", sharded_apart=settings.sharded_apart or repeated_blocks)
        rows += rows_for(sharding, sharded, _CARD_COUNTS)
        if savings and not any(row.fits == "yes" for row in rows):
            for changed in savings.values():
                sharded = replace(sharded, **changed)
            together = rows_for(
                f"FSDP and {' and '.join(change.partition(' of ')[0] for change in savings)}", sharded, _CARD_COUNTS
            )
            rows += [row for row in together if row.fits == "yes"][:1] or together[-1:]
    return rows


def _savings(settings: Settings, given: Rehearsal) -> Iterator[tuple[str, dict[str, Any]]]:
    if settings.precision == "32-true":
        precision = "bf16-mixed" if has_bfloat16(settings.card.capability) else "16-mixed"
        yield f'precision="{precision}"', {"precision": precision}
    if given.checkpointable and settings.checkpointed is None:
        checkpointed = {"checkpointed": lambda root: list(map(root.get_submodule, given.checkpointable))}
        yield f"activation checkpointing of each {given.checkpointable_class}", checkpointed


def _smaller_batches(
    rehearser: Rehearser, settings: Settings, given: Rehearsal, largest_batch: int | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """These keep the samples in one optimizer step, and spread them over more batches or more cards."""
    if largest_batch is None or rehearser.batch_size is None:
        return
    parts = 2
    while (
        parts < _CARD_COUNTS[-1]
        and parts < rehearser.batch_size
        and -(-rehearser.batch_size // parts) > largest_batch > 0
    ):
        parts *= 2
    size = -(-rehearser.batch_size // parts)
    if given.is_automatic and size < rehearser.batch_size:
        accumulation = settings.accumulation * parts
        yield f"accumulate_grad_batches={accumulation}", {"batch_size": size, "accumulation": accumulation}
    if settings.strategy != "fsdp":
        yield "DDP", {"batch_size": size, "strategy": "ddp", "devices": settings.devices * parts}
