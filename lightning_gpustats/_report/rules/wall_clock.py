"""Rules on the time budget: wall-clock time that goes to other work than training steps."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from lightning_gpustats._format import runfiles, units
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import TRAINERS, HookTime, SampledStack
from lightning_gpustats._report.read.description import StoredBudget
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import with_notable_rest
from lightning_gpustats._report.rules.finding import (
    NEEDS_RUN_FILES,
    NOT_APPLICABLE,
    SHORTEST_LOSS_S,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    Where,
    all_ranks,
    speedup_without,
)
from lightning_gpustats._report.rules.lines import HotLine, is_logging, logging_advice, with_lines

CHECKPOINT_SHARE = 0.10
# Validation is work that the user asked for, so it may take a larger share.
EVALUATION_SHARE = 0.25
# Generation is the larger part of most runs that have it.
GENERATION_SHARE = 0.50
HOOK_SHARE = 0.10
RECOMPILATION_SHARE = 0.05
# Up to four recompilations are normal: for changing shapes, for validation, for both at once, and for a batch of one.
FEWEST_RECOMPILATIONS = 5
LOST_SHARE = 0.20
# Starting up takes seconds however well a run is written, and is no fault in a short one.
LOST_S = 60.0
# A cost that a run pays once is a fault only if it outweighs the rest of the run.
ONE_OFF_SHARE = 0.50

_LOGGING = "logging"
_HOOKS_NAMED = 3


def _on_the_budget(rule: Callable[[Run, StoredBudget], Outcome]) -> Callable[[Run], Outcome]:
    """Gives the rule the run's time budget, and skips it for a run that has none."""

    @functools.wraps(rule)
    def checked(run: Run) -> Outcome:
        if run.stage != "train" or run.failed_at_once:
            return NOT_APPLICABLE
        return Unchecked("the run has no time budget") if run.time_budget is None else rule(run, run.time_budget)

    return checked


def _matters(seconds: float, budget: StoredBudget, share: float) -> bool:
    return seconds >= max(SHORTEST_LOSS_S, share * budget.running_s)


def _of_the_run(seconds: float, budget: StoredBudget) -> str:
    return units.part_of(1e3 * seconds, 1e3 * budget.running_s, "the {} that the job ran")


def _finding(
    title: str,
    explanation: str,
    advice: list[str],
    seconds: float,
    budget: StoredBudget,
    **evidence: float | str | None,
) -> Finding:
    share = seconds / (budget.running_s or seconds)
    evidence = {"seconds": seconds, "share": share, **evidence}
    return Finding("warning", title, explanation, evidence, advice, Loss(seconds, speedup_without(share)))


@_on_the_budget
def slow_checkpoints(run: Run, budget: StoredBudget) -> Outcome:
    seconds = budget.seconds["checkpoints"]
    if not _matters(seconds, budget, CHECKPOINT_SHARE):
        return None
    advice = [f"Save less often: {run.description.wording.save_less}."]
    if run.description.async_checkpoints is False:
        advice.append("Write in the background: give the Trainer the plugin AsyncCheckpointIO().")
    advice.append("Save to a local disk, and copy the files elsewhere from another process.")
    explanation = f"Saving took {_of_the_run(seconds, budget)}."
    finding = _finding("Saving checkpoints holds training up", explanation, advice, seconds, budget)
    return with_lines(finding, run, ["checkpoints"], lambda line: [_do_less(line), advice[0]], _is_users)


def _is_users(stack: SampledStack) -> bool:
    return stack.place is not None and not stack.place.is_library


def _do_less(line: HotLine) -> str:
    if line.usual.inside == "gc.collect" or line.usual.inside.endswith("empty_cache"):
        return f"Take that call out of {line.place.function}: memory is freed and reused without it."
    if is_logging(line.usual.inside):
        return logging_advice(line)
    return f"Make that line of {line.place.function} cheaper, run it less often, or hand it to another process."


@_on_the_budget
def slow_evaluation(run: Run, budget: StoredBudget) -> Outcome:
    seconds = budget.seconds["evaluation"]
    if not _matters(seconds, budget, EVALUATION_SHARE):
        return None
    advice = [
        f"Validate {run.description.wording.validate_less}.",
        "Validation keeps no activations for backward, so its loader can take a larger "
        f"{run.description.wording.evaluation_batch_size}.",
    ]
    explanation = f"Validation and its loading took {_of_the_run(seconds, budget)}."
    finding = _finding("Validation holds training up", explanation, advice, seconds, budget)
    return with_lines(finding, run, ["evaluation"], _evaluation_advice, _is_beside_the_model)


def _is_beside_the_model(stack: SampledStack) -> bool:
    is_in_forward = stack.place is not None and stack.place.function.endswith("forward")
    return stack.doing != "model" and not (stack.doing == "operator" and is_in_forward)


def _evaluation_advice(line: HotLine) -> list[str]:
    return [
        f"Make that line of {line.place.function} cheaper. Compute a metric on whole tensors, and once an epoch; "
        "prepare validation data once."
    ]


