"""The index simplifier, and the bounds of integer nodes, against enumeration."""

import operator
import random

import numpy as np

from functrace.core import dtypes
from functrace.kernels.ir.affine import IndexGraph, combine, index_of
from functrace.kernels.ir.scalar import Op, reachable, stride

_OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_OPERATIONS |= {"min": np.minimum, "max": np.maximum, "and": operator.and_, "shr": operator.rshift}
_OPERATIONS |= {"quot": lambda x, y: (x - np.fmod(x, y)) // y, "rem": np.fmod}
_OPERATIONS |= {"convert": lambda x: x}


def _loops(graph, chance):
    """Some loop variables, and each one's value at every point of their grid."""
    extents = [chance.choice([2, 3, 4, 6, 7, 12]) for _ in range(3)]
    return {graph.variable(n, (), extents[n]): x for n, x in enumerate(np.indices(extents))}


def _evaluated(root, variables):
    """Also checks that every node lies within its bounds, and has the stride that it claims."""
    values, shape = dict(variables), next(iter(variables.values())).shape
    for node in reachable([root], variables):
        operands = [values[x] for x in node.operands]
        value = np.full(shape, node.value) if not operands else _OPERATIONS[node.op](*operands)
        value = values[node] = value.astype(node.dtype)
        assert node.low <= value.min() and value.max() <= node.high
        for axis, variable in enumerate(variables):
            step = stride(node, variable)
            assert step is None or (np.diff(value.astype(np.int64), axis=axis) == step).all()
    return values[root]


def test_simplified_indices_keep_their_values():
    for seed in range(60):
        chance, graph = random.Random(seed), IndexGraph()
        variables = _loops(graph, chance)
        pool = [(index_of(variable), value) for variable, value in variables.items()]
        for _ in range(6):
            (a, x), (b, y) = pool[-1], chance.choice(pool)
            j, k = chance.choice([1, 1, 2, 3, 4, 12, -1]), chance.choice([0, 1, 1, 2, 6, -2])
            shift, divisor = chance.randint(-5, 5), chance.choice([2, 3, 4, 6, 8, 12])
            index, value = combine([(a, j), (b, k)], shift), x * j + y * k + shift
            parts = graph.quotient(index, divisor), graph.remainder(index, divisor)
            pairs = [
                *zip(parts, divmod(value, divisor)),
                (graph.flatten(parts, (99, divisor)), value),
            ]
            for found, expected in pairs:
                np.testing.assert_array_equal(_evaluated(graph.as_node(found), variables), expected)
                assert found.low <= expected.min() and expected.max() <= found.high
            pool.append(chance.choice(pairs))


def test_a_reshape_and_its_inverse_leave_no_division():
    for shape in (4, 6, 5), (2, 2, 30), (120,), (3, 1, 40):
        graph = IndexGraph()
        flat = index_of(graph.variable(0, (), 120))
        assert graph.flatten(graph.unflatten(flat, shape), shape) == flat


def test_a_broadcast_over_several_axes_leaves_one_remainder():
    graph = IndexGraph()
    flat = index_of(variable := graph.variable(0, (), 360))
    index = graph.flatten(graph.unflatten(flat, (3, 4, 6, 5))[1:], (4, 6, 5))
    assert len(index.terms) == 1
    found = _evaluated(graph.as_node(index), {variable: np.arange(360)})
    np.testing.assert_array_equal(found, np.arange(360) % 120)


def test_integers_that_wrap_keep_their_values_and_bounds():
    types = dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.int32
    for seed in range(200):
        chance, graph = random.Random(seed), IndexGraph()
        variables = _loops(graph, chance)
        node, value = chance.choice(list(variables.items()))
        for _ in range(6):
            dtype, op = (
                chance.choice(types),
                chance.choice(["add", "sub", "mul", "min", "max", "and"]),
            )
            number = np.array(chance.choice([0, 1, 3, 20, 127, -1, -100])).astype(dtype)
            constant = graph.const(number, dtype), np.full(value.shape, number)
            other, y = chance.choice([constant, constant, *variables.items()])
            node = graph.apply(Op(op), node.to(dtype), other.to(dtype))
            value = _OPERATIONS[op](value.astype(dtype), y.astype(dtype))
            for form in node, graph.as_node(graph.as_index(node)):
                np.testing.assert_array_equal(_evaluated(form, variables), value)


def test_the_affine_form_of_a_long_sum_needs_no_recursion():
    total = variable = IndexGraph().variable(0, (), 10)
    for _ in range(3000):
        total = total + variable + 1
    assert total.affine == (3000, ((variable, 3001),))
