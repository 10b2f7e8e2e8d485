"""Sharing arrays with other libraries."""

import io
import pickle
import sys

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable


def on_cpu(values, dtype=None):
    return jnp.asarray(values, dtype, device="cpu")


def test_dlpack_with_numpy_shares_memory():
    source = np.arange(6.0).reshape(2, 3)
    x = jnp.from_dlpack(source)
    assert np.shares_memory(np.asarray(x), source)
    assert np.shares_memory(np.from_dlpack(x), source)
    assert not np.shares_memory(np.asarray(ft.dlpack.from_dlpack(source, copy=True)), source)
    np.testing.assert_array_equal(ft.jit(lambda x: x + 1)(jnp.from_dlpack(source.T)), source.T + 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "complex64"])
def test_dlpack_round_trip(dtype):
    x = on_cpu([0, 1, 3], dtype)
    back = jnp.from_dlpack(x)
    assert back.dtype == dtype
    assert back.unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_asarray_reads_by_dlpack_what_numpy_is_refused():
    class Tensor:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

        def __array__(self, *args, **kwargs):
            raise TypeError("Unsupported type")

    source = on_cpu([1.5, -2], jnp.bfloat16)
    x = jnp.asarray(Tensor(source), device="cpu")
    assert (x.dtype, x.tolist()) == (jnp.bfloat16, [1.5, -2])
    assert not np.shares_memory(np.asarray(x), np.asarray(source))


def test_dlpack_with_torch():
    torch = pytest.importorskip("torch")
    for name in ("float32", "bfloat16"):
        tensor = torch.tensor([1.5, -2.0], dtype=getattr(torch, name))
        x = jnp.from_dlpack(tensor)
        assert (x.dtype, x.tolist()) == (name, [1.5, -2.0])
        assert jnp.asarray(tensor).dtype == name
        back = torch.from_dlpack(x)
        assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr())
    assert torch.from_dlpack(on_cpu([1, 2])[::-1]).tolist() == [2, 1]
    torch.from_dlpack(jnp.ones((), device="cpu")).add_(1)
    torch.from_dlpack(jnp.ones(3, device="cpu")).add_(1)
    assert jnp.ones(()) == 1


def test_cupy_shares_memory():
    if reason := why_cuda_is_unusable():
        pytest.skip(f"not run, as {reason}")
    cupy = pytest.importorskip("cupy")
    source = cupy.arange(4, dtype="float32")
    x = jnp.from_dlpack(source)
    assert cupy.asarray(x).data.ptr == cupy.from_dlpack(x).data.ptr == source.data.ptr
    copied = jnp.asarray(source)
    source += 1
    assert copied.tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="__buffer__ needs Python 3.12")
def test_buffer_protocol():
    view = memoryview(on_cpu([[1, 2], [3, 4]]).T)
    assert view.readonly
    assert view.tolist() == [[1, 3], [2, 4]]
    assert np.asarray(on_cpu([1], jnp.bfloat16)).dtype == jnp.bfloat16


def test_numpy_view_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(jnp.arange(3))[0] = 1


def test_pickling_and_files():
    for x in (jnp.array(1.5), jnp.arange(3, dtype=jnp.bfloat16)):
        back, file = pickle.loads(pickle.dumps(x)), io.BytesIO()
        assert (back.type, back.tolist()) == (x.type, x.tolist())
        jnp.save(file, x)
        loaded = jnp.load(io.BytesIO(file.getvalue()))
        assert (loaded.dtype, loaded.tolist()) == (x.dtype, x.tolist())


def test_array_namespace():
    x = jnp.ones(2)
    assert x.__array_namespace__() is jnp
    info = jnp.__array_namespace_info__()
    assert x.to_device(info.default_device()).device in info.devices()
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]
    with pytest.raises(ValueError, match="api_version"):
        x.__array_namespace__(api_version="1999.01")
