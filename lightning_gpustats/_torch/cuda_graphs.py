"""Notices CUDA graphs being captured and replayed. A replay runs no operator and allocates nothing."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

from lightning_gpustats._torch import patch

GraphAction = Literal["capture_begin", "capture_end", "replay"]


class GraphWatch:
    def __init__(
        self, device: torch.device, listener: Callable[[GraphAction, torch.cuda.CUDAGraph], None] | None = None
    ) -> None:
        self._device = device
        self._listener = listener
        self._captured: set[int] = set()
        self._cancels: list[patch.Cancel] = []
        #: Whether a graph was replayed that had been captured before the watch began.
        self.replayed_older = False

    @property
    def has_captured(self) -> bool:
        return bool(self._captured)

    def start(self) -> None:
        actions: tuple[GraphAction, ...] = ("capture_begin", "capture_end", "replay")
        for action in actions if self._device.type == "cuda" else ():
            self._cancels.append(patch.before_call(action, partial(self._heard, action)))

    def stop(self) -> None:
        while self._cancels:
            self._cancels.pop()()

    def _heard(self, action: GraphAction, graph: torch.cuda.CUDAGraph, *_: object) -> None:
        if action == "capture_begin":
            self._captured.add(id(graph))
        elif action == "replay" and id(graph) not in self._captured:
            self.replayed_older = True
        if self._listener is not None:
            self._listener(action, graph)
