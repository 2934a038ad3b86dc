"""Rules on a host that keeps the device waiting: a slow line or thread, garbage collection, syncs, small kernels."""

import re
from collections import defaultdict

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.blocks import OUTSIDE_MODULES
from lightning_gpustats._format.schema import SampledStack, StackFrame, SyncPlace
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    NOT_APPLICABLE,
    SHORTEST_LOSS_S,
    TIME_TRACER,
    TOO_SHORT,
    Evidence,
    Finding,
    Outcome,
    Unchecked,
    Where,
    all_ranks,
    why_no_trace,
)
from lightning_gpustats._report.rules.idle import GpuIdle, gpu_idle
from lightning_gpustats._report.rules.lines import (
    BATCH,
    FEWEST_SAMPLES,
    MOST_LINES,
    HotLine,
    PricedStack,
    holding_most,
    is_logging,
    is_the_lines_own,
    is_wait_for_gpu,
    lead_with,
    library_advice,
    lines_in,
    lines_of,
    logging_advice,
    ms_a_batch,
    name_of,
    priced_stacks,
    thread_advice,
    waiting_share,
    where_of,
)
from lightning_gpustats._report.rules.traced import in_module

#: Code is slow if it costs this share of a batch, and this long, which is far more than a few operators' launches.
SLOW_CODE_SHARE = 0.10
SLOW_CODE_MS = 1.0
LOOP_PYTHON_SHARE = 0.15
COLLECTION_SHARE = 0.05
# Syncs are a warning if removing them could save this share of a batch.
SYNC_SHARE = 0.10
HOST_IDLE_SHARE = 0.25
# Backward launches about twice the kernels that forward does, and has no lines. So a line holds at most about a third.
HOST_LINES_SHARE = 0.3
# A launch takes the host tens of microseconds. If the GPU idles for this long per launch, the host has other work.
HOST_WORK_MS_A_LAUNCH = 1.0

_NO_LAYER = re.compile(r"backward|step")
_TRAINERS_SYNC = re.compile(r"(Trainer\.)?(_run_epoch|_inner_training_loop) |send_to_device ")
_MOST_SYNCS = 8
_MOST_MODULES = 3


def _idle(run: Run) -> GpuIdle | Unchecked:
    """What a faster host could save. A CPU does one thing at a time, so there it could save anything."""
    if run.is_on_gpu:
        return gpu_idle(run)
    if run.settled.batches < FEWEST_BATCHES or not run.batch_ms:
        return TOO_SHORT
    return GpuIdle(run.batch_ms, 0.0, run.batch_ms, run.batch_ms, 0.0, run.batch_seconds)


def _slow_lines(run: Run, idle_ms: float) -> list[HotLine]:
    """The lines in the step that are costly by themselves."""
    kinds = ["python", "collection", *([] if _syncs_are_waits(run) else ["sync"])]
    # On a CPU, operators are the device's own work, unless they are so small that the Python around them shows.
    loops = set() if run.is_on_gpu else _python_loops(run)

    def counts(stack: SampledStack) -> bool:
        return stack.doing in kinds or (stack.doing == "operator" and (run.is_on_gpu or _function(stack) in loops))

    groups: defaultdict[object, list[HotLine]] = defaultdict(list)
    for line in lines_in(run, ["training"], counts):
        # Samples of plain Python scatter over a loop's lines, so a function's are judged together.
        is_alone = run.is_on_gpu and line.usual.doing == "operator"
        groups[line.place if is_alone else _function(line.usual)].append(line)
    least_ms = max(SLOW_CODE_MS, SLOW_CODE_SHARE * run.batch_ms)
    slow = [
        line
        for group in groups.values()
        if min(idle_ms, ms := _host_ms(run, group)) >= least_ms and ms * run.batches >= 1e3 * SHORTEST_LOSS_S
        if sum(line.samples for line in group) >= FEWEST_SAMPLES
        for line in group
    ]
    return sorted(slow, key=lambda line: -line.seconds)


def _function(stack: SampledStack) -> tuple[str, str]:
    return ("", "") if stack.place is None else (stack.place.file, stack.place.function)


def _python_loops(run: Run) -> set[tuple[str, str]]:
    """The functions outside the model whose plain Python takes a fair part of the time that their operators do."""
    seconds: defaultdict[tuple[tuple[str, str], str], float] = defaultdict(float)
    for stack in run.stacks:
        if stack.bucket == "training" and (stack.doing == "operator" or "." not in stack.inside):
            seconds[_function(stack), stack.doing] += stack.seconds
    return {
        function
        for (function, doing), python_s in seconds.items()
        if doing == "python" and not function[1].endswith("forward")
        if python_s >= LOOP_PYTHON_SHARE * seconds.get((function, "operator"), 0.0)
    }


