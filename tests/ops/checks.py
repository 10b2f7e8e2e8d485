"""The checks that every row of the operation table goes through."""

import contextlib
import functools

import numpy as np
import pytest

import functrace as ft
from functrace.core import dtypes, trees
from functrace.core.array import to_device
from functrace.core.conversion import as_array
from functrace.core.devices import current_device
from functrace.primitives import control, movement, pointwise, reductions
from functrace.test_util import check_grads
from functrace.transforms.staging import stage
from tests.ops.spec import Maker

TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-5, "float64": 1e-11}
LANES = 3


def is_inexact(x):
    return x.dtype in dtypes.INEXACT


def is_wide(dtype):
    return dtypes.to_real(np.dtype(dtype)).itemsize == 8


def widened(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64) if is_inexact(x) else x


def precision_of(dtype):
    """64-bit types are tested as their users would run them."""
    return ft.config.override("enable_x64", is_wide(dtype))


@contextlib.contextmanager
def noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


class Case:
    """One sample of a row. Its NumPy arrays are the operands; other leaves stay as they are."""

    def __init__(self, spec, dtype, arguments):
        self.spec, self.dtype = spec, np.dtype(dtype)
        self.leaves, self.tree = trees.flatten(tuple(arguments))
        self.places = [
            i for i, leaf in enumerate(self.leaves) if isinstance(leaf, (np.ndarray, np.generic))
        ]
        self.values = [np.asarray(self.leaves[i]) for i in self.places]

    def __str__(self):
        return f"{self.spec.name}({', '.join(f'{x.dtype}{list(x.shape)}' for x in self.values)})"

    def arguments(self, operands):
        given = dict(zip(self.places, operands, strict=True))
        return self.tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def __call__(self, *operands):
        """The results of the operation, as a flat list."""
        return trees.leaves(self.spec.fn(*self.arguments(operands)))

    def smooth(self, *operands):
        """The results that have derivatives, with zeros for their infinities and NaNs."""
        results = [as_array(y) for y in self(*operands)]
        return [
            pointwise.select(y - y == 0, y, pointwise.like(y, 0)) for y in results if is_inexact(y)
        ]

    def loss(self, *operands):
        """A real scalar that gives each element of each result a different weight."""
        total = 0.0
        for y in self.smooth(*operands):
            y = y * Maker(y.dtype, seed=7)(*y.shape)
            y = pointwise.real(y) if y.dtype in dtypes.COMPLEX else y
            total = total + reductions.sum_over(y, range(y.ndim))
        return total

    @property
    def inexact(self):
        """The positions of the operands to differentiate."""
        return [i for i, x in enumerate(self.values) if is_inexact(x) and self.spec.differentiable]

    def gradient(self, *operands):
        return list(ft.grad(self.loss, self.inexact)(*operands))

    def lanes(self):
        """Other draws of this row's first sample, for a batch."""
        drawn = [cases_of(self.spec, self.dtype, seed)[0].values for seed in range(LANES)]
        shapes = lambda values: [x.shape for x in values]
        return [
            values if shapes(values) == shapes(self.values) else self.values for values in drawn
        ]


def cases_of(spec, dtype, seed=0):
    return [Case(spec, dtype, arguments) for arguments in spec.samples(Maker(dtype, seed))]


def first_case(spec):
    return cases_of(spec, spec.dtypes[0])[0]


def placed(values):
    return [to_device(as_array(x), current_device()) for x in values]


def to_numpy(x):
    return x.host_value("A test") if isinstance(x, ft.Array) else np.asarray(x)


def tolerance_of(dtype):
    return TOLERANCES.get(dtypes.to_real(dtype).name, 0)


def assert_close(found, expected, factor):
    assert found.shape == expected.shape
    if not is_inexact(found):
        np.testing.assert_array_equal(found, expected.astype(found.dtype))
        return
    tolerance = factor * max(tolerance_of(found.dtype), tolerance_of(expected.dtype))
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype)  # it may overflow there
        np.testing.assert_allclose(widened(found), widened(rounded), tolerance, tolerance)


