"""Questions about element types that JAX answers only in its private modules."""

from typing import Any

import numpy as np

from functrace.core import dtypes


def to_inexact_dtype(dtype: Any) -> Any:
    return dtypes.to_inexact(dtypes.resolve(dtype))


def to_complex_dtype(dtype: Any) -> Any:
    return dtypes.to_complex(to_inexact_dtype(dtype))


def supports_inf(dtype: Any) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.isinf(np.array(np.inf).astype(dtype).astype(np.complex128)))
