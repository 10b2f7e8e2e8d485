"""Tracing a flat function of which some arguments may be known."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace._jax_compat.jaxpr.ir import Jaxpr
from functrace._jax_compat.jaxpr.tracing import close
from functrace._jax_compat.jaxpr.view import view
from functrace._jax_compat.linear_util import WrappedFun
from functrace.core.array import Array
from functrace.core.errors import entry_point
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.partial_eval import partial_eval
from functrace.transforms.staging import name_of, stage


class _Pair(NamedTuple):
    aval: ArrayType | None
    const: Any


class PartialVal(_Pair):
    """(None, a value) if that is known, and otherwise (its type, None)."""

    def __new__(cls, xs: tuple[ArrayType | None, Any]) -> "PartialVal":
        return super().__new__(cls, *xs)

    @classmethod
    def known(cls, const: Any) -> "PartialVal":
        return cls((None, const))

    @classmethod
    def unknown(cls, aval: ArrayType) -> "PartialVal":
        return cls((aval, None))

    def is_known(self) -> bool:
        return self.aval is None

    def get_known(self) -> Any:
        return self.const

    def get_aval(self) -> ArrayType:
        return leaf_type(self.const if self.aval is None else self.aval)


@entry_point
def trace_to_jaxpr_dynamic(
    fun: WrappedFun, in_avals: Sequence[Any]
) -> tuple[Jaxpr, list[ArrayType], list[Any]]:
    """The jaxpr of `fun` on arguments of these types, its output types and its constants."""
    name = f"the trace of `{name_of(fun.f)}`"
    program, captures, _ = stage(fun.call_wrapped, list(map(leaf_type, in_avals)), name)
    closed = close(program, captures, debug_info=fun.debug_info)
    return closed.jaxpr, closed.out_avals, closed.consts


@entry_point
def trace_to_jaxpr_nounits(
    fun: WrappedFun, pvals: Sequence[PartialVal], instantiate: bool | Sequence[bool] = False
) -> tuple[Jaxpr, list[PartialVal], list[Any]]:
    """Compute what the known arguments determine, and leave the rest as a jaxpr.

    That maps the unknown arguments to the unknown outputs, among which are those that `instantiate`
    flags. Gives the jaxpr, all the outputs, and the jaxpr's constants.
    """

    def of_unknowns(*inputs: Array) -> Any:
        remaining = iter(inputs)
        return fun.call_wrapped(*(x.const if x.is_known() else next(remaining) for x in pvals))

    types = [x.get_aval() for x in pvals if not x.is_known()]
    program, captures, _ = stage(of_unknowns, types, f"partial evaluation of `{name_of(fun.f)}`")
    force = [instantiate] * len(program.outputs) if isinstance(instantiate, bool) else instantiate
    halves = partial_eval(program, (False,) * len(captures) + (True,) * len(types), tuple(force))
    known = iter(interpret(halves.known, captures))
    outputs = [
        PartialVal.unknown(type) if unknown else PartialVal.known(next(known))
        for type, unknown in zip(program.output_types, halves.unknown_outputs)
    ]
    return view(halves.unknown, len(halves.residuals), debug_info=fun.debug_info), outputs, [*known]
