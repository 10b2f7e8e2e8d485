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


@pytest.mark.parametrize("is_manual", [False, True])
def test_accumulated_gradients_are_summed_once(is_manual):
    slope = ft.grad(loss)
    if is_manual:
        slope = ft.shard_map(slope, in_specs=(REDUCED, P("i")), out_specs=TERMS)

    @ft.jit
    def step(w, xs):
        w, start = ft.reshard((w, jnp.zeros_like(w)), (REDUCED, TERMS))
        return ft.reshard(lax.scan(lambda y, x: (y + slope(w, x), None), start, xs)[0], P())

    arguments = ft.device_put((W, XS), (P(), P(None, "i")))
    cases.assert_same(ft, step(*arguments), SLOPE)
    assert [x.times for x in step.lower(*arguments).partitioned.transfers] == [1]


@pytest.mark.parametrize("run", [ft.jit, lambda f: f])
def test_shard_map_tells_terms_from_copies_without_in_specs(run):
    def function(w, x):
        terms = ft.grad(loss)(ft.reshard(w, REDUCED), x)
        copies = ft.grad(lambda w: loss(ft.reshard(w, REDUCED), x))(w)
        return total(2 * terms) / 2, total(ft.jit(jnp.negative)(terms)) / -1, total(copies) / 4

    found = run(function)(*ft.device_put((W, XS), (P(), P(None, "i"))))
    cases.assert_same(ft, found, [SLOPE] * 3)


def test_a_shared_result_has_no_terms():
    with pytest.raises(ValueError, match="have no terms of it"):
        ft.shard_map(ft.grad(loss), in_specs=(P(), P("i")), out_specs=TERMS)(W, XS[0])
