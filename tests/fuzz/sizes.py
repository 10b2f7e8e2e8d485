"""Random programs that suit any sizes, each run at a series of them from size-generic code.

Every result must have the bits of specialized code, and agree with eager code.
"""

import contextlib
import random
import warnings
from unittest import mock

import numpy as np

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn
from functrace.core.tracing import interpret, trace_closed
from functrace.kernels.runtime.families import Family
from functrace.kernels.variants import Variants
from tests.fuzz import namespace
from tests.fuzz.checks import check_compiled, fenced
from tests.fuzz.comparison import difference
from tests.support.gpu_interpreter import simulating

NAMES = {"ft": ft, "jnp": jnp, "lax": lax, "nn": nn}
# An operation that accepts these lengths of n, m and k accepts nearly any.
_PRIMES = {"n": 7, "m": 11, "k": 13}
_SHAPES = ["n", "n m", "n m", "m n", "m k", "n k", "n 3", "n 16", "16 m", "2 n m", "n m 5", "n n"]
_SPECIAL = [0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 128, 256, 257]
_MAX_ELEMENTS = 1 << 18
_OPERATIONS = """
{a} + {b}
{a} * {b} - {b}
{a} * {b}.T
{a}[:, None] - {b}
jnp.tanh({a}) * {b}
jnp.exp(-abs({a}))
jnp.maximum({a}, {b})
jnp.where({a} > {b}, {a}, 0.5)
({a} > 0).astype("int8") * {b}
{a}.astype("float16")
{a}.astype("bfloat16") * 2
{a} > 0
({a}.astype("float64") / (3 + len({a}))).astype("float32")
{a} @ {b}
{a} @ {b}.T
{a}.T @ {b}
{a}.sum({axis})
{a}.mean({axis}, keepdims=True)
{a}.max({axis}, initial=-9)
{a}.var({axis})
({a} * {b}).sum()
({a} > 0).any({axis})
{a} - {a}.mean({axis}, keepdims=True)
nn.softmax({a}, {axis})
nn.logsumexp({a}, {axis})
{a}.argmax({axis})
{a}.cumsum({axis})
jnp.sort({a}, {axis})
{a}.T
{a}.ravel()
{a}.T.reshape({a}.shape)
{a}[::-1]
{a}[..., ::2]
{a}[1:] - {a}[:-1]
{a}[len({a}) // 2 :]
{a}[..., :-1]
jnp.roll({a}, 2, {axis})
jnp.pad({a}, 1)
jnp.concatenate([{a}, {b}], {axis})
jnp.stack([{a}, -{a}], -1)
jnp.repeat({a}, 3, {axis})
jnp.tril({a})
jnp.diagonal({a})
{a} * jnp.arange({a}.shape[-1]) / (1 + len({a}))
{a}[jnp.arange(len({b})) * 5 % len({a})]
{a}.at[jnp.arange(len({a})) // 3].add({a})
{a}.at[-1].set(2)
ft.random.uniform(ft.random.key(0), {a}.shape) * {a}
jnp.convolve({a}, jnp.arange(3.0), "same")
nn.dot_product_attention(*[jnp.tanh({a}.ravel()[:300, None] * jnp.arange(8.0))[None, :, None]] * 3)
lax.scan(lambda c, x: (jnp.tanh(c + x),) * 2, {a}.sum(0), {a})[1]
lax.scan(lambda c, x: (c / 2 + x.sum(), c), {a}.sum(), {a})[0]
lax.scan(lambda c, x: (jnp.tanh(c - c.mean() + x),) * 2, {a}.sum(0), {a}, reverse=True)[1]
lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x @ {b} @ {b}.T / 99), {a})
lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] - s[1].mean(0)), (0, {a}))[1]
lax.cond({b}.ravel()[0] > 0, jnp.cos, lambda x: x - x.sum(0), {a})
ft.grad(lambda x: (nn.softmax(x, {axis}) * {b}).sum())({a})
ft.grad(lambda x: jnp.tanh(x @ {b}).sum())({a})
ft.grad(lambda x: (x[1:] * x[:-1]).sum())({a})
ft.pure_callback(lambda x: x.ravel()[::-1].reshape(x.shape), {a}, {a})
""".strip().splitlines()


def check_generic(listing, emitter, seed):
    """A listing, whose sizes are fixed, as generic code in which all but the smallest numbers vary.
    `emitter` is "generic", or that and a hyphen before another than the CPU's."""
    emitter = emitter.partition("-")[2] or "simd"
    all_vary = mock.patch.object(Family, "variants_for", lambda *_: Variants([]))
    if emitter != "simd":
        with all_vary:
            return check_compiled(listing, emitter, seed)

    def results():
        function, arguments = namespace.load(listing, namespace.NAMES)
        found = ft.jit(function)(*(fenced(x, seed % 4 > 0) for x in arguments))
        return [np.asarray(x).tobytes() for x in found]

    with ft.config.override("device", "cpu"), ft.config.override("check_programs", True):
        with mock.patch.object(Family, "variants_for", lambda *_: None):
            expected = results()
        with all_vary:
            return None if results() == expected else "specialized code gives other bits"


