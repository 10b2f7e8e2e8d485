"""A formula gives what the recorded function would have, or refuses."""

import math

import pytest

from functrace.kernels.ir.sizes import Derivation, example_of, greatest, least, varies


def recorded(function, *examples):
    derivation = Derivation()
    return derivation.formula(function(*map(derivation.given, examples)))


@pytest.mark.parametrize(
    "function, served",
    [
        (lambda n, m: [n * m - 1, -(-n // 8), *divmod(n, m), 1 << n.bit_length(), n / 4], 144),
        (lambda n, m: [least(n, m), greatest(n, 3), abs(n - m), ~n & m, 2**m], 156),
        (lambda n, m: [min(n, m) if n % 2 else 0], 36),
        (lambda n, m: [sum(range(n)) + m], 13),
        (lambda n, m: [{7: 1}.get(n, 2) * m, len(f"{n}"), math.gcd(n, 14), len([0] * n)], 13),
    ],
)
def test_a_formula_is_right_wherever_its_guards_hold(function, served):
    formula = recorded(function, 7, 5)
    answers = {(n, m): formula([n, m]) for n in range(1, 13) for m in range(13)}
    answers = {sizes: found for sizes, found in answers.items() if found is not None}
    assert answers == {sizes: function(*sizes) for sizes in answers}
    assert len(answers) == served


def test_a_pinned_size_is_a_plain_number_and_an_example_pins_nothing():
    size = Derivation().given(7)
    assert example_of(size + 1) == 8 and varies(size + 1)
    assert hash(size) == 7 and not varies(size) and type(size + 1) is int
