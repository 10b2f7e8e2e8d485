"""What libraries of models and checkpoints need beside shardings."""

import functools
import importlib
import sys

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, monitoring
from functrace._jax_compat.absent import absent_base


def test_a_backward_rule_runs_although_a_later_one_gave_it_no_cotangent():
    observed = ft.custom_vjp(lambda x, statistic: x)
    observed.defvjp(lambda x, statistic: (x, x.max()), lambda most, t: (None, most))
    first = ft.custom_vjp(lambda x, y: x)
    first.defvjp(lambda x, y: (x, None), lambda _, t: (t, None))
    loss = lambda x, statistic: first(x, 2 * observed(x, statistic)).sum()
    unused = lambda x, statistic: (x.sum(), observed(x, statistic))[0]
    assert ft.grad(loss, 1)(jnp.array([1.0, 5.0]), 0.0) == 5
    assert ft.grad(unused, 1)(jnp.array([1.0, 5.0]), 0.0) == 0


@pytest.mark.parametrize("subscripts", ["bij,bjk->bik", "bij,bjk->bki", "bij,bjk->ib"])
def test_einsum_gives_a_custom_product_its_operands_in_jaxs_order(subscripts):
    jax = pytest.importorskip("jax")
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(2, 4, 5)

    def result(library):
        lopsided = lambda x, y, *args, **kwargs: library.lax.dot_general(x + 1, y, *args, **kwargs)
        return library.numpy.einsum(subscripts, a, b, _dot_general=lopsided)

    np.testing.assert_array_equal(result(ft), result(jax))


def test_a_wrapper_with_more_arguments_than_it_shows_keeps_its_static_ones():
    @functools.partial(ft.jit, static_argnums=0, static_argnames="how")
    @functools.wraps(lambda x, how: None)
    def wrapper(key, state, *args, **kwargs):
        return getattr(lax, kwargs["how"])(state["x"])

    assert wrapper("key", {"x": 2}, how="neg") == -2


def test_listeners_hear_their_own_kind_of_record():
    heard = []
    monitoring.register_scalar_listener(
        listener := lambda *args, **more: heard.append((args, more))
    )
    monitoring.record_event("/saved")
    monitoring.record_scalar("/bytes", 3, kind="local")
    monitoring.unregister_scalar_listener(listener)
    monitoring.record_scalar("/bytes", 4)
    assert heard == [(("/bytes", 3), {"kind": "local"})]


def test_settings_are_taken_from_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--jax_log_compiles", "--rate=2"])
    try:
        ft.config.parse_flags_with_absl()
        assert ft.config.log_compiles and sys.argv == ["train.py", "--rate=2"]
    finally:
        ft.config.update("log_compiles", False)


def test_the_registry_has_registered_classes():
    tree_util = importlib.import_module("functrace._src.tree_util")
    assert ft.tree_util.Partial in tree_util._registry and str not in tree_util._registry
    assert tree_util.flatten_one_level({"b": [1], "a": 2})[0] == [2, [1]]


def test_names_that_are_only_imported_raise_when_used():
    assert not isinstance(jnp.ones(2), ft.Ref)
    with pytest.raises(NotImplementedError, match="HiType"):
        ft.experimental.hijax.HiType()
    instance = type("Mine", (absent_base("jax.Base"),), {})("name")
    with pytest.raises(NotImplementedError, match=r"jax\.Base"):
        instance.bind(1)


def test_nan_to_num_replaces_in_turn():
    found = jnp.nan_to_num(jnp.array([np.nan, np.inf, 1]), nan=-np.inf)
    assert found.tolist() == [np.finfo(np.float32).min, np.finfo(np.float32).max, 1]


def test_fori_loop_takes_float_bounds():
    jax = pytest.importorskip("jax")

    def totals(library):
        total = lambda n: library.lax.fori_loop(0 * n, n, lambda i, x: x + i + 1, 0.0)
        return float(total(2.5)), float(library.jit(total)(2.5))

    assert totals(ft) == totals(jax)
