"""Runs the checks of `checks.py` on the rows of every `table_*.py`.

The primitives get every check, since all else is built from them. To keep the suite quick, other
rows compile fewer samples, and take the slower emitters in a fixed rotation; `--thorough` lifts
both limits.
"""

import contextlib
import importlib
import pathlib
import zlib
from typing import NamedTuple

import pytest

import functrace as ft
from functrace.core.devices import why_cuda_is_unusable

from . import checks
from .spec import OpSpec

# "test_name[area.row]" or "test_jit[area.row-emitter]", and why it fails.
KNOWN_GAPS: dict[str, str] = {}

EMITTERS = {
    "simd": {"device": "cpu", "cpu_code": "simd"},
    "numba": {"device": "cpu", "cpu_code": "numba"},
    "cuda": {"device": "cuda"},
}
ROTATION = 8  # one library row in this many takes each slow emitter


class Row(NamedTuple):
    id: str
    spec: OpSpec
    full: bool
    thorough: bool

    def takes(self, emitter):
        quick = emitter == "simd" or emitter == "cuda" and not why_cuda_is_unusable()
        return self.full or quick or zlib.crc32(f"{self.id} {emitter}".encode()) % ROTATION == 0


def table_rows(config):
    tables = pathlib.Path(__file__).parent.glob("table_*.py")
    areas = config.getoption("table") or sorted(path.stem.removeprefix("table_") for path in tables)
    thorough = config.getoption("thorough")
    return [
        Row(f"{area}.{spec.name}", spec, thorough or area == "primitives", thorough)
        for area in areas
        for spec in importlib.import_module(f"{__package__}.table_{area}").SPECS
    ]


def pytest_generate_tests(metafunc):
    test, rows = metafunc.function.__name__, table_rows(metafunc.config)
    applies = {
        "test_derivatives": lambda row: row.spec.differentiable,
        "test_bad_inputs": lambda row: row.spec.bad_inputs,
    }
    rows = list(filter(applies.get(test), rows))

    def parameter(name, *values):
        reason = KNOWN_GAPS.get(f"{test}[{name}]")
        marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
        return pytest.param(*values, id=name, marks=marks)

    if "emitter" in metafunc.fixturenames:
        pairs = [(row, emitter) for row in rows for emitter in EMITTERS if row.takes(emitter)]
        metafunc.parametrize("row, emitter", [parameter(f"{r.id}-{e}", r, e) for r, e in pairs])
    else:
        metafunc.parametrize("row", [parameter(row.id, row) for row in rows])


def test_values(row):
    checks.check_values(row.spec)


def test_derivatives(row):
    checks.check_derivatives(row.spec, row.full)


def test_vmap(row):
    checks.check_vmap(row.spec, row.full)


def test_bad_inputs(row):
    checks.check_bad_inputs(row.spec)


def jobs_for(row, emitter):
    """What to compile, grouped by whether it needs 64-bit mode."""
    spec, jobs = row.spec, {False: [], True: []}
    slow = emitter == "numba" or emitter == "cuda" and why_cuda_is_unusable()
    everything = row.thorough or row.full and not slow
    for position, dtype in enumerate(spec.dtypes):
        cases, group = checks.cases_of(spec, dtype), jobs[checks.is_wide(dtype)]
        if everything or position == 0 and not slow:
            group += checks.plain_jobs(cases)
        elif position == 0 or row.full:
            group += checks.plain_jobs(cases[-1:])
        elif position == 1 + zlib.crc32(row.id.encode()) % (len(spec.dtypes) - 1) and not slow:
            group += checks.plain_jobs(cases[:1])
        if position == 0 and (everything or not slow):
            group += checks.gradient_jobs(cases[0])
        if position == 0 and everything:
            group += checks.surrounded_jobs(cases[0])
    return {wide: group for wide, group in jobs.items() if group}


@contextlib.contextmanager
def emitting(emitter, lower):
    """Use this emitter. With no GPU, only compile what `lower()` gives, and skip the test."""
    if emitter == "cuda" and why_cuda_is_unusable():
        pytest.importorskip("cuda.bindings.nvrtc")
        lower().compile(device="cuda")
        pytest.skip(f"compiled but not run, as {why_cuda_is_unusable()}")
    with contextlib.ExitStack() as settings:
        for name, value in EMITTERS[emitter].items():
            settings.enter_context(ft.config.override(name, value))
        yield


def test_jit(row, emitter):
    with emitting(emitter, None):
        for wide, jobs in jobs_for(row, emitter).items():
            with ft.config.override("enable_x64", wide):
                checks.check_jit(jobs)
