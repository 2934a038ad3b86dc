"""Calls a run's probes so that an error in one turns off that one alone."""

import math
from collections.abc import Callable
from typing import Any

from lightning_gpustats._core.probe import Probe, Window
from lightning_gpustats._log import warn_of_failure

_EVENTS = [name for name, member in vars(Probe).items() if callable(member) and not name.startswith("_")]


class ProbeSet:
    def __init__(self, device_error: Callable[[], Exception | None]) -> None:
        """While `device_error` gives one, no probe is blamed for failing: each CUDA call repeats that error."""
        self._device_error = device_error
        self._names: dict[Probe, str] = {}
        self._listeners: dict[str, list[tuple[Probe, Callable[..., Any]]]] = {event: [] for event in _EVENTS}

    def add(self, name: str, make_probe: Callable[[], Probe | None]) -> None:
        try:
            probe = make_probe()
        except Exception as error:
            self._warn(name, error)
            return
        if probe is None:
            return
        self._names[probe] = name
        for event, listeners in self._listeners.items():
            if getattr(type(probe), event) is not getattr(Probe, event):
                listeners.append((probe, getattr(probe, event)))

    def tell(self, event: str, *arguments: Any) -> None:
        for probe, method in self._listeners[event]:
            try:
                method(*arguments)
            except Exception as error:
                self._turn_off(probe, error)

    def collect(self, event: str, window: Window) -> None:
        """Add each probe's metrics to the window, leaving out any that is not a finite number."""
        for probe, method in self._listeners[event]:
            try:
                if metrics := method(window):
                    if not math.isfinite(sum(metrics.values())):
                        metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
                    window.metrics.setdefault(probe, {}).update(metrics)
            except Exception as error:
                self._turn_off(probe, error)

    def close(self) -> None:
        for probe in reversed(list(self._names)):
            self._remove(probe)

    def _turn_off(self, probe: Probe, error: Exception) -> None:
        if self._device_error() is None:  # Otherwise the probe stays, to record how the run ends.
            warn_of_failure(self._names[probe], error)
            self._remove(probe)

    def _warn(self, name: str, error: Exception) -> None:
        if self._device_error() is None:
            warn_of_failure(name, error)

    def _remove(self, probe: Probe) -> None:
        name = self._names.pop(probe)
        # New lists, since a caller may be iterating over an old one.
        self._listeners = {
            event: [entry for entry in listeners if entry[0] is not probe]
            for event, listeners in self._listeners.items()
        }
        try:
            probe.close()
        except Exception as error:
            self._warn(name, error)
