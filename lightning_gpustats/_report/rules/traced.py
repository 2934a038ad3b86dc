"""Rules on what keeps the GPU from useful work: syncs, a slow host, copies, communication and unfused kernels.

They read a profiler's trace. `host_sync` and `host_bound` can also judge a run that has no trace.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.blocks import BETWEEN_STEPS, OPTIMIZER, OUTSIDE_MODULES
from lightning_gpustats._format.schema import Cause, SyncPlace
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run, WindowSeries, weighted_mean
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    NEEDS_RUN_FILES,
    NOT_APPLICABLE,
    TIME_TRACER,
    TOO_SHORT,
    Evidence,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    all_ranks,
    needs,
    why_no_trace,
)

# NVML's utilisation trails the card by up to a second, so it says little about a shorter run than this.
SHORTEST_S = 2.0
# Syncs are a warning if removing them could save this share of a batch.
SYNC_SHARE = 0.10
HOST_IDLE_SHARE = 0.25
# A launch takes the host tens of microseconds. If the GPU idles for this long per launch, the host has other work.
HOST_WORK_MS_A_LAUNCH = 1.0

# A cause is reported if its fix could save this share of a batch.
PAGEABLE_SHARE = 0.05
COMMUNICATION_SHARE = 0.10
UNFUSED_SHARE = 0.15
ATTENTION_SHARE = 0.05

_MOST_PLACES = 3
_MOST_SYNCS = 8
_MOST_MODULES = 3


def _traced_seconds(run: Run, waterfall: Waterfall) -> float:
    """The time that all the run's batches took. Unlike `Run.batch_seconds`, it needs no rows of GPUStatsMonitor."""
    batches = run.windows.batches / run.log.share_read or waterfall.profile.steps or 1
    return batches * waterfall.batch_ms / 1e3


def _where(module: str) -> str:
    return module.strip("()") if module in (BETWEEN_STEPS, OUTSIDE_MODULES) else f"in {module}"


# Why the GPU idles


class _GpuIdle(NamedTuple):
    """How long the GPU has nothing to do in an ordinary batch."""

    in_steps_ms: float
    between_steps_ms: float
    step_ms: float
    batch_ms: float
    utilization_pct: float
    #: The time that all the run's batches took.
    seconds: float

    def loss(self, ms: float) -> Loss:
        return Loss.of_share(ms / self.batch_ms, self.seconds)


def _gpu_idle(run: Run) -> _GpuIdle | Unchecked:
    """Measure the GPU's idle time from NVML's utilisation, or else from a trace."""
    by_nvml = _by_nvml(run)
    if isinstance(by_nvml, _GpuIdle) or (waterfall := run.waterfall) is None:
        return by_nvml
    if not waterfall.profile.is_complete:
        return Unchecked("the trace lacks some of the kernels")
    idle_ms, batch_ms = waterfall.parts["idle"].ms, waterfall.batch_ms
    wait_ms = waterfall.parts["outside_steps"].ms if waterfall.is_from_ordinary_steps else 0.0
    busy_pct = 100 * (1 - (idle_ms + wait_ms) / batch_ms)
    return _GpuIdle(idle_ms, wait_ms, batch_ms - wait_ms, batch_ms, busy_pct, _traced_seconds(run, waterfall))


def _by_nvml(run: Run) -> _GpuIdle | Unchecked:
    utilization = run.own_card_key(keys.GPU_UTILIZATION)
    if not {utilization, keys.INTRA_STEP} <= run.keys:
        return needs(GPU_STATS, run, keys.GPU_UTILIZATION, keys.INTRA_STEP)
    # The first window's utilisation includes warm-up, even where the window's batch times do not.
    windows = WindowSeries(
        window
        for window in run.settled.all
        if window is not run.windows.all[0] and utilization in window.metrics and window.metrics.get(keys.INTRA_STEP)
    )
    if windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    if windows.seconds < SHORTEST_S:
        return Unchecked(f"NVML's utilisation needs {SHORTEST_S:g} s of steps after warm-up")
    step_ms = windows.per_batch(keys.INTRA_STEP) or 0.0
    batch_ms = step_ms + (windows.per_batch(keys.INTER_STEP) or 0.0)
    # Utilisation is a share of the whole window, with its checkpoints and slow first batches. Taking that share of
    # the wall clock can overstate the busy time, but never the idle time.
    busy = [
        (window.metrics[utilization] / 100 * max(window.wall_s or 0, seconds) * 1e3 / window.batches, window.batches)
        for window, seconds in windows.timed()
    ]
    busy_ms = max(weighted_mean(busy) or 0.0, statistics.median(ms for ms, _ in busy)) + _wait_for_other_ranks_ms(run)
    in_steps_ms = max(0.0, step_ms - busy_ms)
    between_ms = max(0.0, batch_ms - busy_ms - in_steps_ms)
    return _GpuIdle(
        in_steps_ms, between_ms, step_ms, batch_ms, windows.over_time(utilization) or 0.0, run.batch_seconds
    )


