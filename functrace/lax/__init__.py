"""Lower-level array operations, under the names of `jax.lax`."""

# ruff: noqa: F403
from functrace import _exports
from functrace.core import constraints as _constraints
from functrace.core import replay as _replay
from functrace.lax import _collectives, _platforms, _ragged_collectives, _sharding
from functrace.lax import linalg as linalg
from functrace.lax._bits import *
from functrace.lax._collectives import *
from functrace.lax._control_flow import *
from functrace.lax._convolution import *
from functrace.lax._elementwise import *
from functrace.lax._fourier import *
from functrace.lax._hadamard import *
from functrace.lax._indexed import *
from functrace.lax._ordering import *
from functrace.lax._platforms import *
from functrace.lax._products import *
from functrace.lax._ragged import *
from functrace.lax._ragged_collectives import *
from functrace.lax._reductions import *
from functrace.lax._shapes import *
from functrace.lax._sharding import *
from functrace.lax._slicing import *
from functrace.lax._sorting import *
from functrace.lax._sparse_products import *
from functrace.lax._special import *
from functrace.lax._windows import *
from functrace.transforms.autodiff.implicit import custom_linear_solve as custom_linear_solve
from functrace.transforms.autodiff.implicit import custom_root as custom_root

_exports.list_public_names(globals())
_constraints.add_out_sharding(
    globals(),
    "broadcast broadcast_in_dim broadcasted_iota conv_general_dilated dot dot_general ragged_dot "
    "ragged_dot_general reduce reduce_sum reshape",
)
_replay.replay_public_functions(
    globals(),
    but=[*dir(_collectives), *_ragged_collectives.__all__, *_sharding.__all__, *_platforms.__all__],
)
_exports.add_jax_names(globals())
