"""Opening the arrays that JAX pickled, as many published weights are."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from functrace.core.array import Array, Constant, to_device
from functrace.core.devices import current_device
from functrace.core.dtypes import canonicalize
from functrace.core.types import ArrayType


def reconstruct_array(
    make: Callable[..., np.ndarray], arguments: Any, state: Any, type_facts: Mapping[str, Any]
) -> Array:
    """The first three are NumPy's own recipe for the values. As in JAX, 64 bits need x64."""
    values = make(*arguments)
    values.__setstate__(state)
    values = values.astype(canonicalize(values.dtype), copy=False)
    type = ArrayType(values.shape, values.dtype, type_facts.get("weak_type", False))
    return to_device(Constant(values, type), current_device())
