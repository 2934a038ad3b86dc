import pytest


@pytest.fixture
def clock(clock):
    """Planted seconds must come back exactly, so reading the clock takes no time here."""
    clock.tick_s = 0.0
    return clock
