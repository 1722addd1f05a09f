"""Any change to a container that a recording rests on is seen, and unchanged dicts are not read."""

import collections
import sys

import pytest
import torch

from cupy_rmsnorm.torch._decode import contents

CHANGES = {
    "a value": lambda held: held["dict"].update(a=2),
    "a tensor": lambda held: held["dict"].update(b=torch.ones(2)),
    "a deletion": lambda held: held["dict"].pop("a"),
    "an empty dict": lambda held: held["empty"].update({"a": 1}),
    "a first hook": lambda held: held["no hooks"].update(a=1),
    "the hooks' order": lambda held: held["hooks"].move_to_end("a"),
    "a list": lambda held: held["list"].append(1),
    "an attribute": lambda held: setattr(held["module"], "training", False),
    "a class": lambda held: setattr(held["module"], "__class__", torch.nn.ReLU),
}


@pytest.fixture
def held():
    module = torch.nn.Identity()
    ordered = {"no hooks": collections.OrderedDict(), "hooks": collections.OrderedDict(a=1, b=2)}
    plain = {"dict": {"a": 1, "b": torch.zeros(2)}, "empty": {}, "list": []}
    return {**plain, **ordered, "module": module, "attributes": vars(module)}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_then_and_later(held, name):
    watched = contents.Contents([*held.values()])
    assert watched.are_unchanged() and watched.are_unchanged()
    CHANGES[name](held)
    assert not watched.are_unchanged() and not watched.are_unchanged()


def test_a_change_that_is_undone_or_made_elsewhere_is_none(held):
    watched, other = contents.Contents([*held.values()]), contents.Contents([elsewhere := {"a": 1}])
    elsewhere["a"] = held["dict"]["a"] = 2
    held["dict"]["a"] = 1
    assert watched.are_unchanged() and not other.are_unchanged()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python cannot watch a dict")
def test_dicts_are_not_read_while_nothing_writes(held, monkeypatch):
    layer, read = {"keys": None}, []
    watched = contents.Contents([*held.values()], [contents.ExpectedWrites(layer, 1)])
    layer["keys"] = object()
    monkeypatch.setattr(contents.gc, "get_referents", lambda *holders: read.extend(holders))
    watched.are_unchanged()
    assert read and not any(each is held["dict"] for each in read)


def test_an_expected_write_hides_no_other(held):
    watched = contents.Contents([*held.values()], [contents.ExpectedWrites(layer := {"keys": None}, 1)])
    layer["keys"], held["dict"]["a"] = object(), 2
    assert not watched.are_unchanged()
