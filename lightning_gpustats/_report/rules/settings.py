"""Rules on how a run was set up: debugging modes, an unused GPU, too few cores, needless gradients, a NaN loss."""

import math

from lightning_gpustats._format import keys, schema, units
from lightning_gpustats._report.read.run import Run, weighted_mean
from lightning_gpustats._report.rules.finding import NOT_APPLICABLE, Finding, Loss, Outcome, Where
from lightning_gpustats._report.rules.idle import GpuIdle, gpu_idle
from lightning_gpustats._report.rules.lines import FEWEST_SAMPLES, ms_a_batch

CORE_WAIT_SHARE = 0.2
CORE_WAIT_S = 1.0
NEEDLESS_MIB = 1.0
NEEDLESS_SHARE = 0.05
# Backward's whole time bounds the gain, which says little unless most of the gradients are needless.
NEEDLESS_PRICED_SHARE = 0.5

_ANOMALY = "Anomaly detection records a stack for each operator, and checks each gradient for NaN."
_BLOCKING = "CUDA_LAUNCH_BLOCKING makes the host wait for each kernel, so the GPU idles between them."


def non_finite_loss(run: Run) -> Outcome:
    if (check := run.description.loss_check) is None:
        return NOT_APPLICABLE
    if check.first_bad_step is None:
        return None
    steps = max(0, (run.last_step or 0) - check.first_bad_step)
    if check.last_finite_step is None:
        advice = ["It was never seen to be finite: check the inputs, the labels and any weights that were loaded."]
    else:
        advice = [
            f"Resume from a checkpoint of step {check.last_finite_step:,} or earlier. Later ones may hold NaN.",
            "Look in the batches of that time for NaN, a division by zero or the logarithm of zero.",
            "If the loss rose before that, lower the learning rate or clip the gradients.",
        ]
    if run.description.precision.startswith("16"):
        advice.append(f"float16 overflows at 65,504: try {run.description.wording.bfloat16}.")
    return Finding(
        "critical",
        f"The loss has been NaN or infinite since {check.onset}",
        "The model learns nothing from such a loss"
        + (f", yet the run went on for {units.counted(steps, 'step')}." if steps else "."),
        {"first_bad_step": check.first_bad_step, "last_finite_step": check.last_finite_step, "steps_lost": steps},
        advice,
        where=Where(rank=0 if (run.description.world_size or 1) > 1 else None),
    )


def debug_mode(run: Run) -> Outcome:
    if not (modes := run.description.debug_modes):
        return NOT_APPLICABLE if modes is None else None
    cost, loss = _cost_of_debugging(run)
    return Finding(
        "warning",
        f"{' and '.join(modes)} {'was' if len(modes) == 1 else 'were'} left on",
        " ".join(_BLOCKING if mode == "CUDA_LAUNCH_BLOCKING=1" else _ANOMALY for mode in modes) + cost,
        {"settings": ", ".join(modes)},
        [f"Remove {mode}, which is only for finding a bug." for mode in modes],
        loss,
        Where(setting=modes[0]),
    )


def _cost_of_debugging(run: Run) -> tuple[str, Loss]:
    """Both modes make the host wait for the GPU all through a step, so any of its idling there may be their doing."""
    if run.is_on_gpu and isinstance(idle := gpu_idle(run), GpuIdle):
        idling = units.part_of(idle.in_steps_ms, idle.batch_ms, "each {} batch")
        return f" The GPU idles for {idling}.", idle.loss(idle.in_steps_ms)
    stacks = [stack for stack in run.stacks if stack.doing == "anomaly" and stack.bucket == "training"]
    if run.is_on_gpu or sum(stack.samples for stack in stacks) < FEWEST_SAMPLES or not run.batch_ms:
        return "", Loss()
    share = ms_a_batch(run, stacks) / run.batch_ms
    return f" Recording the stacks alone takes {units.percent(share)} of the time.", Loss.of_batches(run, share)


def unused_gpu(run: Run) -> Outcome:
    description = run.description
    if (gpus := description.unused_gpus) is None:
        return NOT_APPLICABLE
    if not gpus.names:
        return None
    built_for, major = description.versions.cuda, (description.versions.cuda or "").partition(".")[0]
    cards = ", ".join(f"{gpus.names.count(name)} x {name}" for name in dict.fromkeys(gpus.names))
    setting, reason = description.wording.use_gpu, ""
    advice = [f"Train on the GPU, with {setting}."]
    if built_for is None:
        reason = f", but torch {description.versions.torch} was built without CUDA"
        advice.insert(0, "Install a CUDA build of torch.")
    elif gpus.newest_cuda and major.isdecimal() and int(major) > gpus.newest_cuda:
        reason = f", but torch was built for CUDA {built_for} and the driver supports only CUDA {gpus.newest_cuda}"
        advice.insert(0, f"Update the driver, or install a build of torch for CUDA {gpus.newest_cuda}.")
    return Finding(
        "warning",
        "Training runs on the CPU although the machine has a GPU",
        f"The driver shows {cards}{reason}.",
        {"cards": cards, "torch_cuda": built_for, "driver_cuda": gpus.newest_cuda},
        [*advice, 'If the CPU is what you want, set CUDA_VISIBLE_DEVICES="".'],
        where=Where(setting=None if reason else setting),
    )


