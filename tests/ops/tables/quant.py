"""Decoding and the quantized products. tests/api/test_quant.py checks the encoders."""

import functools

import ml_dtypes
import numpy as np

from functrace import quant
from tests.ops.spec import FLOATS, OpSpec

ELEMENTS = {4: ml_dtypes.float4_e2m1fn, 8: ml_dtypes.float8_e4m3fn}
FORMATS = {"mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}


def unpacked(words, bits):
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
    codes = stream.reshape(*words.shape[:-1], -1, bits)
    return np.packbits(codes, -1, bitorder="little")[..., 0]


def decoded(w, scales, biases=None, group_size=32, bits=4, mode="affine"):
    if mode == "affine":
        return unpacked(w, bits) * scales.repeat(group_size, -1) + biases.repeat(group_size, -1)
    group_size, bits = FORMATS[mode]
    factors = scales.view(ELEMENTS[8]).astype(float) if mode == "nvfp4" else 2.0 ** (scales - 127.0)
    return unpacked(w, bits).view(ELEMENTS[bits]).astype(float) * factors.repeat(group_size, -1)


def weights(make, *shape, group_size=32, bits=4, mode="affine"):
    """Arbitrary codes and scales, for weights of about unit size or less."""
    group_size, bits = FORMATS.get(mode, (group_size, bits))
    *rows, length = shape
    words = make.rng.integers(0, 2**32, (*rows, length * bits // 32), np.uint32)
    outline = (*rows, length // group_size)
    if mode == "affine":
        return words, make(*outline, low=0, high=2.0**-bits), make(*outline, low=-0.5, high=0)
    least = {"mxfp4": 122, "mxfp8": 116, "nvfp4": 20}[mode]
    words = words & 0xFEFEFEFE if mode == "mxfp8" else words  # no NaN
    return words, make.indices(*outline, low=least, high=least + 3).astype(np.uint8), None


def product(name, transpose, **format):
    def reference(x, *stored):
        matrix = decoded(*stored, **format)
        return x @ (matrix.swapaxes(-1, -2) if transpose else matrix)

    def samples(make):
        shapes = [((5,), (37,)), ((), (3,)), ((2, 1), (3,)), ((2, 1, 6), (3, 5)), ((0,), (3,))]
        return [
            (make(*x, 64 if transpose else w[-1]), *weights(make, *w, 64, **format))
            for x, w in shapes
        ]

    function = functools.partial(quant.quantized_matmul, transpose=transpose, **format)
    return OpSpec(name, function, reference, samples, FLOATS)


def rounded(x):
    """To the nearest mxfp8 values."""
    groups = x.reshape(*x.shape[:-1], -1, 32)
    scale = 2 ** np.ceil(np.log2(np.abs(groups).max(-1, keepdims=True) / 448))
    return ((groups / scale).astype(ELEMENTS[8]).astype(float) * scale).reshape(x.shape)


SPECS = [
    OpSpec(
        "dequantize_affine",
        quant.dequantize,
        decoded,
        lambda make: [(*weights(make, 3, 64, bits=bits), 32, bits) for bits in (3, 2, 4, 5, 6, 8)],
        FLOATS,
        bad_inputs=[
            (
                (np.ones((2, 8), "u4"), np.ones((2, 2)), np.ones((2, 2))),
                ValueError,
                "group_size=64",
            ),
            ((np.ones((2, 8), "u4"), np.ones((2, 1))), ValueError, "needs biases"),
        ],
    ),
    OpSpec(
        "dequantize_floats",
        lambda mode, *stored: quant.dequantize(*stored, mode=mode, dtype=np.float32),
        lambda mode, *stored: decoded(*stored, mode=mode),
        lambda make: [(mode, *weights(make, 3, 64, mode=mode)) for mode in FORMATS],
    ),
    product("quantized_matmul", True, group_size=32, bits=4),
    product("quantized_matmul_untransposed", False, group_size=64, bits=3),
    product("quantized_matmul_nvfp4", True, mode="nvfp4"),
    OpSpec(
        "gather_qmm",
        lambda x, rhs, *stored: quant.gather_qmm(x, *stored, None, rhs, group_size=32),
        lambda x, rhs, *stored: x @ decoded(*stored)[rhs].swapaxes(-1, -2),
        lambda make: [
            (make(n, 1, 32), make.indices(n, high=2), *weights(make, 2, 35, 32)) for n in (21, 3)
        ],
    ),
    OpSpec(
        "qqmm",
        functools.partial(quant.qqmm, mode="mxfp8"),
        lambda x, w: rounded(x) @ rounded(w).T,
        lambda make: [(make(5, 64), make(3, 64)), (make(32), make(3, 32))],
        differentiable=False,
    ),
]
