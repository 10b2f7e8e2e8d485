"""The smaller names of `jax.core`."""

from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import PYTHON_SCALARS, as_array
from functrace.core.types import ArrayType
from functrace.transforms.abstract import leaf_type

array_types = {np.ndarray, *(dtype.type for dtype in dtypes.NUMERIC)}

# Libraries add their subclasses and proxies of these, which `isinstance` accepts as they are. An
# instance of any other class raises when it is used as an operand, whether or not it is listed.
_OPERANDS = Array, *array_types, *PYTHON_SCALARS
pytype_aval_mappings = dict.fromkeys(_OPERANDS, leaf_type)
canonicalize_dtype_handlers = dict.fromkeys(_OPERANDS, as_array)


def physical_aval(aval: ArrayType) -> ArrayType:
    """The type of a value's data, as `random.key_data` gives it for keys."""
    if aval.dtype not in dtypes.KEYS:
        return aval
    return ArrayType((*aval.shape, aval.dtype.itemsize // 4), dtypes.uint32)


def primal_dtype_to_tangent_dtype(primal_dtype: Any) -> Any:
    """The element type of a derivative."""
    return ArrayType((), primal_dtype).to_tangent_aval().dtype
