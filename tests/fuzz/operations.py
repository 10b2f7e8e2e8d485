"""Ways to add one array operation to a listing. Each takes a builder and returns the new value."""

import math

from tests.fuzz.builder import require
from tests.fuzz.listing import COMPLEX, FLOATS, INTEGERS, NUMBERS, REAL, listed

WEIGHTS = {}


def operation(weight):
    def register(function):
        WEIGHTS[function] = weight
        return function

    return register


_ANY_UNARY = ["-{}", "abs({})", "jnp.square({})", "{} ** 3", "{} * 1", "{} + 0", "2 - {}"]
_INEXACT_UNARY = ["jnp.exp({})", "jnp.tanh({})", "jnp.sin({})", "jnp.cos({})", "{} / 4", "{} / 3"]
_FLOAT_UNARY = ["jnp.log({})", "jnp.log1p(abs({}))", "jnp.expm1({})", "jnp.sqrt(abs({}))", "1 / {}"]
_FLOAT_UNARY += ["jnp.floor({})", "jnp.round({})", "jnp.ceil({})", "jnp.sign({})", "nn.relu({})"]
_FLOAT_UNARY += ["nn.sigmoid({})", "nn.gelu({})", "nn.softplus({})", "lax.erf({})", "{} * 0.0"]
_FLOAT_UNARY += ["jnp.arctan({})", "jnp.isnan({})", "jnp.clip({}, -1, 0.5)", "{} + -0.0", "0 - {}"]
_FLOAT_UNARY += [
    "lax.rsqrt(1 + {} ** 2)",
    "jnp.minimum({}, inf)",
    "jnp.nan_to_num({}, 0, 0, 9, -9)",
]
_FLOAT_UNARY += ["jnp.arcsinh({})", "jnp.tan({})", "jnp.cosh({})", "jnp.exp2({})", "nn.silu({})"]
_INTEGER_UNARY = ["~{}", "jnp.sign({})", "{} // 3", "{} % 5", "{} >> 2", "{} << 5", "{} & 7"]
_INTEGER_UNARY += ["{} * 100", "{} + 120", "jnp.clip({}, 1, 6)", "lax.population_count({})"]


@operation(10)
def unary(b, x=None):
    x = x or b.pick(NUMBERS)
    forms = _ANY_UNARY + (_INTEGER_UNARY if x.dtype in INTEGERS else _INEXACT_UNARY)
    forms += _FLOAT_UNARY * (x.dtype in FLOATS) + ["jnp.conj({})"] * (x.dtype in COMPLEX)
    return b.emit(b.choice(["~{}"] if x.dtype == "bool" else forms).format(x))


_ARITHMETIC = ["{} + {}", "{} - {}", "{} * {}"] * 3 + ["{0} * {1} + {0}", "{1} - {0} * {1}"]
_ORDERED = ["jnp.maximum({}, {})", "jnp.minimum({}, {})", "{} < {}", "{} >= {}", "{} == {}"]
_BITS = ["{} & {}", "{} | {}", "{} ^ {}"]
_INTEGER_BINARY = ["{} // {}", "{} % {}", "lax.div({}, {})", "lax.rem({}, {})", "{} << {}"]
_INTEGER_BINARY += ["{} >> {}", *_BITS]
_FLOAT_BINARY = ["{} / {}", "{} / {}", "abs({}) ** {}", "jnp.logaddexp({}, {})", "{} % {}"]


@operation(16)
def binary(b, x=None):
    x = x or b.pick()
    forms = _ORDERED + _BITS if x.dtype == "bool" else _ARITHMETIC
    if x.dtype in REAL:
        forms = forms + _ORDERED + (_FLOAT_BINARY if x.dtype in FLOATS else _INTEGER_BINARY)
    return b.emit(b.choice(forms).format(*b.shuffled([x, b.partner(x)])))


@operation(3)
def cancel(b):
    """Equal products that the compiler cannot know to be equal. Their difference is exactly 0."""
    require(not b.smooth)
    x = b.pick(FLOATS)
    y = b.partner(x)
    u, v = (f"lax.optimization_barrier({z})" for z in (x, y))
    forms = ["{0} * {1} - {2} * {3}", "{0} * {0} - {2} ** 2", "-({0} * {1}) + {3} * {2}"]
    forms += ["jnp.where({0} > 0, {0} * {1}, {1} * {0}) - {2} * {3}", "0.3 * {0} + -0.3 * {2}"]
    return b.emit(f"leaves_residue({b.choice(forms).format(x, y, u, v)})")


