"""The suite's own rules: tests share helpers through tests/support, and the sample rotates."""

import re

from tests.support.processes import ROOT
from tests.support.rotation import Rotation


def test_no_module_imports_a_test_module():
    pattern = re.compile(r"^\s*(from|import) tests\b.*\btest_", re.MULTILINE)
    assert [p for p in (ROOT / "tests").rglob("*.py") if pattern.search(p.read_text("utf-8"))] == []


def test_seeds_draw_different_samples_that_together_cover_everything():
    names = range(100)
    taken = lambda rotation: frozenset(name for name in names if rotation.takes(name, 8))
    sampled = lambda rotation: frozenset(rotation.sample("some", names, 12))
    for draw in taken, sampled:
        samples = {draw(Rotation(seed)) for seed in range(100)}
        assert len(samples) == 100 and max(map(len, samples)) < 30
        assert draw(Rotation(7)) in samples
        assert frozenset.union(*samples) == draw(Rotation(0, thorough=True)) == set(names)


def test_draws_for_different_checks_are_independent():
    """Otherwise a check that is drawn only along with another might never run."""
    pairs = {(r.takes("row jit", 2), r.takes("row gradient", 6)) for r in map(Rotation, range(99))}
    assert len(pairs) == 4