def _wait_for_other_ranks_ms(run: Run) -> float:
    """Rank zero's wait for other ranks in a batch. It is not idle time, though in a gloo collective it looks so."""
    rows = run.settled_ranks.all
    lags = [row.metrics.get(keys.SLOWEST_LAG, 0) * bool(row.metrics.get(keys.SLOWEST_RANK)) for row in rows]
    traced_ms = 0.0
    if (profile := run.profile) is not None:
        on_host = [cause for cause in profile.causes.communication if cause.what.startswith("gloo:")]
        traced_ms = profile.per_step(sum(cause.avoidable_ms for cause in on_host))
    return max(statistics.fmean(lags) if lags else 0.0, traced_ms)


def host_sync(run: Run) -> Outcome:
    if run.stage != "train":
        return NOT_APPLICABLE
    places = _syncs_of(run)
    if places is None:
        problem = run.description.host_syncs.problem
        return Unchecked(problem) if problem else NOT_APPLICABLE
    if not places:
        return None
    count, wait_ms = sum(place.per_step for place in places), sum(place.wait_ms for place in places)
    listed = [_describe_sync(place) for place in places[:_MOST_SYNCS]]
    if len(places) > _MOST_SYNCS:
        listed.append(f"and {len(places) - _MOST_SYNCS} more")
    explanation = f"It waits {_times(count)} a step: {'; '.join(listed)}."
    evidence: Evidence = {
        "place": places[0].place or places[0].inside,
        "syncs_per_step": count,
        "wait_ms": wait_ms,
    }
    advice = list(dict.fromkeys(_sync_advice(run, place) for place in places))
    idle = _gpu_idle(run)
    if isinstance(idle, Unchecked):
        explanation += " Whether the GPU then idles is not known."
        return Finding("info", "The host waits for the GPU", explanation, evidence, advice)
    # The host could queue work instead of waiting, but the GPU can gain only the time that it now idles.
    idle_ms = idle.in_steps_ms + idle.between_steps_ms
    saved_ms = min(wait_ms, idle_ms)
    evidence["idle_ms"] = idle_ms
    if saved_ms < SYNC_SHARE * idle.batch_ms:
        explanation += f" For now that costs {units.percent(saved_ms / idle.batch_ms)} of the time."
        return Finding("info", "The host waits for the GPU", explanation, evidence, advice)
    explanation += (
        f" The waits take {units.duration(wait_ms)} of each {units.duration(idle.batch_ms)} batch and leave nothing "
        f"queued, and the GPU idles for {units.duration(idle_ms)}."
    )
    return Finding("warning", "Syncs leave the GPU idle", explanation, evidence, advice, idle.loss(saved_ms))


def _syncs_of(run: Run) -> list[SyncPlace] | None:
    """The syncs, longest wait first: by line if run.json lists them, or else by module from a trace."""
    places, profile = run.description.host_syncs.places, run.profile
    if places is None and profile is not None:
        places = [
            SyncPlace(_where(cause.module), cause.what, profile.per_step(cause.count), profile.per_step(cause.ms))
            for cause in profile.causes.syncs
        ]
    return places and sorted(places, key=lambda place: (-place.wait_ms, -place.per_step))


def _describe_sync(place: SyncPlace) -> str:
    return f"{', in '.join(filter(None, [place.place, place.inside]))} ({_times(place.per_step)})"


def _times(count: float) -> str:
    return "once" if count == 1 else f"{count:,.0f} times" if count >= 100 else f"{count:.3g} times"


def _sync_advice(run: Run, place: SyncPlace) -> str:
    if "progress" in place.inside or ("result.py" in place.inside and place.inside.endswith("(metrics)")):
        return "The progress bar reads its metrics: log without prog_bar=True."
    if "torchmetrics" in place.inside:
        return 'For torchmetrics, pass validate_args=False or nan_strategy="disable", and compute() once an epoch.'
    if "grad_scaler" in place.inside:
        return "The loss scaler reads its flag: use bfloat16, which needs none, or an optimizer with fused=True."
    if run.description.loop == "trainer" and "lightning" in place.inside and "log" in place.inside:
        return "Give self.log() tensors that are on the GPU already, and log less often with log_every_n_steps."
    if not place.place and "/loops/" in place.inside:
        return "The waits in Lightning's loops are its own, and no change to your code takes them away."
    if "ynchronize" in place.inside:
        return "Take out the call of synchronize(). To time code, use torch.cuda.Event and read it later."
    return (
        "Keep values on the GPU: .item(), .cpu(), print(), `if tensor:` and boolean masks each wait for it, and so "
        "does a copy to it without non_blocking=True."
    )