@operation(2)
def multiply_along(b):
    """Powers of two that balance, though a partial product in almost any order does not."""
    x = b.pick(FLOATS, ndim=1)
    require(x.size and not b.smooth)
    axis = b.integer(0, x.ndim - 1)
    place = f"lax.broadcasted_iota('int32', {x.shape}, {axis})"
    period, power = b.choice([2, 4, 64, x.shape[axis] + x.shape[axis] % 2]), b.choice([1, 3, 13])
    size = f"jnp.where({place} % {period} < {period // 2}, {2.0**power}, {2.0**-power})"
    factors = b.emit(f"(jnp.where({x} < 0, -1, 1) * {size}).astype('{x.dtype}')")
    return b.emit(f"jnp.{b.choice(['prod', 'cumprod'])}({factors}, {axis})")


@operation(2)
def compact(b):
    """Masked stores, often all into one element."""
    x = b.pick(REAL, ndim=1)
    require(x.size)
    size, flat = b.choice([1, 1, 2, b.length(300) or 1]), b.emit(f"{x}.ravel()")
    place = f"jnp.cumsum({flat} > 0) - 1 + jnp.where({flat} > 0, 0, {x.size + size + 1})"
    how = b.choice(["set", "add", "max"])
    forms = [f"jnp.nonzero({flat} > 0, size={size})[0]"]
    forms.append(f"jnp.ones({size}, '{x.dtype}').at[{place}].{how}({flat}, unique_indices=True)")
    return b.emit(b.choice(forms))


@operation(3)
def select(b, x=None):
    x = x or b.pick()
    mask = b.partner(x, "bool") if x.dtype in COMPLEX or b.chance(0.5) else f"{b.partner(x)} > 0"
    other = b.partner(x) if x.dtype == "bool" or b.chance(0.7) else 0
    return b.emit("jnp.where({}, {}, {})".format(mask, *b.shuffled([x, other])))


@operation(2)
def convert(b):
    x = b.pick()
    if x.dtype in INTEGERS and b.chance(0.3):
        return b.cast(x, b.choice(INTEGERS))
    return b.cast(x, b.dtype())


@operation(2)
def outer(b):
    x = b.pick(NUMBERS)
    axis = b.integer(0, x.ndim)
    y = b.like((b.length(), *[1] * (x.ndim - axis)), x.dtype)
    return b.emit(f"jnp.expand_dims({x}, {axis}) {b.choice('+-*')} {y}")


@operation(2)
def generated(b):
    x = b.pick(REAL, ndim=1)
    forms = [
        f"lax.broadcasted_iota('{x.dtype}', {x.shape}, {b.integer(0, x.ndim - 1)})",
        f"jnp.arange({x.size}).reshape({x.shape}).astype('{x.dtype}')",
        f"jnp.full({x.shape}, {b.integer(0, 2)}, '{x.dtype}')",
        f"random.bits(random.key({b.integer(0, 9)}), {x.shape}, 'uint8').astype('{x.dtype}')",
    ]
    return b.emit(f"{x} {b.choice('+*')} {b.choice(forms)}")


@operation(4)
def reshape(b):
    x = b.pick()
    require(x.size)
    shape, rest = [], x.size
    for _ in range(b.integer(0, 3)):
        shape.append(b.choice([n for n in (*range(1, 18), *x.shape) if rest % n == 0]))
        rest //= shape[-1]
    return b.emit(f"{x}.reshape({b.shuffled([*shape, rest])})")


@operation(4)
def transpose(b):
    x = b.pick(ndim=2)
    return b.emit(f"{x}.transpose({b.shuffled(range(x.ndim))})")


@operation(2)
def broadcast(b):
    x = b.pick()
    axis = b.integer(0, x.ndim)
    shape = (*x.shape[:axis], b.length(), *x.shape[axis:])
    return b.emit(f"jnp.broadcast_to(jnp.expand_dims({x}, {axis}), {shape})")


