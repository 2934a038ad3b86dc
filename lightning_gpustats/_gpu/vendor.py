"""What the sampler needs of a vendor's management library. NVML is the only one so far."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from operator import methodcaller
from typing import Literal, NamedTuple, Protocol

from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import NvmlCard

Values = tuple[float, ...]


class Card(Protocol):
    """Any call may raise or hang. `SENSORS` gives the keys, and so the units, of what each method returns."""

    def describe(self) -> NvmlCard: ...
    def close(self) -> None: ...
    def utilization(self) -> Values: ...
    def memory(self) -> Values: ...
    def temperature(self) -> Values: ...
    def memory_temperature(self) -> Values: ...
    def fan_speed(self) -> Values: ...
    def power_draw(self) -> Values: ...
    def power_limit(self) -> Values: ...
    def sm_clock(self) -> Values: ...
    def throttling(self) -> Values: ...

    def activity(self) -> Values:
        """Means since the last call, and nothing on the first."""

    def energy_counter(self) -> Values:
        """Joules since any fixed moment."""

    def ecc_counter(self) -> Values:
        """Uncorrected memory errors since any fixed moment."""

    def new_xids(self) -> Values:
        """The codes of the driver's error events since the last call."""


class Failure(NamedTuple):
    """Why a call raised. After a "permanent" failure it is pointless to ask again, and "lost" is about the card."""

    kind: Literal["passing", "permanent", "lost"]
    reason: str


class Vendor(Protocol):
    #: What messages call the library.
    name: str

    def opened(self) -> AbstractContextManager[None]:
        """Every other call is made inside this, on the same thread."""

    def version(self) -> str | None: ...

    def card(self, cuda_index: int, uuid: str) -> Card: ...

    def explain(self, error: Exception) -> Failure: ...


@dataclass(frozen=True, eq=False)
class Sensor:
    """One question that can be put to a card, and the keys of its answer."""

    keys: tuple[str, ...]
    read: Callable[[Card], Values]
    #: It is read in one round of this many. Each query takes driver locks, and hands the GIL over and back.
    rounds: int = 1
    shortest_period_s: float = 0.0


SENSORS = (
    Sensor((keys.GPU_UTILIZATION, keys.MEMORY_UTILIZATION), methodcaller("utilization")),
    Sensor((keys.MEMORY_USED, keys.MEMORY_FREE), methodcaller("memory"), rounds=3),
    Sensor((keys.ENERGY,), methodcaller("energy_counter")),
    Sensor((keys.GPU_TEMPERATURE,), methodcaller("temperature"), rounds=10),
    Sensor((keys.MEMORY_TEMPERATURE,), methodcaller("memory_temperature"), rounds=10),
    Sensor((keys.SM_CLOCK,), methodcaller("sm_clock"), rounds=3),
    Sensor((keys.THERMAL_THROTTLE, keys.POWER_THROTTLE), methodcaller("throttling"), rounds=3),
    Sensor((keys.POWER_DRAW,), methodcaller("power_draw")),
    Sensor((keys.POWER_LIMIT,), methodcaller("power_limit"), rounds=10),
    Sensor((keys.FAN_SPEED,), methodcaller("fan_speed"), rounds=10),
    Sensor((keys.ECC_ERRORS,), methodcaller("ecc_counter"), rounds=10),
    Sensor((keys.XID_ERRORS,), methodcaller("new_xids"), rounds=3),
    # NVIDIA's activity counters need samples over 100 ms apart.
    Sensor((keys.SM_ACTIVE, keys.TENSOR_ACTIVE), methodcaller("activity"), rounds=10, shortest_period_s=0.12),
)
