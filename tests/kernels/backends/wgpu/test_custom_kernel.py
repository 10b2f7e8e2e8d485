"""Users' kernels in WGSL."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.runtime import LaunchConfig, custom_kernel

SAXPY = """
@group(0) @binding(0) var<storage> a: f32;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read_write> out: array<f32>;

@compute @workgroup_size(64)  // fn saxpy(), in a comment
fn saxpy(@builtin(global_invocation_id) id: vec3u) {
  out[id.x] += a * x[id.x] + f32(arrayLength(&x));
}
"""
TILES = """
@group(0) @binding(0) var<storage, read> x: array<i32>;
@group(0) @binding(1) var<storage, read_write> sums: array<i32>;
var<workgroup> total: atomic<i32>;

fn tiles(@builtin(workgroup_id) tile: vec3u, @builtin(global_invocation_id) id: vec3u,
         @builtin(num_workgroups) count: vec3u, @builtin(local_invocation_index) thread: u32) {
  if thread == 0 { atomicStore(&total, 0); }
  workgroupBarrier();
  atomicAdd(&total, x[id.y * count.x * 4 + id.x]);
  workgroupBarrier();
  if thread == 0 { sums[tile.y * count.x + tile.x] = atomicLoad(&total); }
}
"""


def saxpy(source=SAXPY, **options):
    return custom_kernel(
        source, name="saxpy", out_shapes=lambda *x: x[-1], zero_outputs=True, **options
    )


@pytest.mark.parametrize("count", [0, 1, 63, 65])
def test_one_thread_for_each_element(count):
    x = np.arange(count, dtype=np.float32)
    np.testing.assert_array_equal(saxpy()(2.0, x), 2 * x + count)


def test_fewer_threads_and_more_than_a_dimension_has(monkeypatch):
    monkeypatch.setattr("functrace.kernels.backends.wgpu.library.user_kernel.MAX_WORKGROUPS", 2)
    x = np.arange(400, dtype=np.float32)
    np.testing.assert_array_equal(saxpy(launch=301)(1.0, x), (x + 400) * (x < 301))


def test_explicit_workgroups_under_jit_and_vmap():
    x, shape = (
        np.arange(2 * 6 * 8, dtype=np.int32).reshape(2, 6, 8),
        ft.ShapeDtypeStruct((3, 2), "i"),
    )
    tiles = custom_kernel(
        TILES, name="tiles", out_shapes=shape, launch=LaunchConfig((2, 3), (4, 2))
    )
    found = ft.jit(ft.vmap(lambda x: tiles(x + 1) * 2))(x)
    np.testing.assert_array_equal(found, 2 * (x + 1).reshape(2, 3, 2, 2, 4).sum((2, 4)))


def test_other_devices_run_the_twin():
    class Twin:
        def __call__(self, a, x, out):
            out[:] = a * x + len(x)

    x = np.ones(3, np.float32)
    assert saxpy("__global__ void saxpy() {}", cpu=Twin())(2.0, x).tolist() == [5] * 3
    with ft.default_device("cpu"):
        assert saxpy(cpu=Twin())(2.0, x).tolist() == [5] * 3
        with pytest.raises(ft.errors.DeviceError, match="only WGSL"):
            saxpy()(2.0, x)


def test_mistakes_raise_before_any_launch():
    x = jnp.ones(3)
    with pytest.raises(TypeError, match="must have 2, numbered from 0"):
        saxpy()(x)
    with pytest.raises(TypeError, match="wrong type for argument 1"):
        saxpy()(2.0, x.astype(int))
    with pytest.raises(TypeError, match="wrong type for argument 1"):
        saxpy(SAXPY.replace("read>", "read_write>"))(2.0, x)
    with pytest.raises(ValueError, match=r"@workgroup_size \(64,\)"):
        saxpy(launch=LaunchConfig(1, 32))(2.0, x)
    with pytest.raises(RuntimeError, match=r"(?s)`saxpy` does not compile.*wgsl:8.*missing"):
        saxpy(SAXPY.replace("a * x", "missing * x"))(2.0, x)
    with pytest.raises(ValueError, match="no kernel 'other'"):
        custom_kernel(SAXPY, name="other", out_shapes=x)
    assert saxpy()(2.0, x).tolist() == [5] * 3
