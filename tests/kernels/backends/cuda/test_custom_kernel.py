"""Kernels that users write. Without a GPU their CUDA C is compiled, and their twins are run."""

import runpy

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.runtime import LaunchConfig, custom_kernel
from tests.support.arrays import normal
from tests.support.backends import needs_gpu, on_each_device
from tests.support.processes import ROOT

pytest.importorskip("cuda.bindings.nvrtc")


SOURCE = r"""
typedef float int8;  // the user's names are apart from the back end's
__device__ int load() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void saxpy(float a, const float* __restrict__ x, const float* y, float* out) {
  out[load()] = a * x[load()] + y[load()];
}

template <class T> __global__ void __launch_bounds__(256) scale(const T* x, T* out, T factor) {
  out[load()] = factor * x[load()];
}

__global__ void count(const int* values, int* counts, int* total, int n) {
  for (int i = load(); i < n; i += gridDim.x * blockDim.x) {
    atomicAdd(counts + values[i], 1);
    atomicAdd(total, values[i]);
  }
}

__global__ void transpose(const float* x, int rows, int columns, float* out) {
  extern __shared__ float tile[];
  int i = blockIdx.y * 16 + threadIdx.y, j = blockIdx.x * 16 + threadIdx.x;
  if (i < rows && j < columns) tile[threadIdx.y * 17 + threadIdx.x] = x[i * columns + j];
  __syncthreads();
  i = blockIdx.y * 16 + threadIdx.x, j = blockIdx.x * 16 + threadIdx.y;
  if (i < rows && j < columns) out[j * rows + i] = tile[threadIdx.x * 17 + threadIdx.y];
}

__global__ void mark(int* out) { out[load()] = 1; }
"""


def saxpy_twin(a, x, y, out):
    for i in range(x.size):
        out.flat[i] = a * x.flat[i] + y.flat[i]


def count_twin(values, n, counts, total):
    for value in values[:n]:
        counts[value] += 1
        total[()] += value


def transpose_twin(x, rows, columns, out):
    for i in range(rows):
        for j in range(columns):
            out[j, i] = x[i, j]


saxpy = custom_kernel(SOURCE, name="saxpy", out_shapes=lambda a, x, y: x, cpu=saxpy_twin)


def compiled_for_cuda(function, *arguments):
    return ft.jit(function).lower(*arguments).compile(device="cuda")


@on_each_device
@pytest.mark.parametrize("n", [0, 1, 255, 256, 257])
def test_one_thread_for_each_element(device, n):
    x, y = normal(n), normal(n, seed=1)
    with ft.default_device(device):
        for function in saxpy, ft.jit(saxpy):
            for a in 2.5, -1, jnp.asarray(0.5):
                result = function(a, x, y)
                assert result.device.name == device
                np.testing.assert_allclose(result, float(a) * x + y, 1e-6, 1e-6)


@needs_gpu
@pytest.mark.parametrize("threads", [0, 1, 255, 257])
def test_threads_past_the_count_do_nothing(threads):
    shape = ft.ShapeDtypeStruct((600,), np.int32)
    mark = custom_kernel(SOURCE, name="mark", out_shapes=shape, launch=threads, zero_outputs=True)
    np.testing.assert_array_equal(mark(), np.arange(600) < threads)


@on_each_device
def test_zeroed_results_and_a_loop_over_the_grid(device):
    values = np.random.default_rng(0).integers(0, 7, 1000, np.int32)
    shapes = {"counts": ft.ShapeDtypeStruct((7,), np.int32), "total": values[0]}
    count = custom_kernel(
        SOURCE, name="count", out_shapes=shapes, cpu=count_twin, zero_outputs=True
    )
    with ft.default_device(device):
        for function in 2 * [count, ft.jit(count)]:
            result = function(values, 900)
            np.testing.assert_array_equal(result["counts"], np.bincount(values[:900]))
            assert result["total"] == values[:900].sum()


@on_each_device
@pytest.mark.parametrize("shared_bytes", [4 * 16 * 17, 50_000])
def test_explicit_geometry_on_a_view(device, shared_bytes):
    transpose = custom_kernel(
        SOURCE,
        name="transpose",
        out_shapes=lambda x, *_: ft.ShapeDtypeStruct(x.shape[::-1], x.dtype),
        launch=LaunchConfig((3, 2), (16, 16), shared_bytes),
        cpu=transpose_twin,
    )
    function, x = lambda x: transpose(x.T[1:], 19, 33), normal(33, 20)
    compiled_for_cuda(function, x)
    with ft.default_device(device):
        for run in function, ft.jit(function):
            np.testing.assert_array_equal(run(jnp.asarray(x)), x[:, 1:])


