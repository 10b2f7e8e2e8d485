"""Calls of a jitted function that uses refs. Their contents are operands and results."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.refs import Ref, RefUses, lend, read, require_distinct, write
from functrace.core.tracing import interpret
from functrace.transforms.staging import Staged


class CallWithRefs:
    """A trace, which with `has_ref_arguments` is of `with_ref_arguments`. `donating` jits a
    function with its first argument donated, so that small writes are in place."""

    def __init__(
        self, staged: Staged, uses: RefUses, has_ref_arguments: bool, donating: Callable[[Any], Any]
    ) -> None:
        program, captures, self._tree = staged
        self._closed_over, count = list(uses.initial), len(captures) - len(uses.initial)
        self.captures, self._has_ref_arguments = captures[:count], has_ref_arguments
        arguments = self._tree.child(1).paths() if has_ref_arguments else []
        # Among the operands after the captures, in the order of the results.
        self._written = [len(uses.initial) + place for (place,) in arguments]
        self._written += map(self._closed_over.index, uses.written)
        places = [count + place for place in self._written]

        def _with_refs(donated: list[Array], others: list[Any]) -> list[Array]:
            lent = dict(zip(places, donated))
            return interpret(program, [lent.get(place, x) for place, x in enumerate(others)])

        self._run = donating(_with_refs)

    def __call__(self, leaves: Sequence[Any], arrays: list[Any]) -> Any:
        """`arrays` has the contents of the refs among `leaves`. It is emptied, since memory that
        anything else holds cannot be reused."""
        sources = [*self._closed_over, *leaves]
        require_distinct([x for x in sources if type(x) is Ref])
        operands: list[Any] = [*map(read, self._closed_over), *arrays]
        arrays.clear()
        for place in self._written:
            operands[place] = None
        donated = [lend(sources[place]) for place in self._written]
        results = self._run(donated, self.captures + operands)
        for place, x in zip(self._written, results[len(results) - len(donated) :]):
            write(sources[place], x)
        result = self._tree.unflatten(results[: self._tree.num_leaves])
        return result[0] if self._has_ref_arguments else result