def assert_same(found, expected, factor):
    """Two ways of computing a list of arrays agree."""
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        with noting(f"in result {position}"):
            a, b = (to_numpy(as_array(x)) if np.isscalar(x) else to_numpy(x) for x in (a, b))
            assert a.dtype == b.dtype
            assert_close(a, b, factor)


def assert_plausible_dtype(found, reference, tested):
    """NumPy decides the kind of a result. It decides the width too, unless it chose 64 bits."""
    kind = lambda dtype: "f" if dtype in dtypes.FLOATING else dtype.kind.replace("u", "i")
    assert kind(found) == kind(reference), f"got {found} where the reference gives {reference}"
    if is_wide(reference) and reference in dtypes.INEXACT and tested in dtypes.INEXACT:
        assert found == (dtypes.to_complex if found.kind == "c" else dtypes.to_real)(tested)
    elif is_wide(reference):
        assert is_wide(tested) or not is_wide(found), f"{found} without enable_x64"
    elif tested in dtypes.INEXACT and found in dtypes.INEXACT:
        assert found == reference
    elif found in dtypes.INTEGER and tested != dtypes.bool_:
        assert found == reference or is_wide(tested) and is_wide(found)


def bits_of(result):
    x = as_array(result)
    return x.type, x.device, x.host_value("A test").tobytes()


def assert_repeats(case, operands):
    """The second call is recorded, and the third replayed. A GPU repeats its bits only if asked."""
    with ft.config.override("deterministic", True):
        first, _, third = (list(map(bits_of, case(*operands))) for _ in range(3))
    assert first == third


def check_values(spec, element_types=None):
    """Eager results match the reference and repeat exactly, and tracing predicts their types."""
    for dtype in element_types or spec.dtypes:
        for number, case in enumerate(cases_of(spec, dtype)):
            with precision_of(dtype), noting(f"in sample {number}: {case}"):
                with np.errstate(all="ignore"):
                    expected = spec.reference(*case.arguments([widened(x) for x in case.values]))
                operands = placed(case.values)
                found = case(*operands)
                for ours, theirs in zip(found, trees.leaves(expected), strict=True):
                    ours, theirs = to_numpy(as_array(ours)), np.asarray(theirs)
                    assert_plausible_dtype(ours.dtype, theirs.dtype, case.dtype)
                    assert_close(ours, theirs, spec.tolerance)
                assert_repeats(case, operands)
                assert_same(operands, placed(case.values), 0)
                outline = lambda results: [(y.shape, y.dtype) for y in results]
                assert outline(ft.eval_shape(case, *operands)) == outline(map(as_array, found))


def check_derivatives(spec, full):
    """Both modes in float64. A `full` check goes to second order, and takes each operand alone."""
    complex_types = [dtype for dtype in spec.dtypes if np.dtype(dtype).kind == "c"]
    for dtype in dict.fromkeys([spec.dtypes[0], *complex_types[: 1 if full else 0]]):
        case = cases_of(spec, dtype)[0]
        subsets = [case.inexact] + [[i] for i in case.inexact if full and len(case.inexact) > 1]
        with precision_of(np.float64):
            operands = placed(map(widened, case.values))
            for subset in filter(None, subsets):

                def chosen(*xs, case=case, subset=subset, operands=operands):
                    given = dict(zip(subset, xs))
                    return case.smooth(*(given.get(i, x) for i, x in enumerate(operands)))

                order, limit = 2 if full and subset is subsets[0] else 1, 1e-5 * spec.tolerance
                with noting(f"in operands {subset} of {case}"):
                    check_grads(
                        chosen, [operands[i] for i in subset], order, atol=limit, rtol=limit
                    )


def _looped(function, lanes):
    results = [[to_numpy(as_array(y)) for y in function(*placed(lane))] for lane in lanes]
    return [np.stack(same) for same in zip(*results)]


def _stacked(lanes, axes):
    columns = zip(zip(*lanes), axes)
    return placed(same[0] if axis is None else np.stack(same, axis) for same, axis in columns)


