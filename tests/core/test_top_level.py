"""Placement, contexts, users' own primitives, and running JAX programs unchanged."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.extend.core import Linear, Primitive
from functrace.test_util import check_grads
from tests.support.processes import ROOT, run_python


def test_device_put_copies_and_device_get_reads():
    source = np.arange(3.0)
    tree = ft.block_until_ready(ft.device_put({"x": source, "rate": 0.5}))
    source[0] = 9
    assert tree["x"].devices() == set(ft.devices()) == tree["x"].sharding.device_set
    assert tree["rate"].weak_type
    fetched = ft.device_get([tree["x"], "text"])
    np.testing.assert_array_equal(fetched[0], np.float32([0, 1, 2]), strict=True)
    assert fetched[1] == "text" and not fetched[0].flags.writeable


def test_choosing_a_device():
    (cpu,) = ft.local_devices(backend="cpu")
    assert ft.device_put([jnp.ones(2)], cpu)[0].device is cpu
    with ft.default_device(cpu):
        assert ft.default_backend() == "cpu" and jnp.ones(2).device is cpu
    assert ft.grad(lambda x: ft.device_put(x) ** 2)(3.0) == 6
    with pytest.raises(ft.errors.DeviceError, match="tpu"):
        ft.devices("tpu")
    with pytest.raises(TypeError, match="needs a device"):
        ft.device_put(1.0, 0)


def test_contexts_apply_and_end():
    with ft.enable_x64():
        assert ft.typeof(1.0).dtype == np.float64
    assert ft.typeof(1.0).dtype == np.float32
    with ft.disable_jit():
        assert ft.jit(lambda x: 1 if x > 0 else 2)(jnp.ones(())) == 1
    with ft.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        jnp.log(-jnp.ones(2))
    with ft.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank"):
        jnp.ones((2, 2)) + jnp.ones(2)
    with ft.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="strict"):
        jnp.ones(2) + jnp.arange(2)
    square = ft.default_matmul_precision("tensorfloat32")(lambda x: x @ x)
    assert "tensorfloat32" in str(ft.make_jaxpr(ft.named_call(square))(np.eye(2)))


def test_ensure_compile_time_eval():
    def f(x):
        with ft.ensure_compile_time_eval():
            table = ft.vmap(ft.grad(jnp.square))(jnp.arange(3.0))
            assert not isinstance(table, ft.core.Tracer)
            return x * table

    assert len(ft.make_jaxpr(f)(np.ones(3)).equations) == 1
    np.testing.assert_array_equal(ft.jit(f)(np.ones(3)), [0, 2, 4])


def test_a_name_that_is_absent_says_so():
    with pytest.raises(
        AttributeError, match=r"'make_user_context'.*does not provide.\n  at .*top_level"
    ):
        _ = ft.make_user_context


def rolling_primitive():
    roll = Primitive("roll")
    roll.def_impl(lambda x, *, shift: np.roll(np.asarray(x), shift, -1))
    roll.def_abstract_eval(lambda x, *, shift: ft.core.ShapedArray(x.shape, x.dtype))
    roll.def_jvp(lambda xs, ts, **params: (roll.bind(*xs, **params), roll.bind(*ts, **params)))
    roll.def_vmap(lambda xs, axes, **params: (roll.bind(*xs, **params), axes[0]))

    @roll.def_transpose
    def _(cotangent, x, *, shift):
        assert isinstance(x, Linear)
        return [roll.bind(cotangent, shift=-shift)]

    return roll


@pytest.mark.parametrize("lowered", [False, True])
def test_a_users_primitive_under_every_transform(lowered):
    roll, x = rolling_primitive(), np.linspace(0, 1, 8, dtype=np.float32).reshape(2, 4)
    if lowered:
        roll.def_lowering(lambda x, *, shift: jnp.roll(x, shift, -1))
    loss = lambda roll: lambda x: (roll(jnp.sin(x), shift=1) * x).sum()
    check_grads(loss(roll.bind), (x[0],), order=2)
    found, expected = (ft.jit(ft.vmap(ft.grad(loss(f))))(x) for f in (roll.bind, jnp.roll))
    np.testing.assert_allclose(found, expected, 1e-5)


def test_a_users_primitive_names_the_rule_that_it_lacks():
    halves = Primitive("halves")
    halves.multiple_results = True
    halves.def_impl(lambda x: [x[:1], x[1:]])
    assert halves.bind(np.arange(2.0))[1] == 1
    with pytest.raises(NotImplementedError, match="def_abstract_eval"):
        ft.jit(halves.bind)(np.ones(2))
    halves.def_abstract_eval(lambda x: [ft.core.ShapedArray((1,), np.float32)] * 2)
    assert ft.jit(halves.bind)(np.arange(2.0))[1] == 1
    with pytest.raises(NotImplementedError, match="halves has no derivative"):
        ft.jacfwd(halves.bind)(np.ones(2))
    with pytest.raises(TypeError, match="abstract_eval"):
        halves.bind(np.ones(3))


def test_a_users_primitive_tells_equal_parameters_apart():
    scaled = Primitive("scaled")
    impl = scaled.def_impl(lambda x, *, by: x * by)
    scaled.def_abstract_eval(lambda x, *, by: ft.eval_shape(lambda x: impl(x, by=by), x))
    factors = 2, 2.0, 0.0, -0.0
    found = ft.jit(lambda x: [scaled.bind(x, by=by) for by in factors])(np.int32(1))
    assert [repr(x.item()) for x in found] == list(map(repr, factors))


def test_a_users_primitive_takes_a_key():
    draw, key = Primitive("draw"), ft.random.key(0)
    draw.def_impl(ft.random.normal)
    draw.def_abstract_eval(lambda key: ft.core.ShapedArray((), np.float32))
    assert draw.bind(key) == ft.jit(draw.bind)(key) == ft.random.normal(key)


def test_a_users_vmap_rule_must_keep_every_slice():
    roll = rolling_primitive()
    roll.def_vmap(lambda operands, axes, shift: (operands[0][:1], 0))
    with pytest.raises(TypeError, match="vmap rule"):
        ft.vmap(lambda x: roll.bind(x, shift=1))(np.ones((3, 2)))


def test_a_setting_cannot_be_assigned_to():
    with pytest.raises(AttributeError, match=r"config\.update"):
        ft.config.enable_x64 = True
    assert not ft.config.enable_x64


def test_a_list_of_platforms_is_an_order_of_preference():
    chosen = {"cuda,cpu": None, "tpu, gpu, cpu": None, "cpu,cuda": "cpu", "cuda,tpu": "cuda"}
    for platforms, device in (chosen | {"tpu,cpu": "cpu", "gpu": "cuda", "": None}).items():
        with ft.config.override("jax_platforms", platforms):
            assert ft.config.device == device
    for platforms in "tpu", "tpu,rocm", "cpu,cdua":
        with pytest.raises(ValueError, match="expected one of"):
            ft.config.update("jax_platforms", platforms)


def test_the_digits_example_reaches_its_accuracy(tmp_path):
    pytest.importorskip("sklearn")
    result = run_python(ROOT / "examples" / "digits_mlp.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    label, accuracy = result.stdout.splitlines()[-1].split(": ")
    assert label == "test accuracy" and float(accuracy) >= 0.97
