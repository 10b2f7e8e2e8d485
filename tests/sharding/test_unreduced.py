"""Specs that declare an array a sum of each device's terms, or its gradient one."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import P, lax
from tests.distributed import cases, meshes

TERMS, REDUCED = P(unreduced={"i"}), P(reduced={"i"})
W, XS = meshes.normal(0, 4, 4), meshes.normal(1, 3, 8, 4)
SLOPE = np.einsum("kbi,kbj->ij", XS, np.cos(XS @ W))


@pytest.fixture(autouse=True)
def _mesh(devices):
    with ft.set_mesh(ft.make_mesh((4,), ("i",))):
        yield


def loss(w, x):
    return jnp.sin(x @ w).sum()


def total(x):
    return ft.shard_map(lambda x: lax.psum(x, "i"), out_specs=P())(x)


slope = ft.shard_map(ft.grad(loss), in_specs=(REDUCED, P("i")), out_specs=TERMS)


def test_accumulated_gradients_are_summed_once():
    @ft.jit
    def step(w, xs):
        start = ft.reshard(jnp.zeros_like(w), TERMS)
        return ft.reshard(lax.scan(lambda y, x: (y + slope(w, x), None), start, xs)[0], P())

    arguments = ft.device_put((W, XS), (P(), P(None, "i")))
    cases.assert_same(ft, step(*arguments), SLOPE)
    assert [x.times for x in step.lower(*arguments).partitioned.transfers] == [1]


@pytest.mark.parametrize("run", [ft.jit, lambda f: f])
def test_shard_map_tells_terms_from_copies_without_in_specs(run):
    def function(w, x):
        terms = ft.shard_map(ft.grad(loss), in_specs=(REDUCED, P(None, "i")), out_specs=TERMS)(w, x)
        copies = ft.grad(loss)(w, x)
        return total(2 * terms) / 2, total(ft.jit(jnp.negative)(terms)) / -1, total(copies) / 4

    found = run(function)(*ft.device_put((W, XS), (P(), P(None, "i"))))
    cases.assert_same(ft, found, [SLOPE] * 3)


@pytest.mark.parametrize("run", [ft.jit, lambda f: f])
@pytest.mark.parametrize(
    "declare",
    [
        lambda w: ft.reshard(w, REDUCED),
        lambda w: ft.device_put(w, REDUCED),
        lambda w: lax.with_sharding_constraint(w, REDUCED),
        lambda w: jnp.zeros(w.shape, out_sharding=REDUCED),
        lambda w: ft.jit(jnp.negative, in_shardings=REDUCED)(w),
        lambda w: ft.jit(jnp.negative, out_shardings=REDUCED)(w),
        lambda w: ft.shard_map(jnp.negative, in_specs=P(), out_specs=REDUCED)(w),
    ],
)
def test_an_array_cannot_be_reduced(run, declare):
    summed = ft.shard_map(lambda w, x: lax.psum(ft.grad(loss)(w, x), "i"), out_specs=P())
    with pytest.raises(NotImplementedError, match="cannot be `reduced`"):
        run(lambda w, x: summed(2 * declare(w), x))(*ft.device_put((W, XS[0]), (P(), P("i"))))


@pytest.mark.parametrize("size", [1, 4])
def test_in_specs_may_be_reduced(size):
    summed = lambda w, x: lax.psum(ft.grad(loss)(2 * w, x), "i")
    with ft.set_mesh(ft.make_mesh((size,), ("i",))):
        found = ft.shard_map(summed, in_specs=(REDUCED, P(None, "i")), out_specs=P())(W / 2, XS)
    cases.assert_same(ft, found, SLOPE)


@pytest.mark.parametrize("run", [ft.jit, lambda f: f])
@pytest.mark.parametrize("x", [W, W[0, 0]])
def test_a_cotangent_cannot_be_reduced(run, x):
    terms = lambda x: 2 * ft.reshard(x, TERMS)
    for f in ft.grad(lambda x: terms(x).sum()), lambda x: ft.grad(jnp.sum)(terms(x)):
        with pytest.raises(NotImplementedError, match="differentiate an `unreduced`"):
            run(f)(x)


def test_a_cotangent_cannot_be_reduced_without_a_current_mesh():
    terms = ft.reshard(W, TERMS)
    with ft.set_mesh(None), pytest.raises(NotImplementedError, match="an `unreduced` value"):
        ft.jit(lambda x: ft.grad(jnp.sum)(2 * x))(terms)


def test_a_shared_result_has_no_terms():
    with pytest.raises(ValueError, match="have no terms of it"):
        ft.shard_map(ft.grad(loss), in_specs=(P(), P("i")), out_specs=TERMS)(W, XS[0])
