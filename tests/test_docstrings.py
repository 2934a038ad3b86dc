"""Every public name, and every member of what one returns, has a docstring that is enough in an editor."""

import ast
import dataclasses
import fnmatch
import importlib
import inspect
import itertools
import re
import textwrap
import typing

import pytest

import lightning_gpustats
from lightning_gpustats._core.callback import Callback
from tests.support import ROOT


def our_classes_in(annotation):
    if inspect.isclass(annotation) and annotation.__module__.startswith("lightning_gpustats"):
        yield annotation
    for part in typing.get_args(annotation):
        yield from our_classes_in(part)


def members_of(cls):
    """Lightning documents its own hooks, which users do not call."""
    inherited = set(dir(Callback)) if issubclass(cls, Callback) else set()
    members = {name: getattr(cls, name) for name in dir(cls) if name[0] != "_" and name not in inherited}
    return {name: member.fget if isinstance(member, property) else member for name, member in members.items()}


def everything_public():
    """The names in `__all__`, their members, and the classes that those return or hold, by qualified name."""
    found, waiting = {}, [getattr(lightning_gpustats, name) for name in lightning_gpustats.__all__]
    while waiting:
        thing = waiting.pop()
        if thing.__qualname__ in found:
            continue
        found[thing.__qualname__] = thing
        hints = typing.get_type_hints(thing)
        if inspect.isclass(thing):
            waiting += filter(inspect.isroutine, members_of(thing).values())
        for name, hint in hints.items():
            if name == "return" or (inspect.isclass(thing) and name[0] != "_"):
                waiting += our_classes_in(hint)
    return found


PUBLIC = everything_public()
#: Users never construct the other classes.
CALLED = [name for name, thing in PUBLIC.items() if name in lightning_gpustats.__all__ or not inspect.isclass(thing)]
CLASSES = [name for name, thing in PUBLIC.items() if inspect.isclass(thing)]


def documented_arguments(thing):
    section = re.search(r"^Args:\n((?: {4}.*\n?)+)", inspect.cleandoc(thing.__doc__), re.MULTILINE)
    return dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section[1] if section else "", re.MULTILINE))


def test_the_search_reaches_returned_objects():
    assert {"MonitoredRun.step", "Report.verdict", "MemoryEstimate.to_dict", "Alternative", "BlockMemory"} < set(PUBLIC)


def definition_of(thing):
    """Public classes give the package as their module, where `inspect` would look for their source in vain."""
    if not inspect.isclass(thing):
        return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]
    home = lightning_gpustats._HOMES.get(thing.__name__)
    module = importlib.import_module(f"lightning_gpustats.{home}" if home else thing.__module__)
    return next(
        node for node in ast.parse(inspect.getsource(module)).body if getattr(node, "name", "") == thing.__name__
    )


def test_each_has_a_docstring_that_says_more_than_its_name():
    """The source is read, since `__doc__` may be inherited, or be a dataclass's signature."""

    def words(text):
        return {word.lower() for word in re.findall(r"[A-Z]?[a-z]{3,}", text)} - {"the", "return", "returns"}

    def own_words(name):
        return words((ast.get_docstring(definition_of(PUBLIC[name])) or "").partition("\n\n")[0]) - words(name)

    assert [name for name in PUBLIC if len(own_words(name)) < 2] == []


def test_the_keys_that_a_docstring_names_are_documented_ones():
    """`memory/<kind>_mib` and `gpu<i>/*` must each match a row of the metrics page."""
    documented = re.findall(r"^\| `(.*?)`", (ROOT / "docs" / "metrics.md").read_text(encoding="utf-8"), re.MULTILINE)
    named = {key for thing in PUBLIC.values() for key in re.findall(r"`([\w<>]+/[\w<>*./]*)`", thing.__doc__)}
    patterns = {re.sub(r"<\w+>|(?<=/)$", "*", key) for key in named - {"embedding/other-tables/"}}
    assert len(patterns) >= 10
    assert {key for key in patterns if not key.startswith("gpustats/") and not fnmatch.filter(documented, key)} == set()


@pytest.mark.parametrize("name", CALLED)
def test_each_argument_is_described_with_its_default(name):
    parameters = [each for each in inspect.signature(PUBLIC[name]).parameters.values() if each.name != "self"]
    documented = documented_arguments(PUBLIC[name])
    assert list(documented) == [parameter.name for parameter in parameters]
    for parameter in parameters:
        if parameter.default is not parameter.empty:
            value = "" if parameter.default == () else re.escape(repr(parameter.default).replace("'", '"'))
            assert re.search(rf"[Dd]efault[:,]?\s+{value}(?!\d)", documented[parameter.name]), parameter.name


@pytest.mark.parametrize("name", CLASSES)
def test_each_attribute_is_described(name):
    """An editor shows the string that follows an attribute's declaration. A callback's settings are its arguments."""
    cls = PUBLIC[name]
    definition = definition_of(cls)
    described = {
        statement.target.id
        for statement, following in itertools.pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
    }
    declared = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    assigned = {
        node.attr
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    public = {attribute for attribute in declared | assigned if attribute[0] != "_"}
    assert public - described - set(documented_arguments(cls)) == set()


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("GPUStatsMonitor", "gpu-stats-monitor"),
        ("MemoryTracerCallback", "memory-tracer"),
        ("TimeTracerCallback", "time-tracer"),
        ("EmbeddingStatsMonitor", "embedding-stats-monitor"),
        ("estimate_memory", "estimate"),
        ("monitor", "any-loop"),
    ],
)
def test_the_reference_page_gives_the_signature(name, page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    shown = re.search(rf"^```text\n{name}(\(.*?)\n```", text, re.MULTILINE | re.DOTALL)[1]
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(PUBLIC[name]).parameters.values()]
    assert " ".join(shown.split()) == str(inspect.Signature(parameters))


def test_the_mfu_monitors_page_lists_the_same_arguments():
    text = (ROOT / "docs" / "mfu-monitor.md").read_text(encoding="utf-8")
    table = text.partition("| Argument |")[2].partition("\n\n")[0]
    first_column = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    assert re.findall(r"`(\w+)`", first_column) == list(inspect.signature(PUBLIC["MFUMonitor"]).parameters)
