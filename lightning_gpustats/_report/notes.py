"""The remarks under a report: what the run lacks, and what to bear in mind about its figures."""

from collections.abc import Collection, Mapping

from lightning_gpustats._format import keys, runfiles, units
from lightning_gpustats._report.read.run import Run

_NOTABLE_UNMARKED_SHARE = 0.2


def notes_on(run: Run, summary: Mapping[str, float], findings: Collection[str]) -> list[str]:
    """`findings` are the ids of the run's findings."""
    if run.is_bare_trace:
        return list(run.notes)
    notes = [*_notes_on_progress(run), *run.notes]
    if run.log.is_from_lightning:
        notes.append("These figures are as Lightning's own monitors logged them.")
    notes += [*_notes_on_time(run, findings), *_notes_on_flops(run, summary), *_notes_on_peak(run)]
    has_kinds = run.trace or keys.MEMORY_PEAK in run.keys
    if run.stage == "train" and not has_kinds and "MemoryTracerCallback" not in run.callbacks:
        notes.append("Add MemoryTracerCallback() for memory by kind and by module.")
    if run.is_bare_csv and not run.log.is_from_lightning:
        notes.append(f"The run's settings, traces and counts of samples are in gpustats/: {run.way_to_run_files}.")
    return notes


def _notes_on_progress(run: Run) -> list[str]:
    notes = []
    if run.ending.heartbeat is not None and run.ending.heartbeat.is_copy:
        notes.append("These files are a copy, made before the run had written its end. The original may hold more.")
    elif run.ending.status == "running" and (age_s := run.last_step_age_s) is not None:
        notes.append(f"The last step was {units.seconds(age_s)} ago.")
    elif run.ending.status == "unknown":
        notes.append("Monitoring stopped before the run did, so its end is not known. Its output says why.")
    if stall := next((stall for stall in run.ending.stalls if stall.resumed), None):
        notes.append(
            f"The run stood still for {units.seconds(stall.passed_after_s)} at step {stall.step}, and then went on. "
            f"Its stacks are in {runfiles.FOLDER}/{runfiles.STALL.format(rank=stall.rank)}."
        )
    return notes


def _notes_on_time(run: Run, findings: Collection[str]) -> list[str]:
    notes = []
    if run.stage == "train" and run.windows and run.time_budget is None:
        notes.append(
            "This run has no time budget, as those stored by 0.1.0 have none. The figures are of steady steps "
            "alone, and the wait before a batch also holds hooks and logging."
        )
    if (budget := run.time_budget) and "input-bound" not in findings:  # That finding says the same.
        unmarked = sum(budget.shares.get(bucket, 0.0) for bucket in ("data", "other"))
        notes.extend(run.description.wording.mark_sections if unmarked > _NOTABLE_UNMARKED_SHARE else ())
    if run.windows and not run.settled:
        notes.append("Every logged step was warm-up, counted or traced, so the times are longer than usual.")
    return notes


def _notes_on_flops(run: Run, summary: Mapping[str, float]) -> list[str]:
    description, notes = run.description, []
    lacks_flops = "tflops" not in summary and "MFUMonitor" not in run.callbacks
    if run.stage == "train" and lacks_flops and not run.failed_at_once:
        rate = "" if "samples_per_s" in summary else "samples a second, "
        notes.append(f"Add MFUMonitor() for {rate}FLOP/s and MFU.")
    elif "tflops" in summary and "mfu" not in summary:
        notes.append('The device has no known peak: MFUMonitor(peak_tflops="measure") gives MFU.')
    if summary.get("mfu", 0) > 1:
        notes.append(
            f"An MFU of {units.percent(summary['mfu'])} cannot be right: the {description.peak_source or 'logged'} "
            "peak is too low for this device, or the FLOPs are too high, as when kernels skip work that is counted."
        )
    if description.uncounted_operators:
        notes.append(f"FLOPs leave out {', '.join(description.uncounted_operators[:5])}, so MFU is too low.")
    if description.inference_error > keys.FLOPS_TOLERANCE:
        error = units.percent(description.inference_error)
        notes.append(f"FLOPs and MFU may be off by about {error}: counted steps lay that far from their prediction.")
    if description.windows_without_flops:
        rows = units.counted(description.windows_without_flops, "row")
        notes.append(f"FLOPs and MFU are left out of {rows}, whose steps could not be predicted from those counted.")
    return notes


def _notes_on_peak(run: Run) -> list[str]:
    if run.log.is_from_lightning or not run.windows:
        return []
    # Every allocator that counts its retries also has a high-water mark.
    latest = run.windows.all[-1].metrics
    if run.own_card_key(keys.TORCH_RETRIES) not in latest or run.own_card_key(keys.TORCH_PEAK) in latest:
        return []
    return [
        "The allocator's high-water mark dates from before this run or from cuDNN's autotuner, and is left out. Any "
        "peak given here is that of the steps before, or of those that MemoryTracerCallback traced."
    ]
