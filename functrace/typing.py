"""Names for annotations."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from functrace.core.conversion import ArrayLike

__all__ = ["ArrayLike", "DTypeLike"]


@runtime_checkable
class _HasDType(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


DTypeLike = str | type[Any] | np.dtype | _HasDType