def _lengths(shape, sizes):
    return tuple(sizes.get(axis) if axis in sizes else int(axis) for axis in shape.split())


def _load(lines, count):
    """The function of these lines. It returns the last value, and one from the middle."""
    names = [f"v{k}" for k in range(count + len(lines))]
    body = "".join(f"    {name} = {line}\n" for name, line in zip(names[count:], lines))
    results = f"{names[-1]}, {names[count + len(lines) // 2]}"
    text = f"def main({', '.join(names[:count])}):\n{body}    return {results}\n"
    exec(text, scope := dict(NAMES))
    return scope["main"], text


def _largest(function, shapes, sizes):
    """The most elements in any value, or None if it refuses these sizes."""
    types = [ft.core.ShapedArray(_lengths(shape, sizes), np.float32) for shape in shapes]
    try:
        program = trace_closed(function, types)
    except (TypeError, ValueError, IndexError, ZeroDivisionError):
        return None
    return max((x.type.size for e in program.equations for x in e.results), default=0)


def _draw(chance):
    shapes, lines = chance.choices(_SHAPES, k=chance.randint(1, 3)), []
    wanted = chance.randint(1, 6)
    while len(lines) < wanted:
        last = len(shapes) + len(lines) - 1
        a, b = chance.choice([last, last, chance.randint(0, last)]), chance.randint(0, last)
        line = chance.choice(_OPERATIONS).format(a=f"v{a}", b=f"v{b}", axis=chance.choice([0, -1]))
        largest = _largest(_load([*lines, line], len(shapes))[0], shapes, _PRIMES)
        lines += [line] * (largest is not None and largest < 4000)
    return shapes, *_load(lines, len(shapes))


def _series(chance, count):
    """Some lengths stay, some are equal by chance, and most are near the one before."""
    sizes = {axis: chance.randint(5, 150) for axis in _PRIMES}
    for _ in range(count):
        yield sizes
        sizes = dict(sizes)
        for axis in chance.sample(list(sizes), chance.randint(1, 3)):
            near = max(sizes[axis] + chance.randint(-9, 20), 0)
            others = [chance.choice(_SPECIAL), chance.choice(list(sizes.values()))]
            far = int(2 ** chance.uniform(3, 13 if axis == "n" else 9))
            sizes[axis] = chance.choice([near, near, near, far, *others])


def _problem(function, jitted, arguments, exact):
    with ft.config.override("device", "cpu"), ft.disable_jit():
        originals = [jnp.array(np.asarray(x)) for x in arguments]
        expected = function(*originals)
    found = jitted(*arguments)
    if exact:
        special = jitted.lower(*arguments).compile()(*arguments)
        if any(np.asarray(x).tobytes() != np.asarray(y).tobytes() for x, y in zip(found, special)):
            return "specialized code gives other bits"

    def primitive_by_primitive():
        program = trace_closed(function, [x.type for x in arguments])
        with ft.disable_jit():
            return interpret(program, originals)

    with ft.config.override("device", "cpu"):
        return difference(found, expected, primitive_by_primitive)


def report_on_sizes(seed, device="cpu", count=10):
    """What is wrong with the program of this seed, or None."""
    chance, values = random.Random(seed), np.random.default_rng(seed)
    with (
        simulating(chance) if device == "simulated" else contextlib.nullcontext(),
        ft.config.override("device", device),
        ft.config.override("check_programs", True),
        warnings.catch_warnings(action="ignore"),
    ):
        shapes, function, text = _draw(chance)
        jitted, tried = ft.jit(function), []
        on_cpu, most = device == "cpu", _MAX_ELEMENTS >> 6 * (device == "simulated")
        for sizes in _series(chance, count):
            largest = _largest(function, shapes, sizes)
            if largest is None or largest > most:
                continue
            tried.append([_lengths(shape, sizes) for shape in shapes])
            arrays = [values.standard_normal(lengths, np.float32) for lengths in tried[-1]]
            arguments = list(map(jnp.asarray, arrays))
            if on_cpu:
                arguments = [fenced(x, chance.random() < 0.7) for x in arguments]
            try:
                problem = _problem(function, jitted, arguments, exact=on_cpu)
            except Exception as error:
                error.add_note(f"seed {seed}, after the shapes {tried}:\n{text}")
                raise
            if problem:
                return f"# seed {seed}, sizes: {problem}, at the last of\n# {tried}\n{text}"
    return None
