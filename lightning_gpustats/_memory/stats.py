"""`MemStats`: a trace in the form that code which schedules offloading needs."""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any

from lightning_gpustats._format import codec
from lightning_gpustats._format.schema import MemoryTrace
from lightning_gpustats._torch import private

#: The fields of a trace that the stats are made from. Damage in any other field is ignored.
_NEEDED = {"step", "device_type", "peak_bytes", "parameter_aliases", "modules", "events"}


class MemStats:
    """The memory of one traced step, in bytes. It holds numbers and names, and keeps no tensor alive.

    Get one from `MemoryTracerCallback.stats` or `MemStats.load`. `MemStats()` is empty: its sizes are zero.

    The step is cut into intervals. One begins each time that a module which uses parameters starts its forward or its
    backward, and lasts until the next begins or the optimizer does. Two Linear layers give four intervals: 0 and 1 in
    forward, 2 and 3 in backward. Model data means parameters, gradients and optimizer state.
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    step: int | None
    """The logger step that was traced, or None if these stats are empty."""
    device_type: str | None
    """Where the step's memory is, such as "cuda" or "cpu", or None if these stats are empty."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget the trace. Sizes are then zero and lists empty."""
        self.step = None
        self.device_type = None
        self._peak = 0
        self._non_model_data: list[int] = []
        self._intervals_of: dict[str, list[int]] = {}
        self._aliases: dict[str, str] = {}
        #: By a parameter's id: its module, its attribute there, and its name. A weak reference to the parameter itself
        #: would make `Module.to` fail for a DTensor.
        self._live_names: dict[int, tuple[weakref.ref[Any], str, str]] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str], step: int | None = None) -> "MemStats":
        """Read a trace from a file. The result knows parameters only by name.

        Args:
            path: The path or fsspec URL of a run's `gpustats/memory-rank{r}.jsonl`.
            step: The logger step of the trace. The default, None, reads the latest.

        Raises:
            ValueError: If the file has no such trace. The message lists the steps that it has.
        """
        from fsspec.core import url_to_fs

        file_system, location = url_to_fs(os.fspath(path))
        with file_system.open(location, "rb") as file:
            lines = file.read().splitlines()
        steps = []
        for line in reversed(lines):
            damaged: list[str] = []
            trace = codec.decode(line, MemoryTrace, path, damaged)
            if trace is None or not (b'"events"' in line or trace.peak_bytes):
                continue  # This is the half line that a killed run leaves, or a record of another kind.
            if step in (None, trace.step):
                with contextlib.suppress(LookupError, ValueError):  # The events' columns may not match.
                    if trace.device_type and trace.peak_bytes and trace.events.module and not _NEEDED & set(damaged):
                        return cls._from_trace(trace, ())
                raise ValueError(f"{path} holds a damaged trace")
            steps.append(trace.step)
        if steps:
            raise ValueError(f"{path} has no trace of step {step!r}; it has steps {steps[::-1]}")
        raise ValueError(f"{path} holds no memory trace")

    @classmethod
    def _from_trace(cls, trace: MemoryTrace, named_modules: Iterable[tuple[str, Any]]) -> "MemStats":
        stats = cls()
        stats.step, stats.device_type, stats._peak = trace.step, trace.device_type, trace.peak_bytes
        stats._aliases = dict(trace.parameter_aliases)
        stats._live_names = {
            id(parameter): (weakref.ref(module), attribute, f"{prefix}.{attribute}" if prefix else attribute)
            for prefix, module in named_modules
            for attribute, parameter in private.own_parameters(module).items()
        }
        events = trace.events
        columns = (events.module, events.edge, events.allocated_bytes, events.peak_bytes, events.model_data_bytes)
        sizes, model_data = stats._non_model_data, None  # The model data as the interval began; None between intervals.
        for module, edge, allocated, peak, model_data_now in zip(*columns, strict=True):
            if model_data is not None:
                sizes[-1] = max(sizes[-1], peak - model_data)
            if module < 0:
                model_data = None
            elif edge == "before" and (uses := trace.modules[module].uses):
                for name in uses:
                    stats._intervals_of.setdefault(name, []).append(len(sizes))
                model_data = model_data_now
                sizes.append(allocated - model_data_now)
        return stats

    def max_overall(self, device_type: str) -> int:
        """Return the step's peak in bytes: model data and everything else together.

        Args:
            device_type: The device that was traced, such as "cuda" or "cpu". Any other raises ValueError.
        """
        self._check(device_type)
        return self._peak

    def non_model_data_list(self, device_type: str) -> list[int]:
        """Return the bytes that each interval needs beside the model: its peak less the model data at its start.

        Args:
            device_type: The device that was traced, such as "cuda" or "cpu". Any other raises ValueError.
        """
        self._check(device_type)
        return list(self._non_model_data)

    def max_non_model_data(self, device_type: str) -> int:
        """Return the most bytes that any interval needs beside the model: the largest of `non_model_data_list`.

        Args:
            device_type: The device that was traced, such as "cuda" or "cpu". Any other raises ValueError.
        """
        return max(self.non_model_data_list(device_type), default=0)

    def param_order(self) -> list[str]:
        """Return the names of the parameters that the step used, by first use. A tied one has only its first name."""
        return list(self._intervals_of)

    def param_used_step(self, param: Any) -> list[int] | None:
        """Return the intervals that use a parameter, as indices into `non_model_data_list`, or None if none does.

        Args:
            param: The parameter, or its name. Stats that were loaded or copied take only names.
        """
        intervals = self._intervals_of.get(self._name_of(param))
        return None if intervals is None else list(intervals)

    def _name_of(self, param: Any) -> str:
        if not isinstance(param, str):
            if not hasattr(param, "requires_grad"):
                raise TypeError(f"param must be a parameter or its name, not {type(param).__name__}")
            if self._intervals_of and not self._live_names:
                raise ValueError("These stats were loaded or copied, so they know parameters only by name")
            if id(param) not in self._live_names:
                return ""
            module, attribute, name = self._live_names[id(param)]
            param = name if getattr(module(), attribute, None) is param else ""  # Another object may have the id.
        return self._aliases.get(param, param)

    def _check(self, device_type: str) -> None:
        if not isinstance(device_type, str):
            raise TypeError(f'device_type must be a string such as "cuda" or "cpu", not {device_type!r}')
        if self.device_type not in (None, device_type):
            raise ValueError(f"device_type is {device_type!r}, but the step was traced on {self.device_type!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_live_names": {}}

    def __repr__(self) -> str:
        if self.step is None:
            return "MemStats(empty)"
        return f"MemStats(step={self.step}, device_type={self.device_type!r}, peak_bytes={self._peak})"
