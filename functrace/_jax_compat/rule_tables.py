"""JAX's tables of rules, as views of ours that translate each rule's signature."""

import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from functrace._jax_compat.jaxpr.primitive import JaxPrimitive
from functrace.core.errors import located
from functrace.core.primitive import Primitive, Rule
from functrace.core.program import Program
from functrace.core.tracing import trace_closed
from functrace.core.types import ArrayType


def core_primitive(key: Any) -> Primitive:
    """The primitive whose rules `key` stands for."""
    primitive = key.core if isinstance(key, JaxPrimitive) else key
    if not isinstance(primitive, Primitive):
        problem = f"The rules of {key!r} cannot be replaced."
        raise NotImplementedError(
            located(problem, "Make a Primitive of your own, or a custom_jvp.")
        )
    return primitive


def program_of(primitive: Primitive, types: Sequence[ArrayType], params: Any) -> Program:
    """What binding a primitive does, in the core's operations."""
    return trace_closed(lambda *operands: primitive.apply(operands, params), types)


class RuleTable(MutableMapping[Any, Rule]):
    """`install(primitive, rule)` puts a rule with JAX's signature into `rules`.

    Reading gives back what was assigned, or else `expose(primitive, our rule)`. One of JAX's own
    primitives has other parameters than ours, so its rule is `transform(primitive, *arguments)`.
    """

    def __init__(
        self,
        rules: dict[Primitive, Rule],
        install: Callable[[Primitive, Rule], Any],
        expose: Callable[[Primitive, Rule], Rule],
        transform: Rule,
    ) -> None:
        self._rules, self._install = rules, install
        self._expose, self._transform = expose, transform
        self._assigned: dict[Primitive, tuple[Rule, Rule]] = {}

    def __setitem__(self, key: Any, rule: Rule) -> None:
        primitive = core_primitive(key)
        self._install(primitive, rule)
        self._assigned[primitive] = rule, self._rules[primitive]

    def __getitem__(self, key: Any) -> Rule:
        primitive = key.core if isinstance(key, JaxPrimitive) else key
        if primitive in self._assigned:
            given, installed = self._assigned[primitive]
            if installed is self._rules.get(primitive):
                return given
        if not isinstance(key, JaxPrimitive):
            return self._expose(key, self._rules[key])
        if primitive and primitive not in self._rules:
            raise KeyError(key)
        return self._expose(key, functools.partial(self._transform, key))

    def __delitem__(self, key: Any) -> None:
        del self._rules[core_primitive(key)]
        self._assigned.pop(core_primitive(key), None)

    def __iter__(self) -> Iterator[Primitive]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)
