"""Whatever a run holds, the parts of the report's tables and sentences add up.

The checks read the printed figures as a person would, and allow only for their rounding.
"""

import math
import re
import tempfile
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from lightning_gpustats._format import keys, schema
from lightning_gpustats._format.units import MIB
from tests.report.records import budget, memory_trace, rows, stack, store
from tests.report.support import command, report

BATCHES = 120
SCALES = {"µs": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}
NUMBER = r"\d[\d,]*(?:\.\d+)?"
TIME, SIZE, PERCENT = rf"{NUMBER} (?:µs|ms|s|min|h)\b", rf"{NUMBER} (?:[KMG]i)?B\b", rf"<?{NUMBER}%"


class Printed(NamedTuple):
    """The range of values that would be printed alike."""

    low: float
    high: float

    def __add__(self, other):
        return Printed(self.low + other.low, self.high + other.high)

    def __truediv__(self, other):
        return Printed(self.low / other.high, self.high / other.low)

    def times(self, factor):
        return Printed(factor * self.low, factor * self.high)

    def agrees_with(self, other):
        low, high = other if isinstance(other, Printed) else (other, other)
        return self.low <= high * (1 + 1e-9) and low <= self.high * (1 + 1e-9)


def read(text):
    number, unit = re.fullmatch(rf"<?({NUMBER}) ?(.*)", text).groups()
    value, half = float(number.replace(",", "")), 0.5 * 10 ** -len(number.partition(".")[2])
    low = 0.0 if text.startswith("<") else max(0.0, value - half)
    return Printed(low, value + half).times({"%": 0.01, "x": 1, **SCALES}[unit])


def total(pattern, text):
    return sum(map(read, re.findall(pattern, text)), Printed(0.0, 0.0))


