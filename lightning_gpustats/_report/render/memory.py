"""The page's tables of memory: by kind in a traced step, and the whole card as it ran out."""

from typing import NamedTuple

from lightning_gpustats._format.memory import TRACED_KINDS, kind_label
from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.read.traces import FailedStep


class KindRow(NamedTuple):
    name: str
    label: str
    most_mib: float
    #: None where the run has no trace to say so.
    at_peak_mib: float | None


class CardPart(NamedTuple):
    #: The class that gives its colour.
    tone: str
    label: str
    mib: float


class OutOfMemory(NamedTuple):
    step: FailedStep
    #: They add up to the card, as far as the report gives its size.
    parts: list[CardPart]
    #: Whether a resume has got past that step.
    is_past: bool


def kind_rows(diagnosis: Diagnosis) -> list[KindRow]:
    at_peak = diagnosis.run.trace.at_peak_mib if diagnosis.run.trace else {}
    has_peak = any(at_peak.get(kind) for kind in TRACED_KINDS)
    return [
        KindRow(kind, kind_label(kind), most, at_peak.get(kind, 0.0) if has_peak else None)
        for kind in TRACED_KINDS
        if (most := diagnosis.summary.get(f"{kind}_mib"))
    ]


def out_of_memory(diagnosis: Diagnosis) -> OutOfMemory | None:
    """Of the rank that the finding is about."""
    finding = diagnosis.findings.get("out-of-memory")
    if finding is None:
        return None
    step = next(report for report in diagnosis.run.oom_reports if report.rank == finding.evidence["rank"])
    return OutOfMemory(step, _card_parts(step), is_past=finding.severity != "critical")


def _card_parts(step: FailedStep) -> list[CardPart]:
    parts = [CardPart(kind, kind_label(kind), step.kinds_mib.get(kind, 0.0)) for kind in TRACED_KINDS]
    if step.reserved_mib is not None and step.allocated_mib is not None:
        parts.append(CardPart("unused", "reserved but unused", step.reserved_mib - step.allocated_mib))
    if step.reserved_mib is not None and step.total_mib is not None and step.free_mib is not None:
        outside_mib = step.total_mib - step.free_mib - step.reserved_mib
        parts.append(CardPart("outside", "CUDA and other processes", outside_mib))
        parts.append(CardPart("free", "free", step.free_mib))
    return [part for part in parts if part.mib > 0]