@on_each_device
def test_in_loops_under_vmap_and_with_a_custom_derivative(device):
    @ft.custom_vjp
    def step(a, x, y):
        return saxpy(a, x, y)

    backward = lambda saved, g: ((g * saved[1]).sum(), saxpy(saved[0], g, 0 * g), g)
    step.defvjp(lambda a, x, y: (step(a, x, y), (a, x)), backward)

    def loss(rates, x):
        return lax.scan(lambda y, a: (step(a, y, x), None), x, rates)[0].sum()

    rates, xs = np.float32([0.5, -2, 3]), normal(4, 300)
    function = ft.vmap(ft.value_and_grad(loss), (None, 0))
    compiled_for_cuda(function, rates, xs)
    with ft.default_device(device):
        values, gradients = ft.jit(function)(rates, xs)
    # The loss is (((a + 1) b + 1) c + 1) times the sum of x.
    np.testing.assert_allclose(values, -5 * xs.sum(1), 1e-4)
    np.testing.assert_allclose(gradients, np.outer(xs.sum(1), [-6, 4.5, -2]), 1e-4)
    with pytest.raises(NotImplementedError, match="custom_vjp"):
        ft.grad(lambda x: saxpy(1.0, x, x).sum())(xs)


def test_a_python_float_keeps_its_precision_beside_float64():
    def twin(x, factor, out):
        out[0] = factor * x[0]

    scale = custom_kernel(SOURCE, name="scale<double>", out_shapes=lambda x, _: x, cpu=twin)
    x = jnp.ones(1, dtype=jnp.float64)
    compiled_for_cuda(scale, x, 0.1)
    assert scale(x, 0.1).item() == ft.jit(scale)(x, 0.1).item() == 0.1


@needs_gpu
def test_headers_and_half_precision():
    source = """#include <cuda_bf16.h>
    __global__ void add(const __nv_bfloat16* x, float y, __nv_bfloat16* out) {
      out[threadIdx.x] = __float2bfloat16(__bfloat162float(x[threadIdx.x]) + y);
    }"""
    add = custom_kernel(source, name="add", out_shapes=lambda x, y: x)
    x = np.arange(5).astype(ml_dtypes.bfloat16)
    assert add(x, x[2]).tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((normal(3), normal(3)), "must have 3 parameters: 2 for the arguments"),
        ((1.0, normal(3), normal(3), 1.0), "must have 5 parameters"),
        ((normal(3), normal(3), normal(3)), "argument 0, which is an array of float32"),
        ((1.0, normal(3), np.int32([1, 2, 3])), "argument 2, which is an array of int32"),
    ],
)
def test_parameters_are_checked_before_any_launch(arguments, message):
    kernel = custom_kernel(SOURCE, name="saxpy", out_shapes=normal(3))
    with pytest.raises(TypeError, match=message):
        compiled_for_cuda(kernel, *arguments)


def test_faults_in_the_source():
    with pytest.raises(ValueError, match=r"no kernel 'daxpy'.*'saxpy', 'scale', 'count'"):
        custom_kernel(SOURCE, name="daxpy", out_shapes=normal(3))
    broken = custom_kernel(
        "__global__ void f(float* x) {\n  *x = y;\n}", name="f", out_shapes=normal()
    )
    with pytest.raises(RuntimeError, match=r'(?s)source\(2\).*"y" is undefined.*2    \*x = y'):
        compiled_for_cuda(broken)
    truncating = custom_kernel(SOURCE, name="scale<int>", out_shapes=lambda x, _: x)
    with pytest.raises(TypeError, match="argument 1, which is a scalar of float32"):
        compiled_for_cuda(truncating, np.int32([1]), 0.5)


def test_faults_on_the_cpu():
    x = normal(3)
    with ft.default_device("cpu"):
        alone = custom_kernel(SOURCE, name="saxpy", out_shapes=x)
        for function in alone, ft.jit(alone):
            with pytest.raises(ft.errors.DeviceError, match="only CUDA C"):
                function(1.0, x, x)
        with pytest.raises(TypeError, match=r"twin .* must have 3 parameters"):
            saxpy_like = custom_kernel(SOURCE, name="saxpy", out_shapes=x, cpu=saxpy_twin)
            saxpy_like(x, x)
        with pytest.raises(TypeError, match="returned a value"):
            custom_kernel(SOURCE, name="mark", out_shapes=x, cpu=lambda out: 1)()
        with pytest.raises(ValueError, match="launch=-1"):
            custom_kernel(SOURCE, name="mark", out_shapes=x, launch=-1)()
        with pytest.raises(TypeError, match="ShapeDtypeStruct"):
            custom_kernel(SOURCE, name="mark", out_shapes=(3,))()


@pytest.mark.parametrize(
    "geometry", [((1, 1, 1, 1), 1), (1, 0), (1, (32, 33)), ((1, 65_536), 1), (-1, 1), (1, 1, -4)]
)
def test_impossible_geometry_is_refused(geometry):
    with pytest.raises(ValueError):
        LaunchConfig(*geometry)


def test_the_example_fits_its_decays(capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_kernel.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4