def _slice(b, length):
    if not length or b.chance(0.3):
        return ":"
    start = b.choice([0, min(1, length - 1), b.integer(0, length - 1)])
    stop = b.choice([length, b.integer(start + 1, length)])
    step = b.choice([1, 1, 1, 2, 3, 4, 5])
    return b.choice([f"{start}:{stop}:{step}"] * 4 + [f"{stop - 1}::-{step}", "::-1", str(start)])


def _slices(b, x):
    return ", ".join(_slice(b, length) for length in x.shape)


@operation(5)
def slice_(b):
    x = b.pick(ndim=1)
    return b.emit(f"{x}[{_slices(b, x)}]")


@operation(3)
def rearrange(b, x=None):
    x = x or b.pick(ndim=1)
    require(x.ndim and x.size)
    axis, count = b.integer(0, x.ndim - 1), b.integer(1, 4)
    forms = [f"jnp.roll({x}, {b.integer(-3, 3)}, {axis})"] * 2 + [f"jnp.flip({x}, {axis})"]
    forms += [f"jnp.repeat({x}, {count}, {axis})", f"jnp.tile({x}, {count})"]
    forms += [f"jnp.tril({x})", f"jnp.diagonal({x}, {count - 2})"] * (x.ndim > 1)
    return b.emit(b.choice(forms))


@operation(2)
def stencil(b, x=None):
    x = x or b.pick(NUMBERS, ndim=1)
    require(x.dtype in NUMBERS and x.ndim and min(x.shape) > 2)
    inner = ["1:-1"] * x.ndim
    beside = lambda axis, part: f"{x}[{', '.join([*inner[:axis], part, *inner[axis + 1 :]])}]"
    total = " + ".join(f"{beside(axis, ':-2')} - {beside(axis, '2:')}" for axis in range(x.ndim))
    forms = [f"{x}.at[{', '.join(inner)}].{how}({total})" for how in ("set", "add")]
    rolled = " + ".join(f"jnp.roll({x}, {b.choice([1, -1])}, {axis})" for axis in range(x.ndim))
    return b.emit(b.choice([*forms, f"jnp.pad({total}, 1)", f"{rolled} - {x}"]))


@operation(3)
def pad(b):
    x = b.pick(NUMBERS, ndim=1)
    if x.size and b.chance(0.3):
        widths = [(b.integer(0, 2), b.integer(0, 2)) for _ in x.shape]
        return b.emit(f"jnp.pad({x}, {widths}, '{b.choice(['edge', 'wrap', 'reflect'])}')")
    side = lambda length: b.choice([0, 0, 1, 2, 5, -1 if length > 2 else 0])
    widths = [(side(n), side(n), b.choice([0, 0, 0, 1, 2])) for n in x.shape]
    filler = b.like((), x.dtype) if b.chance(0.3) else f"jnp.zeros((), '{x.dtype}')"
    return b.emit(f"lax.pad({x}, {filler}, {widths})")


