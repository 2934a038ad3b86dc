"""What the training batches held (samples, tokens, padding and FLOPs), and the rates that follow from it."""

import contextlib
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_gpustats._core.devices import HostCopy, may_copy
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Schedule, Step
from lightning_gpustats._core.tensors import BatchSizes, KeyPath, Shapes
from lightning_gpustats._flops.counter import Work
from lightning_gpustats._flops.counting import StepCounting
from lightning_gpustats._flops.peak import expected_arithmetic
from lightning_gpustats._format import keys
from lightning_gpustats._log import inform_once, warn_once
from lightning_gpustats._torch import private

# Padding

# Hugging Face's and BERT's masks mark real tokens, and torch's mark padding. A name such as "mask" could mean either.
_MARKS_TOKENS = re.compile(r"(\w+_)?attention_mask|input_mask")
_MARKS_PADDING = re.compile(r"(\w+_)?key_padding_mask")
_READABLE = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32})


class PaddingCount:
    """The positions in the masks of some batches, and how many of them held real tokens.

    The masks are copied to the host without waiting, and are counted once they have arrived.
    """

    def __init__(self) -> None:
        self.positions = self.real = 0
        self._on_their_way: deque[tuple[HostCopy, bool]] = deque()

    def add(self, arrays: Iterable[tuple[KeyPath, Any]]) -> int:
        """Starts copying the padding masks among a batch's arrays to the host. Returns their size in bytes."""
        nbytes = 0
        for path, array in arrays:
            name = path[-1] if path else None
            if not (isinstance(name, str) and name.endswith("mask")):
                continue
            marks_padding = _MARKS_PADDING.fullmatch(name) is not None
            with private.without_torch_function():
                if (marks_padding or _MARKS_TOKENS.fullmatch(name)) and _is_readable(array):
                    self._on_their_way.append((HostCopy(array), marks_padding))
                    nbytes += array.nbytes
        self.is_complete()
        return nbytes

    def merge(self, other: "PaddingCount") -> None:
        self.positions, self.real = self.positions + other.positions, self.real + other.real

    @property
    def share(self) -> float | None:
        """Of the positions counted so far, the share that is padding."""
        return 1 - self.real / self.positions if self.positions else None

    def is_complete(self) -> bool:
        """Counts the masks that have arrived. True if that is all of them."""
        waiting = self._on_their_way
        while waiting and waiting[0][0].has_arrived():
            copy, marks_padding = waiting.popleft()
            mask = copy.read()
            # An additive mask, of zeros and minus infinity, shows no real token here and is left out.
            if real := int(np.count_nonzero(mask == 0 if marks_padding else mask > 0)):
                self.positions, self.real = self.positions + mask.size, self.real + real
        return not waiting


def _is_readable(array: Any) -> bool:
    """Only a 2-D mask is read. With more dimensions, a mask also says which token may attend to which."""
    return may_copy(array) and array.ndim == 2 and array.dtype in _READABLE


# Sums and rates


@dataclass(slots=True)
class BatchTotals:
    """What a set of training batches held. A figure is None if it was unknown for any of them."""

    batches: int = 0
    samples: float | None = 0.0
    tokens: float | None = 0.0
    work: Work | None = field(default_factory=Work)

    def add(self, other: "BatchTotals", times: int = 1) -> None:
        """Add the batches of `other`, each `times` times."""
        self.batches += other.batches * times
        self.samples = None if other.samples is None or self.samples is None else self.samples + other.samples * times
        self.tokens = None if other.tokens is None or self.tokens is None else self.tokens + other.tokens * times
        if other.work is None or self.work is None:
            self.work = None
        else:
            self.work.add(other.work, times)


