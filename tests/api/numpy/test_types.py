"""The element types and weak flags of functrace.numpy's results, against JAX's."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp

jax = pytest.importorskip("jax")

UNARY = """abs negative square sign sqrt exp floor rint round reciprocal sinc fabs deg2rad angle
    real imag conj isnan nan_to_num sum prod mean var std max argmax cumsum cumprod any
    count_nonzero ravel flip zeros_like ones_like array asarray copy atleast_2d"""
BINARY = """add multiply divide floor_divide mod power float_power fmod maximum fmax arctan2 hypot
    logaddexp copysign heaviside less isclose dot linspace"""
# JAX drops the weak flag in these few elementwise functions; here they follow the general rule.
IRREGULAR_WEAKNESS = ("np.rint", "np.angle", "np.nan_to_num", "np.hypot", "np.heaviside")
CALLS = [
    "np.array([1, 2.0])",
    "np.array([True, 2])",
    "np.array([])",
    "np.array([[h[0], 2.0]])",
    "np.array([numpy.float64(1), 2])",
    "np.array(numpy.arange(3))",
    "np.array(range(3))",
    "np.array(1, float)",
    "np.float32(1)",
    "np.bfloat16([1, 2])",
    "np.int_(1)",
    "np.full(3, 1.0)",
    "np.full(3, 1, 'float16')",
    "np.full_like(i, 1.5)",
    "np.zeros(3, bool)",
    "np.arange(3)",
    "np.arange(3.0)",
    "np.arange(1, 3, 0.5)",
    "np.linspace(0, 1, 3, dtype=int)",
    "np.logspace(0, 1, 3)",
    "np.geomspace(1, 8, 4)",
    "np.eye(2)",
    "np.tri(2)",
    "np.indices((2, 3))",
    "np.mgrid[:2, 0:1:3j]",
    "np.r_[1, 2.0, 0:3]",
    "np.stack([1.0, 2.0])",
    "np.concatenate([i, h])",
    "np.where(i > 0, 1, 2.0)",
    "np.where(i > 0, h, 2.0)",
    "np.clip(i, 0.5, 1)",
    "np.sum(i, dtype='int8')",
    "np.sum(i, promote_integers=False)",
    "np.cumulative_sum(i)",
    "np.cumulative_prod(i)",
    "np.trace(np.diag(i))",
    "np.matmul(h, h, preferred_element_type='float32')",
    "np.full(3, 1.0).at[0].set(np.float32(2))",
    "h.at[0].set(2.0)",
    "i.at[0].divide(2)",
    "np.full(3, 1.0)[i]",
    "np.full(3, 1.0).astype('float32')",
    "np.add.reduce(i)",
    "round(h[0])",
]


def operands(np_):
    kinds = {"b": "bool", "i": "int8", "u": "uint16", "h": "bfloat16", "f": "float32"}
    return {name: np_.ones(3, kind) for name, kind in kinds.items()} | {"n": 2, "x": 2.0}


def outline(library, call):
    def run():
        return eval(call, {"np": library.numpy, "numpy": np, **operands(library.numpy)})

    result = library.eval_shape(run)
    irregular = result.dtype == bool or call.startswith(IRREGULAR_WEAKNESS)
    return result.shape, result.dtype, None if irregular else result.weak_type


def differences(calls):
    found = {}
    for call in calls:
        try:
            expected = outline(jax, call)
        except (TypeError, ValueError):
            continue
        if outline(ft, call) != expected:
            found[call] = (outline(ft, call), expected)
    return found


def test_unary_functions():
    assert not differences(f"np.{name}({x})" for name in UNARY.split() for x in "biuhnx")


def test_binary_functions():
    pairs = ["b, b", "i, u", "i, x", "h, n", "h, f", "n, x"]
    assert not differences(f"np.{name}({pair})" for name in BINARY.split() for pair in pairs)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # JAX's, for int_
@pytest.mark.parametrize("call", CALLS)
def test_other_calls(call):
    assert outline(ft, call) == outline(jax, call)


def test_classes_of_types():
    concrete = ["bool_", "int8", "uint32", "bfloat16", "float32", "complex64", "float8_e5m2"]
    abstract = ["generic", "number", "integer", "unsignedinteger", "inexact", "floating"]
    for child in concrete + abstract:
        for parent in concrete + abstract:
            ours, theirs = (
                np_.issubdtype(getattr(np_, child), getattr(np_, parent))
                for np_ in (jnp, jax.numpy)
            )
            assert ours == theirs, (child, parent)
    assert jnp.issubdtype(ft.random.key(0).dtype, ft.dtypes.prng_key)
    assert not jnp.issubdtype(ft.random.key(0).dtype, jnp.number)
    assert not jnp.issubdtype(ft.dtypes.float0, jnp.inexact)
    assert jnp.isdtype(jnp.bfloat16, ("bool", "real floating"))


def test_scalar_types_stand_for_dtypes():
    assert jnp.float32 == np.float32 == jnp.ones(1).dtype == jnp.float32 != jnp.int32
    assert {np.float32: 1}[jnp.float32] == 1
    assert np.zeros(1, jnp.bfloat16).dtype == jnp.bfloat16
    assert jnp.finfo(jnp.bfloat16).eps == 2**-7
    assert jnp.iinfo(jnp.ones(1, jnp.int8)).max == 127


def test_explicit_widths_are_honoured_and_defaults_follow_the_setting():
    assert jnp.float64(0.1).item() == jnp.array([0.1], "float64").item() == 0.1
    assert jnp.result_type(jnp.float64, 1) == np.float64
    assert jnp.result_type(np.zeros(1)) == jnp.zeros(1, jnp.float_).dtype == np.float32
    with ft.config.override("enable_x64", True):
        assert jnp.result_type(float) == jnp.zeros(1, jnp.float_).dtype == np.float64