def _syncs_are_waits(run: Run) -> bool:
    """False where such calls take far longer than the GPU works, as they do in a loop or on NumPy's arrays."""
    return bool(run.is_on_gpu) and waiting_share(run) >= 0.5


def _host_ms(run: Run, lines: list[HotLine]) -> float:
    return ms_a_batch(run, (stack for line in lines for stack, _ in line.stacks))


def _backward_ms(run: Run, lines: list[HotLine]) -> float:
    """Backward has no lines, so a line's operators are taken to have the same share of it as they have of forward."""
    forward_ms, backward_ms = (run.settled.per_batch(key) for key in (keys.FORWARD, keys.BACKWARD))
    operators_ms = _host_ms(run, [line for line in lines if line.usual.doing == "operator"])
    return min(1.0, operators_ms / forward_ms) * backward_ms if run.is_on_gpu and forward_ms and backward_ms else 0.0


def slow_code(run: Run) -> Outcome:
    if not run.stacks:
        return NOT_APPLICABLE
    if isinstance(idle := _idle(run), Unchecked):
        return idle
    if not (lines := _slow_lines(run, idle_ms := idle.in_steps_ms)):
        return None
    host_ms, first = _host_ms(run, lines), lines[0]
    named = [line for line in lines[:MOST_LINES] if line.seconds >= first.seconds / 10]
    each = "; ".join(f"{line.name_and_call}, {units.duration(_host_ms(run, [line]))}" for line in named)
    if others := [line for line in lines if line not in named]:
        each += f"; {units.counted(len(others), 'other line')}, {units.duration(_host_ms(run, others))}"
    backward_ms = _backward_ms(run, lines)
    idling = f" Its operators' backward may take {units.duration(backward_ms)} more." if backward_ms else ""
    idling += f" The GPU idles for {units.duration(idle_ms)}." if run.is_on_gpu else ""
    evidence = {"host_ms": host_ms, "batch_ms": run.batch_ms, "idle_ms": idle_ms if run.is_on_gpu else None}
    return Finding(
        "warning",
        f"The step is slow at {first.name}",
        f"Of each {units.duration(run.batch_ms)} batch, the host spends a mean of {units.duration(host_ms)} in "
        f"slow code: {each}.{idling}",
        {**evidence, "inside": first.usual.inside or None},
        list(dict.fromkeys(_slow_code_advice(run, line) for line in named)),
        idle.loss(min(host_ms + backward_ms, idle_ms)),
        first.where,
    )


def _slow_code_advice(run: Run, line: HotLine) -> str:
    function, stack = line.place.function, line.usual
    if line.place.is_library:
        return library_advice(line)
    if stack.doing == "collection":
        return f"Take gc.collect() out of {function}, or call it only every few hundred steps."
    if stack.inside.startswith("torchmetrics."):
        return f"In {function}, only update() the metric, and compute() it once an epoch."
    if is_logging(stack.inside):
        return logging_advice(line)
    if stack.doing == "operator" and run.is_on_gpu:
        return (
            f"If {function} loops over that line, make it one call on whole tensors. If the line copies, or indexes "
            "with a mask, it waits for the GPU: keep its tensors there, with fixed shapes."
        )
    return f"Do the work of {function} on whole tensors, or move it to the loader, or do it once beforehand."


def _collections_ms(run: Run) -> float:
    """The host's time in collections that start by themselves, for each batch."""
    return ms_a_batch(run, (stack for stack, _ in _collections(run) if stack.process == "main"))


def _collections(run: Run) -> list[PricedStack]:
    collections = (entry for entry in priced_stacks(run) if entry.stack.doing == "collection")
    return [entry for entry in collections if not is_the_lines_own(entry.stack) and entry.stack.bucket in BATCH]


