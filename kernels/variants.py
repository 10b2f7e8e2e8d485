"""Code that serves many sizes: generated once for a step's structure, and found again by guards."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from functrace.core.eager import remember
from functrace.core.settings import config
from functrace.kernels.ir.sizes import Derivation, Formula
from functrace.kernels.ir.templates import Template, template_of

Product = TypeVar("Product")
# Takes a step with sizes for some numbers. Gives its code, and numbers that running it needs.
Generator = Callable[[Any, Derivation], tuple[Product, Sequence[Any]]]

_MAX_VARIANTS = 32  # of one structure
_MAX_USUAL = 256  # a larger number gains little from being fixed, and may recur by chance
_SMALL = range(-4, 5)  # steps and offsets, which decide the instructions


class _Variant(NamedTuple):
    """Number k of a step that it serves is item `sources[k]` of its inputs and then `fixed`."""

    product: Any
    inputs: list[int]
    fixed: list[Any]
    sources: list[int]
    formula: Formula
    example: list[Any]

    def outputs(self, numbers: list[Any]) -> list[Any] | None:
        given = [numbers[k] for k in self.inputs]
        pool = given + self.fixed
        return self.formula(given) if [pool[k] for k in self.sources] == numbers else None

    def leaves_open(self, position: int, number: Any) -> bool:
        """Whether this number varies in it, or has another value."""
        source = self.sources[position] - len(self.inputs)
        return source < 0 or self.fixed[source] != number


class Variants:
    """The code of one function's steps. A variant serves a step only if its guards hold, and all
    the numbers that it does not take at run time match. So which to take can be a mere guess: those
    that differ from the numbers of the `examples`, which are its kernels at another size."""

    def __init__(self, examples: Iterable[Any], matmuls: Iterable[Hashable] = ()) -> None:
        self.first_matmuls = frozenset(matmuls)  # the outlines of those at that size
        self._examples: dict[int, list[list[Any]]] = {}  # by the hash of their structure
        self._usual: set[Any] = set(_SMALL)
        for structure, numbers in map(template_of, examples):
            self._examples.setdefault(hash(structure), []).append(numbers)
            self._usual.update(x for x in numbers if type(x) is float or abs(x) <= _MAX_USUAL)
        self._known: dict[Hashable, list[_Variant]] = {}
        self.derived: dict[Hashable, Any] = {}  # what a back end has made of several steps' code
        # A power of two that divides the present sizes by chance, and so says nothing of others.
        self.luck = 1
        self.served = self.generated = 0  # running counts of steps

    def code_for(
        self, step: Any, options: Hashable, generate: Generator[Product], all_vary: bool = False
    ) -> tuple[Product, list[Any]]:
        """What `generate` gives, or gave before. After its numbers come the code's arguments.

        `options` stands for all else that `generate` depends on.
        """
        template = template_of(step)
        self.served += 1
        known = self._known.get(key := (template.structure, options), [])
        for variant in known:
            if (outputs := variant.outputs(template.numbers)) is not None:
                return variant.product, outputs
        alike = self._examples.get(hash(template.structure), [])
        keys = range(len(template.numbers)) if all_vary else self._guess(template, alike, known)
        earlier = [*alike, *(variant.example for variant in known)]
        factors = [_common_factor(self.luck, *same) for same in zip(template.numbers, *earlier)]
        try:
            variant = _generated(template, keys, factors, generate)
        except (TypeError, AttributeError, AssertionError):  # it needs plain numbers
            if config.check_programs:
                raise
            variant = _generated(template, [None] * len(keys), factors, generate)
        remember(self._known, key, [variant, *known[: _MAX_VARIANTS - 1]], 4096)
        self.generated += 1
        outputs = variant.outputs(template.numbers)
        assert outputs is not None
        return variant.product, outputs

    def _guess(
        self, template: Template, alike: list[list[Any]], known: list[_Variant]
    ) -> list[Any]:
        """Equal numbers share an input, which saves registers."""

        def is_fixed(k: int, x: Any) -> bool:
            is_usual = any(x == numbers[k] for numbers in alike) if alike else x in self._usual
            # A small power of two may be a scale that follows a size in steps, as a mean's does.
            is_scale = type(x) is float and x < 1 / 8 and math.frexp(x)[0] == 0.5
            return is_usual and not is_scale and not any(v.leaves_open(k, x) for v in known)

        return [None if is_fixed(k, x) else (type(x), x) for k, x in enumerate(template.numbers)]


def _generated(
    template: Template, keys: Sequence[Hashable], factors: list[int], generate: Generator[Any]
) -> _Variant:
    """Numbers with equal `keys` are one input, and those with None are fixed."""
    numbers, derivation = template.numbers, Derivation()
    positions = {key: k for k, key in enumerate(keys) if key is not None}
    inputs, fixed = list(positions.values()), [k for k, key in enumerate(keys) if key is None]
    places = {k: place for place, k in enumerate(inputs + fixed)}
    sources = [places[positions.get(key, k)] for k, key in enumerate(keys)]
    values = [numbers[k] for k in fixed]
    pool = [derivation.given(numbers[k], factors[k]) for k in inputs] + values
    product, results = generate(template.filled(pool[k] for k in sources), derivation)
    return _Variant(product, inputs, values, sources, derivation.formula(results), numbers)


def _common_factor(luck: int, number: Any, *earlier: Any) -> int:
    """With nothing to compare, allow for the luck of two axes."""
    if type(number) is not int:
        return 1
    return math.gcd(number, *earlier) if earlier else number // math.gcd(number, luck * luck)
