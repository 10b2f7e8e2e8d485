"""Drawing a listing: array operations, and control flow and transforms around nested bodies."""

import contextlib

from tests.fuzz import operations
from tests.fuzz.builder import Builder, Unsuitable, require
from tests.fuzz.listing import COMPLEX, FLOATS, Listing, listed, without_dead_lines

_MAX_PASSES = 40
_DEEPEST = 3


def _types(values):
    return [(x.shape, x.dtype) for x in values]


def _extend(b, count):
    """Add about `count` operations, and return the values that they and their helpers made."""
    first = len(b.scope)
    for _ in range(count):
        with contextlib.suppress(Unsuitable):
            if b.depth < _DEEPEST and b.chance(0.16 if b.depth else 0.12):
                b.choice(_NESTING)(b)
            else:
                b.random.choices(*zip(*operations.WEIGHTS.items()))[0](b)
    return b.scope[first:]


def _results(b, parameters, count):
    made = _extend(b, count) or parameters or [b.pick()]
    return list(dict.fromkeys([made[-1], b.choice(made)][: b.choice([1, 1, 2])]))


def _successor(b, carry, made, others):
    """A value of the carry's type: another carry, a change to this one, or something just made."""
    same = lambda values: [x for x in values if x[1:] == carry[1:]]
    if b.chance(0.15):
        return b.choice(same(others))
    if same(made) and b.chance(0.5):
        return b.recent(same(made))
    with contextlib.suppress(Unsuitable):
        changed = b.choice(operations.KEEP_SHAPE)(b, carry)
        if changed.shape == carry.shape and (not made or b.chance(0.6)):
            return b.cast(changed, carry.dtype)
    if not made or not made[-1].size:
        return carry
    last = b.cast(made[-1], carry.dtype)
    return b.emit(f"{carry} + jnp.resize({last}, {carry.shape})")


def _successors(b, carries):
    made = _extend(b, b.integer(0, 2))
    return [_successor(b, carry, made, carries) for carry in carries]


def _carries(b):
    first = b.pick()
    return [first, *(b.choice([b.pick(), b.partner(first)]) for _ in range(b.choice([0, 0, 1, 2])))]


