"""JAX's first-order primitives, each defined by the function that binding it calls."""

from collections.abc import Callable
from typing import Any

import numpy as np

from functrace import lax, random
from functrace._jax_compat.absent import absent
from functrace._jax_compat.jaxpr.primitive import JaxPrimitive
from functrace._placement import device_put
from functrace.ad_checkpoint import checkpoint_name
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.types import Shape
from functrace.primitives import elementary, indexed, pointwise, special
from functrace.primitives.movement import broadcast_to
from functrace.primitives.operators import cast, promote
from functrace.transforms.batching.api import vmap

# Each by its name in JAX's modules, such as "scatter_add_p".
PRIMITIVES: dict[str, Primitive] = {"stop_gradient_p": pointwise.stop_gradient}

# These say where a result lies, or how closely to approximate. There is one device, and functions
# are always as accurate as we have them.
_HINTS = "accuracy", "sharding", "out_sharding"
_CORE = {
    x.name: x
    for module in (pointwise, elementary, special)
    for x in vars(module).values()
    if isinstance(x, Primitive)
}


def define(name: str, function: Callable[..., Any], *, many: bool = False, shown: str = "") -> None:
    def bind(*operands: Any, **params: Any) -> Any:
        if params.get("out_dtype") is None:  # inverters pass the parameters of mul on to div
            params.pop("out_dtype", None)
        return function(*operands, **{key: x for key, x in params.items() if key not in _HINTS})

    PRIMITIVES[f"{name}_p"] = JaxPrimitive(shown or name, bind, many, _CORE.get(name))


def _only(axis: int) -> int:
    return axis


def _require_default(name: str, **params: Any) -> None:
    if given := {key: value for key, value in params.items() if value}:
        raise NotImplementedError(located(f"functrace's {name} does not support {given}."))


for _name in """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e broadcast_in_dim cbrt ceil
    clamp clz complex conv_general_dilated cos cosh cumlogsumexp cummax cummin cumprod cumsum
    digamma div dot_general eq erf erf_inv erfc exp exp2 expm1 fft floor ge gt igamma igammac
    imag integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter pad
    polygamma population_count pow real reduce_and reduce_max reduce_min reduce_or reduce_precision
    reduce_prod reduce_sum reduce_xor rem reshape rev round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh slice sqrt square squeeze sub tan tanh
    tile transpose zeta axis_index ppermute all_to_all
""".split():  # noqa: SIM905
    define(_name, getattr(lax, _name))
for _name in "and", "or", "xor", "not":
    define(_name, getattr(lax, f"bitwise_{_name}"))
for _name in "split", "unstack", "top_k":
    define(_name, getattr(lax, _name), many=True)

define("add_jaxvals", lambda x, y: pointwise.accumulate(*promote(x, y)), shown="add_any")
define("regularized_incomplete_beta", lax.betainc)
define("conj", lambda x, *, input_dtype=None: lax.conj(x))
define("copy", lambda x: as_array(x).copy())
define("stage", as_array)
define("sharding_constraint", lambda x, **placement: as_array(x))
define("name", checkpoint_name)
define("empty2", lambda *, dtype, memory_space=None: lax.empty((), dtype))
define("iota", lambda *, dtype, shape, dimension: lax.broadcasted_iota(dtype, shape, dimension))
define("concatenate", lambda *parts, dimension: lax.concatenate(parts, dimension))
define("stack", lambda *parts, axis: lax.stack(parts, axis))
define("argmax", lambda x, *, axes, index_dtype: lax.argmax(x, _only(*axes), index_dtype))
define("argmin", lambda x, *, axes, index_dtype: lax.argmin(x, _only(*axes), index_dtype))
define("sort", lambda *operands, **params: lax.sort(operands, **params), many=True)
define("optimization_barrier", lambda *operands: lax.optimization_barrier(operands), many=True)
define(
    "device_put",
    lambda *operands, devices, **copying: list(map(device_put, operands, devices)),
    many=True,
)
define(
    "approx_top_k",
    lambda x, *, is_max_k, **params: (lax.approx_max_k if is_max_k else lax.approx_min_k)(
        x, **params
    ),
    many=True,
)

# JAX's functions wrap a negative start before they bind these, which only clamp it.
define(
    "dynamic_slice",
    lambda x, *starts, slice_sizes: lax.dynamic_slice(
        x, starts, slice_sizes, allow_negative_indices=False
    ),
)
define(
    "dynamic_update_slice",
    lambda x, update, *starts: lax.dynamic_update_slice(
        x, update, starts, allow_negative_indices=False
    ),
)


def _convert(x: Any, *, new_dtype: Any, weak_type: bool = False) -> Array:
    """Unlike `astype`, it drops an imaginary part with no warning, as derivatives do."""
    convert = pointwise.converted if isinstance(x, Array) else cast
    return convert(x, dtypes.resolve(new_dtype), weak_type)


def _bitcast(x: Any, *, new_dtype: Any) -> Array:
    if dtypes.KEY in (as_array(x).dtype, new_dtype):
        return pointwise.bitcast(as_array(x), dtype=new_dtype)
    return lax.bitcast_convert_type(x, new_dtype)


def row_numbers(indices: Shape, operand: Shape) -> tuple[tuple[int, ...], ...]:
    """The dimension numbers of the core's gather and scatter, which index leading axes."""
    *batch, count = indices
    within = range(len(batch), len(batch) + len(operand) - count)
    return tuple(within), tuple(range(count)), tuple(range(count)), (), ()


