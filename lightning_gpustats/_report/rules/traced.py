"""Rules on what a profiler's trace shows: pageable copies, exposed communication, unfused kernels and the loader."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import BETWEEN_STEPS, ELSEWHERE, OPTIMIZER, OUTSIDE_MODULES
from lightning_gpustats._format.schema import Cause
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import with_notable_rest
from lightning_gpustats._report.rules.finding import (
    INPUT_WAIT_MS,
    INPUT_WAIT_SHARE,
    NEEDS_RUN_FILES,
    NOT_APPLICABLE,
    TIME_TRACER,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    Where,
    all_ranks,
)
from lightning_gpustats._report.rules.idle import traced_seconds
from lightning_gpustats._report.rules.lines import HotLine, PricedStack, holding_most, lines_of

# A cause is reported if its fix could save this share of a batch.
PAGEABLE_SHARE = 0.05
COMMUNICATION_SHARE = 0.10
UNFUSED_SHARE = 0.15
ATTENTION_SHARE = 0.05

_MOST_PLACES = 3


def in_module(module: str) -> str:
    return module.strip("()") if module in (BETWEEN_STEPS, OUTSIDE_MODULES) else f"in {module}"


def _each_batch(waterfall: Waterfall) -> str:
    """A phrase such as "each 20 ms batch", or "the trace's 20 ms" if the trace has no step marks."""
    length = units.duration(waterfall.batch_ms)
    return f"each {length} batch" if waterfall.profile.steps else f"the trace's {length}"


class _CauseInTrace(NamedTuple):
    """Every place where a trace shows one cause of slowness. The times are scaled to one ordinary batch."""

    run: Run
    waterfall: Waterfall
    causes: list[Cause]

    @property
    def ms(self) -> float:
        return sum(self.waterfall.ms_per_batch(cause.ms, cause.module) for cause in self.causes)

    @property
    def avoidable_ms(self) -> float:
        return sum(map(self.avoidable_at, self.causes))

    def avoidable_at(self, cause: Cause) -> float:
        return self.waterfall.ms_per_batch(cause.avoidable_ms, cause.module)

    @property
    def share(self) -> float:
        return self.avoidable_ms / self.waterfall.batch_ms

    @property
    def notable(self) -> list[Cause]:
        """The worst places, worst first."""
        causes = sorted(self.causes, key=lambda cause: (cause.module == ELSEWHERE, -self.avoidable_at(cause)))
        least_ms = 0.1 * self.avoidable_at(causes[0])
        return [cause for cause in causes[:_MOST_PLACES] if self.avoidable_at(cause) >= least_ms]

    def places(self, describe: Callable[[Cause], str]) -> str:
        """The worst places and the rest, with the avoidable time of each."""
        worst: defaultdict[str, float] = defaultdict(float)
        for cause in self.notable:
            worst[describe(cause)] += self.avoidable_at(cause)
        places = with_notable_rest(worst, self.avoidable_ms, "elsewhere")
        return ", ".join(f"{name} ({units.duration(ms)})" for name, ms in places.items())

    def finding(self, title: str, explanation: str, advice: list[str], **evidence: float | str) -> Finding:
        figures = {"ms": self.ms, "avoidable_ms": self.avoidable_ms, "share": self.share}
        loss = Loss.of_share(self.share, traced_seconds(self.run, self.waterfall))
        evidence = {"module": (module := self.notable[0].module), **figures, **evidence}
        return Finding("warning", title, explanation, {**evidence}, advice, loss, Where.in_module(module))


def _without_trace(run: Run) -> Outcome:
    if TIME_TRACER in run.description.callbacks:
        return Unchecked(run.description.time_tracer.problem or f"{TIME_TRACER} has stored no trace")
    if TIME_TRACER in run.callbacks:
        return NEEDS_RUN_FILES
    return NOT_APPLICABLE  # Tracing is opt-in, and `low-mfu` and `host-bound` say when it would help.


def pageable_copy(run: Run) -> Outcome:
    if (waterfall := run.waterfall) is None:
        return _without_trace(run)
    found = _CauseInTrace(run, waterfall, waterfall.profile.causes.pageable_copies)
    if found.share < PAGEABLE_SHARE:
        return None
    size, worst = waterfall.profile.per_step(sum(cause.bytes for cause in found.causes)), found.notable[0]
    wording = run.description.wording
    pinning = f"{wording.loader_with(pin_memory=True)}, and copy with {wording.copy_without_waiting}"
    if worst.what != "to the GPU":
        advice = ["Keep the results on the GPU, or copy them into a pinned buffer with non_blocking=True."]
    elif worst.module != BETWEEN_STEPS:
        advice = [
            "Keep a constant tensor on the GPU with register_buffer(), or make it there.",
            f"For data, use {pinning}.",
        ]
    elif run.description.loader.pin_memory:
        advice = ["The loader has pin_memory=True, but pins a batch of your own class only if it has pin_memory()."]
    else:
        advice = [f"Use {pinning}."]
    advice.append("A pinned copy is faster, and on a second stream it hides behind the step. So does sending less.")
    places = found.places(lambda cause: f"{cause.what} {in_module(cause.module)}")
    return found.finding(
        "Copies use pageable memory",
        f"The GPU spends {units.duration(found.avoidable_ms)} of {_each_batch(waterfall)} on copying "
        f"{units.size(size)} that is not pinned: {places}.",
        advice,
        bytes=size,
    )


def exposed_communication(run: Run) -> Outcome:
    if run.description.world_size == 1:
        return NOT_APPLICABLE
    if (waterfall := run.waterfall) is None:
        return _without_trace(run)
    found = _CauseInTrace(run, waterfall, waterfall.profile.causes.communication)
    if found.share < COMMUNICATION_SHARE:
        return None
    collective = found.notable[0].what
    plain = collective.lower().replace("_", "")
    advice = []
    if collective.startswith("gloo:") and waterfall.profile.is_on_gpu:
        advice.append("Use the NCCL backend: gloo sends everything through the host.")
    if "allreduce" in plain:
        advice += [
            f"Exchange gradients less often: {run.description.wording.accumulate_more}.",
            f"For DDP, {run.description.wording.tune_ddp}.",
        ]
    elif "allgather" in plain or "reducescatter" in plain:
        advice.append("For FSDP, wrap each block by itself so that the next is prefetched, and shard within a node.")
    else:
        advice.append("Start it early with async_op=True, and wait only where its result is needed.")
    if not run.log.ranks:
        advice.append(f"A collective also waits for the slowest rank: {all_ranks(run)} would name one.")
    return found.finding(
        "Communication is not hidden behind compute",
        f"For {units.duration(found.avoidable_ms)} of {_each_batch(waterfall)} a collective runs and nothing is "
        f"computed: {found.places(_collective)}.",
        advice,
        collective=collective,
    )


def _collective(cause: Cause) -> str:
    return cause.what if cause.module.startswith("(") else f"{cause.what} started by {cause.module}"


def unfused_kernels(run: Run) -> Outcome:
    if (waterfall := run.waterfall) is None:
        return _without_trace(run)
    found = _CauseInTrace(run, waterfall, waterfall.profile.causes.unfused_kernels)
    if found.share < UNFUSED_SHARE:
        return None
    kernels = waterfall.profile.per_step(sum(cause.count for cause in found.causes))
    wording = run.description.wording
    compiling = f"Fuse them with {wording.compiling}, or with module.compile() on the modules named."
    if run.is_compiled:
        compiling = "These run outside the compiled code: compile them too. TORCH_LOGS=graph_breaks lists the breaks."
    fusing = f"Use {wording.fusing}."
    if run.description.fused_optimizer:
        fusing = "The optimizer is fused, so look at what runs beside it, such as clipping or an average of weights."
    finding = found.finding(
        "Small kernels are not fused",
        f"{units.count(kernels)} elementwise, reduction and normalisation kernels take {units.duration(found.ms)} of "
        f"{_each_batch(waterfall)}. Merging neighbours could save {units.duration(found.avoidable_ms)}: "
        f"{found.places(lambda cause: cause.module)}.",
        list(dict.fromkeys(fusing if cause.module == OPTIMIZER else compiling for cause in found.notable)),
        kernels=kernels,
    )
    if found.notable[0].module != OUTSIDE_MODULES or (line := _busiest_line_outside_modules(run)) is None:
        return finding
    first = f"If {line.place.function} loops over that line, make it one call on whole tensors. Or compile it."
    others = [advice for advice in finding.advice if advice != compiling]
    return finding._replace(title=f"{finding.title}, at {line.name}", advice=[first, *others], where=line.where)


def _busiest_line_outside_modules(run: Run) -> HotLine | None:
    """A trace has no lines. Launching takes the host's time, so the samples show which one launches most."""
    launching = [
        PricedStack(stack, stack.seconds)
        for stack in run.stacks
        if stack.bucket == "training" and stack.doing == "operator"
        if not any(frame.function.endswith("forward") for frame in stack.frames)
    ]
    return next(iter(holding_most(lines_of(launching)[:1], sum(seconds for _, seconds in launching))), None)


