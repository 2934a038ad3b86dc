"""The tape: each request for the card's memory that a rehearsal makes, in order."""

from dataclasses import dataclass

from lightning_gpustats._report.allocator import Request

_HANDED_OVER_WITHIN = 16


@dataclass(slots=True, eq=False)
class Allocation:
    nbytes: int
    #: One of MEMORY_KINDS.
    kind: str = "temporary"
    #: The name of the module that it belongs to. The step's own code has none.
    owner: str = ""
    stream: int = 0
    #: Whether each card holds only its share. One tape then serves any number of cards.
    is_sharded: bool = False
    #: Whether it is an allowance for what may or may not be asked for, such as cuDNN's workspace.
    is_allowance: bool = False
    #: Whether it is cuBLAS's, which keeps it for good.
    is_workspace: bool = False


class Tape:
    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        #: An allocation's index as it is made, and the complement of that index as it is released.
        self._events: list[int] = []
        self.is_recording = False
        #: Before the model is placed, only what the user's code itself puts on the card is recorded.
        self.is_setting_up = False
        #: These two describe the allocations that come next.
        self.owner = ""
        self.is_sharding = False

    def allocate(self, nbytes: int, **details: object) -> int:
        allocation = Allocation(max(nbytes, 1), owner=self.owner, is_sharded=self.is_sharding)
        for name, value in details.items():
            setattr(allocation, name, value)
        self.allocations.append(allocation)
        self._events.append(len(self.allocations) - 1)
        return len(self.allocations) - 1

    def release(self, *keys: int | None) -> None:
        if self.is_recording or self.is_setting_up:
            self._events.extend(~key for key in keys if key is not None)

    def borrow(self, *sizes: int, **details: object) -> None:
        """Allocate all of these, and release them again."""
        self.release(*[self.allocate(nbytes, **details) for nbytes in sizes if nbytes])

    def hand_over(self, old: int, new: int) -> bool:
        """If `old` was released right after `new` was made, strike out both events, so that `old` lives on."""
        latest = self._events[-_HANDED_OVER_WITHIN:]
        if new not in latest or ~old not in latest or ~new in latest:
            return False
        self._events[-_HANDED_OVER_WITHIN:] = [event for event in latest if event not in (new, ~old)]
        return True

    @property
    def position(self) -> int:
        return len(self._events)

    @property
    def held(self) -> int:
        """The bytes on the card now."""
        return sum(self.allocations[key].nbytes for key in self.kept_since(0))

    def kept_since(self, position: int) -> set[int]:
        """The allocations that were made after `position` and are still held."""
        events = self._events[position:]
        return {key for key in events if key >= 0} - {~key for key in events}

    def requests(self, devices: int, *, with_allowances: bool) -> list[Request]:
        requests = []
        for event in self._events:
            key = max(event, ~event)
            allocation = self.allocations[key]
            if allocation.is_allowance and not with_allowances:
                continue
            nbytes = -(-allocation.nbytes // devices) if allocation.is_sharded else allocation.nbytes
            requests.append(Request(key, nbytes if event >= 0 else 0, allocation.stream))
        return requests
