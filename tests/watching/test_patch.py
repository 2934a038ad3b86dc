"""The one way to patch a function."""

import os
import types

import pytest
import torch

from lightning_gpustats._torch import patch


def adding(text):
    return lambda function, *args, **kwargs: function(*args, **kwargs) + text


class Base:
    def method(self, text=""):
        """Its docstring."""
        return text

    @staticmethod
    def static(text):
        return text


class Derived(Base):
    pass


@pytest.mark.parametrize(("first_removed", "left"), [(0, "b"), (1, "a")])
def test_wrappers_nest_and_may_be_removed_in_any_order(first_removed, left):
    original = Base.method
    cancels = [patch.wrap_attribute(Base, "method", adding(text)) for text in "ab"]
    assert (Base().method(text="-"), Base.method.__doc__) == ("-ab", "Its docstring.")
    for _ in range(2):
        cancels[first_removed]()
    assert Base().method() == left
    cancels[1 - first_removed]()
    assert Base.method is original


@pytest.mark.parametrize("owner", [Derived, Derived()], ids=["class", "instance"])
def test_an_inherited_method_is_patched_for_its_heir_alone_and_leaves_no_trace(owner):
    cancel = patch.wrap_attribute(owner, "method", adding("a"))
    assert ((owner() if owner is Derived else owner).method(), Base().method()) == ("a", "")
    cancel()
    assert "method" not in vars(owner)


def test_a_static_method_stays_static():
    cancel = patch.wrap_attribute(Base, "static", adding("a"))
    assert (Base.static("-"), Base().static("-")) == ("-a", "-a")
    cancel()
    assert Base().static("-") == "-"


def test_a_patched_class_still_recognises_its_instances():
    library, made = types.SimpleNamespace(Base=Base), []
    cancel = patch.wrap_attribute(library, "Base", lambda construct: made.append(construct()) or made[0])
    assert (isinstance(library.Base(), library.Base), len(made), library.Base.static("-")) == (True, 1, "-")
    cancel()
    assert library.Base is Base


def test_a_later_patch_by_other_code_survives_and_no_longer_reaches_our_wrapper():
    library = types.SimpleNamespace(function=lambda: "")
    cancel = patch.wrap_attribute(library, "function", adding("ours"))
    behind = library.function
    library.function = lambda: behind() + "theirs"
    cancel()
    assert library.function() == "theirs"


def test_a_block_that_raises_removes_its_patch():
    original = torch.clear_autocast_cache
    with pytest.raises(ZeroDivisionError), patch.wrapped("clear_autocast_cache", lambda _: 1 / 0):
        torch.clear_autocast_cache()
    assert torch.clear_autocast_cache is original


def test_cancelling_one_fork_listener_twice_leaves_another_like_it():
    forks = []

    def listener():
        forks.append(1)

    first, second = patch.before_fork(listener), patch.before_fork(listener)
    first()
    first()
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    second()
    assert forks == [1]
