"""Keeps what each training batch held until its window closes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Schedule, Step
from lightning_gpustats._core.tensors import BatchSizes, Shapes
from lightning_gpustats._flops.counting import StepCounting
from lightning_gpustats._flops.given import GivenFigure
from lightning_gpustats._flops.padding import PaddingSampler
from lightning_gpustats._flops.peak import expected_arithmetic
from lightning_gpustats._flops.rates import RatePeriod
from lightning_gpustats._flops.work import Work
from lightning_gpustats._log import inform_once

#: Bounds the tally where a window is long, or never closes, and every batch is different.
_MOST_STREAKS = 1024
#: Up to this many batches to a group, one missing from the rates would visibly shift the optimizer's share of them.
_SMALL_GROUP = 16


class _BatchContents(NamedTuple):
    shapes: Shapes
    samples: float | None
    tokens: float | None
    #: Only where the user gives them.
    flops: float | None


#: A batch's contents, its backward passes, and whether it was steady.
_BatchKind = tuple[_BatchContents, int, bool]


@dataclass(slots=True)
class _Streak:
    """Successive batches of one kind."""

    kind: _BatchKind
    length: int


class Tally:
    """FLOPs are estimated only as the window closes, when the most counts are known."""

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
        self._loop = loop
        embeds_ids = any(isinstance(module, torch.nn.Embedding) for module in loop.module.modules())
        self._sizes = BatchSizes(model_embeds_ids=embeds_ids)
        self._given_samples = None if batch_size_fn is None else GivenFigure("batch_size_fn", batch_size_fn)
        self._given_tokens = None if tokens_fn is None else GivenFigure("tokens_fn", tokens_fn)
        self._given_flops: GivenFigure | None = None
        self._flops_are_the_modules = False
        self._given_dtype = expected_arithmetic(loop)
        self.counting = StepCounting(loop, schedule, halves_causal=halves_causal, before_change=self._add_up)
        if flops_per_batch is not None:
            function = flops_per_batch if callable(flops_per_batch) else lambda batch: flops_per_batch
            self._given_flops = GivenFigure("flops_per_batch", function)
        self._look_for_modules_flops()
        self._shapes_say_all = batch_size_fn is None and tokens_fn is None and not callable(flops_per_batch)
        #: Of the latest batch that has been read.
        self._contents: _BatchContents | None = None
        self._layout: object = None
        self._padding = PaddingSampler()
        self._is_read = False
        self._fetched_before = 0
        self._group_is_disturbed = False
        self._streaks: list[_Streak] = []
        self._period = RatePeriod()

    @property
    def flops_are_given(self) -> bool:
        return self._given_flops is not None

    def _look_for_modules_flops(self) -> None:
        module = self._loop.module
        if self._given_flops is None and getattr(module, "flops_per_batch", None) is not None:
            self._given_flops = GivenFigure("the module's flops_per_batch", lambda batch: module.flops_per_batch)
            self._flops_are_the_modules = True

    def batch_started(self, step: Step) -> None:
        # Read now where possible, since a step may take its batch apart.
        self._is_read = step.batch is not None
        if self._is_read:
            self._read(step)
        else:
            self._fetched_before = self._loop.batches_fetched
        if self._given_flops is None:
            self.counting.batch_started(step, None if self._contents is None else self._contents.shapes)
        if self._group_is_disturbed and not step.starts_group:
            step.steady = False

    def _read(self, step: Step) -> None:
        batch, arrays = step.batch, step.arrays()
        self._padding.batch_read(arrays.found)
        layout = arrays.layout()
        if self._shapes_say_all and layout == self._layout:
            return
        self._layout, shapes = layout, arrays.shapes
        samples: float | None
        tokens: float | None
        samples, tokens = self._sizes.of(batch, shapes, self._loop.train_loaders)
        if self._given_samples is not None:
            samples = self._given_samples.of(batch)
        elif samples is None:
            inform_once(
                "throughput:samples",
                "A batch's tensors do not show its size, so samples a second are not logged. Pass "
                "MFUMonitor(batch_size_fn=...).",
            )
        if self._given_tokens is not None:
            tokens = self._given_tokens.of(batch)
        flops = None if self._given_flops is None or self._flops_are_the_modules else self._given_flops.of(batch)
        self._contents = _BatchContents(shapes, samples, tokens, flops)

    def batch_ended(self, step: Step) -> None:
        if step.starts_group:
            self._group_is_disturbed = not step.steady and self._loop.accumulate_grad_batches <= _SMALL_GROUP
        counting = self.counting
        if counting.is_counting or not step.number:
            counting.pause()  # Before any function of the user's runs.
            self._look_for_modules_flops()  # A module may set it in its first step.
        if not self._is_read:
            self._read(step)
        contents = self._contents
        assert contents is not None
        if not self._is_read and self._loop.batches_fetched != self._fetched_before + 1:
            contents = self._without_inferred_sizes(contents)
        if self._flops_are_the_modules and self._given_flops is not None:
            counting.stop()
            contents = contents._replace(flops=self._given_flops.of(step.batch))
        elif not counting.is_counting:
            if step.passes not in counting.planner.counted_passes:
                counting.planner.step_was_unfamiliar(step.number, step.passes)
        elif (work := counting.finish_count(contents.shapes, step.passes)) is not None:
            self._period.every.add(contents.samples, contents.tokens, work, 1)
            return
        kind, streaks = (contents, step.passes, step.steady), self._streaks
        if streaks and streaks[-1].kind == kind:
            streaks[-1].length += 1
        else:
            streaks.append(_Streak(kind, 1))
            if len(streaks) > _MOST_STREAKS:
                self._add_up()

    def _without_inferred_sizes(self, contents: _BatchContents) -> _BatchContents:
        """For a step that fetched several batches, of which we see only the last."""
        if self._given_samples is None:
            inform_once(
                "throughput:fetches",
                "A step fetches several batches, so samples and tokens a second are not logged. Pass "
                "MFUMonitor(batch_size_fn=..., tokens_fn=...), which return the figures for a whole step.",
            )
            contents = contents._replace(samples=None)
        return contents if self._given_tokens is not None else contents._replace(tokens=None)

    def _add_up(self) -> None:
        every, timed = self._period.every, self._period.timed
        for streak in self._streaks:
            (shapes, samples, tokens, flops), passes, is_steady = streak.kind
            if self._given_flops is None:
                work = self.counting.planner.estimate(shapes, passes)
            else:
                work = None if flops is None else Work({self._given_dtype: flops})
            every.add(samples, tokens, work, streak.length)
            if is_steady:
                timed.add(samples, tokens, work, streak.length)
        self._streaks.clear()

    def close_window(self) -> RatePeriod:
        """The window's batches. Its `timed` are the steady ones, whose seconds are yet to come."""
        self._add_up()
        period, self._period = self._period, RatePeriod()
        period.padding = self._padding.close_window()
        return period
