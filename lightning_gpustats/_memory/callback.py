"""MemoryTracerCallback."""

import inspect
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_gpustats._core import arguments
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.probe import Probe
from lightning_gpustats._core.session import Session
from lightning_gpustats._memory.module_tracker import OperatorHook, OperatorHooks
from lightning_gpustats._memory.probe import MemoryProbe
from lightning_gpustats._memory.stats import MemStats


class MemoryTracerCallback(Monitor):
    """Shows which module and what kind of tensor fills memory, and explains a CUDA out-of-memory error.

    It traces one optimizer step now and then. It logs `memory/peak_mib`, `memory/<kind>_mib` and
    `memory_by_module/<name>_mib`, and appends the whole curve to `gpustats/memory-rank{r}.jsonl` in the log folder.
    Between traces nothing is attached to the model. It never waits for the device or resets the allocator's peaks.

    Args:
        warmup: Training batches before the first trace. A shorter run has its last batch traced. Default: 2.
        every_n_steps: Optimizer steps from one trace to the next. None traces once. Default: 500.
        module_filter: A function of a module's name and the module. A module for which it returns false counts as part
            of its nearest kept ancestor. The default, None, keeps every module.
        top_modules: How many modules get a metric of their own. They are the heaviest of the first trace, so the keys
            never change. Default: 5.
        oom_report: Explain a CUDA out-of-memory error, on any rank, in a message and in `gpustats/oom-rank{r}.json`.
            For this, every rank also records the run's first two steps. Default: True.
        all_ranks: Have every rank trace and write its own file. The loggers still get rank zero's. Default: False.
        profile_cpu: On a CPU, log every allocation with torch's profiler, which adds the working memory of operators
            and the optimizer. The profiler writes a few lines to stderr for each trace. Default: False.
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    stats: MemStats
    """The latest trace in this process. It is empty until the first, and stays empty in the parent under spawn."""

    def __init__(
        self,
        *,
        warmup: int = 2,
        every_n_steps: int | None = 500,
        module_filter: Callable[[str, nn.Module], bool] | None = None,
        top_modules: int = 5,
        oom_report: bool = True,
        all_ranks: bool = False,
        profile_cpu: bool = False,
    ) -> None:
        self.warmup = arguments.whole_number("warmup", warmup, minimum=0)
        self.every_n_steps = (
            None if every_n_steps is None else arguments.whole_number("every_n_steps", every_n_steps, minimum=1)
        )
        self.module_filter = module_filter
        _check_takes_name_and_module("module_filter", module_filter)
        self.top_modules = arguments.whole_number("top_modules", top_modules, minimum=0)
        self.oom_report = arguments.flag("oom_report", oom_report)
        self.all_ranks = arguments.flag("all_ranks", all_ranks)
        self.profile_cpu = arguments.flag("profile_cpu", profile_cpu)
        self.stats = MemStats()
        self._operator_hooks: OrderedDict[int, OperatorHooks] = OrderedDict()

    def register_operator_hook(
        self,
        *,
        before_forward: OperatorHook | None = None,
        after_forward: OperatorHook | None = None,
        before_backward: OperatorHook | None = None,
        after_backward: OperatorHook | None = None,
    ) -> RemovableHandle:
        """Call your functions with `(name, module)` around each submodule's forward and backward, in traced steps only.

        Give at least one. What they return is ignored, and what they raise reaches the caller of `fit`. Checkpointing's
        recomputation calls the forward hooks again. On CUDA, hooks inside backward run on autograd's thread.

        Args:
            before_forward: Called as a module's forward begins. Default: None.
            after_forward: Called as its forward ends. Default: None.
            before_backward: Called as its backward begins. Default: None.
            after_backward: Called as its backward ends. Default: None.

        Returns:
            A handle whose `remove()` takes these hooks off, from the next traced batch on.
        """
        given = {
            "before_forward": before_forward,
            "after_forward": after_forward,
            "before_backward": before_backward,
            "after_backward": after_backward,
        }
        hooks = {moment: hook for moment, hook in given.items() if hook is not None}
        if not hooks:
            raise TypeError(f"register_operator_hook needs at least one of {', '.join(given)}")
        for moment, hook in hooks.items():
            _check_takes_name_and_module(moment, hook)
        handle = RemovableHandle(self._operator_hooks)
        self._operator_hooks[handle.id] = hooks
        return handle

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        traces = loop.function == "fit" and (loop.rank == 0 or self.all_ranks)
        reports_oom = self.oom_report and loop.device.type == "cuda"
        return MemoryProbe(self, session, traces=traces, reports_oom=reports_oom) if traces or reports_oom else None

    def _make_probe_for_early_failure(self, session: Session) -> Probe | None:
        if not self.oom_report or session.loop.device.type != "cuda" or not torch.cuda.is_initialized():
            return None
        return MemoryProbe(self, session, traces=False, reports_oom=True)


def _check_takes_name_and_module(name: str, function: Callable[..., object] | None) -> None:
    if arguments.optional_function(name, function) is None:
        return
    try:
        inspect.signature(function).bind("name", "module")  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must take two arguments, a module's name and the module") from None
    except ValueError:  # Some built-in functions have no signature.
        return
