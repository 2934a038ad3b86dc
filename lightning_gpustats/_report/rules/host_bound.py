"""`host-bound`: the device has nothing to do inside steps."""

from lightning_gpustats._format import units
from lightning_gpustats._format.profile import OUTSIDE_MODULES
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.waterfall import waterfall_of
from lightning_gpustats._report.rules.finding import (
    NOT_APPLICABLE,
    TIME_TRACER,
    Finding,
    Outcome,
    Unchecked,
    why_no_trace,
)
from lightning_gpustats._report.rules.gpu_idle import gpu_idle
from lightning_gpustats._report.rules.host_sync import describe, syncs_of
from lightning_gpustats._report.rules.traced import where

HOST_IDLE_SHARE = 0.25
# Launching a kernel takes the host tens of microseconds, so a wait of this long for each is other work.
HOST_WORK_MS_A_LAUNCH = 1.0

_MOST_MODULES = 3


def host_bound(run: Run) -> Outcome:
    if run.is_on_gpu is False:
        return NOT_APPLICABLE
    if isinstance(idle := gpu_idle(run), Unchecked):
        return idle
    if idle.in_steps_ms < HOST_IDLE_SHARE * idle.batch_ms:
        return None
    evidence: dict[str, float | str | None] = {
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
    syncs, launches = syncs_of(run), _most_launches(run)
    causes = "Python or small kernels" if syncs == [] else "Python, small kernels or syncs"
    explanation = f"{idling}: {causes} keep it waiting."
    if launches:
        listed = ", ".join(f"{name} ({units.count(count)})" for name, count in launches)
        explanation += f" The most launches a step come from {listed}."
    if run.is_bare_trace:
        explanation += " The profiler slows the host, so steps without it idle less."
    advice = []
    if not run.is_card_full:
        advice.append("Give each kernel more work with a larger batch_size.")
    if not run.is_compiled:
        advice.append("Fuse small kernels with torch.compile(model).")
    if syncs is None:
        advice.append(f"Keep {run.description.wording.avoid_syncs}: each waits for the GPU.")
    elif syncs:
        advice.append(f"Take out the waits for the GPU, starting with {describe(syncs[0])}.")
    if run.profile is None:
        if run.stage == "train" and not run.description.has_fused_optimizer:
            advice.append("Use an optimizer with fused=True.")
        if TIME_TRACER in run.callbacks:
            advice.append(f"{TIME_TRACER} could show which modules launch the most kernels, but {why_no_trace(run)}.")
        else:
            advice.append(f"{TIME_TRACER}() shows which modules launch the most kernels.")
    advice = advice or ["Replay the step's kernels as a CUDA graph, which launches them all at once."]
    if launches:
        evidence["module"], evidence["launches"] = launches[0]
    return Finding("warning", "The GPU idles inside steps", explanation, evidence, advice, idle.loss(idle.in_steps_ms))


def _place_of_host_work(run: Run) -> str | None:
    """The module that has most of the idle time, if launching its kernels cannot account for that."""
    if (waterfall := waterfall_of(run)) is None or not (idle := waterfall.parts["idle"]).modules:
        return None
    (place, ms), profile = idle.modules[0], waterfall.profile
    if place.startswith("(") and place != OUTSIDE_MODULES:  # The optimizer's work, for one, cannot be moved.
        return None
    launches = profile.per_step(sum(module.own_launches for module in profile.modules if module.name == place))
    return place if ms > idle.ms / 2 and ms > HOST_WORK_MS_A_LAUNCH * max(1, launches) else None


def _most_launches(run: Run) -> list[tuple[str, float]]:
    if (profile := run.profile) is None:
        return []
    modules = sorted(profile.modules, key=lambda module: -module.own_launches)[:_MOST_MODULES]
    return [(module.name, profile.per_step(module.own_launches)) for module in modules if module.own_launches]
