"""Stages that lie on different devices, joined by device_put."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import NamedSharding, P
from functrace.experimental.custom_partitioning import custom_partitioning
from tests.distributed import cases, meshes

WEIGHTS, X = [meshes.normal(k, 4, 4) / 2 for k in range(2)], meshes.normal(2, 6, 4)


def loss(weights, x, places):
    first = jnp.tanh(ft.device_put(x, places[0]) @ weights[0])
    second = jnp.tanh(ft.device_put(first, places[1]) @ weights[1])
    return (ft.device_put(second, places[0]) * first).sum()


def squared_slope(weights, x, places):
    return (ft.grad(loss)(weights, x, places)[1] ** 2).sum()


def mapped_loss(weights, x, places):
    return ft.vmap(lambda row: loss(weights, row, places))(x).sum()


@pytest.mark.parametrize("function", [loss, squared_slope, mapped_loss])
@pytest.mark.parametrize("on_meshes", [False, True])
def test_cotangents_travel_back_through_the_stages(devices, function, on_meshes):
    halves = [NamedSharding(ft.sharding.Mesh(x, "i"), P("i")) for x in (devices[:2], devices[2:])]
    places = halves if on_meshes else devices[1:3]
    weights, x = ft.device_put(WEIGHTS, places), ft.device_put(X, devices[3])
    found = ft.grad(function, (0, 1))(weights, x, places)
    cases.assert_same(ft, found, ft.grad(function, (0, 1))(WEIGHTS, X, [None] * 2))
    assert [y.devices() for y in ft.tree.leaves(found)] == [y.devices() for y in (*weights, x)]


def test_a_pullback_with_transfers_can_be_compiled(devices):
    _, pull_back = ft.vjp(lambda x: jnp.sin(ft.device_put(x, devices[0])), jnp.asarray(X))
    np.testing.assert_allclose(ft.jit(pull_back)(np.ones_like(X))[0], np.cos(X), 1e-5)


def test_a_custom_partitioning_is_partitioned_as_any_function(devices):
    scaled = custom_partitioning(lambda x, k: jnp.cumsum(x, 0) * k, static_argnums=(1,))
    scaled.def_partition(partition=pytest.fail, sharding_rule="i j -> i j")
    x = ft.device_put(X, columns := NamedSharding(meshes.line(), P(None, "i")))
    found = ft.jit(lambda x: scaled(x, 3))(x)
    np.testing.assert_allclose(found, 3 * X.cumsum(0), 1e-5, 1e-6)
    assert found.sharding == columns
