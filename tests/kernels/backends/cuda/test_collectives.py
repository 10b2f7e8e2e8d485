"""The place of NCCL's calls in a graph, and several GPUs in one process."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.axes import NCCL_LINK, Pattern, Route
from functrace.kernels.backends.cuda import probe
from functrace.kernels.backends.cuda.runtime.launch_order import order
from functrace.kernels.ir.collectives import is_collective
from functrace.kernels.ir.plan import Matmul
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