@dataclass(slots=True)
class RatePeriod:
    """The batches since training metrics were last logged. Rates use only `timed`, which holds the steady batches."""

    all: BatchTotals = field(default_factory=BatchTotals)
    timed: BatchTotals = field(default_factory=BatchTotals)
    seconds: float = 0.0
    eval_batches: int = 0
    eval_seconds: float = 0.0
    padding: PaddingCount = field(default_factory=PaddingCount)

    def merge(self, other: "RatePeriod") -> None:
        self.all.add(other.all)
        self.timed.add(other.timed)
        self.seconds += other.seconds
        self.eval_batches += other.eval_batches
        self.eval_seconds += other.eval_seconds
        self.padding.merge(other.padding)

    def throughput(self, data_parallel_size: int) -> dict[str, float]:
        timed, seconds = self.timed, self.seconds
        if not seconds:
            return {}
        rate = timed.batches / seconds
        # This rate covers training and evaluation. Untimed training batches are assumed to run at the timed ones' rate.
        both = (self.all.batches + self.eval_batches) / (self.all.batches / rate + self.eval_seconds)
        metrics = {keys.TRAIN_BATCH_RATE: rate, keys.BATCH_RATE: both}
        if timed.samples is not None:
            metrics[keys.SAMPLE_RATE] = timed.samples * data_parallel_size / seconds
        if timed.tokens is not None:
            metrics[keys.TOKEN_RATE] = timed.tokens * data_parallel_size / seconds
        return metrics

    def flops(self, work: Work, peak_tflops: float | None, *, knows_recomputation: bool) -> dict[str, float]:
        """The FLOP and MFU metrics. `work` is the total over all the period's batches, timed or not."""
        metrics = {keys.FLOPS_PER_BATCH: work.model / self.all.batches}
        if peak_tflops is not None:
            metrics[keys.PEAK_TFLOPS] = peak_tflops
        timed = self.timed.work
        if self.seconds and timed is not None and (flops := timed.model):
            tflops = metrics[keys.TFLOPS] = flops / self.seconds / 1e12
            if peak_tflops is not None:
                metrics[keys.MFU] = tflops / peak_tflops
                if knows_recomputation:
                    metrics[keys.HFU] = tflops / peak_tflops * (1 + timed.recomputed / flops)
        return metrics


# Reading each batch

# After we count a batch's padding, we count no more for at least this long, and for longer after large masks.
# That keeps the cost to about a thousandth of the run, however short its steps.
_SHORTEST_PAUSE_S = 0.02
_BYTES_A_SECOND = 5e6
#: Streaks are added up early beyond this many, which bounds memory if batches all differ and a window is long.
_MOST_STREAKS = 1024
#: If an accumulation group's first batch is not steady, the rest of the group is left out of the rates too, or the
#: optimizer's share of the time would shift. In groups of more than this many batches, the shift is too small to see.
_SMALL_GROUP = 16


class _BatchContents(NamedTuple):
    shapes: Shapes
    samples: float | None
    tokens: float | None
    #: None unless the user gives the FLOPs.
    flops: float | None


#: A batch's contents, its backward passes, its autograd nodes if they are known, and whether it was steady.
_BatchKind = tuple[_BatchContents, int, int | None, bool]


@dataclass(slots=True)
class _Streak:
    """Successive batches of one kind."""

    kind: _BatchKind
    length: int