def free_cores(run: Run) -> int | None:
    """How many more loader workers each rank has a core for, beside its training process. None if that is not known."""
    if (cores := run.description.cores) is None:
        return None
    return max(0, math.floor(cores / run.description.ranks_on_node) - 1 - run.description.loader_workers)


def thread_contention(run: Run) -> Outcome:
    description = run.description
    use, cores, ranks = description.core_use, description.cores, description.ranks_on_node
    if use is None or not cores or not use.wall_s:
        return NOT_APPLICABLE
    is_the_workers = use.workers_cpu_s > use.other_threads_cpu_s
    count = description.loader_workers if is_the_workers else use.torch_threads
    # Another job may be what takes the cores. Our own threads or workers can have taken no more time than they ran for.
    share = min(use.waiting_s, ranks * max(use.workers_cpu_s, use.other_threads_cpu_s)) / use.wall_s
    if run.is_on_gpu and run.cards:  # A wait costs nothing while the GPU has work queued.
        busy = weighted_mean([(window.busy_share(run.cards[0]), seconds) for window, seconds in run.typical.timed()])
        share = min(share, 1 - (busy or 0.0))
    if count < 2 or count * ranks <= math.ceil(cores) or share < CORE_WAIT_SHARE or share * use.wall_s < CORE_WAIT_S:
        return None
    each = math.floor(cores / ranks)
    # Idle threads of torch's only spin, but the workers' work still has to be done on the same cores.
    saved = min(share, max(0.0, 1 - ranks * use.workers_cpu_s / cores / use.wall_s))
    if is_the_workers:
        kind, setting = "loader worker", f"{description.wording.loader('num_workers')}={count}"
        workers = description.wording.the_loaders("num_workers")
        advice = f"Lower {workers} to {max(0, each - 1)}, which leaves a core for training."
    else:
        kind, setting = "torch thread", "OMP_NUM_THREADS"
        advice = f"Set OMP_NUM_THREADS={max(1, each)}, or call torch.set_num_threads({max(1, each)})."
    has = f"a CPU quota of {cores:g}" if cores == description.host.cpu_quota else units.counted(cores, "core")
    on_each = f" on each of {ranks} ranks" if ranks > 1 else ""
    return Finding(
        "warning",
        f"{count * ranks:,} {kind}s compete for {cores:g} {'core' if cores == 1 else 'cores'}",
        f"The job has {has}, and runs {units.counted(count, kind)}{on_each}. The training thread was ready to run but "
        f"had no core for {units.part_of(1e3 * use.waiting_s, 1e3 * use.wall_s, '{}')}.",
        {"cores": cores, "ranks": ranks, "workers" if is_the_workers else "threads": count, "wait_share": share},
        [advice, "Where that does not help, the work itself needs more cores: ask for them."],
        Loss.of_share(saved, use.wall_s),
        Where(setting=setting),
    )


def needless_gradients(run: Run) -> Outcome:
    if (gradients := run.description.gradients) is None:
        return NOT_APPLICABLE
    share = gradients.needless_bytes / max(gradients.total_bytes, gradients.needless_bytes, 1)
    if gradients.needless_bytes < NEEDLESS_MIB * units.MIB or share < NEEDLESS_SHARE:
        return None
    explanation = (
        f"They take {units.size(gradients.needless_bytes)}, which is {units.percent(share)} of all gradients, and the "
        "activations behind them are kept for backward too."
    )
    loss, backward_ms = Loss(), run.settled.per_batch(keys.BACKWARD)
    if backward_ms and run.settled.seconds and share >= NEEDLESS_PRICED_SHARE:
        explanation += f" Their time is some part of backward's {units.duration(backward_ms)} a batch."
        loss = Loss.of_batches(run, backward_ms / 1e3 * run.settled.batches / run.settled.seconds)
    return Finding(
        "warning",
        f"Gradients are computed for {_owners(gradients)}, which no optimizer holds",
        explanation,
        {"needless_mib": gradients.needless_bytes / units.MIB, "needless_share": share, "backward_ms": backward_ms},
        [
            *(
                f"{name} is a plain list or dict, which parameters() does not see. If its layers are to learn, make it "
                "an nn.ModuleList or nn.ModuleDict."
                for name in gradients.unregistered[:1]
            ),
            "Freeze those parameters with .requires_grad_(False). If no gradient has to pass through them, as with a "
            "teacher, call them under torch.no_grad().",
            "If they are meant to learn, give them to an optimizer.",
        ],
        loss,
        Where(module=next(iter(gradients.modules), None)),
    )


def _owners(gradients: schema.Gradients) -> str:
    if not gradients.modules:
        return "parameters outside the monitored model"
    others = " and other parameters" if sum(gradients.modules.values()) < gradients.needless_bytes else ""
    return ", ".join(gradients.modules) + others
