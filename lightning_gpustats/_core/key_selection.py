"""A callback's `keys` argument, which chooses what the loggers get. The run files get every key whatever it says."""

import difflib
import re
import string
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import TIME_KINDS

Patterns = tuple[str, ...]
EVERY_KEY: Patterns = ("*",)

#: What a template's field can be: one of a few words, or else any run of some characters.
_WORDS = {"{bucket}": keys.BUCKETS, "{kind}": TIME_KINDS, "{metric}": tuple(map(keys.short_name, keys.ACROSS_RANKS))}
_CHARACTERS = {"{i}": string.digits, "{name}": string.ascii_letters + string.digits + "_.-"}
_FIELD = re.compile(r"\{\w+\}")
_TEMPLATE_PART = re.compile(r"\{\w+\}|.")
_PATTERN_PART = re.compile(r"\[!?.[^]]*]|.", re.DOTALL)


def templates_of(callback: keys.Callback) -> list[str]:
    return [template for template, owner in keys.DECLARED.items() if owner == callback]


def as_patterns(*templates: str) -> Patterns:
    return tuple(_FIELD.sub("*", template) for template in templates)


def checked_patterns(given: object, few: Patterns, templates: Sequence[str]) -> Patterns:
    """The patterns that a `keys` argument stands for. `templates` are the keys that the callback can log."""
    if given is None:
        return few
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f'keys must be None, "all" or a list of glob patterns, not {given!r}')
        if pattern != "all" and not _matches_any(pattern, templates):
            raise ValueError(f"keys has the pattern {pattern!r}, which {_why_unmatched(pattern, templates)}")
    return EVERY_KEY if "all" in listed else tuple(map(str, listed))


def _why_unmatched(pattern: str, templates: Sequence[str]) -> str:
    if owners := {owner for template, owner in keys.DECLARED.items() if _matches_any(pattern, [template])}:
        if not templates or keys.DECLARED[templates[0]] in owners:
            return "matches only keys that this callback's other arguments leave out"
        return f"matches only keys of {' and '.join(sorted(owners))}"
    known = as_patterns(*templates)
    closest = difflib.get_close_matches(pattern, known, n=3) or known[:3]
    return f"can match none of this callback's keys, such as {', '.join(map(repr, closest))}"


def _matches_any(pattern: str, templates: Iterable[str]) -> bool:
    return any(_can_match(pattern, form) for template in templates for form in _with_words(template))


def _with_words(template: str) -> list[str]:
    field = next((field for field in _WORDS if field in template), None)
    return [template] if field is None else [template.replace(field, word) for word in _WORDS[field]]


def _can_match(pattern: str, template: str) -> bool:
    """Whether the template can be filled in so that it fits the pattern. Cards and modules are not known yet."""
    parts = [_CHARACTERS.get(part, part) for part in _TEMPLATE_PART.findall(template)]
    reached = {0}  # How many of the template's parts the pattern may have begun so far.
    for wanted in _PATTERN_PART.findall(pattern):
        if wanted == "*":
            reached = set(range(min(reached), len(parts) + 1))
            continue
        following = {count + 1 for count in reached if count < len(parts)}
        within_field = {count for count in reached if count and len(parts[count - 1]) > 1}
        reached = {count for count in following | within_field if any(fnmatchcase(c, wanted) for c in parts[count - 1])}
        if not reached:
            return False
    return len(parts) in reached


class KeySelection(NamedTuple):
    callback: str
    patterns: Patterns
    #: The callback's `latest`.
    latest: dict[str, float]

    def chosen(self, metrics: Mapping[str, float], optional_prefix: str = "") -> dict[str, float]:
        """The metrics whose keys fit a pattern, with or without `optional_prefix`."""
        return {key: metrics[key] for key in _chosen_keys(self.patterns, tuple(metrics), optional_prefix)}


@lru_cache(maxsize=256)  # Most rows have the same keys as the one before.
def _chosen_keys(patterns: Patterns, row_keys: tuple[str, ...], optional_prefix: str) -> list[str]:
    def fits(key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    return [key for key in row_keys if fits(key) or fits(key.removeprefix(optional_prefix))]
