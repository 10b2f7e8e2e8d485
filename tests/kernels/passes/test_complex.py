"""The rewrite that removes complex numbers, interpreted against NumPy."""

import numpy as np
import pytest

from functrace.core import dtypes
from functrace.core.conversion import from_numpy
from functrace.core.primitive import Primitive
from functrace.core.tracing import interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.passes.complex import without_complex
from functrace.primitives import control, elementary, indexed, movement, reductions, windows
from functrace.primitives import pointwise as ops
from functrace.primitives.matmul import matmul


def all_real(program):
    atoms = [*program.inputs, *program.outputs]
    atoms += [x for e in program.equations for x in (*e.operands, *e.results)]
    bodies = [body for e in program.equations for body in e.bodies()]
    return all(x.type.dtype.kind != "c" for x in atoms) and all(map(all_real, bodies))


def rewritten(function, *values, library=False):
    """The result of `function` through the rewrite."""
    types = [ArrayType(x.shape, x.dtype) for x in values]
    original = trace_closed(lambda *xs: [function(*xs)], types)
    program = without_complex(original)
    program.check()
    assert all_real(program)
    assert ("_on_parts" in str(program)) == library
    packed = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in values]
    result = np.array(interpret(program, [from_numpy(x, x.dtype) for x in packed])[0], order="C")
    dtype = original.output_types[0].dtype
    return result.view(dtype)[..., 0] if dtype.kind == "c" else result


def grid(dtype, sizes):
    line = np.array([s * x for x in sizes for s in (1, -1)])
    z = np.empty((len(line), len(line)), dtype)
    z.real, z.imag = line[:, None], line
    return z.ravel()


def draw(*shape):
    rng = np.random.default_rng(sum(shape))
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.complex64)


def assert_accurate(found, expected, dtype, roundings=8):
    info = np.finfo(dtype)
    finite = np.abs(expected) < info.max
    error = np.abs(found[finite] - expected[finite])
    assert (error <= roundings * info.eps * np.abs(expected[finite]) + info.tiny).all()


MODERATE = [0.0, 1e-12, 1e-3, 0.3, 0.99, 1.0, 1.01, 1.5707, 2.5, 25.0]
SCALE_FREE = {"sqrt": np.sqrt, "log": np.log, "log2": np.log2, "log10": np.log10, "tan": np.tan}
SCALE_FREE |= {"tanh": np.tanh, "rsqrt": lambda z: 1 / np.sqrt(z)}
SCALE_FREE |= {
    f"a{n}": getattr(np, f"arc{n}") for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
}
GROWING = {
    name: getattr(np, name) for name in ("exp", "exp2", "expm1", "sin", "cos", "sinh", "cosh")
}


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", [*SCALE_FREE, *GROWING])
def test_elementary_functions_on_cuts_and_at_extremes(name, dtype):
    extreme = [1e-30, 1e30] if dtype is np.complex64 else [1e-300, 1e300]
    z = grid(dtype, MODERATE + (extreme if name in SCALE_FREE else []))
    with np.errstate(all="ignore"):
        expected = (SCALE_FREE | GROWING)[name](z.astype(np.complex128))
    roundings = 20 if name == "exp2" else 8  # the product with log(2) is rounded first
    assert_accurate(rewritten(getattr(elementary, name), z), expected, dtype, roundings)


def test_log1p_keeps_small_values():
    z = np.array([1e-20 + 1e-20j, -1e-9j, 3 + 4j, -2 + 0j], np.complex64)
    expected = np.array([1e-20 + 1e-20j, 5e-19 - 1e-9j, np.log(4 + 4j), np.pi * 1j])
    assert_accurate(rewritten(elementary.log1p, z), expected, np.complex64)