def slow_generation(run: Run) -> Outcome:
    if (budget := run.time_budget) is None or not (seconds := budget.seconds["generation"]):
        return NOT_APPLICABLE
    if not _matters(seconds, budget, GENERATION_SHARE):
        return None
    setting = run.description.setting
    advice = ["Generate with vLLM: use_vllm=True."] if run.is_on_gpu and setting("use_vllm") is False else []
    length = f"max_completion_length from {longest}" if (longest := setting("max_completion_length")) else None
    advice.append(f"Generate fewer tokens: lower {length or 'max_new_tokens'}, if the completions allow it.")
    if setting("num_iterations"):
        advice.append("Train on each completion more than once, with num_iterations, which changes what is learnt.")
    explanation = f"Generating and scoring took {_of_the_run(seconds, budget)}. The rates and MFU leave that out."
    finding = _finding("Generation takes most of the time", explanation, advice, seconds, budget)
    named = with_lines(finding, run, ["generation"], lambda line: [_do_less(line)], _is_users_own_work)
    # Unless a line of the user's holds the time, such as one of a reward function, it is what the method costs.
    return finding._replace(severity="info") if named is finding else named


def _is_users_own_work(stack: SampledStack) -> bool:
    return _is_users(stack) and _is_beside_the_model(stack) and not stack.inside.startswith(("transformers.", "trl."))


@_on_the_budget
def slow_hook(run: Run, budget: StoredBudget) -> Outcome:
    in_hooks, in_logging = budget.seconds["hooks"], budget.seconds["logging"]
    seconds = in_hooks + in_logging
    if not _matters(seconds, budget, HOOK_SHARE):
        return None
    # A CSV file has the total time in hooks, but not their names.
    parts = [*(budget.hooks or [HookTime("", in_hooks)]), HookTime(_LOGGING, in_logging)]
    slowest, *others = sorted(parts, key=lambda part: -part.seconds)[:_HOOKS_NAMED]
    named = [slowest, *(part for part in others if part.seconds >= seconds / 10)]
    loggers = " and ".join(_loggers(run))
    labels = {"": "hooks", _LOGGING: f"logging to {loggers}" if loggers else _LOGGING}
    shown = with_notable_rest({part.name: part.seconds for part in named}, seconds, "others")
    each = ", ".join(f"{labels.get(name, name)} {units.seconds(part_s)}" for name, part_s in shown.items())
    finding = _finding(
        f"{'Logging' if slowest.name == _LOGGING else slowest.name or 'A hook'} holds training up",
        f"Hooks and logging took {_of_the_run(seconds, budget)}: {each}.",
        list(dict.fromkeys(_hook_advice(part.name, run) for part in named)),
        seconds,
        budget,
        hook=slowest.name or None,
        hook_seconds=slowest.seconds,
    )
    is_logger = slowest.name == _LOGGING
    where = (
        Where(setting=run.description.wording.logging_interval) if is_logger else Where(function=slowest.name or None)
    )
    # The user cannot change the lines of a logger or a progress bar, so their settings say more.
    counts = _is_users if is_logger or "Progress" in slowest.name else lambda _: True
    return with_lines(finding._replace(where=where), run, ["hooks", "logging"], lambda line: [_do_less(line)], counts)


def _loggers(run: Run) -> list[str]:
    """The loggers of Hugging Face's Trainer are its callbacks, which the run files do not list."""
    return [each.class_name for each in run.description.loggers if run.description.loop != "transformers"]


def _hook_advice(name: str, run: Run) -> str:
    owner, _, hook = name.rpartition(".")
    if name == _LOGGING and run.description.loop not in TRAINERS:
        return 'Log less often, in run.section("logging") and with monitor(log_every_n_steps=...), or log locally.'
    if name == _LOGGING:
        setting = run.description.wording.logging_interval
        every = run.description.setting(setting) or run.description.log_every_n_steps
        may_be_remote = not _loggers(run) or set(_loggers(run)) - {"CSVLogger", "TensorBoardLogger"}
        otherwise = "use a logger that writes locally" if may_be_remote else "log fewer values"
        return f"Raise {setting}{f' from {every}' if every else ''}, or {otherwise}."
    if not name:
        return "Only gpustats/run.json names the hook."
    if "ProgressBar" in owner:
        return "Redraw the progress bar less often, with its refresh_rate, or turn it off."
    if owner in ("ProgressCallback", "PrinterCallback", "NotebookProgressCallback"):
        return "Writing to the console is slow here: raise logging_steps, or set disable_tqdm=True."
    if hook == "train_dataloader":
        return f"{name} runs at each reload: build the data set in setup(), or raise reload_dataloaders_every_n_epochs."
    if "_epoch_" in hook:
        return f"{name} runs between epochs: do its work every few epochs, or in another process."
    return f"Do the work in {name} less often, or hand it to another thread or process."


