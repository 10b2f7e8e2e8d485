"""Weights in 2 to 8 bits, and matrix products that read them packed.

The formats are "affine", "mxfp4", "mxfp8" and "nvfp4", stored as MLX stores them.
"""

from functrace.quant._formats import dequantize, quantize
from functrace.quant._products import gather_qmm, qqmm, quantized_matmul

__all__ = ["dequantize", "gather_qmm", "qqmm", "quantize", "quantized_matmul"]
