"""Writes small traces in the profiler's format, whose right answers can be worked out by hand."""

import contextlib
import gzip
import itertools
import json

ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, Add>(int, Add)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)"
MAIN, AUTOGRAD = 100, 101

_CATEGORIES_OF_2021 = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
    "gpu_memset": "Memset",
}


class TraceWriter:
    """The host takes a microsecond for each thing that it does. Work on the device is queued, unless given a start.

    Durations and starts on the device are in milliseconds.
    """

    def __init__(self, epoch=0.0, device=0):
        self.events = []
        self.thread = MAIN
        self._epoch, self._device = epoch, device
        self._host_us, self._queue_ms = 0, 0.0
        self._ids = itertools.count(1)

    def add(self, category, name, start_us, length_us, thread=None, **args):
        where = {"pid": 9, "tid": thread or self.thread}
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                **where,
                "ts": self._epoch + start_us,
                "dur": length_us,
                "args": args,
            }
        )

    @contextlib.contextmanager
    def range(self, name, category="user_annotation", **args):
        self._host_us = start = self._host_us + 1
        yield
        self._host_us += 1
        self.add(category, name, start, self._host_us - start, **args)

    def step(self, number):
        return self.range(f"ProfilerStep#{number}")

    def module(self, name):
        return self.range(f"module: {name}")

    def operator(self, name, *shapes, dtype="c10::BFloat16", sequence=None, **args):
        if shapes:
            args |= {"Input Dims": list(shapes), "Input type": [dtype] * len(shapes)}
        if sequence is not None:
            args |= {"Sequence number": sequence, "Fwd thread id": 0}
        return self.range(name, "cpu_op", **args)

    @contextlib.contextmanager
    def node(self, name, sequence=None):
        """A node of the backward pass, on autograd's thread."""
        args = {} if sequence is None else {"Sequence number": sequence, "Fwd thread id": 1}
        before, self.thread = self.thread, AUTOGRAD
        with (
            self.range(f"autograd::engine::evaluate_function: {name}", "cpu_op", **args),
            self.range(name, "cpu_op", **args),
        ):
            yield
        self.thread = before

    def launch(self, name="cudaLaunchKernel", category="cuda_runtime"):
        with self.range(name, category, correlation=(correlation := next(self._ids))):
            return correlation

    def kernel(self, name, ms, at=None, category="kernel", correlation=None, **args):
        correlation = correlation or self.launch("cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync")
        start = self._queue_ms if at is None else at
        self._queue_ms = max(self._queue_ms, start + ms)
        self.add(category, name, 1e3 * start, 1e3 * ms, thread=7, correlation=correlation, device=self._device, **args)

    def copy(self, name, ms, at=None, size=1024):
        self.kernel(f"Memcpy {name}", ms, at, "gpu_memcpy", bytes=size)

    def matmul(self, ms, at=None, sequence=None):
        with self.operator("aten::mm", [64, 128], [128, 256], sequence=sequence):
            self.kernel("Cijk_or_any_name", ms, at)

    def small(self, ms, at=None, name="aten::add", sequence=None):
        with self.operator(name, sequence=sequence):
            self.kernel(ELEMENTWISE, ms, at)

    def idle(self, ms):
        self._queue_ms += ms

    @property
    def host_ms(self):
        return self._host_us / 1e3

    def work(self, ms):
        """On the host, with no operator."""
        self._host_us += 1e3 * ms

    def wait(self, ms, name="cudaStreamSynchronize"):
        with self.range(name, "cuda_runtime"):
            self._host_us += 1e3 * ms

    def as_in_2021(self):
        for event in self.events:
            event["cat"] = _CATEGORIES_OF_2021[event["cat"]]
            event["tid"] = "stream 7" if event["tid"] == 7 else str(event["tid"])
        self.events = [event for event in self.events if "evaluate_function" not in event["name"]]

    def text(self, indent=2):
        cards = [{"id": self._device, "name": "Some GPU"}]
        return json.dumps({"deviceProperties": cards, "traceEvents": self.events, "traceName": "t"}, indent=indent)

    def write(self, path):
        content = self.text().encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
        return path
