"""Runs every rule on a run, and gives the findings in order of urgency, the verdict, and the notes under them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_gpustats._format import codec, keys, runfiles, units
from lightning_gpustats._format.keys import STAGE_NAMES
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import MOST_BLOCKS, heaviest_blocks, heaviest_modules, summarise
from lightning_gpustats._report.rules import RULES
from lightning_gpustats._report.rules.causes import join_by_cause, proved_by_the_end
from lightning_gpustats._report.rules.finding import GPU_STATS, MEMORY_TRACER, TOO_SHORT, Finding, Unchecked
from lightning_gpustats._report.rules.lines import HotLine, hot_lines, note_on_workers
from lightning_gpustats._report.rules.waterfall import explained_waterfall

#: The version of the JSON that the commands print. Adding a field does not change it.
JSON_FORMAT_VERSION = 1
#: A note suggests `run.section()` if over this share of the time is in "data" and "other", where unmarked work lands.
_NOTABLE_UNMARKED_SHARE = 0.2
#: No run gets an all-clear unless these rules could be checked.
_MAIN_RULES = ("input-bound", "straggler", "host-bound")
_IDLE_PCT = 50


@dataclass
class Diagnosis:
    run: Run
    #: By the rule's id. Critical findings are first, and the rest follow by the seconds that they lost.
    findings: dict[str, Finding]
    #: Why a rule could not be checked, by its id.
    unchecked: dict[str, str]
    #: The ids of the rules that looked for their fault and did not find it.
    passed: list[str]

    @cached_property
    def summary(self) -> dict[str, float]:
        return summarise(self.run)

    @cached_property
    def hot_lines(self) -> list[HotLine]:
        return hot_lines(self.run)

    @cached_property
    def waterfall(self) -> Waterfall | None:
        return explained_waterfall(self.run)

    @property
    def worst(self) -> Finding | None:
        """The first finding that is a fault and not just a suggestion."""
        return next((finding for finding in self.findings.values() if finding.severity != "info"), None)

    @property
    def ran_out_of_memory(self) -> bool:
        """False if the run was later resumed and got past the failed step."""
        finding = self.findings.get("out-of-memory")
        return finding is not None and finding.severity == "critical"

    @property
    def verdict(self) -> str:
        """The thing to change, or that nothing needs changing."""
        run, ending = self.run, self.run.ending
        if worst := self.worst:
            return f"{worst.title}{worst.gain(': up to {} faster if fixed')}."
        if run.is_bare_trace:
            return "Nothing in this trace needs changing."
        if ending.status == "running" and ending.heartbeat is not None:
            return "Nothing needs changing so far."
        if ending.status == "interrupted":
            after = "" if run.last_step is None else f" after step {run.last_step:,}"
            return f"Nothing needed changing until the run was interrupted{after}."
        if "input-bound" in self.unchecked and GPU_STATS not in run.callbacks:
            return f"Add {GPU_STATS}() to learn what holds this run back."
        # A GPU that was mostly idle had a fault, which a longer run would show.
        is_idle = self.summary.get("gpu_utilization_pct", 100) < _IDLE_PCT
        if self.unchecked.get("input-bound") == TOO_SHORT.reason or (is_idle and "host-bound" in self.unchecked):
            return "Train for more steps, or log more often: this run is too short to judge."
        return "Nothing needs changing." if self.is_all_clear else "Nothing that could be checked needs changing."

    @property
    def is_all_clear(self) -> bool:
        """Whether the whole of a finished run was judged, and has no fault."""
        is_whole = self.run.ending.is_normal and self.run.time_budget is not None
        return is_whole and self.worst is None and self.unchecked.keys().isdisjoint(_MAIN_RULES)

    @property
    def found(self) -> list[str]:
        """The ids of all the rules that found something, whether or not another finding has taken theirs in."""
        return [name for rule, finding in self.findings.items() for name in (rule, *dict(finding.includes))]

    @property
    def setting(self) -> list[str]:
        """The model, devices, precision, length and status, as far as they are known."""
        run, description = self.run, self.run.description
        if run.is_bare_trace and (profile := run.profile) is not None:
            traced = units.counted(profile.steps, "step") if profile.steps else "no step marks"
            return ["a profiler's trace", profile.device or ("GPU" if profile.is_on_gpu else "CPU"), traced]
        names = Counter(device.name for device in description.devices if device.name)
        is_gpu, ranks = description.accelerator != "cpu", description.world_size or 1
        steps = self.summary.get("steps")
        # A run that has not written its end may be well past its last row.
        logged = " logged" if run.ending.status in ("running", "killed", "unknown") else ""
        parts = [
            description.model,
            ", ".join(f"{number} x {name}" if number > 1 and is_gpu else name for name, number in names.items()),
            ", ".join(filter(None, [f"{ranks:,} ranks", description.strategy])) if ranks > 1 else "",
            description.precision,
            units.counted(steps, f"{STAGE_NAMES.get(run.stage, '')} step".lstrip()) + logged if steps else "",
            run.ending.in_words,
        ]
        return [part for part in parts if part]

    @property
    def not_checked(self) -> str:
        """One line, on the rule that matters most of those that could not be checked. Empty if all were."""
        wanted = {
            rule: reason
            for rule, reason in self.unchecked.items()
            if RULES[rule].explains_ending or not self.run.failed_at_once
        }
        if not wanted:
            return ""
        counts, has_failed = Counter(wanted.values()), self.run.ending.status == "failed"

        def weight(rule: str) -> tuple[bool, bool, bool, int]:
            """After a failure, what could have explained it matters most. Otherwise that matters least."""
            is_main = rule in _MAIN_RULES
            return RULES[rule].explains_ending == has_failed, is_main, rule == "straggler", counts[wanted[rule]]

        rule = max(wanted, key=weight)
        more = len(self.unchecked) - 1
        return f"Not checked for {rule}: {wanted[rule]}." + f" --json lists {more} more." * bool(more)

    @cached_property
    def notes(self) -> list[str]:
        """The remarks under a report: what the run lacks, and what to bear in mind about its figures."""
        run = self.run
        if run.is_bare_trace:
            return list(run.notes)
        notes = [*_notes_on_progress(run), *run.notes]
        if run.log.is_from_lightning:
            return [*notes, "These figures are as Lightning's own monitors logged them.", *_notes_on_mfu(run)]
        notes += _notes_on_time(run, self.findings)
        notes += [*_notes_on_mfu(run), *_notes_on_flops(run, self.summary), *_notes_on_peak(run)]
        has_kinds = run.trace or keys.MEMORY_PEAK in run.keys
        if run.stage == "train" and not has_kinds and MEMORY_TRACER not in run.callbacks:
            notes.append("Add MemoryTracerCallback() for memory by kind and by module.")
        if run.is_bare_csv and run.unread_description is None:
            notes.append("The run's settings, traces and counts of samples are in gpustats/: copy it beside this file.")
        return notes

    def as_json(self) -> dict[str, Any]:
        description, budget = self.run.description, self.run.time_budget
        return {
            "format_version": JSON_FORMAT_VERSION,
            "verdict": self.verdict,
            "run": {
                "path": str(self.run.path),
                "stage": self.run.stage,
                "status": self.run.ending.status or None,
                "last_step_age_s": self.run.last_step_age_s,
                "model": description.model or None,
                "devices": [device.name for device in description.devices],
                "precision": description.precision or None,
                "world_size": description.world_size,
                "share_read": self.run.log.share_read,
                "ends_at_last_row": self.run.is_cut_at_last_row,
            },
            "summary": self.summary,
            "time_budget": budget and {name: codec.to_dict(budget)[name] for name in ("total_s", "seconds", "hooks")},
            "modules": [{"name": name, "memory_mib": size} for name, size in heaviest_modules(self.run, 10)],
            "blocks": [
                {"name": name, "count": count, "memory_mib": size}
                for name, count, size in heaviest_blocks(self.run, MOST_BLOCKS)
            ],
            "hot_lines": [line.as_json() for line in self.hot_lines],
            "profile": self.run.profile and self.run.profile.as_json(),
            "waterfall": self.waterfall and self.waterfall.as_json(),
            "findings": [_finding_as_json(rule, finding) for rule, finding in self.findings.items()],
            "unchecked": [{"id": rule, "reason": reason} for rule, reason in self.unchecked.items()],
            "notes": self.notes,
        }


def diagnose(run: Run, *, without: Collection[str] = ()) -> Diagnosis:
    outcomes = {
        name: rule.check(run)
        for name, rule in RULES.items()
        if name not in without
        and (rule.reads_trace or not run.is_bare_trace)
        and not (rule.gpu_only and run.is_on_gpu is False)
    }
    findings = {rule: outcome for rule, outcome in outcomes.items() if isinstance(outcome, Finding)}
    proved = proved_by_the_end(run)
    return Diagnosis(
        run,
        join_by_cause(run, dict(sorted(findings.items(), key=lambda entry: _urgency(*entry), reverse=True))),
        {rule: outcome.reason for rule, outcome in outcomes.items() if isinstance(outcome, Unchecked)},
        [rule for rule, outcome in outcomes.items() if outcome is None and rule not in proved],
    )


def _known(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _finding_as_json(rule: str, finding: Finding) -> dict[str, Any]:
    return {
        "id": rule,
        "severity": finding.severity,
        "title": finding.title,
        "explanation": finding.explanation,
        "place": _known(finding.where._asdict()),
        "evidence": _known(finding.evidence),
        "advice": finding.advice,
        "max_speedup": finding.loss.max_speedup,
        "seconds_lost": finding.loss.seconds,
        "includes": [_finding_as_json(*included) for included in finding.includes],
    }


def _urgency(rule: str, finding: Finding) -> tuple[bool, bool, float, bool]:
    """The sort key of findings. Critical ones tie, so they keep the order of `RULES`, with the run's end first."""
    is_critical = finding.severity == "critical"
    seconds = 0.0 if is_critical else finding.loss.seconds or 0.0
    return is_critical, RULES[rule].comes_first, seconds, finding.severity == "warning"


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
    if run.stage == "train" and keys.INTER_STEP in run.keys and run.time_budget is None:
        notes.append("These files have no time budget, so the wait before a batch also holds hooks and logging.")
    if (budget := run.time_budget) and "input-bound" not in findings:  # `input-bound` already has this note.
        unmarked = sum(budget.shares.get(bucket, 0.0) for bucket in ("data", "other"))
        notes.extend(run.description.wording.mark_sections if unmarked > _NOTABLE_UNMARKED_SHARE else ())
    notes += filter(None, [note_on_workers(run)])
    if run.windows and not run.settled:
        notes.append("Every logged step was warm-up, counted or traced, so the times are longer than usual.")
    return notes


