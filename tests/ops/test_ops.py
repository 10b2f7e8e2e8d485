"""Runs the checks of `checks.py` on the rows of every table in `tables/`.

The primitives get every kind of check, since all else is built from them. To keep the suite quick,
the other rows all get the eager first-order checks, and a sample of the rest, which
`--rotation SEED` chooses. `--thorough` runs everything on every row; with `--table AREA` that is
how to try a new one.
"""

import pytest

import functrace as ft
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from tests.ops import checks
from tests.ops.selection import table_rows
from tests.support.backends import EMITTERS, emitting

# "test_name[area.row]" or "test_jit[area.row-emitter]", and why it fails.
KNOWN_GAPS: dict[str, str] = {}

ROWS_IN_A_BATCH = 12  # a slow emitter compiles this many rows as one program
# Numba, NVRTC and a software driver would take too long over every row and type, so their sample
# has few variants.
SLOW_SAMPLES = 3
WGPU_TURNS = 6


def is_slow(emitter):
    return emitter in ("numba", "wgpu") or emitter == "cuda" and bool(why_cuda_is_unusable())


def slow_sample(row):
    """The row as a slow emitter draws for it: by one of a few seeds, all known to pass."""
    return row._replace(rotation=row.rotation._replace(seed=row.rotation.seed % SLOW_SAMPLES))


def batches(rows, emitter):
    """The rows that take this emitter, in the groups in which they are compiled."""
    if not is_slow(emitter) or all(row.rotation.thorough for row in rows):
        return [[row] for row in rows if row.takes(emitter, 3 if emitter == "simd" else 2)]
    chosen = [row for row in map(slow_sample, rows) if row.takes(emitter, 64)]
    if emitter != "cuda" and chosen:  # the primitives take turns
        turns = SLOW_SAMPLES if emitter == "numba" else WGPU_TURNS
        primitives = [row for row in chosen if row.full][rows[0].rotation.seed % turns :: turns]
        chosen = primitives + [row for row in chosen if not row.full]
    return [chosen[n : n + ROWS_IN_A_BATCH] for n in range(0, len(chosen), ROWS_IN_A_BATCH)]


def pytest_generate_tests(metafunc):
    test, rows = metafunc.function.__name__, table_rows(metafunc.config)
    applies = {
        "test_derivatives": lambda row: row.spec.differentiable,
        "test_values_on_wgpu": lambda row: row.rotation.thorough or row.drawn_for("eager", 150),
        "test_bad_inputs": lambda row: row.spec.bad_inputs,
    }
    rows = list(filter(applies.get(test), rows))

    def parameter(name, *values):
        reason = KNOWN_GAPS.get(f"{test}[{name}]")
        marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
        return pytest.param(*values, id=name, marks=marks)

    if "emitter" in metafunc.fixturenames:
        name = lambda batch: batch[0].id + " and on" * (len(batch) > 1)
        pairs = [(batch, emitter) for emitter in EMITTERS for batch in batches(rows, emitter)]
        metafunc.parametrize("rows, emitter", [parameter(f"{name(b)}-{e}", b, e) for b, e in pairs])
    else:
        metafunc.parametrize("row", [parameter(row.id, row) for row in rows])


def test_values(row):
    checks.check_values(row.spec, row.dtypes("values"))


def test_values_on_wgpu(row):
    with emitting("wgpu"):
        checks.check_values(row.spec, row.dtypes("values")[: None if row.rotation.thorough else 1])


def test_derivatives(row):
    checks.check_derivatives(row.spec, row.takes("derivatives", 8))


def test_vmap(row):
    checks.check_vmap(row.spec, row.takes("vmap", 8))


def test_bad_inputs(row):
    checks.check_bad_inputs(row.spec)


def jobs_for(row, emitter):
    """Pairs of an element type and what to compile for it."""
    if is_slow(emitter) and not row.rotation.thorough:
        dtype = row.rotation.choice(f"{row.id} {emitter} type", row.spec.dtypes)
        yield dtype, checks.plain_jobs(checks.cases_of(row.spec, dtype)[-1:])
        return
    first, *others = row.spec.dtypes
    cases = checks.cases_of(row.spec, first)
    yield first, checks.plain_jobs(cases if row.takes("samples", 4) else cases[:1])
    if row.takes("gradient", 6):
        yield first, checks.gradient_jobs(cases[0])
    if row.full and row.drawn_for("surrounded", 3):
        yield first, checks.surrounded_jobs(cases[0])
    for dtype in row.dtypes("jit")[1:] if others and row.takes("types", 4) else ():
        cases = checks.cases_of(row.spec, dtype)
        yield dtype, checks.plain_jobs(cases if row.rotation.thorough else cases[-1:])


def test_jit(rows, emitter):
    by_width = {}
    for row in rows:
        for dtype, jobs in jobs_for(row, emitter):
            by_width.setdefault(checks.is_wide(dtype), []).extend(jobs)
    lowerings = (ft.enable_x64(wide)(checks.lowering(jobs)) for wide, jobs in by_width.items())
    with checks.noting(f"in {[row.id for row in rows]}"), emitting(emitter, *lowerings):
        for wide, jobs in by_width.items():
            with ft.enable_x64(wide):
                checks.check_jit(jobs, "cpu" if emitter == "wgpu" else None)