def host_bound(run: Run) -> Outcome:
    if isinstance(idle := _gpu_idle(run), Unchecked):
        return idle
    if idle.in_steps_ms < HOST_IDLE_SHARE * idle.batch_ms:
        return None
    evidence: Evidence = {
        "idle_ms": idle.in_steps_ms,
        "step_ms": idle.step_ms,
        "idle_share": idle.in_steps_ms / idle.batch_ms,
        "gpu_utilization_pct": idle.utilization_pct,
    }
    idling = (
        f"It runs no kernel for {units.duration(idle.in_steps_ms)} of each {units.duration(idle.step_ms)} step "
        f"(utilisation {idle.utilization_pct:.0f}%)"
    )
    if place := _place_of_host_work(run):
        return Finding(
            "warning",
            f"The GPU idles while the host works {_where(place)}",
            f"{idling}. The host spends most of that time {_where(place)}, and launches too little there to explain "
            "it.",
            {**evidence, "module": place},
            ["Move that work, such as tokenising or reading files, to the loader's workers, or do it once beforehand."],
            idle.loss(idle.in_steps_ms),
        )
    syncs, profile = _syncs_of(run), run.profile
    causes = "Python or small kernels" if syncs == [] else "Python, small kernels or syncs"
    explanation = f"{idling}: {causes} keep it waiting."
    if profile and (modules := [module for module in profile.modules if module.own_launches]):
        modules.sort(key=lambda module: -module.own_launches)
        launches = [(module.name, profile.per_step(module.own_launches)) for module in modules[:_MOST_MODULES]]
        listed = ", ".join(f"{name} ({units.count(count)})" for name, count in launches)
        explanation += f" The most launches a step come from {listed}."
        evidence["module"], evidence["launches"] = launches[0]
    if run.is_bare_trace:
        explanation += " The profiler slows the host, so steps without it idle less."
    advice = _host_bound_advice(run, syncs)
    return Finding("warning", "The GPU idles inside steps", explanation, evidence, advice, idle.loss(idle.in_steps_ms))


def _host_bound_advice(run: Run, syncs: list[SyncPlace] | None) -> list[str]:
    advice = []
    if not run.is_card_full:
        advice.append("Give each kernel more work with a larger batch_size.")
    if not run.is_compiled:
        advice.append("Fuse small kernels with torch.compile(model).")
    if syncs is None:
        advice.append(f"Keep {run.description.wording.avoid_syncs}: each waits for the GPU.")
    elif syncs:
        advice.append(f"Take out the waits for the GPU, starting with {_describe_sync(syncs[0])}.")
    if run.profile is None:
        if run.stage == "train" and not run.description.fused_optimizer:
            advice.append("Use an optimizer with fused=True.")
        if TIME_TRACER in run.callbacks:
            advice.append(f"{TIME_TRACER} could show which modules launch the most kernels, but {why_no_trace(run)}.")
        else:
            advice.append(f"{run.spelling.time_tracer()} shows which modules launch the most kernels.")
    return advice or ["Replay the step's kernels as a CUDA graph, which launches them all at once."]


def _place_of_host_work(run: Run) -> str | None:
    """The module in which most of the GPU's idle time falls, if its kernel launches are too few to explain that."""
    if (waterfall := run.waterfall) is None or not (idle := waterfall.parts["idle"]).modules:
        return None
    (place, ms), profile = idle.modules[0], waterfall.profile
    if place.startswith("(") and place != OUTSIDE_MODULES:  # Work such as the optimizer's cannot move to the loader.
        return None
    launches = profile.per_step(sum(module.own_launches for module in profile.modules if module.name == place))
    return place if ms > idle.ms / 2 and ms > HOST_WORK_MS_A_LAUNCH * max(1, launches) else None


# Causes that only a trace can show