def _gather(x: Any, indices: Any, **params: Any) -> Array:
    """The core's gather fills with zeros as it is, and `lax.gather` would add a select."""
    x, indices, fill = as_array(x), as_array(indices), params.get("fill_value")
    count = indices.shape[-1]
    if (
        params.get("mode") is lax.GatherScatterMode.FILL_OR_DROP
        and (type(fill), fill) == (int, 0)
        and params["dimension_numbers"] == row_numbers(indices.shape, x.shape)
        and tuple(params["slice_sizes"][count:]) == x.shape[count:]
        and count
    ):
        return indexed.gather(x, *lax.unstack(indices, -1))
    return lax.gather(x, indices, **params)


define("convert_element_type", _convert)
define("bitcast_convert_type", _bitcast)
define("gather", _gather)


def _scatter(name: str) -> Callable[..., Array]:
    def bind(
        *operands: Any, update_jaxpr: Any = None, update_consts: Any = (), **params: Any
    ) -> Any:
        _require_default(name, update_jaxpr=name == "scatter" and update_jaxpr)
        return getattr(lax, name)(*operands, **params)

    return bind


for _name in "scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max":
    define(_name, _scatter(_name), shown=_name.replace("_", "-"))


def _pooling(combine: Any, identity: Callable[[np.dtype], Any]) -> Callable[..., Array]:
    def bind(x: Any, **params: Any) -> Array:
        x = as_array(x)
        return lax.reduce_window(x, np.array(identity(x.dtype), x.dtype), combine, **params)

    return bind


def _extreme(side: int) -> Callable[[np.dtype], Any]:
    return lambda dtype: (dtypes.limits(dtype) if dtype in dtypes.INTEGER else (-np.inf, np.inf))[
        side
    ]


define("reduce_window_sum", _pooling(lax.add, lambda dtype: 0))
define("reduce_window_max", _pooling(lax.max, _extreme(0)))
define("reduce_window_min", _pooling(lax.min, _extreme(1)))


def _collective(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *, axes, **params: function(x, axes, **params)


for _name in "psum", "pmax", "pmin":
    define(_name, _collective(getattr(lax, _name)))
define("reduce_scatter", lambda x, *, axis_size, **params: lax.psum_scatter(x, **params))
define(
    "all_gather",
    lambda x, *, all_gather_dimension, axis_size, **params: lax.all_gather(
        x, axis=all_gather_dimension, **params
    ),
)

for _name in "eig", "hessenberg", "lu", "qr", "schur", "tridiagonal":
    define(_name, getattr(lax.linalg, _name), many=True)
for _name in """
    cholesky_update householder_product lu_pivots_to_permutation ormqr triangular_solve
    tridiagonal_solve
""".split():  # noqa: SIM905
    define(_name, getattr(lax.linalg, _name))
define("cholesky", lambda x: lax.linalg.cholesky(x, symmetrize_input=False))
define(
    "eigh",
    lambda x, *, algorithm=None, **params: lax.linalg.eigh(x, symmetrize_input=False, **params),
    many=True,
)


def _svd(x: Any, *, compute_uv: bool, **params: Any) -> list[Array]:
    result = lax.linalg.svd(x, compute_uv=compute_uv, **params)
    return [result[1], result[0], result[2]] if compute_uv else [result]


define("svd", _svd, many=True)


def _threefry2x32(*words: Any) -> list[Array]:
    high, low, *counter = (cast(cast(x, dtypes.uint32), dtypes.uint64) for x in words)
    both = pointwise.threefry(high << 32 | low, counter[0] << 32 | counter[1])
    return [cast(both >> 32, dtypes.uint32), cast(both, dtypes.uint32)]


def _for_each_key(function: Callable[..., Array]) -> Callable[..., Array]:
    """JAX's primitives take arrays of keys, where its functions take one."""

    def bind(*operands: Any, **params: Any) -> Array:
        arrays = list(map(as_array, operands))
        shape = lax.broadcast_shapes(*(x.shape for x in arrays))
        mapped = lambda *scalars: function(*scalars, **params)
        for _ in shape:
            mapped = vmap(mapped)
        return mapped(*(broadcast_to(x, shape) for x in arrays))

    return bind


define("threefry2x32", _threefry2x32, many=True)
define("random_seed", _for_each_key(lambda seed, *, impl=None: random.key(seed, impl=impl)))
define("random_split", _for_each_key(lambda key, *, shape: random.split(key, shape)))
define("random_fold_in", _for_each_key(random.fold_in))
define(
    "random_bits",
    _for_each_key(lambda key, *, bit_width, shape: random.bits(key, shape, f"uint{bit_width}")),
)

# No equation of ours names these. They serve as keys in an interpreter's tables.
for _name in """
    after_all create_token custom_lin dce_sink eq_to get igamma_grad_a le_to lt_to mulhi
    ragged_all_to_all random_gamma rng_bit_generator rng_uniform select_and_gather_add
    select_and_scatter select_and_scatter_add swap symmetric_product
""".split():  # noqa: SIM905
    _function = vars(lax).get(_name) or absent(f"jax.lax.{_name}_p")
    define(_name, _function, many=_name in ("custom_lin", "dce_sink", "rng_bit_generator"))
