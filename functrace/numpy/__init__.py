"""NumPy's functions, for arrays that can be differentiated, mapped and compiled.

Each module below lists its public names in its own `__all__`.
"""

# ruff: noqa: F403
import typing as _typing

import numpy as _np
from numpy import e as e
from numpy import euler_gamma as euler_gamma
from numpy import inf as inf
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import pi as pi

from functrace import _exports
from functrace.core import constraints as _constraints
from functrace.core import narrow_floats as _narrow_floats
from functrace.core import replay as _replay
from functrace.numpy import _methods
from functrace.numpy._conversion import *
from functrace.numpy._creation import *
from functrace.numpy._dtypes import *
from functrace.numpy._elementwise import *
from functrace.numpy._floats import *
from functrace.numpy._grids import *
from functrace.numpy._interchange import *
from functrace.numpy._joining import *
from functrace.numpy._matmul import *
from functrace.numpy._reductions import *
from functrace.numpy._selection import *
from functrace.numpy._shapes import *
from functrace.numpy._taking import *
from functrace.numpy._triangles import *
from functrace.numpy._ufuncs import *

# Modules that build on the names above go below this line, in the order of their dependencies.
# isort: off
from functrace.numpy._sorting import *
from functrace.numpy._tensor_products import *
from functrace.numpy._einsum import *
from functrace.numpy._searching import *
from functrace.numpy._sets import *
from functrace.numpy._editing import *
from functrace.numpy._functional import *
from functrace.numpy._statistics import *
from functrace.numpy._quantiles import *
from functrace.numpy._nan_reductions import *
from functrace.numpy._padding import *
from functrace.numpy._sampled import *
from functrace.numpy._signals import *
from functrace.numpy._index_arrays import *
from functrace.numpy._packed_bits import *
from functrace.numpy._printing_and_files import *
from functrace.numpy._polynomials import *
from functrace.numpy import fft as fft
from functrace.numpy import linalg as linalg

_exports.list_public_names(globals(), "dtype")
_constraints.add_out_sharding(
    globals(),
    "arange array bincount broadcast_to dot einsum empty full full_like matmul ones "
    "ones_like percentile ravel repeat reshape tensordot zeros zeros_like",
)
_replay.replay_public_functions(globals(), but=["copy", "save", "savez"])
_methods.describe_methods(globals())

if _typing.TYPE_CHECKING:
    from numpy import dtype as dtype
else:

    def __getattr__(name):
        """`dtype` is NumPy's class. Whoever asks for it may go on to call `dtype("bfloat16")`."""
        if name != "dtype":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _narrow_floats.register()
        return _np.dtype


def __dir__() -> list[str]:
    return sorted({*globals(), "dtype"})
