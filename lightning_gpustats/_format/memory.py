"""What the memory tracer, which writes traces, shares with those who read them."""

import math
import os
import re
from collections.abc import Iterable, Sequence

#: Memory that is several kinds at once counts as the first of them.
MEMORY_KINDS = ("parameters", "buffers", "gradients", "optimizer", "activations", "temporary")
#: A real run also shows what else stays allocated from one step to the next, such as a leak.
TRACED_KINDS = (*MEMORY_KINDS, "kept")

#: The assumed size of a process's CUDA context, which lies outside torch's allocator, if the driver does not give it.
CUDA_CONTEXT_MIB = 640


def kind_label(kind: str) -> str:
    return "kept between steps" if kind == "kept" else kind


def uses_expandable_segments() -> bool:
    """Whether this process's environment turns expandable segments on, so that they need not be advised."""
    settings = (os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_", "HIP_"))
    return any(re.search(r"expandable_segments\s*:\s*True", setting) for setting in settings)


def sample_elements(shapes: Iterable[Sequence[float]]) -> float:
    """The size of one sample of a batch with these shapes. A short last batch has the same as the others."""
    return sum(math.prod(shape[1:]) for shape in shapes if len(shape) > 1)