def scan(b):
    carries, sequences = _carries(b), [b.pick(ndim=1)] * b.chance(0.5)
    length = sequences[0].shape[0] if sequences else b.length(_MAX_PASSES // b.passes)
    require(length * b.passes <= _MAX_PASSES)
    if b.chance(0.5):
        sequences.append(b.like((length, *b.choice([(), carries[0].shape])), carries[0].dtype))
    if b.chance(0.4):
        sequences.append(b.emit(f"jnp.arange({length}, dtype='int32')"))

    def fill(*parameters):
        following = _successors(b, parameters[: len(carries)])
        return following + [b.pick() for _ in range(b.choice([0, 1, 1, 2]))]

    body = b.body(_types(carries) + [(x.shape[1:], x.dtype) for x in sequences], fill, length)
    stacks = [((length, *x.shape), x.dtype) for x in body.results[len(carries) :]]
    text = f"scan({body.name}, ({listed(carries)}), ({listed(sequences)}), {length}, "
    b.add(f"{text}{b.chance(0.3)})", _types(carries) + stacks, [body])


def while_(b):
    require(4 * b.passes <= _MAX_PASSES)
    carries, count = _carries(b), b.cast(b.emit(f"({b.pick()} != 1).sum()"), "int32")
    count = count if b.chance(0.5) else b.like((), "int32")
    body = b.body([((), "int32"), *_types(carries)], lambda _, *state: _successors(b, state), 4)
    b.add(f"repeat({body.name}, {count} % 5, ({listed(carries)}))", _types(carries), [body])


def switch(b):
    operands = _carries(b)
    index = b.like((), "int32") if b.chance(0.5) else f"({b.pick()}.real > 0).sum()"
    count = b.choice([2, 2, 3])
    cases = [b.body(_types(operands), lambda *given: _successors(b, given)) for _ in range(count)]
    text = f"lax.switch({index} % {count}, [{listed(x.name for x in cases)}], {listed(operands)})"
    b.add(text, _types(operands), cases)


def _inserted(shape, axis, length):
    return (*shape[:axis], length, *shape[axis:])


def vmap(b):
    first = b.pick(ndim=1)
    axis = b.choice([0, b.integer(0, first.ndim - 1)])
    count, operands, axes = first.shape[axis], [first], [axis]
    types = [(first.shape[:axis] + first.shape[axis + 1 :], first.dtype)]
    for _ in range(b.integer(0, 2)):
        shape, dtype = b.choice([types[0], ((), "int32"), ((), first.dtype)])
        axes.insert(0, b.integer(0, len(shape)))
        operands.insert(0, b.like(_inserted(shape, axes[0], count), dtype))
        types.insert(0, (shape, dtype))

    def fill(*parameters):
        if b.depth < _DEEPEST and b.chance(0.4):
            with contextlib.suppress(Unsuitable):
                b.choice([scan, while_, switch, vjp])(b)
                return [b.scope[-1]]
        return _results(b, parameters, b.integer(1, 3))

    body = b.body(types, fill, passes=min(count, 2), lanes=count)
    out_axes = tuple(b.choice([0, b.integer(0, x.ndim)]) for x in body.results)
    stacked = [(_inserted(x.shape, a, count), x.dtype) for x, a in zip(body.results, out_axes)]
    b.add(f"vmap({body.name}, {tuple(axes)}, {out_axes})({listed(operands)})", stacked, [body])


def _differentiable(b):
    inexact = FLOATS + COMPLEX
    primals = list(dict.fromkeys(b.pick(inexact) for _ in range(b.integer(1, 2))))

    def fill(*parameters):
        results = _results(b, parameters, b.integer(1, 3))
        return [x if x.dtype in inexact else b.cast(x, b.float) for x in results]

    return primals, b.body(_types(primals), fill, passes=2)


def jvp(b):
    primals, body = _differentiable(b)
    tangents = [b.like(x.shape, x.dtype) for x in primals]
    text = f"pushed({body.name}, ({listed(primals)}), ({listed(tangents)}))"
    b.add(text, _types(body.results) * 2, [body])


def vjp(b):
    primals, body = _differentiable(b)
    ones = lambda x: f"jnp.ones({x.shape}, '{x.dtype}')"
    cotangents = [ones(x) if b.chance(0.3) else b.like(x.shape, x.dtype) for x in body.results]
    text = f"pulled({body.name}, ({listed(primals)}), ({listed(cotangents)}))"
    b.add(text, _types([*body.results, *primals]), [body])


def call(b):
    operands = _carries(b)
    body = b.body(_types(operands), lambda *given: _results(b, given, b.integer(1, 3)))
    text = f"{b.choice(['jit', 'checkpoint'])}({body.name})({listed(operands)})"
    b.add(text, _types(body.results), [body])


_NESTING = [scan, scan, while_, switch, vmap, vmap, jvp, vjp, vjp, vjp, call]


def draw(seed, smooth=False, divisible=False):
    """The listing of this seed. Its results are what nothing reads, and a few other values."""
    b = Builder(seed, smooth, divisible)
    b.scope.append(b.input(b.shape(), b.dtype()))
    made = _extend(b, b.choice([2, 3, 4, 5, 6, 8, 12])) or b.scope
    results = [made[-1], *(x for x in b.visible() if b.chance(0.05))]
    for line in b.lines[::-1]:
        live = without_dead_lines(Listing((), tuple(b.lines), tuple(results))).lines
        unread = not any(kept.targets == line.targets for kept in live)
        if unread or line.bodies:
            results += [x for x in line.targets if b.chance(0.6)]
    return without_dead_lines(Listing(tuple(b.inputs), tuple(b.lines), tuple(results)))
