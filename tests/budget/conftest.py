import pytest

from lightning_gpustats._core import budget
from lightning_gpustats._core import timeline as host_clock
from tests.budget.planted import ScriptedTime


@pytest.fixture
def clock(monkeypatch):
    scripted = ScriptedTime()
    monkeypatch.setattr(host_clock, "time", scripted)
    monkeypatch.setattr(budget, "time", scripted)
    return scripted