def test_division_and_magnitude_do_not_overflow():
    z = grid(np.complex64, [0.0, 1e-30, 0.7, 3.0, 1e30])
    wide = z.astype(np.complex128)
    assert_accurate(rewritten(ops.abs_, z), np.abs(wide), np.complex64)
    with np.errstate(all="ignore"):
        assert_accurate(rewritten(ops.div, z[:, None], z), wide[:, None] / wide, np.complex64)
    assert np.isinf(rewritten(ops.div, z[-1:], z[:1])).all()


def test_powers():
    z, w = grid(np.complex64, [0.0, 0.5, 2.0])[:, None], grid(np.complex64, [0.0, 1.5])
    with np.errstate(all="ignore"):
        expected = z.astype(np.complex128) ** w
    assert_accurate(rewritten(elementary.pow_, z, w), expected, np.complex64, 16)


def indices(*values):
    return from_numpy(np.array(values), dtypes.int32)


def scatter(combine, unique, *places):
    return lambda z: indexed.scatter(z, z * 1j, indices(*places), combine=combine, unique=unique)


def in_scan(z):
    row = z.type.with_shape(z.shape[1:])
    body = trace_closed(lambda carry, x: [carry * x + 1j, carry], [row, row])
    params = {"fixed": 0, "carries": 1, "length": len(z), "reverse": True}
    return control.scan(movement.zeros(row), z, body=body, **params)[1]


def in_while(z):
    test = trace_closed(lambda z: [reductions.sum_over(abs(z), [0, 1]) < 100], [z.type])
    body = trace_closed(lambda z: [z * (1 + 1j)], [z.type])
    return control.while_(z, test=test, body=body, fixed=0)[0]


def in_cond(z):
    x = ops.real(z)
    branches = tuple(trace_closed(lambda x, w=w: [abs(x + w)], [x.type]) for w in (1j, 2j))
    return control.cond(from_numpy(np.array(1), dtypes.int32), x, branches=branches)[0]


STRUCTURAL = {
    "constant": lambda z: z * draw(3) - 2j,
    "moves": lambda z: movement.pad_axis(movement.concatenated([z, -z], 1), 0, 1, 2, 1),
    "select": lambda z: ops.select((z == ops.conj(z)) | (ops.real(z) > 0), z, ops.like(z, 3j)),
    "convert": lambda z: ops.converted(z, dtypes.complex128) + ops.converted(z, dtypes.int32),
    "truth": lambda z: ops.converted(z * (ops.real(z) > 0), dtypes.bool_),
    "iota": lambda z: z * movement.iota(size=3, dtype=z.dtype),
    "sum": lambda z: reductions.sum_over(z, [0]),
    "product": lambda z: reductions.reduced(z, "mul", [0]),
    "running sum": lambda z: reductions.cumulative(z, op="add", axis=0, reverse=False),
    "running product": lambda z: reductions.cumulative(z, op="mul", axis=0, reverse=True),
    "gather": lambda z: indexed.gather(z, indices(4, 9, 0)),
    "scatter add": scatter("add", False, 0, 0, 1, 7, 2),
    "scatter product": scatter("mul", True, 3, 0, 1, 7, 2),
    "matmul": lambda z: matmul(z, movement.swap_last(z), precision="float32"),
    "unfold": lambda z: windows.unfold(z, axis=0, size=2, stride=2, dilation=1),
    "scan": in_scan,
    "while": in_while,
    "cond": in_cond,
}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_primitives(name):
    z, function = draw(5, 3), STRUCTURAL[name]
    expected = np.asarray(function(from_numpy(z, z.dtype)))
    np.testing.assert_allclose(rewritten(function, z), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_library_primitives_see_complex_buffers(shape):
    turn = Primitive("turn", lambda z, x: z, lambda xp, z, x: z * 1j * x)
    z = np.asarray(draw(*shape))
    found = rewritten(turn, z, np.asarray(z.real), library=True)
    np.testing.assert_allclose(found, z * 1j * z.real, rtol=1e-6)


def test_a_real_program_is_left_alone():
    program = trace_closed(lambda x: [x * 2], [ArrayType((3,), dtypes.float32)])
    assert without_complex(program) is program
