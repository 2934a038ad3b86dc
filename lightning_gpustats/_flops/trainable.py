"""Notices when parameters are frozen or unfrozen, at a cost that does not grow with the model."""

import itertools
from operator import attrgetter

import torch

_CHECKED_EACH_STEP = 8
_requires_grad = attrgetter("requires_grad")


class TrainableWatch:
    """Checks a few parameters at each call, spread across the model, so that a large change shows at once."""

    def __init__(self, module: torch.nn.Module) -> None:
        parameters = list(module.parameters())
        turns = -(-len(parameters) // _CHECKED_EACH_STEP) or 1
        samples = (parameters[turn::turns] for turn in range(turns))
        self._samples = [(sample, list(map(_requires_grad, sample))) for sample in samples]
        self._turns = itertools.cycle(self._samples)
        self._has_changed = False

    def sample_has_changed(self) -> bool:
        """Once true, it stays true."""
        sample, flags = next(self._turns)
        if list(map(_requires_grad, sample)) != flags:
            self._has_changed = True
        return self._has_changed

    def has_changed(self) -> bool:
        return any(self.sample_has_changed() for _ in self._samples)