@_on_the_budget
def recompilation(run: Run, budget: StoredBudget) -> Outcome:
    if not budget.seconds["compilation"]:
        return NOT_APPLICABLE
    if not run.description.exists:
        return NEEDS_RUN_FILES
    worst = max(run.description.recompilations or [], key=lambda function: function.count, default=None)
    seconds = budget.recompilation_s
    if worst is None or worst.count < FEWEST_RECOMPILATIONS or not _matters(seconds, budget, RECOMPILATION_SHARE):
        return None
    if "size mismatch" in worst.guard or ".size()" in worst.guard:
        advice = [
            "Pad batches to a few fixed shapes, or mark the dimension that varies with torch._dynamo.mark_dynamic() "
            "and leave out any dynamic=False."
        ]
    else:
        advice = ["Keep what that guard checks constant, or pass it as a tensor: each new Python value compiles again."]
    advice.append("Run with TORCH_LOGS=recompiles to see every guard that fails.")
    return _finding(
        "torch.compile keeps recompiling",
        f"It compiled {worst.function} again {worst.count:,} times. Recompiling took {_of_the_run(seconds, budget)}. "
        f"The last guard to fail: {worst.guard or 'unknown'}",
        advice,
        seconds,
        budget,
        recompilations=worst.count,
        function=worst.function,
        guard=worst.guard or None,
    )._replace(where=Where(function=worst.function))


@_on_the_budget
def lost_time(run: Run, budget: StoredBudget) -> Outcome:
    """The largest loss that no other rule covers. Its share is of the whole run, with any wait for a restart."""
    losses = {
        name: lost
        for name, lost in _uncovered_losses(run, budget).items()
        if lost.seconds >= max(lost.least_s, LOST_SHARE * budget.total_s)
    }
    if not losses:
        return None
    faults = {name: lost for name, lost in losses.items() if lost.seconds >= lost.fault_share * budget.total_s}
    name = max(faults or losses, key=lambda name: losses[name].seconds)
    seconds, title, advice, *_ = losses[name]
    share = min(1.0, seconds / budget.total_s)
    finding = Finding(
        "warning" if faults else "info",
        title,
        f"That took {units.part_of(1e3 * share * budget.total_s, 1e3 * budget.total_s, 'the whole {}')}.",
        {"bucket": name, "seconds": seconds, "share": share},
        [advice],
        Loss.of_share(share, budget.total_s),
    )
    return with_lines(finding, run, [name], lambda line: [_do_less(line), advice], _is_users)


class _Lost(NamedTuple):
    seconds: float
    title: str
    advice: str
    least_s: float = LOST_S
    #: A smaller share of the run is only a suggestion.
    fault_share: float = LOST_SHARE


def _uncovered_losses(run: Run, budget: StoredBudget) -> dict[Bucket, _Lost]:
    seconds, wording = budget.seconds, run.description.wording
    given = run.spelling.argument("MFUMonitor", "flops_per_batch")
    losses: dict[Bucket, _Lost] = {
        "startup": _Lost(
            seconds["startup"],
            "Starting up takes much of the run",
            "Prepare data once, and keep weights on a local disk. The flame graph of --html shows the lines.",
            fault_share=ONE_OFF_SHARE,
        ),
        "compilation": _Lost(
            seconds["compilation"] - budget.recompilation_s,
            "Compiling takes much of the run",
            "Keep TORCHINDUCTOR_CACHE_DIR from run to run, or compile only the repeated block.",
            fault_share=ONE_OFF_SHARE,
        ),
        "restarts": _Lost(
            seconds["restarts"],
            "Restarts take much of the run",
            "That is the wait for each resume and the steps that it repeats: requeue at once, and save more often.",
            fault_share=math.inf,  # The files do not say whether the user meant to pause.
        ),
        "monitoring": _Lost(
            seconds["monitoring"],
            "Monitoring takes much of the run",
            f"Give {given} so that no step is counted, and trace fewer steps."
            if run.description.flops.counted_steps
            else "Trace fewer steps, or log less often.",
        ),
        "ranks": _Lost(
            seconds["ranks"],
            "Rank 0 waits for the other ranks",
            "Gather values from other ranks less often." if run.log.ranks else f"{all_ranks(run)} names a slow rank.",
            least_s=SHORTEST_LOSS_S,
        ),
        "other": _Lost(
            seconds["other"],
            "The loop's own work takes much of the run",
            " ".join(wording.mark_sections) or f"Give each step more work, with a larger {wording.batch_size}.",
        ),
    }
    # A stall that passes stays in its bucket, which may be training. One in the first step is start-up or compiling.
    for stall in sorted(run.ending.stalls, key=lambda stall: stall.passed_after_s)[-1:]:
        if stall.step and stall.phase in ("forward", "backward", "optimizer", "data"):
            losses["stalled"] = _Lost(
                stall.passed_after_s,
                f"The run stood still at step {stall.step:,}, in {stall.phase}",
                f"Read the stacks in {runfiles.FOLDER}/{runfiles.STALL.format(rank=stall.rank)}.",
                least_s=SHORTEST_LOSS_S,
            )
    return losses
