"""Every operator in torch's own test database gives the same results and gradients while it is watched."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

from lightning_gpustats._flops.counter import FlopCounter
from lightning_gpustats._memory.allocations import ProfilerLog
from tests.support import in_new_process

CPU = torch.device("cpu")
SAMPLES_EACH = 2


def outcome(operator, sample):
    """The results, and the gradients of their sum."""
    torch.manual_seed(0)
    leaves = [t for t in tree_leaves((sample.input, sample.args)) if isinstance(t, torch.Tensor) and t.requires_grad]
    results = [t for t in tree_leaves(operator(sample.input, *sample.args, **sample.kwargs)) if torch.is_tensor(t)]
    results = [result.to_dense() for result in results]
    if losses := [result.abs().sum() for result in results if result.requires_grad and leaves]:
        results += [g.to_dense() for g in torch.autograd.grad(sum(losses), leaves, allow_unused=True) if g is not None]
    return results


def are_identical(first, second):
    def bits(tensor):
        return (
            tensor.detach()
            .resolve_conj()
            .resolve_neg()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
        )

    return len(first) == len(second) and all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def repeatable_cases():
    """Each with its outcome. Some, such as `empty`, differ from run to run by themselves."""
    from torch.testing._internal.common_methods_invocations import op_db

    for operator in op_db:
        if torch.float32 in operator.supported_dtypes("cpu") and "empty" not in operator.name:
            samples = operator.sample_inputs("cpu", torch.float32, requires_grad=operator.supports_autograd)
            for _, sample in zip(range(SAMPLES_EACH), samples, strict=False):
                with contextlib.suppress(Exception):
                    if are_identical(expected := outcome(operator, sample), outcome(operator, sample)):
                        yield operator, sample, expected


def sweep():
    warnings.simplefilter("ignore")
    cases = list(repeatable_cases())
    counter, differing, faulty = FlopCounter(CPU, halves_causal=True), set(), {}
    for group in (cases[start : start + 100] for start in range(0, len(cases), 100)):
        memory_log = ProfilerLog()
        counter.start()
        memory_log.start()
        try:
            watched = [outcome(operator, sample) for operator, sample, _ in group]
        finally:
            memory_log.stop()
            counter.stop()
        faulty |= counter.count().faulty_formulas
        differing |= {case[0].name for case, got in zip(group, watched, strict=True) if not are_identical(got, case[2])}
    counter.close()
    return {operator.name for operator, *_ in cases}, differing, faulty


@pytest.mark.slow
def test_every_operator_is_bit_identical():
    """In a process of its own, since importing that database changes torch's settings."""
    (swept, differing, faulty), _ = in_new_process(sweep)
    assert len(swept) > 500
    assert not differing
    assert not faulty