def slow_attention(run: Run) -> Outcome:
    if (waterfall := run.waterfall) is None:
        return _without_trace(run)
    found = _CauseInTrace(run, waterfall, waterfall.profile.causes.unfused_attention)
    if found.share < ATTENTION_SHARE:
        return None
    if found.notable[0].what == "fallback":
        advice = [
            "scaled_dot_product_attention fell back on its math kernels. It says why inside "
            "sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION): often float64, an odd head size or, on a CPU, dropout."
        ]
    else:
        advice = [
            "Use torch.nn.functional.scaled_dot_product_attention().",
            'For nn.MultiheadAttention pass need_weights=False; for transformers, attn_implementation="sdpa".',
        ]
    return found.finding(
        "Attention runs unfused",
        f"As separate matmuls, masks and a softmax it takes {units.duration(found.ms)} of "
        f"{_each_batch(waterfall)}. A fused kernel could save the {units.duration(found.avoidable_ms)} between "
        f"the matmuls: {found.places(lambda cause: cause.module)}.",
        advice,
    )


def input_bound_in_trace(run: Run) -> Outcome:
    """From the spans that a DataLoader records in a profiler's trace."""
    if (waterfall := run.waterfall) is None or not (spans := waterfall.profile.causes.loading):
        return NOT_APPLICABLE
    profile, wait = waterfall.profile, waterfall.parts["outside_steps"]
    if not profile.is_complete:
        return Unchecked("the trace lacks some of the kernels")
    if wait.ms < INPUT_WAIT_MS or wait.share < INPUT_WAIT_SHARE:
        return None
    device = "GPU" if profile.is_on_gpu else "model"
    loading_ms = min(waterfall.batch_ms, profile.per_fetch(sum(span.ms for span in spans)))
    explanation = (
        f"It waits for the DataLoader for {units.duration(wait.ms)} of {_each_batch(waterfall)} "
        f"({units.percent(wait.share)})."
    )
    if loading_ms > 1.05 * wait.ms:
        explanation += f" Loading takes {units.duration(loading_ms)}, and the rest of that hides behind kernels."
    first = "Raise the DataLoader's num_workers while cores are free, with persistent_workers=True."
    if "SingleProcess" in spans[0].what:
        explanation += " The loader has num_workers=0."
        first = "Load in the background: give the DataLoader num_workers for the free cores."
    return Finding(
        "warning",
        f"The {device} waits for data",
        explanation,
        {
            "wait_ms": wait.ms,
            "step_ms": waterfall.batch_ms - wait.ms,
            "wait_share": wait.share,
            "loading_ms": loading_ms,
        },
        [first, "Decode and tokenise once, before training."],
        Loss.of_share(wait.share, traced_seconds(run, waterfall)),
        Where(setting="num_workers"),
    )
