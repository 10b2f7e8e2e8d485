"""The encoders bit for bit, and what the quantized products promise beyond their values."""

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
from functrace import quant
from tests.ops.tables.quant import ELEMENTS, FORMATS, decoded, unpacked
from tests.support.arrays import normal


def awkward_weights():
    """Groups of many sizes, of one sign, constant, zero, and full of ties."""
    w = normal(40, 128) * np.float32(10) ** np.linspace(-5, 4, 40, dtype=np.float32)[:, None]
    w[0], w[1], w[2], w[3] = 0, 3, np.abs(w[2]), -np.abs(w[3]) - 1
    w[4] = np.resize([6, 0.25, 0.75, 1.25, 1.75, 2.5, -3.5, 5], 128)
    w[5] = np.resize([448, 17, 19, 2.0**-10, 3 * 2.0**-10, -432, 0.0, -0.0], 128)
    return w


def both_ways(w, *arguments, **options):
    for wrap in (lambda function: function, ft.jit):
        yield [np.asarray(x) for x in wrap(lambda w: quant.quantize(w, *arguments, **options))(w)]


@pytest.mark.parametrize(("size", "bits"), [(32, 2), (64, 3), (64, 4), (128, 5), (32, 6), (64, 8)])
def test_affine_encoding(size, bits):
    w, top = awkward_weights(), 2**bits - 1
    expected = []
    for group in w.reshape(-1, size):
        low, high = group.min(), group.max()
        scale = max((high - low) / top, np.float32(1e-7))
        edge, scale = (low, scale) if abs(low) > abs(high) else (high, -scale)
        scale, bias = (edge / steps, edge) if (steps := np.rint(edge / scale)) else (scale, 0)
        expected.append((np.clip(np.rint((group - bias) / scale), 0, top), scale, bias))
    for words, *factors in both_ways(w, size, bits):
        for found, wanted in zip((unpacked(words, bits), *factors), zip(*expected), strict=True):
            np.testing.assert_array_equal(found.ravel(), np.ravel(wanted))


@pytest.mark.parametrize("mode", FORMATS)
def test_float_encoding(mode):
    w, (size, bits) = awkward_weights(), FORMATS[mode]
    groups, largest = w.reshape(-1, size), np.float32(ml_dtypes.finfo(ELEMENTS[bits]).max)
    needed = np.abs(groups).max(1, keepdims=True) / largest
    with np.errstate(all="ignore"):
        if mode == "nvfp4":
            scales = np.minimum(needed, 448).astype(ELEMENTS[8])
        else:
            powers = 2 ** np.maximum(np.ceil(np.log2(needed.astype(float))), -127)
            scales = powers.astype(ml_dtypes.float8_e8m0fnu)
        factors = scales.astype(np.float32)
        codes = np.where(factors == 0, 0, groups / factors).clip(-largest, largest)
        codes = codes + 0 if bits == 4 else codes  # these formats store -0 as 0
    for words, found in both_ways(w, mode=mode):
        np.testing.assert_array_equal(found.ravel(), scales.view(np.uint8).ravel())
        wanted = codes.astype(ELEMENTS[bits]).view(np.uint8)
        np.testing.assert_array_equal(unpacked(words, bits).ravel(), wanted.ravel())


def test_codes_pack_little_endian():
    w = np.resize(np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]), (1, 32))
    assert quant.quantize(w, mode="mxfp4")[0].tolist() == [[0x66442207] * 4]


def test_global_scale_rescues_small_weights():
    w = normal(4, 64) * 1e-6
    options = {"mode": "nvfp4", "global_scale": np.abs(w).max()}
    assert not np.asarray(quant.quantize(w, mode="nvfp4")[1]).any()
    restored = quant.dequantize(*quant.quantize(w, **options), **options, dtype=np.float32)
    assert np.abs(np.asarray(restored) - w).max() <= np.abs(w).max() / 6


def test_qqmm_passes_gradients_straight_through():
    x, w, pull = normal(5, 32), normal(3, 32, seed=1), normal(5, 3, seed=2)
    rounded = lambda a: decoded(*map(np.asarray, quant.quantize(a, mode="nvfp4")), mode="nvfp4")
    expected = pull @ rounded(w), pull.T @ rounded(x)
    packed = lambda x: quant.qqmm(x, *quant.quantize(w, mode="nvfp4"))
    found = *ft.vjp(quant.qqmm, x, w)[1](pull), *ft.vjp(packed, x)[1](pull)
    for ours, theirs in zip(found, (*expected, expected[0]), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rows", [1, 3, 16])
@pytest.mark.parametrize("transpose", [True, False])
def test_products_never_hold_the_float_matrix(rows, transpose):
    stored = quant.quantize(normal(1024, 1024))

    def loss(x, codes, scales, biases):
        return (quant.quantized_matmul(x, codes, scales, biases, transpose) ** 2).sum()

    compiled = ft.jit(ft.grad(loss, (0, 2, 3))).lower(normal(rows, 1024), *stored).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1024 * 1024 / 2


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((64,), {}, "two or more axes"),
        ((2, 96), {}, "groups of 64"),
        ((2, 64), {"bits": 7}, "bits must be one of"),
        ((2, 64), {"mode": "mxfp4", "group_size": 16}, "group_size must be one of"),
        ((2, 64), {"mode": "int4"}, "Unknown mode"),
        ((2, 64), {"global_scale": 1.0}, "for nvfp4"),
    ],
)
def test_bad_formats_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        quant.quantize(normal(*shape), **options)
