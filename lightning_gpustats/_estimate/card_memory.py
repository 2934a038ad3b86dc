"""Cards that can be described without being present: their memory, and the generation that picks their kernels."""

import csv
import functools
import re
from importlib import resources
from typing import NamedTuple

from lightning_gpustats._format.units import MIB

#: Words that do not tell one card's memory from another's.
_IGNORED_WORD = re.compile(r"NVIDIA|TESLA|GEFORCE|RTX|GENERATION|BLACKWELL|SERVER|EDITION|HBM\d*E?|SXM\d*|PCIE|AC")
_SIZE_WORD = re.compile(r"(\d+)G(?:I?B)?")
#: A size in a name is a round figure: the "24 GB" of an L4 are 22.5 GiB.
_SIZE_TOLERANCE = 0.08


class CardSpec(NamedTuple):
    name: str
    #: The total that nvidia-smi shows.
    memory_bytes: int
    #: CUDA's compute capability.
    capability: tuple[int, int]
    multiprocessors: int


@functools.cache
def known_cards() -> list[CardSpec]:
    text = resources.files(__package__).joinpath("card_memory.csv").read_text(encoding="utf-8")
    cards = []
    for row in csv.DictReader(text.splitlines()):
        major, minor = row["capability"].split(".")
        nbytes = int(row["memory_mib"]) * MIB
        cards.append(CardSpec(row["name"], nbytes, (int(major), int(minor)), int(row["multiprocessors"])))
    return cards


def _read_name(name: str) -> tuple[set[str], list[int]]:
    """The words that name the model, and any sizes in GB."""
    words = re.findall(r"[A-Z0-9]+", re.sub(r"(?<=RTX)(?=\d)", " ", re.sub(r"(?<=\d) (?=GI?B\b)", "", name.upper())))
    sizes = [int(size[1]) for size in map(_SIZE_WORD.fullmatch, words) if size]
    return {word for word in words if not _IGNORED_WORD.fullmatch(word) and not _SIZE_WORD.fullmatch(word)}, sizes


def cards_called(name: str) -> list[CardSpec]:
    """One card for each size that the name may mean: "A100" gives two, and "A100-80GB" one."""
    model, sizes = _read_name(name)
    found: dict[int, CardSpec] = {}
    for card in known_cards():
        cards_model, cards_sizes = _read_name(card.name)  # The size in a GH200's name is that of its CPU's memory.
        is_that_size = all(abs(size * 1024 * MIB / card.memory_bytes - 1) < _SIZE_TOLERANCE for size in sizes)
        if cards_model == model and (is_that_size or sizes == cards_sizes):
            if card.name.upper().endswith(name.upper()):
                return [card]
            found.setdefault(card.memory_bytes, card)
    return list(found.values())


def short_name(card: CardSpec) -> str:
    return re.sub(r"NVIDIA |Tesla |GeForce |-SXM\d| HBM3| Generation| Blackwell.*", "", card.name)
