"""The loop nest of each primitive.

Pointwise operations and data movement need no rule, as their index maps say it all. Any other
primitive without one has a nest of no loops, so that each device computes it on whole operands.
"""

from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Any

from functrace.core import dtypes
from functrace.core.primitive import Primitive
from functrace.core.program import Equation
from functrace.primitives import attention, linalg, movement, spectral
from functrace.primitives.attention_blocks import PER_SCORE
from functrace.primitives.convolution import conv, conv_kernel_gradient
from functrace.primitives.fft import fft
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import replaced
from functrace.primitives.reductions import arg_least, argsort, cumulative, reduce
from functrace.primitives.windows import unfold
from functrace.transforms.sharding.nests import Index, Nest, Port, from_index_map, shapes_of

NestRule = Callable[..., Nest | None]
# rule(equation) -> its nest, or None. A primitive whose parameters depend on its shapes also needs
# an entry in `local_forms`.
NEST_RULES: dict[Primitive, NestRule] = {}
GROUPS = 0  # the loop of a convolution that runs over them


def _rule(*primitives: Primitive) -> Callable[[NestRule], NestRule]:
    def add(rule: NestRule) -> NestRule:
        NEST_RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return add


def nest_of(equation: Equation, counting: Mapping[int, int]) -> Nest:
    """`counting` is for gather and scatter: see `_addressed`."""
    primitive, shapes, nest = equation.primitive, shapes_of(equation), None
    if primitive in (gather, scatter):
        nest = NEST_RULES[primitive](equation, counting)
    elif primitive in NEST_RULES:
        nest = NEST_RULES[primitive](equation)
    elif (primitive.pointwise or primitive.index_map) and 0 not in shapes[-1]:
        nest = from_index_map(equation)
    blank = [None] * len(equation.operands), [None] * len(equation.results)
    return nest or Nest().indexing(shapes, *blank)


@_rule(movement.iota)
def _iota(equation: Equation) -> Nest:
    nest, shapes = Nest(), shapes_of(equation)
    return nest.indexing(shapes, [], [nest.loops(shapes[0], slides=True)])


@_rule(unfold)
def _unfold(equation: Equation) -> Nest | None:
    if nest := from_index_map(equation):
        nest.keep_whole(nest.ports[1].point[equation.params["axis"] + 1])
    return nest


@_rule(movement.concat)
def _concat(equation: Equation) -> Nest | None:
    """The index map reads a part of length 1 at zero, which would have every device need it."""
    axis, start = equation.params["axis"], 0
    if nest := from_index_map(equation):
        for number, (shape, _) in enumerate(nest.ports[:-1]):
            point = nest.ports[-1].point
            nest.ports[number] = Port(shape, replaced(point, axis, point[axis].shifted(-start)))
            start += shape[axis]
    return nest


@_rule(movement.pad)
def _pad(equation: Equation) -> Nest | None:
    """With gaps, the operand advances by a fraction of an element, which a window can follow."""
    if nest := from_index_map(equation):
        shape, point = nest.ports[0]
        for loop, (before, _, gap) in enumerate(equation.params["padding"]):
            if gap:
                step: Any = Fraction(1, gap + 1)
                point = replaced(point, loop, Index(((loop, step),), -before * step))
                nest.sliding.add(loop)
        nest.ports[0] = Port(shape, point)
    return nest


@_rule(reduce)
def _reduce(equation: Equation) -> Nest:
    nest, shapes, axes = (
        Nest(combine=equation.params["op"]),
        shapes_of(equation),
        equation.params["axes"],
    )
    point = nest.loops(shapes[0], slides=True)
    return nest.indexing(shapes, [point], [[i for dim, i in enumerate(point) if dim not in axes]])


@_rule(cumulative, argsort, arg_least, fft)
def _along_axes(equation: Equation) -> Nest:
    nest, shapes, params = Nest(), shapes_of(equation), equation.params
    axes = params["axes"] if "axes" in params else [params["axis"]]
    point = [nest.loop(length, splits=dim not in axes) for dim, length in enumerate(shapes[0])]
    result = point if equation.primitive is not arg_least else replaced(point, axes[0], nest.zero)
    return nest.indexing(shapes, [point], [result])


@_rule(linalg.triangular_solve, linalg.cholesky, linalg.lu, linalg.qr, linalg.column_pivots)
@_rule(spectral.eigh, spectral.svd, spectral.eig, spectral.schur, spectral.matrix_root)
def _on_each_matrix(equation: Equation) -> Nest:
    nest, shapes, count = Nest(is_costly=True), shapes_of(equation), len(equation.operands)
    stack = nest.loops(shapes[0][:-2])
    points = [stack + [nest.zero] * (len(shape) - len(stack)) for shape in shapes]
    if equation.primitive is linalg.triangular_solve:
        points[1][-1] = points[2][-1] = nest.loop(shapes[1][-1])
    return nest.indexing(shapes, points[:count], points[count:])


