"""Detects a plain loop's backward passes and optimizer steps, which the loop itself does not report."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_gpustats._log import warn_once
from lightning_gpustats._torch import patch, private
from lightning_gpustats._torch.operators import uncompiled

# Only about this many parameters are checked for gradients, so that the cost of a step is the same for any model.
_SAMPLED_PARAMETERS = 8


class BackwardWatch:
    """Wraps the call from `torch.autograd.backward` to the engine, until `cleanup` closes.

    Torch has no hook for this. Hooks on a model's output miss a loop that calls the model's parts or other methods,
    and are copied and compiled with the model. Hooks on parameters cost more as the model grows, and in compiled code
    they fire only when the pass is over.
    """

    def __init__(self, started: Callable[[Sequence[Any]], None], ended: Callable[[], None], cleanup: ExitStack) -> None:
        """`started` gets the tensors that the pass starts from. Neither function may raise."""
        self._started, self._ended = uncompiled(started), uncompiled(ended)
        #: The thread whose passes are reported. None between steps, and during a pass, to leave nested ones out.
        self.thread: int | None = None
        try:
            cleanup.callback(patch.wrap("user_runs_backward", self._run_backward))
        except private.MissingTorchName as error:
            warn_once("torch:user_runs_backward", f"{error} Backward is timed as forward, and each batch is a step.")

    def _run_backward(self, run: Callable[..., Any], outputs: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = self.thread
        # `torch.autograd.grad` accumulates nothing, and belongs to the forward pass that calls it.
        if thread != threading.get_ident() or not kwargs.get("accumulate_grad"):
            return run(outputs, *args, **kwargs)
        self.thread = None
        try:
            self._started(outputs)
            result = run(outputs, *args, **kwargs)
            self._ended()
        finally:
            self.thread = thread
        return result


class UpdateWatch:
    """Tells when the optimizers step, and when a loop has dropped its gradients without a step.

    It uses the optimizers' own hooks, which are safe because torch neither copies nor saves them.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        started: Callable[[bool], None],
        ended: Callable[[], None],
        cleanup: ExitStack,
    ) -> None:
        """`started` is told whether the step has a closure, and so begins with a forward pass. Neither may raise."""
        self._started, self._ended = uncompiled(started), uncompiled(ended)
        self._optimizer_count = len(optimizers)
        self._stepped: set[int] = set()
        self._has_stepped_in_compiled_code = False
        trained = [p for each in optimizers for group in each.param_groups for p in group["params"] if p.requires_grad]
        self._sample = trained[:: len(trained) // _SAMPLED_PARAMETERS + 1]
        self._with_gradients: list[torch.Tensor] = []
        cleanup.callback(self._sample.clear)
        cleanup.callback(self.forget)
        for optimizer in optimizers:
            cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))
            cleanup.enter_context(optimizer.register_step_post_hook(self._after_step))

    # The compiler traces the hooks of a compiled step. A call to us would break the graph, but an assignment does not.
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._started(any(map(callable, (*args[1:], *kwargs.values()))))

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._has_stepped_in_compiled_code = True
        else:
            self._stepped.add(id(optimizer))
            self._ended()

    def backward_ended(self) -> None:
        self._with_gradients = [parameter for parameter in self._sample if parameter.grad is not None]

    def forget(self) -> None:
        """Call once a step has been counted, to start watching for the next."""
        self._stepped.clear()
        self._has_stepped_in_compiled_code = False
        self._with_gradients = []

    @property
    def have_all_stepped(self) -> bool:
        return len(self._stepped) >= self._optimizer_count or self._has_stepped_in_compiled_code

    @property
    def is_step_over(self) -> bool:
        """True once an optimizer has stepped. A GradScaler skips a step silently, so cleared gradients count too."""
        if self._stepped or self._has_stepped_in_compiled_code:
            return True
        return bool(self._with_gradients) and all(parameter.grad is None for parameter in self._with_gradients)