def garbage_collection(run: Run) -> Outcome:
    if not run.stacks:
        return NOT_APPLICABLE
    if isinstance(idle := _idle(run), Unchecked):
        return idle
    stacks, host_ms = _collections(run), _collections_ms(run)
    workers_ms = 1e3 * sum(seconds for stack, seconds in stacks if stack.process == "worker") / (run.batches or 1)
    lost_ms = min(host_ms + workers_ms, idle.in_steps_ms + idle.between_steps_ms)
    share, loss = lost_ms / idle.batch_ms, idle.loss(lost_ms)
    if share < COLLECTION_SHARE or (loss.seconds or 0) < SHORTEST_LOSS_S:
        return None
    if sum(stack.samples for stack, _ in stacks) < FEWEST_SAMPLES:
        return None
    whose = " of the loader's workers" if workers_ms > host_ms else ""
    finding = Finding(
        "warning",
        "Python's garbage collector holds training up",
        f"Collections{whose} cost {units.part_of(lost_ms, idle.batch_ms, 'each {} batch')}.",
        {"host_ms": host_ms, "workers_ms": workers_ms, "share": share},
        [
            "Call gc.freeze() once the model and the data are loaded, so that collections skip their objects.",
            "Collect less often, as with gc.set_threshold(100_000), or keep data in arrays and not in Python objects.",
        ],
        loss,
        Where(setting="gc.freeze()"),
    )
    lost_s = sum(seconds for _, seconds in stacks)
    lines = holding_most(lines_of(stacks), lost_s)
    if not lines or lines[0].usual.inside.startswith(("torch.", "lightning.")):
        return finding
    advice = [f"{lines[0].place.function} makes the objects that start them: make fewer there.", *finding.advice]
    return lead_with(lines, lost_s, finding, advice)


def _is_other_threads(stack: SampledStack) -> bool:
    return stack.doing == "thread"


def busy_thread(run: Run) -> Outcome:
    if not run.stacks:
        return NOT_APPLICABLE
    if isinstance(idle := _idle(run), Unchecked):
        return idle
    lines = lines_in(run, BATCH, _is_other_threads)
    host_ms = _host_ms(run, lines)
    lost_ms = min(host_ms, idle.in_steps_ms + idle.between_steps_ms)
    share, loss = lost_ms / idle.batch_ms, idle.loss(lost_ms)
    if share < SLOW_CODE_SHARE or (loss.seconds or 0) < SHORTEST_LOSS_S:
        return None
    if sum(line.samples for line in lines) < FEWEST_SAMPLES:
        return None
    first = lines[0]
    return Finding(
        "warning",
        f"Training waits for another Python thread, at {first.name}",
        f"The wait costs {units.part_of(lost_ms, idle.batch_ms, 'each {} batch')}. Training needs that thread's "
        "result, or the interpreter's lock, which it gives up at each call of torch.",
        {"host_ms": host_ms, "share": share},
        [thread_advice(first)],
        loss,
        first.where,
    )


def host_sync(run: Run) -> Outcome:
    if run.stage != "train":
        return NOT_APPLICABLE
    sampled = _sampled_syncs(run)
    places = _syncs_of(run)
    if places is None and not run.stacks:
        problem = run.description.host_syncs.problem
        return Unchecked(problem) if problem else NOT_APPLICABLE
    # A trace counts every sync, however short. The samples show only long ones, but they know the line.
    is_counted, places = places is not None, places if places is not None else [place for place, _ in sampled]
    if not places:
        return None
    count, wait_ms = sum(place.per_step for place in places), sum(place.wait_ms for place in places)
    listed = [_describe_sync(place) for place in places[:_MOST_SYNCS]]
    if len(places) > _MOST_SYNCS:
        listed.append(f"and {len(places) - _MOST_SYNCS} more")
    explanation = f"It waits {f'{_times(count)} a step:' if is_counted else 'at'} {'; '.join(listed)}."
    evidence: Evidence = {
        "place": places[0].place or places[0].inside,
        "syncs_per_step": count if is_counted else None,
        "wait_ms": wait_ms,
    }
    switches = _trainers_switches(run)
    advice = _advice_on_syncs(run, [place for place, _ in sampled] if switches and sampled else places, switches)
    line = next((line for place, line in sampled[:1] if place.wait_ms >= wait_ms / 2), None)
    at, where = ("", Where()) if line is None else (f", at {name_of(line)}", where_of(line))
    if switches and line is not None and _TRAINERS_SYNC.match(name_of(line)):
        where = where._replace(setting=switches[0].partition("=")[0])
    # Hugging Face's Trainer always has syncs of its own, which a trace cannot tell from the user's.
    lists_cheap = is_counted and run.description.loop != "transformers"
    suggestion = Finding("info", f"The host waits for the GPU{at}", explanation, evidence, advice, where=where)
    idle = gpu_idle(run)
    if isinstance(idle, Unchecked):
        unknown = f"{explanation} Whether the GPU then idles is not known."
        return suggestion._replace(explanation=unknown) if lists_cheap else idle
    # The host could queue work instead of waiting, but the GPU can gain only the time that it now idles.
    idle_ms = idle.in_steps_ms + idle.between_steps_ms
    saved_ms = min(wait_ms, idle_ms)
    evidence["idle_ms"] = idle_ms
    if saved_ms < SYNC_SHARE * idle.batch_ms:
        cheap = f"{explanation} For now that costs {units.percent(saved_ms / idle.batch_ms)} of the time."
        return suggestion._replace(explanation=cheap) if lists_cheap else None
    explanation += (
        f" The waits take {units.duration(wait_ms)} of each {units.duration(idle.batch_ms)} batch and leave nothing "
        f"queued, and the GPU idles for {units.duration(idle_ms)}."
    )
    return Finding(
        "warning", f"Syncs leave the GPU idle{at}", explanation, evidence, advice, idle.loss(saved_ms), where
    )