@operation(3)
def join(b):
    x = b.pick()
    if not x.ndim or b.chance(0.4):
        parts = [x, *(b.like(x.shape, x.dtype) for _ in range(b.choice([1, 1, 2, 3, 5])))]
        return b.emit(f"jnp.stack([{listed(b.shuffled(parts))}], {b.integer(0, x.ndim)})")
    axis, parts = b.integer(0, x.ndim - 1), [x]
    for _ in range(b.integer(1, 2)):
        length = b.choice([x.shape[axis], b.length(64)])
        parts.append(b.like((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype))
    return b.emit(f"jnp.concatenate([{listed(b.shuffled(parts))}], {axis})")


def _index(b, shape, length):
    """Integers that may repeat and may be far out of range."""
    if len(shape) == 1 and b.chance(0.3):
        return b.emit(f"jnp.arange({shape[0]}) * {b.integer(-1, 2)} + {b.integer(-1, 2)}")
    counters = [x for x in b.scope if x.shape == shape and x.dtype in INTEGERS]
    if counters and b.chance(0.7):
        return b.recent(counters)
    index = b.like(shape, b.choice(("int32",) * 8 + INTEGERS))
    return b.emit(f"{index} % {min(length, 127)}") if b.chance(0.5) else index


def _advanced_index(b, x):
    require(x.size)
    shape = b.choice([(), (b.length(),), (b.length(),), x.shape[:1], b.shape(2)])
    axes = b.some(range(x.ndim)) or (0,)
    index = [_index(b, shape, n) if a in axes else ":" for a, n in enumerate(x.shape)]
    if shape == x.shape[:1] and len(axes) > 1 and b.chance(0.6):
        index[0] = f"jnp.arange({x.shape[0]})"
    return ", ".join(map(str, index))


@operation(4)
def gather(b):
    x = b.pick(ndim=1)
    form = b.choice(["{}[{}]"] * 2 + ["{}.at[{}].get(mode='fill', fill_value=1)"])
    return b.emit(form.format(x, _advanced_index(b, x)))


@operation(6)
def update(b, x=None):
    x = x or b.pick(ndim=1)
    require(x.ndim)
    index = _advanced_index(b, x) if b.chance(0.6) else _slices(b, x)
    old = b.emit(f"{x}[{index}]")
    overlapping = [old, *([f"jnp.flip({old})"] if old.ndim else [])]
    values = b.choice([b.partner(old)] * 3 + overlapping)
    methods = ["set"] + ["set", "add", "add"] * (x.dtype in NUMBERS)
    methods += ["min", "max"] * (x.dtype in REAL) + ["multiply"] * (x.dtype in INTEGERS)
    base = f"jnp.zeros_like({x})" if b.chance(0.15) else x
    return b.emit(f"{base}.at[{index}].{b.choice(methods)}({values})")


@operation(3)
def dynamic(b, x=None):
    """A window at a traced place: read, replaced, or copied over another that it may overlap."""
    reads = x is None and b.chance(0.4)
    x = x or b.pick(ndim=1)
    require(x.ndim and x.size)
    sizes = tuple(b.choice([n, 1, b.integer(1, n)]) for n in x.shape)
    starts = lambda: listed(b.cast(_index(b, (), n), "int32") for n in x.shape)
    if not reads and b.chance(0.5):
        window = b.like(sizes, x.dtype)
    else:
        window = b.emit(f"lax.dynamic_slice({x}, ({starts()}), {sizes})")
    return window if reads else b.emit(f"lax.dynamic_update_slice({x}, {window}, ({starts()}))")


@operation(12)
def reduce(b):
    x = b.pick(ndim=1)
    axes = b.choice([(x.ndim - 1,), (0,), b.some(range(x.ndim)) or None])
    names = ["sum"] * 4 + ["any", "all"] * (x.dtype not in FLOATS)
    names += ["max", "max", "min"] * (x.size > 0 and x.dtype not in COMPLEX)
    names += ["mean", "var"] * (x.size > 0 and x.dtype in FLOATS)
    names += ["prod"] * (x.size < 30 or x.dtype in INTEGERS)
    keeps = b.chance(0.5)
    result = b.emit(f"jnp.{b.choice(names)}({x}, {axes}, keepdims={keeps})")
    if keeps and x.dtype != "bool" and b.chance(0.7):
        return b.emit(f"{x} {b.choice('-*')} {result}")
    return result


@operation(4)
def along_axis(b, x=None):
    x = x or b.pick(REAL, ndim=1)
    require(x.ndim and x.size and x.dtype in REAL)
    axis = b.integer(0, x.ndim - 1)
    forms = ["jnp.cumsum({}, {})", "lax.cumsum({}, {}, reverse=True)", "lax.cummax({}, {})"]
    forms += ["jnp.argmax({}, {})", "jnp.argmin({}, {})", "jnp.sort({}, {})"]
    forms += ["jnp.argsort({}, {})", "jnp.diff({}, axis={})"]
    forms += ["nn.softmax({}, {})", "nn.log_softmax({}, {})"] * 2 * (x.dtype in FLOATS)
    return b.emit(b.choice(forms).format(x, axis))


@operation(7)
def product(b):
    x = b.pick(NUMBERS, ndim=1)
    width = b.length(min(b.room // max(x.shape[-1], 1), 100 * b.room // max(x.size, 1)))
    if x.ndim > 1 and b.chance(0.3):
        y = b.like((*x.shape[: b.choice([0, -2])], width, x.shape[-2]), x.dtype)
        return b.emit(f"{y} @ {x}")
    if b.chance(0.15):
        axes = b.some(range(x.ndim))
        return b.emit(f"jnp.tensordot({x}, {b.like(x.shape, x.dtype)}, ({axes}, {axes}))")
    shape = b.choice([(x.shape[-1], width)] * 2 + [(*x.shape[:-2], x.shape[-1], width)])
    result = b.emit(f"{x} @ {b.like(b.choice([shape] * 5 + [x.shape[-1:]]), x.dtype)}")
    return b.emit(f"abs({result} + {b.partner(result)})") if b.chance(0.3) else result


def recur(b, x):
    """A step of a recurrent layer."""
    require(x.dtype in FLOATS and x.ndim and x.shape[-1] ** 2 <= b.room)
    return b.emit(f"jnp.tanh({x} @ {b.like(x.shape[-1:] * 2, x.dtype)} / 16)")


@operation(2)
def contract(b):
    x = b.pick(FLOATS, ndim=2)
    require(x.ndim <= 5)
    own = "abcde"[: x.ndim]
    lengths = dict(zip(own, x.shape), z=b.length(100 * b.room // max(x.size, 1)))
    shared = b.some(own) or own[-1:]
    kept = [axis for axis in own if axis not in shared or b.chance(0.25)]
    other, result = ("".join(b.shuffled([*axes, "z"])) for axes in (shared, kept))
    y = b.like([lengths[axis] for axis in other], x.dtype)
    return b.emit(f"jnp.einsum('{own},{other}->{result}', {x}, {y})")


@operation(2)
def convolve(b):
    x = b.pick(FLOATS, ndim=3)
    require(x.ndim <= 4 and x.size)
    space = "HW"[: x.ndim - 2]
    layout = b.choice([f"N{space}C", f"NC{space}"])
    channels = x.shape[layout.index("C")]
    groups = b.choice([n for n in (1, 1, 1, 2, channels) if channels % n == 0])
    lengths = {"I": channels // groups, "O": groups * max(b.length(65 // groups), 1)}
    lengths |= {axis: b.choice([1, 2, 3, 3, 5]) for axis in space}
    order = b.choice([f"{space}IO", f"OI{space}"])
    require(x.size * math.prod(lengths.values()) <= 200 * b.room * channels)
    weights = b.like([lengths[axis] for axis in order], x.dtype)
    strides, spread, dilation = ([b.choice([1, 1, 1, 2]) for _ in space] for _ in range(3))
    padding = [(b.integer(0, 2), b.integer(0, 2)) for _ in space]
    return b.emit(
        f"lax.conv_general_dilated({x}, {weights}, {strides}, {padding}, {spread}, {dilation}, "
        f"{(layout, order, layout)}, {groups})"
    )


@operation(1.5)
def pool(b):
    x = b.pick(FLOATS, ndim=1)
    require(x.size)
    window = tuple(b.choice([1, 1, min(n, 2), min(n, 3)]) for n in x.shape)
    strides = tuple(b.choice([1, n]) for n in window)
    how, padding = b.choice(["0.0, lax.add", "-inf, lax.max"]), b.choice(["SAME", "VALID"])
    return b.emit(f"lax.reduce_window({x}, {how}, {window}, {strides}, '{padding}')")


@operation(1)
def attend(b):
    query = b.pick(FLOATS, ndim=3)
    require(query.ndim <= 4 and query.size)
    *batch, queries, heads, width = query.shape
    keys = b.choice([queries, max(b.length(300), 1)])
    require(query.size // width * keys <= 2 * b.room)
    shape = (*batch, keys, b.choice([heads, heads, 1]), width)
    options = [f"is_causal={b.chance(0.5)}"]
    if b.chance(0.3):
        options.append(f"bias={b.like((heads, queries, keys), query.dtype)}")
    if b.chance(0.2):
        options.append(f"mask={b.like((queries, keys), 'bool')}")
    if b.chance(0.1):
        options.append(f"local_window_size=({b.integer(0, 9)}, {b.integer(0, 9)})")
    key, value = b.like(shape, query.dtype), b.like(shape, query.dtype)
    if options != ["is_causal=False"]:  # a block that is all hidden is skipped, NaN and all
        query, key, value = (
            b.emit(f"jnp.nan_to_num({x}, 0, 0, 2, -2)") for x in (query, key, value)
        )
    return b.emit(f"nn.dot_product_attention({query}, {key}, {value}, {', '.join(options)})")


KEEP_SHAPE = [unary, binary, binary, select, update, update, dynamic, rearrange, along_axis]
KEEP_SHAPE += [stencil, recur]
