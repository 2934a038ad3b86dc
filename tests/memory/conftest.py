import gc

import pytest
import torch

from lightning_gpustats._torch.compiler import has_compiled_code

pytest.register_assert_rewrite("tests.memory.support")


@pytest.fixture(autouse=True, scope="package")
def _collect_frozen_garbage_afterwards():
    yield
    gc.unfreeze()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Many tests collect garbage before they measure. That is slow if it must walk every imported module."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """Compiled code that is alive in the process changes what a trace says of modules that it never saw called."""
    if has_compiled_code():
        torch.compiler.reset()
    torch.manual_seed(0)
    yield
    if has_compiled_code():
        torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param
