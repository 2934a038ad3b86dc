"""Replays the CUDA caching allocator's history as blocks of the size that the allocator counts."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_gpustats._format.units import round_up
from lightning_gpustats._memory.ledger import Block
from lightning_gpustats._report.allocator import ALIGNMENT, LARGEST_SMALL_REQUEST


class CudaHeap:
    """The live blocks of one device, by address.

    The history gives only the size that was asked for, while the allocator counts the whole block that it handed out,
    which is up to 1 MiB more. That depends on the gap in which the block was put, so the gaps are followed too.
    """

    def __init__(self, segments: Sequence[Mapping[str, Any]]) -> None:
        self.live: dict[int, Block] = {}
        self._is_expandable = any(segment.get("is_expandable") for segment in segments)
        #: Where a gap can end: at a large block in use, or at the end of a segment. An address may be here twice.
        self._walls: list[int] = []
        self._walled_blocks: set[int] = set()
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    self.live[address] = Block(block["requested_size"], block["size"])
                if block["state"] != "inactive" and segment["segment_type"] == "large":
                    self._walled_blocks.add(address)
                address += block["size"]
            self._walls.append(address)
        self._walls = sorted([*self._walls, *self._walled_blocks])

    def replay(self, history: Sequence[Mapping[str, Any]], *, may_autotune: bool) -> Iterator[Block]:
        """Each block as it is allocated and as it is freed. `live` keeps pace. KeyError if the history has holes."""
        for position, entry in enumerate(history):
            action = entry["action"]
            if action == "alloc":
                block = self._allocate(entry["addr"], entry["size"])
                if may_autotune and _is_trial_workspace(history[position : position + 4]):
                    block.nbytes = block.footprint = 0
                yield block
            elif action == "free_requested":
                yield self.live.pop(entry["addr"])
            elif action == "free_completed" and entry["addr"] in self._walled_blocks:
                self._walled_blocks.remove(entry["addr"])
                self._remove_wall(entry["addr"])
            elif action == "segment_alloc":
                insort(self._walls, entry["addr"] + entry["size"])
            elif action == "segment_free":
                self._remove_wall(entry["addr"] + entry["size"])
            elif action == "segment_map":
                self._is_expandable = True

    def _allocate(self, address: int, nbytes: int) -> Block:
        footprint = round_up(nbytes, ALIGNMENT)
        # A large block keeps a remainder that is too small to be one itself. Expandable segments split off any.
        if footprint > LARGEST_SMALL_REQUEST and not self._is_expandable:
            next_wall = bisect_right(self._walls, address)
            gap = self._walls[next_wall] - address if next_wall < len(self._walls) else footprint
            if 0 < gap - footprint <= LARGEST_SMALL_REQUEST:
                footprint = gap
            self._walls.insert(next_wall, address)
            self._walled_blocks.add(address)
        block = self.live[address] = Block(nbytes, footprint)
        return block

    def _remove_wall(self, address: int) -> None:
        index = bisect_left(self._walls, address)
        if self._walls[index : index + 1] == [address]:
            del self._walls[index]


def _is_trial_workspace(entries: Sequence[Mapping[str, Any]]) -> bool:
    """cuDNN's autotuner takes as much as happens to fit, frees it before anything else, and empties the cache."""
    if len(entries) < 4:
        return False
    allocation, release, _, following = entries
    is_freed_at_once = release["action"] == "free_requested" and release["addr"] == allocation["addr"]
    return is_freed_at_once and following["action"] in ("segment_free", "segment_unmap")
