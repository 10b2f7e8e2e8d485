"""Keys that tell apart static values which Python calls equal."""

import dataclasses
from typing import Any

import pytest

from functrace.core import trees
from functrace.core.identities import identity_of, nuances_of_tree


@dataclasses.dataclass(unsafe_hash=True)
class Holder:
    value: Any = dataclasses.field(hash=False)
    note: Any = dataclasses.field(default=None, compare=False)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (1, True),
        (0.0, -0.0),
        (complex(0, 0.0), complex(0, -0.0)),
        (((1,), 1.0), ((1.0,), 1)),
        (frozenset([1]), frozenset([1.0])),
        ({"a": 1, "b": 1.0}, {"b": 1, "a": 1.0}),
        ([{1: "a"}], [{1.0: "a"}]),
    ],
)
def test_equal_values_of_other_classes_or_signs_differ(first, second):
    assert Holder(first) == Holder(second)
    assert identity_of(Holder(first)) != identity_of(Holder(second))


def test_what_equality_ignores_on_purpose_makes_no_difference():
    assert identity_of(Holder({"a": 1, "b": 2.0}, 1)) == identity_of(Holder({"b": 2.0, "a": 1}, ""))
    assert nuances_of_tree(trees.flatten({"a": 1})[1]) is None


def test_a_value_may_contain_itself():
    looped = Holder([])
    looped.value.append(looped)
    assert identity_of(looped) == identity_of(looped)