def _sampled_syncs(run: Run) -> list[tuple[SyncPlace, StackFrame | None]]:
    """The syncs that enough samples fell in, each with its line if it has one. The longest wait is first."""
    by_place: defaultdict[tuple[StackFrame | None, str], list[SampledStack]] = defaultdict(list)
    for stack in run.stacks if _syncs_are_waits(run) else ():
        if is_wait_for_gpu(run, stack) and stack.bucket in BATCH:
            by_place[stack.place, stack.inside].append(stack)
    syncs = [
        (SyncPlace("" if line is None else name_of(line), inside, wait_ms=ms_a_batch(run, stacks)), line)
        for (line, inside), stacks in by_place.items()
        if sum(stack.samples for stack in stacks) >= FEWEST_SAMPLES
    ]
    return sorted(syncs, key=lambda sync: -sync[0].wait_ms)


def _syncs_of(run: Run) -> list[SyncPlace] | None:
    """The syncs, longest wait first: by line if run.json lists them, or else by module from a trace."""
    places, profile = run.description.host_syncs.places, run.profile
    if places is None and profile is not None:
        places = [
            SyncPlace(in_module(cause.module), cause.what, profile.per_step(cause.count), profile.per_step(cause.ms))
            for cause in profile.causes.syncs
        ]
    return places and sorted(places, key=lambda place: (-place.wait_ms, -place.per_step))


def _describe_sync(place: SyncPlace) -> str:
    how_much = _times(place.per_step) if place.per_step else units.duration(place.wait_ms)
    return f"{', in '.join(filter(None, [place.place, place.inside]))} ({how_much})"


def _times(count: float) -> str:
    return "once" if count == 1 else f"{count:,.0f} times" if count >= 100 else f"{count:.3g} times"


def _trainers_switches(run: Run) -> list[str]:
    """The settings that take away the syncs which Hugging Face's Trainer makes in each batch."""
    tests_loss = run.description.setting("logging_nan_inf_filter")
    copying = [run.description.wording.copy_without_waiting] * run.description.copies_wait
    return ["logging_nan_inf_filter=False"] * bool(tests_loss) + copying


def _advice_on_syncs(run: Run, places: list[SyncPlace], switches: list[str]) -> list[str]:
    """Any sync that remains takes over the others' wait, so the Trainer's are named beside the user's."""
    own = [place for place in places if switches and _TRAINERS_SYNC.match(place.place)]
    advice = list(dict.fromkeys(_sync_advice(run, place) for place in places if place not in own))
    if switches:
        switching = f"Set {' and '.join(switches)} in TrainingArguments, or the Trainer itself waits in each batch."
        advice.insert(0 if places[0] in own else 1, switching)
    return advice


