"""Custom lowerings of attention, convolution and scans: to cuDNN if it can, or to our kernels."""

from typing import Any

from functrace.core.array import Array
from functrace.core.types import Shape
from functrace.kernels.backends.cuda.library import attention, convolution, cudnn, depthwise
from functrace.kernels.backends.cuda.library.scan import lower_cumulative
from functrace.primitives import attention as attention_primitives
from functrace.primitives.attention import by_name
from functrace.primitives.convolution import conv, conv_kernel_gradient
from functrace.primitives.movement import pad_axis, slice_axis
from functrace.primitives.reductions import cumulative


def _first_of(*lowerings: Any) -> Any:
    def lower(*operands: Any, **params: Any) -> Any:
        results = (each(*operands, **params) for each in lowerings)
        return next((result for result in results if result is not None), None)

    return lower


_convolve = _first_of(cudnn.convolution_forward, convolution.forward)
_correlate = _first_of(cudnn.convolution_kernel_gradient, convolution.kernel_gradient)


def _lower_conv(x: Array, w: Array, **params: Any) -> Array | None:
    job = convolution.described(x, w.shape[:-2], w.shape[-1], **params)
    if job and depthwise.suits(job):
        return depthwise.forward(job, w)
    if job is None or not convolution.suits_tiles(job):
        return None
    whole, w = convolution.in_chunks(job, w)
    y = _convolve(whole, pad_axis(w, w.ndim - 2, 0, whole.channels - job.channels))
    return None if y is None else convolution.own_features(job, y)


def _lower_conv_kernel_gradient(
    x: Array, y: Array, *, window: Shape, **params: Any
) -> Array | None:
    job = convolution.described(x, window, y.shape[-1], **params)
    if job and depthwise.suits(job):
        return depthwise.kernel_gradient(job, y)
    if job is None or not convolution.suits_tiles(job):
        return None
    if (w := _correlate(*convolution.in_chunks(job, y))) is None:
        return None
    return convolution.own_features(job, slice_axis(w, w.ndim - 2, 0, job.channels))


LOWERINGS: dict[Any, Any] = {
    attention_primitives.attention: by_name(_first_of(cudnn.attention_forward, attention.forward)),
    attention_primitives.attention_backward: by_name(
        _first_of(cudnn.attention_backward, attention.backward)
    ),
    cumulative: lower_cumulative,
    conv: _lower_conv,
    conv_kernel_gradient: _lower_conv_kernel_gradient,
}