def check_vmap(spec, full):
    """vmap equals a Python loop, for operands mapped first, last or not at all.

    A `full` check has more layouts, and combines vmap with grad in both orders.
    """
    case = first_case(spec)
    count, lanes = len(case.values), case.lanes()
    layouts = [(0,) * count] * full + [(-1,) * count]
    for i in range(count):
        layouts.append(tuple(0 if j == i else None for j in range(count)))
        if full:
            layouts.append(tuple(None if j == i else -1 for j in range(count)))
    with precision_of(case.dtype):
        for axes in dict.fromkeys(layouts):
            with noting(f"with in_axes={axes} in {case}"):
                shared = [
                    [first if axis is None else x for x, first, axis in zip(lane, lanes[0], axes)]
                    for lane in lanes
                ]
                found = ft.vmap(case, axes, axis_size=LANES)(*_stacked(shared, axes))
                assert_same(found, _looped(case, shared), spec.tolerance)
        if full and case.inexact and case.smooth(*placed(case.values)):
            operands, expected = _stacked(lanes, layouts[0]), _looped(case.gradient, lanes)
            total = lambda *xs: reductions.sum_over(ft.vmap(case.loss)(*xs), [0])
            with noting(f"in vmap of grad of {case}"):
                assert_same(ft.vmap(case.gradient)(*operands), expected, 10 * spec.tolerance)
            with noting(f"in grad of vmap of {case}"):
                assert_same(ft.grad(total, case.inexact)(*operands), expected, 10 * spec.tolerance)


def _turned(x):
    """A view that reverses the axes and each one's direction. It is its own inverse."""
    x = as_array(x)
    axes = tuple(range(x.ndim))
    return movement.flip(movement.permuted(x, axes[::-1]), axes=axes)


def _between_views(case, *operands):
    return [_turned(y) for y in case(*map(_turned, operands))]


def _inside_scan(case, *sequences):
    types = [x.type.with_shape(x.shape[1:]) for x in sequences]
    body, captures, _ = stage(case, types, "a scan")
    layout = {"fixed": len(captures), "carries": 0, "length": LANES, "reverse": False}
    return control.scan(*captures, *sequences, body=body, **layout)


class Job:
    """A function to compile, and NumPy operands for it."""

    def __init__(self, label, function, values, factor):
        self.label, self.function, self.values, self.factor = label, function, values, factor


def plain_jobs(cases):
    return [Job(str(case), case, case.values, case.spec.tolerance) for case in cases]


def gradient_jobs(case):
    with precision_of(case.dtype):
        if not case.inexact or not case.smooth(*placed(case.values)):
            return []
    return [Job(f"grad of {case}", case.gradient, case.values, 10 * case.spec.tolerance)]


def surrounded_jobs(case):
    """The operation between views, and as the body of a loop."""
    turned = [np.flip(x.T).copy() for x in case.values]
    stacked = [np.stack(same) for same in zip(*case.lanes())]
    forms = {"between views": (_between_views, turned), "inside scan": (_inside_scan, stacked)}
    return [
        Job(f"{case} {name}", functools.partial(form, case), values, case.spec.tolerance)
        for name, (form, values) in forms.items()
    ]


def together(jobs):
    """One jitted function for many jobs, since each compilation has a fixed cost."""
    return ft.jit(lambda operands: [job.function(*xs) for job, xs in zip(jobs, operands)])


def lowering(jobs):
    return lambda: together(jobs).lower([job.values for job in jobs])


def check_jit(jobs, eager_device=None):
    """Compiled results equal eager ones, and the operands are left as they were.

    A device that compiles its eager operations too is compared with another, the `eager_device`.
    """
    operands = [placed(job.values) for job in jobs]
    results = together(jobs)(operands)
    for job, xs, found in zip(jobs, operands, results):
        with noting(f"in {job.label}"), ft.default_device(eager_device or current_device()):
            assert_same(xs, given := placed(job.values), 0)
            assert_same(found, job.function(*given), job.factor)


def check_bad_inputs(spec):
    for arguments, error, pattern in spec.bad_inputs:
        case = Case(spec, spec.dtypes[0], arguments)
        with noting(f"in {case}"), pytest.raises(error, match=pattern):
            case(*placed(case.values))
