"""What a rule returns, which is one of four things.

- A `Finding`.
- None, if the rule looked and all is well.
- `Unchecked`, if the run lacks the data.
- `NOT_APPLICABLE`, if the fault cannot occur in such a run or is looked for only on request.
"""

from typing import Literal, NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run

Severity = Literal["critical", "warning", "info"]
#: The figures behind a finding, for the JSON report, which leaves out those that are None.
Evidence = dict[str, float | str | None]

GPU_STATS, MEMORY_TRACER, TIME_TRACER = "GPUStatsMonitor", "MemoryTracerCallback", "TimeTracerCallback"

#: No speed rule judges a run that has fewer batches than this after warm-up, since their times are mostly noise.
FEWEST_BATCHES = 8
#: In a run of a few seconds, even a large share is too little time to act on.
SHORTEST_LOSS_S = 0.5
#: A run or a trace is input-bound if it waits for this share of a batch, and for this long.
INPUT_WAIT_SHARE = 0.15
INPUT_WAIT_MS = 2.0  # Lightning's own work of fetching a batch takes less than this.


class Loss(NamedTuple):
    """What a fault cost, which ranks the findings. Empty if it costs no time, or if that cannot be measured."""

    seconds: float | None = None
    #: How many times faster training could be if this fault alone were fixed completely.
    max_speedup: float | None = None

    @classmethod
    def of_share(cls, share: float, total_s: float) -> "Loss":
        """For a fault that takes `share` of some work that lasted `total_s`."""
        return cls(min(share, 1.0) * total_s, speedup_without(share))

    @classmethod
    def of_batches(cls, run: Run, share: float) -> "Loss":
        """For a fault that takes `share` of every ordinary batch's time."""
        return cls.of_share(share, run.batch_seconds)


class Where(NamedTuple):
    """The place that a finding names, as far as it is known. It is `place` in the JSON report."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    #: A module of the model, such as "blocks.0.mlp".
    module: str | None = None
    #: An argument, attribute or environment variable, spelled as the user would write it.
    setting: str | None = None
    rank: int | None = None

    @classmethod
    def in_module(cls, name: str) -> "Where":
        """For a module's name in a trace, where a name in brackets, such as "(optimizer)", is no module."""
        return cls(module=None if name.startswith("(") else name)


class Finding(NamedTuple):
    severity: Severity
    title: str
    #: The evidence as a sentence.
    explanation: str
    evidence: Evidence
    advice: list[str]
    loss: Loss = Loss()
    where: Where = Where()
    #: Other rules' findings that have the same cause, with their ids. Only the JSON shows them.
    includes: "tuple[tuple[str, Finding], ...]" = ()

    def gain(self, sentence: str) -> str:
        """`sentence` with the maximum speedup in place of its `{}`. Empty if the speedup is not known."""
        return sentence.format(units.speedup(self.loss.max_speedup)) if self.loss.max_speedup else ""


class Unchecked(NamedTuple):
    #: Why the rule could not be checked, or what would let it be, such as "add GPUStatsMonitor()".
    reason: str


class NotApplicable:
    """The outcome of a rule that does not apply. The report lists that rule neither as passed nor as unchecked."""


Outcome = Finding | Unchecked | NotApplicable | None

NOT_APPLICABLE = NotApplicable()
TOO_SHORT = Unchecked("too few steps were logged after warm-up")
NEEDS_RUN_FILES = Unchecked("it needs the files in gpustats/")


def needs(callback: str, run: Run, *wanted_keys: str) -> Unchecked:
    """Why a figure is absent: it was switched off, the driver cannot give it, or its callback did not log it."""
    for key in wanted_keys:
        for argument, group in (run.description.switched_off or {}).items():
            if key in group:
                return Unchecked(f"{GPU_STATS} was given {argument}=False")
        for device in run.description.devices:
            if reason := run.description.nvml_card(device.index).missing.get(key.format(i=device.index)):
                return Unchecked(f"NVML gave no {key.partition('/')[2]} ({reason})")
    if callback in run.description.callbacks:
        return Unchecked(f"{callback} logged no figure for it") if run.windows else TOO_SHORT
    if callback == GPU_STATS and not run.description.exists and not run.log.is_from_lightning:
        if run.cards:
            every_key = run.spelling.argument(GPU_STATS, "keys", "all")
            return Unchecked(f"its columns need {every_key}")
        if keys.INTRA_STEP in run.keys:
            return Unchecked("the file has no readings of a GPU")
    if callback in run.callbacks:
        return Unchecked(f"{callback} logged no figure for it") if callback == GPU_STATS else NEEDS_RUN_FILES
    return Unchecked(f"add {callback}()")


def all_ranks(run: Run) -> str:
    """The setting that makes every rank report its figures."""
    return run.spelling.argument(GPU_STATS, "all_ranks", True)


def why_no_trace(run: Run) -> str:
    """Why the report has no trace although the run had the time tracer, as the end of a sentence."""
    if run.is_bare_csv:
        return "its trace is in gpustats/"
    return run.description.time_tracer.problem or "it stored no trace"


def speedup_without(share: float) -> float | None:
    """How many times faster the work would be without this share of its time. None unless 0 < share < 1."""
    return 1 / (1 - share) if 0 < share < 1 else None