def _sync_advice(run: Run, place: SyncPlace) -> str:
    if library := re.search(r"\((transformers|trl)/", place.place):
        return f"The wait at {place.place} is {library[1]}'s own: a larger batch spreads it over more work."
    if re.search(r"progress|result\.py.*\(metrics\)$|to_item$", place.inside):
        return "The progress bar reads its metrics: log without prog_bar=True."
    if "torchmetrics" in place.inside:
        return 'For torchmetrics, pass validate_args=False or nan_strategy="disable", and compute() once an epoch.'
    if re.search("grad_scaler|GradScaler", place.inside):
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
    if isinstance(idle := gpu_idle(run), Unchecked):
        return idle
    lost_ms = idle.in_steps_ms - _explained_ms(run, idle)
    if lost_ms < HOST_IDLE_SHARE * idle.batch_ms:
        return None
    evidence: Evidence = {
        "idle_ms": idle.in_steps_ms,
        "step_ms": idle.step_ms,
        "idle_share": idle.in_steps_ms / idle.batch_ms,
        "gpu_utilization_pct": idle.utilization_pct,
    }
    when = "Inside steps"
    if idle.ranks_ms >= idle.batch_ms / 20:
        when += f", beyond {units.duration(idle.ranks_ms)} of waiting for other ranks,"
    idling = f"{when} it runs no kernel for {units.part_of(idle.in_steps_ms, idle.batch_ms, 'each {} batch')}"
    if lost_ms < 0.95 * idle.in_steps_ms:
        idling += f", of which {units.duration(lost_ms)} has no other known cause"
    if place := _place_of_host_work(run):
        return Finding(
            "warning",
            f"The GPU idles while the host works {in_module(place)}",
            f"{idling}. The host spends most of that time {in_module(place)}, and launches too little there to explain "
            "it.",
            {**evidence, "module": place},
            ["Move that work, such as tokenising or reading files, to the loader's workers, or do it once beforehand."],
            idle.loss(lost_ms),
            Where.in_module(place),
        )
    syncs, profile = _syncs_of(run), run.profile
    causes = "Python or small kernels" if syncs == [] else "Python, small kernels or syncs"
    # Only the ranks' own figures or a trace tell the wait for another rank from a slow host.
    may_be_ranks = (run.description.world_size or 1) > 1 and not run.log.ranks and profile is None
    explanation = f"{idling}: {'a slower rank, ' * may_be_ranks}{causes} keep it waiting."
    if profile and (modules := [module for module in profile.modules if module.own_launches]):
        modules.sort(key=lambda module: -module.own_launches)
        launches = [(module.name, profile.per_step(module.own_launches)) for module in modules[:_MOST_MODULES]]
        listed = ", ".join(f"{name} ({units.count(count)})" for name, count in launches)
        explanation += f" The most launches a step come from {listed}."
        evidence["module"], evidence["launches"] = launches[0]
    if run.is_bare_trace:
        explanation += " The profiler slows the host, so steps without it idle less."
    advice = [f"First rule out a slow rank, with {all_ranks(run)}."] * may_be_ranks + _host_bound_advice(run, syncs)
    finding = Finding("warning", "The GPU idles inside steps", explanation, evidence, advice, idle.loss(lost_ms))
    lost_s = sum(seconds for stack, seconds in priced_stacks(run) if stack.bucket == "training")
    calls = lines_in(run, ["training"], lambda stack: stack.doing == "model" and not _NO_LAYER.search(stack.inside))
    if not (lines := holding_most(calls[:1], lost_s, HOST_LINES_SHARE)):
        return finding
    first = "That line launches many small kernels. If it runs in a loop, make it one call on whole tensors."
    return lead_with(lines, lost_s, finding, [first, *advice])


def _explained_ms(run: Run, idle: GpuIdle) -> float:
    """The idle time in a batch that `slow-code`, `garbage-collection`, `busy-thread` and syncs account for."""
    lines = _slow_lines(run, idle.in_steps_ms)
    syncs_ms = sum(place.wait_ms for place, _ in _sampled_syncs(run))
    slow_ms = _host_ms(run, lines) + _backward_ms(run, lines) + _collections_ms(run)
    slow_ms += _host_ms(run, lines_in(run, ["training"], _is_other_threads))
    return max(slow_ms, syncs_ms if syncs_ms >= SYNC_SHARE * idle.batch_ms else 0.0)


def _host_bound_advice(run: Run, syncs: list[SyncPlace] | None) -> list[str]:
    advice, wording = [], run.description.wording
    if not run.is_card_full:
        advice.append(f"Give each kernel more work with a larger {wording.batch_size}.")
    if not run.is_compiled:
        advice.append(f"Fuse small kernels with {wording.compiling}.")
    if syncs is None:
        advice.append(f"Keep {wording.avoid_syncs}: each waits for the GPU.")
    elif syncs:
        advice.append(f"Take out the waits for the GPU, starting with {_describe_sync(syncs[0])}.")
    if run.profile is None:
        if run.stage == "train" and not run.description.fused_optimizer:
            advice.append(f"Use {wording.fusing}.")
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