@_rule(matmul)
def _matmul(equation: Equation) -> Nest:
    nest, shapes = Nest(combine="add", is_costly=True), shapes_of(equation)
    *batch, row, column, inner = nest.loops((*shapes[2], shapes[0][-1]), slides=True)
    operands = [*batch, row, inner], [*batch, inner, column]
    return nest.indexing(shapes, operands, [[*batch, row, column]])


@_rule(conv, conv_kernel_gradient)
def _convolution(equation: Equation) -> Nest:
    nest, shapes, params = Nest(combine="add", is_costly=True), shapes_of(equation), equation.params
    _, w_shape, y_shape = shapes if equation.primitive is conv else (shapes[0], *shapes[:0:-1])
    channels, features = w_shape[-2], w_shape[-1] // params["groups"]
    group, batch, channel, feature = nest.loops((params["groups"], y_shape[0], channels, features))
    places = nest.loops(y_shape[1:-1], slides=True)
    taps = [nest.loop(length, splits=False) for length in w_shape[:-2]]
    steps = zip(params["strides"], params["dilations"])
    space = [nest.sum_of(zip(pair, step)) for pair, step in zip(zip(places, taps), steps)]

    def grouped(index: Index, length: int) -> Index:
        return nest.sum_of([(group, length), (index, 1)]) if params["groups"] > 1 else index

    x, w = [batch, *space, grouped(channel, channels)], [*taps, channel, grouped(feature, features)]
    y = [batch, *places, w[-1]]
    return nest.indexing(shapes, *(([x, w], [y]) if equation.primitive is conv else ([x, y], [w])))


_ATTENTION_RESULTS = {
    attention.attention: ("output", "shift", "logsum"),
    attention.attention_tangent: ("output", "logsum"),
    attention.attention_backward: ("query", "key", "value", "bias"),
}


@_rule(*_ATTENTION_RESULTS)
def _attention(equation: Equation) -> Nest:
    nest, shapes, params = Nest(combine="add", is_costly=True), shapes_of(equation), equation.params
    names = [name.removeprefix("d_") for name in params["names"]]
    sequences, queries, heads, _ = shapes[names.index("query")]
    _, keys, key_heads, _ = shapes[names.index("key")]
    batch, key_head, sharer = nest.loops((sequences, key_heads, heads // key_heads))
    head = nest.sum_of([(key_head, heads // key_heads), (sharer, 1)])
    # A window is counted from the first query that the kernel sees.
    has_window = (params["options"].left, params["options"].right) != (None, None)
    query, key = nest.loop(queries, splits=not has_window), nest.loop(keys, splits=False)
    points = dict.fromkeys(("query", "output"), (batch, query, head, nest.zero))
    points |= dict.fromkeys(("key", "value"), (batch, key, key_head, nest.zero))
    points |= dict.fromkeys(PER_SCORE, (batch, head, query, key))
    others: Any = {
        "shift": (batch, head, query),
        "logsum": (batch, head, query),
        "lengths": (batch,),
    }
    found = [
        [nest.zero if length == 1 else i for i, length in zip((points | others)[name], shape)]
        for name, shape in zip((*names, *_ATTENTION_RESULTS[equation.primitive]), shapes)
    ]
    return nest.indexing(shapes, found[: len(names)], found[len(names) :])


def _addressed(
    nest: Nest, shape: Collection[int], index_shapes: list[Any], counting: Mapping[int, int]
) -> tuple[list[Index], list[Index], list[Any]]:
    """The points of the array, of the elements that are read or written, and of the indices.

    An index whose number is in `counting` is its own position along that axis, as when a gather is
    batched. The array's axis and the indices' are then one loop, and the index is made anew.
    """
    places, count = nest.loops(index_shapes[0]), len(index_shapes)
    array = [places[counting[k]] if k in counting else nest.loop(n) for k, n in enumerate(shape)]
    return array, places + array[count:], [None if k in counting else places for k in range(count)]


@_rule(gather)
def _gather(equation: Equation, counting: Mapping[int, int]) -> Nest:
    """If an addressed axis is split, each device reads what it has and zeros for the rest."""
    dtype, shapes = equation.results[0].type.dtype, shapes_of(equation)
    nest = Nest(combine="or" if dtype == dtypes.bool_ else "add")
    array, found, indices = _addressed(nest, shapes[0], shapes[1:-1], counting)
    if dtype not in dtypes.NUMBER | dtypes.BOOL:
        for index in {*array} - {*found}:
            nest.keep_whole(index)
    return nest.indexing(shapes, [array, *indices], [found])


@_rule(scatter)
def _scatter(equation: Equation, counting: Mapping[int, int]) -> Nest:
    """If the updates are split, each device combines its own, and the result is partial."""
    nest, shapes = Nest(combine=equation.params["combine"], start=0), shapes_of(equation)
    array, updates, indices = _addressed(nest, shapes[0], shapes[2:-1], counting)
    if nest.combine in ("set", "mul"):  # the order matters, or a partial product may overflow
        for index in {*updates} - {*array}:
            nest.keep_whole(index)
    return nest.indexing(shapes, [array, updates, *indices], [array])
