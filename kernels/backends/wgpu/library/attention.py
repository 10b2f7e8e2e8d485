"""Attention by its decomposition, in blocks that suit the device and the matmul's tiles."""

import functools
import math
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.kernels.backends.wgpu.capabilities import capabilities
from functrace.primitives.attention import attention, attention_backward, attention_tangent
from functrace.primitives.attention_blocks import Options

_SCORES = 1 << 17  # of a block, for each processor
_MIN_EDGE = 128


def _lower(
    primitive: Primitive, *operands: Array, names: Any, options: Options, **params: Any
) -> Any:
    given, room = dict(zip(names, operands)), _SCORES * capabilities().processors
    (batch, queries, heads, _), keys = given["query"].shape, given["key"].shape[1]
    edge = max(1 << math.isqrt(room // max(batch * heads, 1)).bit_length() >> 1, _MIN_EDGE)
    if 0 < batch * heads * queries * keys <= 2 * room:  # one block needs no loop and no copies
        edge = max(queries, keys)
    elif min(queries, keys) < edge:  # square blocks would be small
        return None
    assert primitive.decompose
    options = options._replace(block=options.block or edge)
    return primitive.decompose(*operands, names=names, options=options, **params)


LOWERINGS = {
    x: functools.partial(_lower, x) for x in (attention, attention_tangent, attention_backward)
}
