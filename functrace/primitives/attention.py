"""Scaled dot-product attention, and the two linear maps that are its derivatives.

Each primitive takes its operands by name: the parameter `names` lists them in order, and one that
is optional or zero is left out. A `d_` name is a tangent or cotangent of the same type.

    query, output: [B, T, N, H]     key, value: [B, S, K, H]; head n reads key head n // (N / K)
    shift, logsum: [B, N, T], in float32 or wider
    bias (any floating type), mask (bool): [B, N, T, S], where any length may be 1 instead
    lengths: int32 [B]; keys from there on are hidden

A key's weight is exp(score - shift - logsum). The logsumexp comes in these two parts because a huge
bias would round the second away. Any finite `shift` will do, so only `logsum` has a derivative. A
query that sees no score above -inf has an output of 0, a shift of 0 and a logsum of +inf.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType
from functrace.primitives import attention_blocks
from functrace.primitives.attention_blocks import PER_SCORE, Options
from functrace.primitives.composites import impl_from
from functrace.primitives.movement import batch_size, broadcast_to, or_zeros, reshaped
from functrace.primitives.pointwise import require_known
from functrace.primitives.reductions import sum_to_shape

_INPUTS = ("query", "key", "value", "bias")
_RESULTS = ("output", "shift", "logsum")


def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule or a custom lowering, from `function(options, **other parameters, **operands)`."""

    def rule(*operands: Any, names: Sequence[str], options: Options, **params: Any) -> Any:
        return function(options, **params, **dict(zip(names, operands, strict=True)))

    return rule


def applied(
    primitive: Primitive, options: Options, operands: Mapping[str, Array | None], **params: Any
) -> list[Array]:
    given = {name: x for name, x in operands.items() if x is not None}
    return primitive(*given.values(), names=tuple(given), options=options, **params)


def _forward_types(options: Options, *, query: ArrayType, **others: ArrayType) -> list[ArrayType]:
    batch, queries, heads, _ = query.shape
    per_row = ArrayType((batch, heads, queries), dtypes.widened(query.dtype))
    return [ArrayType(query.shape, query.dtype), per_row, per_row]


def _tangent_types(options: Options, **types: ArrayType) -> list[ArrayType]:
    return [types["output"], types["logsum"]]


def _backward_types(options: Options, *, bias_gradient: bool, **types: Any) -> list[ArrayType]:
    wanted = [types[name] for name in _INPUTS[: 3 + bias_gradient]]
    return [ArrayType(type.shape, type.dtype) for type in wanted]


def _jvp(
    tangents: list[Any], results: list[Array], *operands: Array, names: Any, options: Options
) -> list[Array | None]:
    known = dict(zip((*names, *_RESULTS), (*operands, *results)))
    changes = {f"d_{name}": tangent for name, tangent in zip(names, tangents)}
    d_output, d_logsum = applied(attention_tangent, options, known | changes)
    return [d_output, None, d_logsum]


def _primals(names: Sequence[str], operands: Sequence[Any]) -> dict[str, Array]:
    known = {name: x for name, x in zip(names, operands) if not name.startswith("d_")}
    require_known("attention", *known.values())
    return known


def _for_linear(names: Sequence[str], operands: Sequence[Any], found: Mapping[str, Array]) -> Any:
    return [found[name] if isinstance(x, Linear) else None for name, x in zip(names, operands)]


def _tangent_transpose(cotangents: list[Any], *operands: Any, names: Any, options: Options) -> Any:
    known = _primals(names, operands)
    given = {"d_output": or_zeros(cotangents[0], known["output"].type), "d_logsum": cotangents[1]}
    results = applied(attention_backward, options, known | given, bias_gradient="d_bias" in names)
    return _for_linear(names, operands, {f"d_{name}": x for name, x in zip(_INPUTS, results)})


def _backward_transpose(
    cotangents: list[Any], *operands: Any, names: Any, options: Options, bias_gradient: bool
) -> Any:
    given = {f"d_{name}": x for name, x in zip(_INPUTS, cotangents)}
    results = applied(attention_tangent, options, _primals(names, operands) | given)
    return _for_linear(names, operands, dict(zip(("d_output", "d_logsum"), results)))


def _batch(primitive: Primitive, batched: Sequence[bool], *operands: Array, **params: Any) -> Any:
    """The mapped axis joins B. A bias or mask that all the sequences share stays shared."""
    size, names = batch_size(batched, operands), params["names"]
    items = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched)]
    batch = items[names.index("query")].shape[0]

    def merged(name: str, x: Array, item: ArrayType, flag: bool) -> Array:
        apart = flag or name == "bias" and params.get("bias_gradient")
        if name in PER_SCORE and item.shape[0] == 1 and not apart:
            return x
        rest = item.shape[1:]
        return reshaped(broadcast_to(x, (size, batch, *rest)), (size * batch, *rest))

    results = primitive(*map(merged, names, operands, items, batched), **params)
    return [
        sum_to_shape(reshaped(x, (size, batch, *x.shape[1:])), (size, *item.shape))
        for x, item in zip(results, primitive.infer(*items, **params))
    ]


def _composite(
    name: str, types: Callable[..., Any], body: Callable[..., Any], **rules: Any
) -> Primitive:
    primitive: Primitive = Primitive(
        name,
        by_name(types),
        impl_from(by_name(body)),
        batch=lambda *arguments, **params: _batch(primitive, *arguments, **params),
        decompose=by_name(body),
        composite=True,
        multiple_results=True,
        **rules,
    )
    return primitive


# (query, key, value, bias?, mask?, lengths?) gives (output, shift, logsum).
attention = _composite("attention", _forward_types, attention_blocks.forward, jvp=_jvp)
# Those operands and results, and (d_query?, d_key?, d_value?, d_bias?), give (d_output, d_logsum).
attention_tangent = _composite(
    "attention_tangent", _tangent_types, attention_blocks.tangent, transpose=_tangent_transpose
)
# Those operands and results, and (d_output, d_logsum?), give (d_query, d_key, d_value), and d_bias
# too if the parameter `bias_gradient` is true.
attention_backward = _composite(
    "attention_backward", _backward_types, attention_blocks.backward, transpose=_backward_transpose
)