def _notes_on_mfu(run: Run) -> list[str]:
    if (highest := run.highest_mfu or 0) <= 1:
        return []
    return [
        f"The highest row shows {units.percent(highest)} of the peak, which cannot be right: the "
        f"{run.description.flops.peak_source or 'logged'} peak is too low for this device, or the FLOPs are too high, "
        "as when kernels skip work that is counted."
    ]


def _notes_on_flops(run: Run, summary: Mapping[str, float]) -> list[str]:
    flops, notes = run.description.flops, []
    lacks_flops = "tflops" not in summary and "MFUMonitor" not in run.callbacks
    if run.stage == "train" and lacks_flops and not run.failed_at_once:
        rate = "" if "samples_per_s" in summary else "samples a second, "
        notes.append(f"Add MFUMonitor() for {rate}FLOP/s and MFU.")
    elif "tflops" in summary and "mfu" not in summary:
        measure = run.spelling.argument("MFUMonitor", "peak_tflops", "measure")
        notes.append(f"The device has no known peak: {measure} gives MFU.")
    if flops.uncounted_operators:
        notes.append(f"FLOPs leave out {', '.join(flops.uncounted_operators[:5])}, so MFU is too low.")
    if flops.inference_error > keys.FLOPS_TOLERANCE:
        error = units.percent(flops.inference_error)
        notes.append(f"FLOPs and MFU may be off by about {error}: predictions missed the counted steps by that much.")
    if flops.windows_left_out:
        rows = units.counted(flops.windows_left_out, "row")
        notes.append(f"FLOPs and MFU are left out of {rows}, whose steps could not be predicted from those counted.")
    return notes


def _notes_on_peak(run: Run) -> list[str]:
    if not run.windows:
        return []
    # An allocator that counts retries also tracks its peak, so if a row has retries but no peak, we omitted the peak.
    latest = run.windows.all[-1].metrics
    if run.own_card_key(keys.TORCH_RETRIES) not in latest or run.own_card_key(keys.TORCH_PEAK) in latest:
        return []
    return [
        "The allocator's high-water mark dates from before this run or from cuDNN's autotuner, and is left out. Any "
        "peak given here is that of the steps before, or of those that MemoryTracerCallback traced."
    ]
