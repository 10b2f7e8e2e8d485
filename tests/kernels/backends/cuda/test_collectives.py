"""The place of NCCL's calls in a graph, and several GPUs in one process."""

from unittest import mock

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.axes import NCCL_LINK, Pattern, Route, bindings
from functrace.kernels.backends.cuda import driver, probe
from functrace.kernels.backends.cuda.runtime import runner
from functrace.kernels.backends.cuda.runtime.agreement import agreements_at
from functrace.kernels.backends.cuda.runtime.launch_order import order
from functrace.kernels.ir.collectives import is_collective
from functrace.kernels.ir.plan import Matmul, bodies_of
from functrace.primitives.messages import exchange
from tests.distributed import meshes
from tests.support.backends import needs_gpu


def test_collectives_follow_each_other_and_overlap_later_work():
    pytest.importorskip("cuda.bindings.nvrtc")
    options = {"route": Route(2, NCCL_LINK), "pattern": Pattern("sum"), "place": 0}

    def function(x):
        first = exchange(x @ x, **options)  # the next product could take the place of this one
        return first, exchange(x.T @ x, **options), exchange(x, **options)

    lowered = ft.jit(function).lower(ft.ShapeDtypeStruct((2048, 2048), "float32"))
    tasks = order(lowered.compile(device="cuda").executable.plan.steps)
    before = lambda task: {task, *(x for other in task.after for x in before(other))}
    first, second, third = (task for task in tasks if is_collective(task.steps[0]))
    _, product = (task for task in tasks if isinstance(task.steps[0], Matmul))
    assert first in before(second) and second in before(third)
    assert first not in before(product) and product not in before(first)


def test_hosts_compare_the_collectives_ahead_at_each_decision(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    total = lambda x: exchange(x, route=Route(2, NCCL_LINK), pattern=Pattern("sum"), place=0)[0]
    looped = lambda count: lambda x: lax.fori_loop(0, count, lambda _, x: total(x), x)
    cases = [total, jnp.sin, lambda x: total(-x), looped(20), looped(30)]
    function = lambda k, x: lax.while_loop(lambda x: x[0] < 9, total, lax.switch(k, cases, x))
    plan = ft.jit(function).lower(0, np.ones(3, "f")).compile(device="cuda").executable.plan
    branch, loop = (step for step in plan.steps if bodies_of(step))
    monkeypatch.setattr(bindings, "member", world := mock.Mock())
    monkeypatch.setattr(driver, "read_integer", mock.Mock(side_effect=[0, 1, 2, 3, 4, 1, 1, 0]))
    for step in *[branch] * 5, loop:
        runner._on_host(step, [mock.Mock()] * 5, agreements_at(step), [0] * 9, 0)
    said = [call.args for call in world.require_agreement.call_args_list]
    assert list(map(said.index, said)) == [0, 1, 0, 3, 4, 5, 5, 7]


@pytest.fixture
def two_gpus():
    """With one card, it counts twice. Their collectives then go through the host."""
    ordinals = probe.gpu_ordinals()
    real, ordinals[:] = list(ordinals), (ordinals * 2)[:2]
    with ft.default_device("cuda"):
        yield ft.devices()
    ordinals[:] = real


@needs_gpu
def test_a_second_gpu_has_its_own_code_and_libraries(two_gpus):
    x = ft.device_put(np.ones((600, 600), "f"), second := two_gpus[1])
    y = ft.jit(lambda x, z: jnp.fft.fft(x @ x + z).real.sum())(x, jnp.ones(600))
    sums = [x + jnp.ones(600) for _ in range(3)]
    assert y.device is sums[2].device is second and sums[2][0, 0] == 2
    np.testing.assert_allclose(y, 601 * 600 * 600, 1e-4)


@needs_gpu
def test_a_mesh_of_two_gpus(two_gpus):
    meshes.training_on_a_mesh()
    meshes.pmap_over_all_devices()
    meshes.missed_collectives()