class TrainingBatches:
    """Keeps what each batch held until its window closes. FLOPs are estimated then, when the most counts are known."""

    def __init__(
        self,
        loop: Loop,
        schedule: Schedule,
        *,
        flops_per_batch: float | Callable[[Any], float] | None,
        batch_size_fn: Callable[[Any], int] | None,
        tokens_fn: Callable[[Any], int] | None,
        halves_causal: bool,
    ) -> None:
        self._loop, self._schedule = loop, schedule
        embeds_ids = any(isinstance(module, torch.nn.Embedding) for module in loop.module.modules())
        self._sizes = BatchSizes(model_embeds_ids=embeds_ids)
        self._batch_size_fn, self._tokens_fn, self._flops_per_batch = batch_size_fn, tokens_fn, flops_per_batch
        #: Whether FLOPs come from the argument or the module's attribute, and are not counted.
        self.flops_are_given = flops_per_batch is not None
        self._flops_are_the_modules = False
        self._look_for_modules_flops()
        self._given_dtype = expected_arithmetic(loop)
        self.counting = StepCounting(loop, schedule, halves_causal=halves_causal, before_change=self._add_up)
        self._shapes_say_all = batch_size_fn is None and tokens_fn is None and not callable(flops_per_batch)
        #: These two describe the latest batch that has been read.
        self._contents: _BatchContents | None = None
        self._layout: object = None
        self._padding_due_at = 0.0
        self._is_read = False
        self._fetched_before = 0
        self._group_is_disturbed = False
        self._streaks: list[_Streak] = []
        self._period = RatePeriod()

    def _look_for_modules_flops(self) -> None:
        if not self.flops_are_given and getattr(self._loop.module, "flops_per_batch", None) is not None:
            self.flops_are_given = self._flops_are_the_modules = True

    def batch_started(self, step: Step) -> None:
        # Read now where possible, since a step may take its batch apart.
        self._is_read = step.batch is not None
        if self._is_read:
            self._read(step)
        else:
            self._fetched_before = self._loop.batches_fetched
        if not self.flops_are_given:
            self.counting.batch_started(step, None if self._contents is None else self._contents.shapes)
        if self._group_is_disturbed and not step.starts_group:
            step.steady = False

    def _read(self, step: Step) -> None:
        batch, arrays = step.batch, step.arrays()
        if (now := time.perf_counter()) >= self._padding_due_at:
            mask_bytes = self._period.padding.add(arrays.found)
            self._padding_due_at = now + max(_SHORTEST_PAUSE_S, mask_bytes / _BYTES_A_SECOND)
        layout = arrays.layout()
        if self._shapes_say_all and self._sizes.follow_from_shapes and layout == self._layout:
            return
        self._layout, shapes = layout, arrays.shapes
        samples: float | None
        tokens: float | None
        samples, tokens = self._sizes.of(batch, shapes, self._loop.train_loaders)
        if self._batch_size_fn is not None:
            samples = _given_figure("batch_size_fn", self._batch_size_fn, batch)
        elif samples is None:
            inform_once(
                "throughput:samples",
                "A batch's tensors do not show its size, so samples a second are not logged. Pass "
                f"{self._loop.spelling.function('MFUMonitor', 'batch_size_fn')}.",
            )
        if self._tokens_fn is not None:
            tokens = _given_figure("tokens_fn", self._tokens_fn, batch)
        given = self._flops_per_batch
        flops = _given_figure("flops_per_batch", given, batch) if callable(given) else given
        self._contents = _BatchContents(shapes, samples, tokens, flops)

    def batch_ended(self, step: Step) -> None:
        if step.starts_group:
            self._group_is_disturbed = not step.steady and self._loop.accumulate_grad_batches <= _SMALL_GROUP
        counting, nodes = self.counting, private.next_node_number() - step.first_node
        if counting.is_counting or not step.number:
            counting.counter.stop()  # The user's functions run below, and their matmuls are not the step's.
            self._look_for_modules_flops()  # A module may set it in its first step.
        if not self._is_read:
            self._read(step)
        contents = self._contents
        assert contents is not None
        if not self._is_read and self._loop.batches_fetched != self._fetched_before + 1:
            contents = self._without_inferred_sizes(contents)
        if self._flops_are_the_modules:
            counting.stop()
            flops = _given_figure("The module's flops_per_batch", attrgetter("flops_per_batch"), self._loop.module)
            contents = contents._replace(flops=flops)
        elif not self.flops_are_given and (work := counting.batch_ended(step, contents.shapes, nodes)) is not None:
            self._period.all.add(BatchTotals(1, contents.samples, contents.tokens, work))
            return
        # The compiler's tracing makes nodes too, so their number then says nothing of the step.
        kind = contents, step.passes, None if self._schedule.has_just_compiled else nodes, step.steady
        streaks = self._streaks
        if streaks and streaks[-1].kind == kind:
            streaks[-1].length += 1
        else:
            streaks.append(_Streak(kind, 1))
            if len(streaks) > _MOST_STREAKS:
                self._add_up()

    def _without_inferred_sizes(self, contents: _BatchContents) -> _BatchContents:
        """Drops the inferred samples and tokens of a step that fetched several batches, since we saw only the last."""
        if self._batch_size_fn is None:
            inform_once(
                "throughput:fetches",
                "A step fetches several batches, so samples and tokens a second are not logged. Pass "
                f"{self._loop.spelling.function('MFUMonitor', 'batch_size_fn', 'tokens_fn')}, which return the "
                "figures for a whole step.",
            )
            contents = contents._replace(samples=None)
        return contents if self._tokens_fn is not None else contents._replace(tokens=None)

    def _add_up(self) -> None:
        period = self._period
        for streak in self._streaks:
            (shapes, samples, tokens, flops), passes, nodes, is_steady = streak.kind
            if self.flops_are_given:
                work = None if flops is None else Work({self._given_dtype: flops})
            else:
                work = self.counting.planner.estimate(shapes, passes, nodes)
            batch = BatchTotals(1, samples, tokens, work)
            period.all.add(batch, streak.length)
            if is_steady:
                period.timed.add(batch, streak.length)
        self._streaks.clear()

    def close_window(self) -> RatePeriod:
        """Returns the window's totals. Their `seconds` are not set yet, and some masks may still be being copied."""
        self._add_up()
        period, self._period = self._period, RatePeriod()
        self._padding_due_at = 0.0  # The padding of a window's first batch is always counted.
        return period


def _given_figure(name: str, function: Callable[[Any], Any], argument: object) -> float | None:
    """Calls a user's function. If it raises or gives no valid count, this warns once and returns None."""
    try:
        answer = function(argument)
    except Exception as error:
        fault = f"raised {type(error).__name__}: {error}"
    else:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if not isinstance(answer, str | bytes | bool) and 0 <= (figure := float(answer)) < math.inf:
                return figure
        fault = f"gave {answer!r:.100}, which is not a count"
    warn_once(f"given:{name}", f"{name} {fault}. Rows in which it fails lack the metrics that need it.")
    return None
