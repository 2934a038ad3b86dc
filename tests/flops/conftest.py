import pytest
import torch

from lightning_gpustats._flops import formulas


@pytest.fixture(autouse=True)
def _no_compiled_code_or_formulas(monkeypatch):
    """Both are process-wide."""
    monkeypatch.setattr(formulas, "_users_formulas", {})
    torch.compiler.reset()
    yield
    torch.compiler.reset()