class _CauseInTrace(NamedTuple):
    """Every place where a trace shows one cause of slowness. The times are scaled to one ordinary batch."""

    run: Run
    waterfall: Waterfall
    #: The worst place is first.
    causes: list[Cause]

    @property
    def ms(self) -> float:
        return self.waterfall.ms_per_batch(sum(cause.ms for cause in self.causes))

    @property
    def avoidable_ms(self) -> float:
        return self.waterfall.ms_per_batch(sum(cause.avoidable_ms for cause in self.causes))

    @property
    def share(self) -> float:
        return self.avoidable_ms / self.waterfall.batch_ms

    @property
    def notable(self) -> list[Cause]:
        return [cause for cause in self.causes if cause.avoidable_ms >= 0.1 * self.causes[0].avoidable_ms]

    @property
    def each_batch(self) -> str:
        """A phrase such as "each 20 ms batch", or "the trace's 20 ms" if the trace has no step marks."""
        length = units.duration(self.waterfall.batch_ms)
        return f"each {length} batch" if self.waterfall.profile.steps else f"the trace's {length}"

    def places(self, describe: Callable[[Cause], str]) -> str:
        """The worst places, with the avoidable time of each."""
        return ", ".join(
            f"{describe(cause)} ({units.duration(self.waterfall.ms_per_batch(cause.avoidable_ms))})"
            for cause in self.notable[:_MOST_PLACES]
        )

    def finding(self, title: str, explanation: str, advice: list[str], **evidence: float | str) -> Finding:
        figures = {"ms": self.ms, "avoidable_ms": self.avoidable_ms, "share": self.share}
        loss = Loss.of_share(self.share, _traced_seconds(self.run, self.waterfall))
        return Finding(
            "warning", title, explanation, {"module": self.causes[0].module, **figures, **evidence}, advice, loss
        )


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
    size, worst = waterfall.profile.per_step(sum(cause.bytes for cause in found.causes)), found.causes[0]
    if worst.what != "to the GPU":
        advice = ["Keep the results on the GPU, or copy them into a pinned buffer with non_blocking=True."]
    elif worst.module != BETWEEN_STEPS:
        advice = [
            "Keep a constant tensor on the GPU with register_buffer(), or make it there.",
            "For data, use DataLoader(pin_memory=True) and copy with non_blocking=True.",
        ]
    elif run.description.loader.pin_memory:
        advice = ["The loader has pin_memory=True, but pins a batch of your own class only if it has pin_memory()."]
    else:
        advice = ["Use DataLoader(pin_memory=True), and copy with non_blocking=True."]
    advice.append("A pinned copy is faster, and on a second stream it hides behind the step. So does sending less.")
    places = found.places(lambda cause: f"{cause.what} {_where(cause.module)}")
    return found.finding(
        "Copies use pageable memory",
        f"The GPU spends {units.duration(found.avoidable_ms)} of {found.each_batch} on copying "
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
    collective = found.causes[0].what
    plain = collective.lower().replace("_", "")
    advice = []
    if collective.startswith("gloo:") and waterfall.profile.is_on_gpu:
        advice.append("Use the NCCL backend: gloo sends everything through the host.")
    if "allreduce" in plain:
        advice += [
            f"Exchange gradients less often: {run.description.wording.accumulate_more}.",
            "For DDP, halve the traffic with bf16_compress_hook, or lower bucket_cap_mb.",
        ]
    elif "allgather" in plain or "reducescatter" in plain:
        advice.append("For FSDP, wrap each block by itself so that the next is prefetched, and shard within a node.")
    else:
        advice.append("Start it early with async_op=True, and wait only where its result is needed.")
    if not run.log.ranks:
        advice.append(f"A collective also waits for the slowest rank: {all_ranks(run)} would name one.")
    return found.finding(
        "Communication is not hidden behind compute",
        f"For {units.duration(found.avoidable_ms)} of {found.each_batch} a collective runs and nothing is "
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
    compiling = "Fuse them with torch.compile(model), or with module.compile() on the modules named."
    if run.is_compiled:
        compiling = "These run outside the compiled code: compile them too. TORCH_LOGS=graph_breaks lists the breaks."
    fusing = "Give the optimizer fused=True, as in torch.optim.AdamW(parameters, fused=True)."
    if run.description.fused_optimizer:
        fusing = "The optimizer is fused, so look at what runs beside it, such as clipping or an average of weights."
    return found.finding(
        "Small kernels are not fused",
        f"{units.count(kernels)} elementwise, reduction and normalisation kernels take {units.duration(found.ms)} of "
        f"{found.each_batch}. Merging neighbours could save {units.duration(found.avoidable_ms)}: "
        f"{found.places(lambda cause: cause.module)}.",
        list(dict.fromkeys(fusing if cause.module == OPTIMIZER else compiling for cause in found.notable)),
        kernels=kernels,
    )


def slow_attention(run: Run) -> Outcome:
    if (waterfall := run.waterfall) is None:
        return _without_trace(run)
    found = _CauseInTrace(run, waterfall, waterfall.profile.causes.unfused_attention)
    if found.share < ATTENTION_SHARE:
        return None
    if found.causes[0].what == "fallback":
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
        f"{found.each_batch}. A fused kernel could save the {units.duration(found.avoidable_ms)} between "
        f"the matmuls: {found.places(lambda cause: cause.module)}.",
        advice,
    )