class Planted(NamedTuple):
    #: The ms of each part of a batch.
    batch: dict
    #: The seconds of each bucket that is no part of a batch.
    once: dict
    #: The shares of the hooks' time that five hooks take, and of forward that five lines of plain Python take.
    weights: list
    busy_share: float
    #: The share of each bucket of a batch that goes to a wait for another thread.
    thread_share: float
    #: The MiB of each kind at the traced peak, and what the allocator's peak has on top.
    kinds: dict
    untraced_mib: int
    on_gpu: bool

    @property
    def step_ms(self):
        return sum(self.batch[phase] for phase in ("forward", "backward", "optimizer"))

    @property
    def batch_ms(self):
        return sum(self.batch.values())

    def seconds(self, batches=BATCHES):
        between = {name: batches * ms / 1e3 for name, ms in self.batch.items() if name in keys.BUCKETS}
        return {"training": batches * self.step_ms / 1e3, **between, **self.once}

    def metrics(self, number):
        seconds = dict.fromkeys(keys.BUCKETS, 0.0) | self.seconds(10 * number + 10)
        return {
            "batch_time/intra_step_ms": self.step_ms,
            "batch_time/inter_step_ms": self.batch_ms - self.step_ms,
            **{f"batch_time/{phase}_ms": self.batch[phase] for phase in ("forward", "backward", "optimizer")},
            **{f"time/{bucket}_s": value for bucket, value in seconds.items()},
            "gpu0/utilization.gpu_pct": 100 * self.busy_share * self.step_ms / self.batch_ms,
            "gpu0/torch.peak_allocated_mib": sum(self.kinds.values()) + self.untraced_mib,
        }

    def store(self, folder):
        seconds, shares = self.seconds(), [weight / sum(self.weights) for weight in self.weights]
        forward_s = BATCHES * self.batch["forward"] / 1e3
        stacks = [stack(share * forward_s, line, function=f"f{line}") for line, share in enumerate(shares, 1)]
        stacks.append(stack(seconds["training"] - forward_s, doing="model"))
        stacks += [stack(seconds[name], 20 + line, name) for line, name in enumerate(self.batch) if name in seconds]
        waits = [stack(self.thread_share * own.seconds, 40, own.bucket, "thread", "poll") for own in stacks]
        stacks = [structs.replace(own, seconds=(1 - self.thread_share) * own.seconds) for own in stacks] + waits
        hooks = [
            schema.HookTime(f"Hook{name}.on_train_batch_end", share * seconds["hooks"])
            for name, share in zip("ABCDE", shares, strict=True)
        ]
        at_peak = {kind: mib * MIB for kind, mib in self.kinds.items()}
        highest = {kind: 2 * nbytes for kind, nbytes in at_peak.items()}
        trace = structs.replace(memory_trace(sum(self.kinds.values()) - 1000), at_peak=at_peak, kinds=highest)
        logged = rows(self.metrics, count=BATCHES // 10)
        for row in logged:
            row.time = None
        spent = structs.replace(budget(**seconds), hooks=hooks, batches=BATCHES)
        return store(
            folder, logged, trace, stacks=stacks, time_budget=spent, accelerator="cuda" if self.on_gpu else "cpu"
        )


def spread(low, high):
    """Evenly over the orders of magnitude."""
    return st.floats(math.log(low), math.log(high)).map(math.exp)


planted_runs = st.builds(
    Planted,
    st.fixed_dictionaries(
        dict.fromkeys(
            ["forward", "backward", "optimizer", "data", "transfer", "hooks", "logging", "other"], spread(0.05, 500)
        )
    ),
    st.fixed_dictionaries(
        dict.fromkeys(
            ["startup", "evaluation", "checkpoints", "compilation", "monitoring", "restarts"], spread(0.001, 200)
        )
    ),
    st.lists(spread(1, 30), min_size=5, max_size=5),
    st.floats(0.05, 1),
    st.sampled_from([0, 0, 0.2, 0.7]),
    st.fixed_dictionaries(
        {"parameters": st.just(1000), **dict.fromkeys(["activations", "gradients", "temporary"], st.integers(1, 9000))}
    ),
    st.sampled_from([0, 700]),
    st.booleans(),
)


def check_the_overview(text, planted):
    lines = {line[:12].strip(): line[12:] for line in re.sub(r"\n {12}", " ", text).splitlines()}
    duration, _, buckets = lines["Duration"].partition(": ")
    seconds = planted.seconds()
    assert read(duration).agrees_with(sum(seconds.values()))
    shown = dict(part.rsplit(" ", 1) for part in buckets.split(", "))
    seconds["the rest"] = sum(value for bucket, value in seconds.items() if bucket not in shown)
    for bucket, share in shown.items():
        assert read(share).agrees_with(seconds[bucket] / sum(planted.seconds().values())), bucket
    assert (total(PERCENT, buckets) + Printed(0, 0.005)).agrees_with(1)

    batch, _, phases = lines["Batch time"].partition(": ")
    assert read(batch).agrees_with(planted.batch_ms / 1e3)
    assert total(PERCENT, phases).agrees_with(1)

    whole, _, kinds = lines["by kind"].rpartition(": ")
    assert total(SIZE, kinds).agrees_with(read(re.search(SIZE, whole or lines["Memory"])[0]))


def check_a_finding(finding, planted):
    """Yields the name of each kind of sentence that it has checked."""
    sentence, total_s = finding["explanation"], sum(planted.seconds().values())
    for part, words, whole, share in re.findall(rf"({TIME}) of ([a-z ]*)({TIME})[a-z ]* \(({PERCENT})\)", sentence):
        assert (read(part) / read(whole)).agrees_with(read(share))
        assert words != "each " or read(whole).agrees_with(planted.batch_ms / 1e3)
        yield "share"
    for name, pattern in {
        "wait": rf"waits for ({TIME}) of .*?%\): (.*? for copying)",
        "hooks": rf"logging took ({TIME}) of .*?%\): (.*?s)\.(?: |$)",
        "lines": rf"a mean of ({TIME}) in slow code: (.*?s)\.(?: |$)",
    }.items():
        if match := re.search(pattern, sentence):
            whole = read(match[1])
            assert (total(TIME, match[2]) + Printed(0, whole.high / 200)).agrees_with(whole)
            yield name
    if match := re.search(rf"One of ({NUMBER}) would take ({SIZE}): ({SIZE}), plus ({SIZE})", sentence):
        assert (read(match[3]) + read(match[4]).times(int(match[1].replace(",", "")))).agrees_with(read(match[2]))
        yield "batch"
    assert total(rf"({PERCENT}) of it", sentence).low <= 1
    if (lost_s := finding["seconds_lost"]) is not None:
        # A gain is that of the batches, of the job without its restarts, or of the whole run.
        wholes = [BATCHES * planted.batch_ms / 1e3, total_s - planted.once["restarts"], total_s]
        assert finding["max_speedup"] in [pytest.approx(whole / (whole - lost_s)) for whole in wholes if whole > lost_s]


@pytest.mark.slow
def test_the_parts_of_every_table_and_sentence_add_up():
    checked = set()

    @settings(derandomize=True, max_examples=120, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(planted_runs)
    def check(planted):
        with tempfile.TemporaryDirectory() as folder:
            result, text = report(planted.store(folder)), command("report", folder).out

        assert re.fullmatch(r"[A-Z](?:[^.]|\.\S)*\.", result["verdict"]), "The verdict is one sentence."
        check_the_overview(text.split("\n\n")[1], planted)
        spent = result["time_budget"]
        assert sum(spent["seconds"].values()) == pytest.approx(spent["total_s"])
        for bucket, seconds in spent["seconds"].items():
            assert (
                sum(line["seconds"] for line in result["hot_lines"] if line["bucket"] == bucket) <= seconds * 1.000001
            )
        assert total(rf"\(train\.py:\d+\)  +({PERCENT})", text).low <= 1
        for finding in result["findings"]:
            checked.update(check_a_finding(finding, planted), [finding["id"]])
        # No two findings claim the same seconds, but that a wait for a thread lies within the other findings' buckets.
        lost = {finding["id"]: finding["seconds_lost"] or 0 for finding in result["findings"]}
        assert lost.pop("busy-thread", 0) <= planted.thread_share * BATCHES * planted.batch_ms / 1e3 * 1.000001
        assert sum(lost.values()) <= spent["total_s"] * 1.000001

    check()
    assert checked >= {"share", "wait", "hooks", "lines", "batch"}
    assert checked >= {"input-bound", "host-bound", "slow-code", "slow-hook", "slow-checkpoints", "lost-time"}
    assert "busy-thread" in checked
