"""`host-sync`: the host waits for the device, which then has nothing queued."""

from lightning_gpustats._format import units
from lightning_gpustats._report.read.host_syncs import SyncPlace
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import NOT_APPLICABLE, Finding, Outcome, Unchecked
from lightning_gpustats._report.rules.gpu_idle import GpuIdle, gpu_idle
from lightning_gpustats._report.rules.traced import where

#: It is a warning if taking the waits away could save this share of a batch.
SYNC_SHARE = 0.10

_MOST_PLACES = 8


def host_sync(run: Run) -> Outcome:
    if run.is_on_gpu is False or run.stage != "train":
        return NOT_APPLICABLE
    places = syncs_of(run)
    if places is None:
        problem = run.description.host_syncs_problem
        return Unchecked(problem) if problem else NOT_APPLICABLE
    if not places:
        return None
    count, wait_ms = sum(place.per_step for place in places), sum(place.wait_ms for place in places)
    listed = [describe(place) for place in places[:_MOST_PLACES]]
    if len(places) > _MOST_PLACES:
        listed.append(f"and {len(places) - _MOST_PLACES} more")
    explanation = f"It waits {_times(count)} a step: {'; '.join(listed)}."
    evidence: dict[str, float | str | None] = {
        "place": places[0].place or places[0].inside,
        "syncs_per_step": count,
        "wait_ms": wait_ms,
    }
    advice = list(dict.fromkeys(_advice(run, place) for place in places))
    idle = gpu_idle(run)
    if not isinstance(idle, GpuIdle):
        explanation += " Whether the GPU then idles is not known."
        return Finding("info", "The host waits for the GPU", explanation, evidence, advice)
    # The host could use its waits to queue work, but the GPU can gain no more than it idles.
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


def syncs_of(run: Run) -> list[SyncPlace] | None:
    """The longest waits first: by line where run.json lists them, or else by module from a trace."""
    places, profile = run.description.host_syncs, run.profile
    if places is None and profile is not None:
        places = [
            SyncPlace(where(cause.module), cause.what, profile.per_step(cause.times), profile.per_step(cause.ms))
            for cause in profile.causes("syncs")
        ]
    return places and sorted(places, key=lambda place: (-place.wait_ms, -place.per_step))


def describe(place: SyncPlace) -> str:
    return f"{', in '.join(filter(None, [place.place, place.inside]))} ({_times(place.per_step)})"


def _times(count: float) -> str:
    return "once" if count == 1 else f"{count:,.0f} times" if count >= 100 else f"{count:.3g} times"


def _advice(run: Run, place: SyncPlace) -> str:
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
