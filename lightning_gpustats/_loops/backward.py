"""Tells when a backward pass starts and ends."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lightning_gpustats._log import warn_once
from lightning_gpustats._torch import private


class BackwardWatch:
    """Stands between `torch.autograd.backward` and the engine until `remove`, and passes every call on unchanged.

    Torch has no hook for this. Hooks on a model's output miss a loop that calls the model's parts or other methods,
    and are copied and compiled with the model. Hooks on parameters cost more as the model grows, and in compiled code
    they fire only when the pass is over.
    """

    def __init__(self, started: Callable[[Sequence[Any]], None], ended: Callable[[], None]) -> None:
        """`started` gets the tensors that the pass starts from. Neither function may raise."""
        #: The thread whose passes are reported. None between steps, and during a pass, to leave nested ones out.
        self.thread: int | None = None
        self._stand_in: Any = None
        try:
            self._place = private.locate("user_runs_backward")
        except private.MissingTorchName as error:
            warn_once("torch:user_runs_backward", f"{error} Backward is timed as forward, and each batch is a step.")
            return
        self._run_backward = run_backward = getattr(*self._place)
        started, ended = torch.compiler.disable(started), torch.compiler.disable(ended)

        def watched(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            thread = self.thread
            # `torch.autograd.grad` accumulates nothing, and belongs to the forward pass that calls it.
            if thread != threading.get_ident() or not kwargs.get("accumulate_grad"):
                return run_backward(outputs, *args, **kwargs)
            self.thread = None
            try:
                started(outputs)
                result = run_backward(outputs, *args, **kwargs)
                ended()
            finally:
                self.thread = thread
            return result

        # The compiler must skip this frame, as it does torch's own, but not the user's hooks that the pass calls.
        self._stand_in = torch.compiler.disable(watched, recursive=False)
        setattr(*self._place, self._stand_in)

    def remove(self) -> None:
        """If something else has since been put in front of us, we stay behind it and only pass calls on."""
        self.thread = None
        if self._stand_in is not None and getattr(*self._place) is self._stand_in:
            setattr(*self._place, self._run_backward)
