"""Linear algebra, under the names of `jax.scipy.linalg`.

SciPy's `overwrite_*` and `check_finite` are accepted and have no effect: an array never changes,
and a NaN in it passes to the result.
"""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import replay as _replay
from functrace.scipy._linalg import *
from functrace.scipy._matrix_functions import *
from functrace.scipy._special_matrices import *

_exports.list_public_names(globals())
_replay.replay_public_functions(globals())
