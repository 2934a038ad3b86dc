"""Rules on why the GPU has nothing to do: the host waits for it, or is too slow to keep it busy."""

import statistics
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.blocks import OUTSIDE_MODULES
from lightning_gpustats._format.schema import SyncPlace
from lightning_gpustats._report.read.run import Run, WindowSeries, weighted_mean
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    NOT_APPLICABLE,
    TIME_TRACER,
    TOO_SHORT,
    Evidence,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    needs,
    why_no_trace,
)
from lightning_gpustats._report.rules.traced import traced_seconds, where

# NVML's utilisation trails the card by up to a second, so it says little about a shorter run than this.
SHORTEST_S = 2.0
# Syncs are a warning if removing them could save this share of a batch.
SYNC_SHARE = 0.10
HOST_IDLE_SHARE = 0.25
# A launch takes the host tens of microseconds. If the GPU idles for this long per launch, the host has other work.
HOST_WORK_MS_A_LAUNCH = 1.0

_MOST_PLACES = 8
_MOST_MODULES = 3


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
    """By NVML's utilisation, or else by a trace."""
    by_nvml = _by_nvml(run)
    if isinstance(by_nvml, _GpuIdle) or (waterfall := run.waterfall) is None:
        return by_nvml
    if not waterfall.profile.is_complete:
        return Unchecked("the trace lacks some of the kernels")
    idle_ms, batch_ms = waterfall.parts["idle"].ms, waterfall.batch_ms
    wait_ms = waterfall.parts["outside_steps"].ms if waterfall.is_from_ordinary_steps else 0.0
    busy_pct = 100 * (1 - (idle_ms + wait_ms) / batch_ms)
    return _GpuIdle(idle_ms, wait_ms, batch_ms - wait_ms, batch_ms, busy_pct, traced_seconds(run, waterfall))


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
    """Not idle time, although the card looks idle while a collective runs on the host, as gloo's do."""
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
    listed = [_describe_sync(place) for place in places[:_MOST_PLACES]]
    if len(places) > _MOST_PLACES:
        listed.append(f"and {len(places) - _MOST_PLACES} more")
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
            SyncPlace(where(cause.module), cause.what, profile.per_step(cause.count), profile.per_step(cause.ms))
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
            f"The GPU idles while the host works {where(place)}",
            f"{idling}. The host spends most of that time {where(place)}, and launches too little there to explain it.",
            {**evidence, "module": place},
            ["Move that work, such as tokenising or reading files, to the loader's workers, or do it once beforehand."],
            idle.loss(idle.in_steps_ms),
        )
    syncs, launches = _syncs_of(run), _most_launches(run)
    causes = "Python or small kernels" if syncs == [] else "Python, small kernels or syncs"
    explanation = f"{idling}: {causes} keep it waiting."
    if launches:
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
            advice.append(f"{TIME_TRACER}() shows which modules launch the most kernels.")
    return advice or ["Replay the step's kernels as a CUDA graph, which launches them all at once."]


def _place_of_host_work(run: Run) -> str | None:
    """The module that has most of the idle time, if launching its kernels cannot account for that."""
    if (waterfall := run.waterfall) is None or not (idle := waterfall.parts["idle"]).modules:
        return None
    (place, ms), profile = idle.modules[0], waterfall.profile
    if place.startswith("(") and place != OUTSIDE_MODULES:  # Work such as the optimizer's cannot move to the loader.
        return None
    launches = profile.per_step(sum(module.own_launches for module in profile.modules if module.name == place))
    return place if ms > idle.ms / 2 and ms > HOST_WORK_MS_A_LAUNCH * max(1, launches) else None


def _most_launches(run: Run) -> list[tuple[str, float]]:
    if (profile := run.profile) is None:
        return []
    modules = sorted(profile.modules, key=lambda module: -module.own_launches)[:_MOST_MODULES]
    return [(module.name, profile.per_step(module.own_launches)) for module in modules if module.own_launches]
