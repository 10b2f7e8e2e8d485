"""Pytree utilities, against JAX's."""

import collections
import dataclasses
import operator
import pathlib
import pickle
import sys
import typing

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import tree_util
from functrace.flatten_util import ravel_pytree

jax = pytest.importorskip("jax")


class Point(typing.NamedTuple):
    x: int
    y: int


@dataclasses.dataclass
class Layer:
    weight: object
    bias: object
    name: str = ft.tree.static(default="dense")


@dataclasses.dataclass
class Box:
    content: object


@dataclasses.dataclass
class Labelled:
    content: object


@dataclasses.dataclass(frozen=True)
class Mode:
    training: bool


for library in ft, jax:
    util = library.tree_util
    util.register_dataclass(Layer)
    util.register_static(Mode)
    util.register_pytree_node(Box, lambda box: ([box.content], 7), lambda _, xs: Box(*xs))
    util.register_pytree_with_keys(
        Labelled, lambda node: ([("inside", node.content)], None), lambda _, xs: Labelled(*xs)
    )

TREES = [
    1,
    None,
    (),
    {"b": [1, (2,)], "a": {"z": None, "y": 3}},
    collections.OrderedDict(b=1, a=2),
    [Point(1, 2), Layer(3, {"k": 4}), Box((5, 6)), Labelled([7]), Mode(True), "text"],
]


def observations(library, tree):
    util, treedef = library.tree_util, library.tree.structure(tree)
    pairs, keyed = library.tree.flatten_with_path(tree)
    is_list = lambda node: isinstance(node, list)
    shallow = library.tree.flatten_with_path(tree, lambda path, node: len(path) == 1, True)
    return {
        "leaves": library.tree.leaves(tree),
        "text": str(treedef),
        "counts": (treedef.num_leaves, treedef.num_nodes, util.treedef_is_leaf(treedef)),
        "children": list(map(str, treedef.children())),
        "root": treedef.node_data(),
        "paths": [(repr(path), util.keystr(path), leaf) for path, leaf in pairs],
        "simple": [util.keystr(path, simple=True, separator="/") for path, _ in pairs],
        "keyed": keyed == treedef and hash(keyed) == hash(treedef),
        "shallow": (len(shallow[0]), str(shallow[1])),
        "map": repr(library.tree.map(lambda a, b: a + b, tree, tree)),
        "map_with_path": repr(library.tree.map_with_path(lambda p, a: len(p), tree)),
        "is_leaf": repr(library.tree.map(is_list, tree, is_leaf=is_list)),
        "reduce": library.tree.reduce(lambda a, b: f"({a} {b})", tree, ""),
        "compose": str(treedef.compose(util.treedef_tuple([treedef, treedef]))),
        "broadcast": repr(library.tree.broadcast([8, 9], [tree, tree])),
        "transpose": repr(library.tree.transpose(library.tree.structure([0, 0]), None, [tree] * 2)),
        "node": (util.is_tree_node(type(tree)), util.all_leaves([tree])),
    }


@pytest.mark.parametrize("tree", TREES, ids=lambda tree: type(tree).__name__)
def test_agrees_with_jax(tree):
    assert observations(ft, tree) == observations(jax, tree)


def test_a_defaultdict_keeps_its_factory_and_sorts_its_keys():
    doubled = ft.tree.map(lambda x: 2 * x, collections.defaultdict(list, b=1, a=2))
    assert list(doubled.items()) == [("a", 4), ("b", 2)] and doubled["new"] == []


def test_structures_pickle_walk_and_rebuild():
    treedef = ft.tree.structure({"a": (1, 2), "b": Point(3, 4)})
    assert pickle.loads(pickle.dumps(treedef)) == treedef
    assert treedef.walk(lambda children, data: sum(children), operator.neg, range(4)) == -6
    assert treedef.from_iterable_tree([[5, 6], [7, 8]]) == {"a": (5, 6), "b": Point(7, 8)}


def test_reductions():
    assert ft.tree.reduce_associative(operator.add, ["a", ("b", "c"), {"k": "d"}, "e"]) == "abcde"
    assert ft.tree.reduce_associative(operator.add, [], identity=0) == 0
    assert ft.tree.all([1, (2,)]) and not ft.tree.all([1, (0,)])


def test_trees_that_differ_are_refused():
    with pytest.raises(ValueError, match="key"):
        ft.tree.map(operator.add, {"a": 1}, {"b": 1})
    with pytest.raises(ValueError, match="bias"):
        tree_util.register_dataclass(Layer, ["weight"], ["name"])


def test_registered_classes_cross_transforms():
    f = ft.jit(lambda layer, mode: layer.weight * (len(layer.name) if mode.training else 1))
    assert ft.grad(f)(Layer(1.0, 2.0), Mode(True)) == Layer(5.0, 0.0)
    assert f(Layer(1.0, 2.0), Mode(False)) == 1
    assert ft.jit(lambda g: g(2))(tree_util.Partial(operator.mul, 3.0)) == 6
    with pytest.raises(TypeError, match=r"layer\.bias is int32"):
        ft.grad(f)(Layer(1.0, 2), Mode(True))


def test_ravel_pytree():
    tree = {"b": np.arange(6, dtype=np.float16).reshape(2, 3), "a": (7, np.float32(8))}
    vector, unravel = ravel_pytree(tree)
    np.testing.assert_array_equal(vector, np.float32([7, 8, 0, 1, 2, 3, 4, 5]), strict=True)
    for found, leaf in zip(ft.tree.leaves(unravel(vector)), ft.tree.leaves(tree), strict=True):
        np.testing.assert_array_equal(found, np.asarray(jnp.asarray(leaf)), strict=True)
    slope = ft.grad(lambda v: unravel(v)["b"].sum())(vector)
    np.testing.assert_array_equal(slope, [0, 0, 1, 1, 1, 1, 1, 1])
    assert unravel == ravel_pytree(tree)[1]
    assert ravel_pytree([None])[1](jnp.zeros(0)) == [None]
    with pytest.raises(ValueError, match=r"float32\[8\]"):
        unravel(vector[1:])


def test_a_structure_that_was_pickled_with_optree_opens(monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.test_trees", sys.modules[__name__])  # as it names us
    path = pathlib.Path(__file__).parents[1] / "data" / "structure_with_optree.pickle"
    assert pickle.loads(path.read_bytes()) == ft.tree.structure(TREES)


def test_compiled_results_have_every_kind_of_node():
    tree = [TREES[:-1], TREES[-1][:-1], collections.deque([1], 2), {1: 2, "a": 3, None: 4}]
    assert ft.tree.map(int, ft.jit(lambda tree: tree)(tree)) == tree


@pytest.mark.parametrize("other", [[1, 2], (1,), Point(1, 2), None])
def test_another_class_or_length_is_another_structure(other):
    assert ft.tree.structure(other) != ft.tree.structure((1, 2))
    with pytest.raises(ValueError, match="differ in structure"):
        ft.tree.map(operator.add, (1, 2), other)
