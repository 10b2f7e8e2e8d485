"""JAX's tables of rules, as views of ours that translate each rule's signature."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from functrace._jax_compat.jaxpr.primitive import JaxPrimitive
from functrace.core.errors import located
from functrace.core.primitive import Primitive, Rule


def core_primitive(key: Any) -> Primitive:
    """The primitive whose rules `key` stands for."""
    primitive = key.core if isinstance(key, JaxPrimitive) else key
    if not isinstance(primitive, Primitive):
        problem = f"The rules of {key!r} cannot be read or replaced."
        raise NotImplementedError(
            located(problem, "Make a Primitive of your own, or a custom_jvp.")
        )
    return primitive


class RuleTable(MutableMapping[Any, Rule]):
    """`install(primitive, rule)` puts a rule with JAX's signature into `rules`.

    Reading gives back what was assigned, or else `expose(primitive, our rule)`.
    """

    def __init__(
        self,
        rules: dict[Primitive, Rule],
        install: Callable[[Primitive, Rule], Any],
        expose: Callable[[Primitive, Rule], Rule],
    ) -> None:
        self._rules, self._install, self._expose = rules, install, expose
        self._assigned: dict[Primitive, tuple[Rule, Rule]] = {}

    def __setitem__(self, key: Any, rule: Rule) -> None:
        primitive = core_primitive(key)
        self._install(primitive, rule)
        self._assigned[primitive] = rule, self._rules[primitive]

    def __getitem__(self, key: Any) -> Rule:
        primitive = core_primitive(key)
        ours = self._rules[primitive]
        given, installed = self._assigned.get(primitive, (ours, None))
        return given if installed is ours else self._expose(primitive, ours)

    def __delitem__(self, key: Any) -> None:
        del self._rules[core_primitive(key)]
        self._assigned.pop(core_primitive(key), None)

    def __contains__(self, key: object) -> bool:
        return (key.core if isinstance(key, JaxPrimitive) else key) in self._rules

    def __iter__(self) -> Iterator[Primitive]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)
