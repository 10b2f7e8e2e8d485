"""jvp, vjp, grad and their relatives. Reverse mode is JVP, partial evaluation, transposition."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.axes import checked_axes
from functrace.core.constraints import constrained
from functrace.core.conversion import as_array, is_array_like, is_python_scalar
from functrace.core.devices import current_device, load
from functrace.core.eager import remember
from functrace.core.errors import ShapeError, entry_point, located
from functrace.core.float0 import is_float0
from functrace.core.meshes import NO_MESH, mesh_context
from functrace.core.primitive import Linear, state
from functrace.core.program import Program
from functrace.core.refs import RefUses
from functrace.core.replay import replayed
from functrace.core.shardings import NamedSharding
from functrace.core.structural_keys import structure_of
from functrace.core.tracing import Input, interpret, trace
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.movement import full, zeros
from functrace.primitives.operators import cast, is_wide_scalar, narrowed
from functrace.primitives.replicas import corrected, varying_like
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.custom_calls import expand_linear_calls
from functrace.transforms.autodiff.jvp import evaluate_jvp
from functrace.transforms.autodiff.partial_eval import partial_eval
from functrace.transforms.autodiff.symbolic_zeros import user_tangent
from functrace.transforms.autodiff.transpose import evaluate_transpose
from functrace.transforms.flags import flagged, presence, present, spread
from functrace.transforms.signatures import LikeFunction, P, R
from functrace.transforms.staging import argument_array, argument_arrays, leaf_name, name_of, stage
from functrace.transforms.wrappers import transform, transform_of

_INPUT_SHARDINGS = "functrace.transforms.sharding.explicit_axes:input_shardings"
_REQUIRE_NO_TERMS = "functrace.transforms.sharding.traced_variance:require_no_terms"
_MAX_DIFFERENTIATORS = 64
_differentiators: dict[Hashable, Callable[..., Any]] = {}


class _Subject(NamedTuple):
    """A function traced at the point where it is to be differentiated."""

    program: Program
    captures: list[Array]
    primals: list[Array]
    in_tree: Tree
    out_tree: Tree
    rebuild: Any = None  # a function from the program's outputs to (result, aux)

    @property
    def result_types(self) -> list[ArrayType]:
        return self.program.output_types[: self.out_tree.num_leaves]


def _trace_at(
    transform: str,
    function: Callable[..., Any],
    arguments: dict[int, Any],
    call: Callable[..., Any],
    has_aux: bool,
) -> _Subject:
    """Trace `call(*arguments.values())`. The keys are positions in the user's `function`."""
    leaves, in_tree = trees.flatten(tuple(arguments.values()))
    describe = functools.partial(leaf_name, function, arguments)
    primals = argument_arrays(leaves, describe)
    if NamedSharding._any_unreduced and transform in ("grad", "vjp"):
        load(_REQUIRE_NO_TERMS)(primals)
    aux_leaves: list[Any] = []
    aux_trees: list[Tree] = []

    def flat(*inputs: Array) -> tuple[Any, list[Array]]:
        if mesh_context() is not NO_MESH and (explicit := load(_INPUT_SHARDINGS)(primals)):
            inputs = tuple(map(constrained, inputs, explicit))  # a gradient has its primal's type
        result, aux = call(*in_tree.unflatten(inputs)), None
        if has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                problem = f"With has_aux=True, `{name_of(function)}` must return (result, aux)."
                raise TypeError(located(problem, f"It returned a {type(result).__name__}."))
            result, aux = result
        found, aux_tree = trees.flatten(aux)
        aux_leaves.extend(None if isinstance(leaf, Array) else leaf for leaf in found)
        aux_trees.append(aux_tree)
        return result, [leaf for leaf in found if isinstance(leaf, Array)]

    inputs = [Input(x.type, x, differentiated=x.dtype in dtypes.INEXACT) for x in primals]
    refs = RefUses(has_values=True)
    name, shows_residuals = f"{transform} of `{name_of(function)}`", transform == "linearize"
    staged = stage(flat, inputs, name, describe, refs=refs, captures_scalars=shows_residuals)

    def rebuild(outputs: list[Array]) -> tuple[Any, Any]:
        result, arrays = staged.tree.unflatten(refs.commit(outputs))
        remaining = iter(arrays)
        aux = [next(remaining) if leaf is None else leaf for leaf in aux_leaves]
        return result, aux_trees[0].unflatten(aux)

    out_tree = staged.tree.child(0)
    return _Subject(staged.program, staged.captures, primals, in_tree, out_tree, rebuild)


def _accept(what: str, values: Any, tree: Tree, types: Sequence[ArrayType]) -> list[Array | None]:
    """Flatten the user's tangents or cotangents, which must mirror `tree` and `types`."""
    leaves, found = trees.flatten(values)
    if found != tree:
        problem = f"The {what}s must have the structure {tree}, but they have {found}."
        raise ShapeError(located(problem))
    accepted: list[Array | None] = []
    for position, (leaf, type) in enumerate(zip(leaves, types)):
        if what == "tangent" and type.dtype not in dtypes.INEXACT and not is_float0(leaf):
            name = what + trees.leaf_paths(tree)[position]
            problem = f"The {name} would be ignored, since its primal has type {type}."
            remedy = "Write 3.0 for 3, or give the tangent np.zeros(shape, functrace.float0)."
            raise TypeError(located(problem, remedy))
        if type.dtype not in dtypes.INEXACT or is_float0(leaf):
            accepted.append(None)
            continue
        given = as_array(leaf, f"A {what}").type
        dtype = dtypes.canonicalize(type.dtype) if is_wide_scalar(type) else type.dtype
        adapts = (
            given.weak_type or isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype == dtype
        )
        if given.shape != type.shape or given.dtype != dtype and not adapts:
            name = what + trees.leaf_paths(tree)[position]
            expected = ArrayType(type.shape, dtype)
            raise ShapeError(
                located(f"The {name} has type {given}, but must have type {expected}.")
            )
        accepted.append(cast(leaf, type.dtype, given.weak_type))
    return accepted


def _deliver(values: Sequence[Array | None], tree: Tree, types: Sequence[ArrayType]) -> Any:
    def leaf(value: Array | None, type: ArrayType) -> Any:
        value = user_tangent(value, type)
        return narrowed(cast(value, type.dtype, weak=True)) if is_wide_scalar(type) else value

    return tree.unflatten(list(map(leaf, values, types)))


def _trace_jvp(
    subject: _Subject, nonzero: Sequence[bool]
) -> tuple[Program, list[Array], list[bool]]:
    """A program from (known values, nonzero tangents) to (outputs, nonzero tangents of the result),
    those known values, and which of the result's tangents are nonzero."""
    values = subject.captures + subject.primals
    found: list[bool] = []

    def both(*arguments: Array) -> list[Array]:
        tangents = [None] * len(subject.captures) + spread(arguments[len(values) :], nonzero)
        outputs, out_tangents = evaluate_jvp(subject.program, arguments[: len(values)], tangents)
        out_tangents = out_tangents[: subject.out_tree.num_leaves]
        found.extend(presence(out_tangents))
        return outputs + present(out_tangents)

    # The links let a custom rule branch on its primals.
    inputs = [Input(x.type, x) for x in values]
    inputs += [Input(x.type) for x in flagged(subject.primals, nonzero)]
    program, captures = trace(both, inputs)
    return program, captures + values, found


class _Linearized(NamedTuple):
    """`linear` maps (residuals, tangents of inexact primals) to the result's nonzero tangents."""

    outputs: list[Array]
    linear: Program
    residuals: list[Array]
    inexact: list[bool]
    nonzero: list[bool]


def _linearize(subject: _Subject) -> _Linearized:
    inexact = [x.dtype in dtypes.INEXACT for x in subject.primals]
    program, known, nonzero = _trace_jvp(subject, inexact)
    count = len(subject.program.outputs)
    unknown = (False,) * len(known) + (True,) * sum(inexact)
    halves = partial_eval(program, unknown, force=(False,) * count + (True,) * sum(nonzero))
    if any(halves.unknown_outputs[:count]):
        problem = "A custom derivative rule returned a primal result that depends on its tangents."
        raise TypeError(located(problem))
    values = interpret(halves.known, known)
    return _Linearized(values[:count], halves.unknown, values[count:], inexact, nonzero)


def _restored(residuals: Sequence[Any], linear: Program) -> list[Array]:
    """A Python float among them was narrowed, if they have since been arguments of a transform."""
    wide = {k: var.type for k, var in enumerate(linear.inputs) if is_wide_scalar(var.type)}
    return [
        cast(argument_array(x, str), wide[k].dtype, weak=True) if k in wide else as_array(x)
        for k, x in enumerate(residuals)
    ]


def _pullback(subject: _Subject, linearized: _Linearized) -> Callable[[Any], Any]:
    types = [x.type for x in subject.primals]
    in_tree, out_tree, result_types = subject.in_tree, subject.out_tree, subject.result_types
    outputs, linear, saved, inexact, nonzero = linearized
    axes, count, results_at = checked_axes(), len(saved), len(saved) + sum(inexact)
    if axes:  # inside shard_map, the primals show which cotangents the devices share
        saved = [
            *saved,
            *flagged(subject.primals, inexact),
            *flagged(outputs[: len(nonzero)], nonzero),
        ]

    @entry_point
    def pull_back(residuals: list[Array], cotangent: Any) -> Any:
        given = flagged(_accept("cotangent", cotangent, out_tree, result_types), nonzero)
        known = [*_restored(residuals[:count], linear), *map(as_array, residuals[count:])]
        arguments: list[Any] = [*known[:count], *map(Linear, flagged(types, inexact))]
        cotangents = corrected(given, known[results_at:], "share", axes)
        results = evaluate_transpose(linear, arguments, cotangents)[count:]
        whole = corrected(results, known[count:results_at], "sum", axes)
        if axes:  # even a gradient of zeros differs where its primal does
            pairs = zip(whole, known[count:results_at])
            whole = [varying_like(zeros(like.type), like) if x is None else x for x, like in pairs]
        return _deliver(spread(whole, inexact), in_tree, types)

    return trees.Partial(pull_back, saved)


@entry_point
def jvp(
    fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Forward mode: `fun(*primals)`, and its derivative in the direction of `tangents`.

    `primals` and `tangents` are tuples with an entry for each argument, and match in structure,
    shapes and types. With `has_aux`, `fun` returns (result, aux), and aux comes back as a third
    value.

    >>> value, slope = ft.jvp(lambda x, y: x * y, (3.0, 4.0), (1.0, 0.0))
    >>> value.item(), slope.item()
    (12.0, 4.0)
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError(located("jvp needs primals and tangents as tuples, one entry an argument."))
    subject = _trace_at("jvp", fun, dict(enumerate(primals)), fun, has_aux)
    given = _accept("tangent", tuple(tangents), subject.in_tree, [x.type for x in subject.primals])
    program, known, nonzero = _trace_jvp(subject, presence(given))
    values = interpret(expand_linear_calls(program), known + present(given))
    count = len(subject.program.outputs)
    result, aux = subject.rebuild(values[:count])
    tangent = _deliver(spread(values[count:], nonzero), subject.out_tree, subject.result_types)
    return (result, tangent, aux) if has_aux else (result, tangent)


@entry_point
def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from tangents to the result's tangent at that point.

    Each call of that function gives the tangent that `jvp` would, without evaluating `fun` again,
    at the cost of keeping intermediate values. With `has_aux`, `fun` returns (result, aux), and aux
    comes back as a third value.

    >>> value, slope = ft.linearize(lambda x: x * x, 3.0)
    >>> slope(1.0).item(), slope(10.0).item()
    (6.0, 60.0)
    """
    subject = _trace_at("linearize", fun, dict(enumerate(primals)), fun, has_aux)
    outputs, linear, residuals, inexact, nonzero = _linearize(subject)
    types, result_types = [x.type for x in subject.primals], subject.result_types
    in_tree, out_tree = subject.in_tree, subject.out_tree

    @entry_point
    def push_forward(residuals: list[Array], *tangents: Any) -> Any:
        given = flagged(zip(_accept("tangent", tangents, in_tree, types), types), inexact)
        arguments = [
            *_restored(residuals, linear),
            *(zeros(t) if x is None else x for x, t in given),
        ]
        results = interpret(expand_linear_calls(linear), arguments)
        return _deliver(spread(results, nonzero), out_tree, result_types)

    result, aux = subject.rebuild(outputs)
    function = trees.Partial(push_forward, residuals)
    return (result, function, aux) if has_aux else (result, function)


@entry_point
def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Reverse mode: `fun(*primals)`, and a function from its cotangent to the arguments'.

    That function takes a cotangent shaped like the result, and returns a tuple with an entry for
    each of `primals`: the cotangent times the Jacobian. With `has_aux`, `fun` returns (result,
    aux), and aux comes back as a third value.

    >>> value, pull_back = ft.vjp(lambda x: x * x, jnp.array([1.0, 2.0]))
    >>> pull_back(jnp.array([1.0, 10.0]))
    (Array([ 2., 40.], dtype=float32),)
    """
    subject = _trace_at("vjp", fun, dict(enumerate(primals)), fun, has_aux)
    linearized = _linearize(subject)
    result, aux = subject.rebuild(linearized.outputs)
    function = _pullback(subject, linearized)
    return (result, function, aux) if has_aux else (result, function)


@entry_point
def linear_transpose(fun: Callable[..., Any], *primals: Any) -> Callable[[Any], Any]:
    """The transpose of a linear function. Only the shapes and types of `primals` matter."""
    leaves, in_tree = trees.flatten(primals)
    types = [leaf_type(leaf) for leaf in leaves]
    name = f"linear_transpose of `{name_of(fun)}`"
    program, captures, out_tree = stage(lambda *xs: fun(*in_tree.unflatten(xs)), types, name)
    if any(type.dtype not in dtypes.INEXACT for type in types + program.output_types):
        raise TypeError(
            located("linear_transpose needs floating or complex arguments and results.")
        )

    axes = checked_axes() if all(isinstance(leaf, Array) for leaf in leaves) else ()
    outputs, points = (interpret(program, [*captures, *leaves]), leaves) if axes else ([], [])

    @entry_point
    def transposed(captures: list[Array], cotangent: Any) -> Any:
        given = _accept("cotangent", cotangent, out_tree, program.output_types)
        cotangents = corrected(given, outputs, "share", axes)
        arguments: list[Any] = [*_restored(captures, program), *map(Linear, types)]
        results = evaluate_transpose(program, arguments, cotangents)
        return _deliver(corrected(results[len(captures) :], points, "sum", axes), in_tree, types)

    return trees.Partial(transposed, captures)


def choose_arguments(
    fun: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: Any
) -> tuple[dict[int, Any], Callable[..., Any]]:
    """The arguments at `argnums` by position, and `fun` as a function of just those."""
    numbers = [argnums] if isinstance(argnums, (int, np.integer)) else list(argnums)
    if not all(-len(args) <= number < len(args) for number in numbers):
        problem = f"argnums={argnums}, but `{name_of(fun)}` got {len(args)} positional arguments."
        raise TypeError(located(problem, "Pass the arguments to differentiate by position."))
    chosen = {number % len(args): args[number] for number in numbers}
    if len(chosen) != len(numbers):
        raise ValueError(located(f"argnums={argnums} names an argument twice."))

    def call(*values: Any) -> Any:
        given = dict(zip(chosen, values))
        return fun(*(given.get(position, arg) for position, arg in enumerate(args)), **kwargs)

    return chosen, call


def check_differentiable(
    transform: str, fun: Any, arguments: dict[int, Any], holomorphic: bool, allow_int: bool
) -> None:
    for position, leaf in enumerate(trees.leaves(tuple(arguments.values()))):
        name = functools.partial(leaf_name, fun, arguments, position)
        known = is_array_like(leaf) and not is_python_scalar(leaf)
        dtype = leaf_type(leaf).dtype if known else argument_array(leaf, name).dtype
        if holomorphic and dtype not in dtypes.COMPLEX:
            problem = f"With holomorphic=True, the argument {name()} must be complex, not {dtype}."
            raise TypeError(located(problem))
        if dtype not in dtypes.INEXACT and not allow_int:
            raise TypeError(
                located(
                    f"{transform} needs floating or complex arguments, but {name()} is {dtype}.",
                    "Convert it (write 3.0 for 3), leave it out of argnums, or set allow_int=True.",
                )
            )


def _check_scalar_result(fun: Any, subject: _Subject, holomorphic: bool) -> None:
    name, types = name_of(fun), subject.result_types
    if not subject.out_tree.is_leaf() or types[0].ndim:
        found = types[0] if subject.out_tree.is_leaf() else subject.out_tree.unflatten(types)
        raise TypeError(
            located(
                f"grad needs a scalar result, but `{name}` returned {found}.",
                "Reduce it with .sum() or .mean(), pass has_aux=True to return more beside it, "
                "or use jacrev or vjp.",
            )
        )
    if types[0].dtype not in (dtypes.COMPLEX if holomorphic else dtypes.FLOATING):
        wanted = "complex" if holomorphic else "real floating"
        problem = f"grad needs a {wanted} result, but `{name}` returned {types[0].dtype}."
        raise TypeError(located(problem, "Convert it, or for a complex one set holomorphic=True."))


def _differentiator(subject: _Subject) -> Callable[..., Any]:
    """A function from (captures, primals) to the program's outputs and the first one's gradients.

    A loop that calls `grad` outside jit traces equal programs, which share one that is replayed.
    Programs with bodies or custom rules do not, as a rule is Python that may differ each time.
    """
    count, program = len(subject.captures), subject.program
    is_shared = state.trace is None and all(e.primitive.is_plain for e in program.equations)
    key = is_shared and (count, structure_of(program))
    if known := _differentiators.get(key):
        return known
    flat_tree, out_tree = trees.flatten([0] * len(subject.primals))[1], subject.out_tree

    def differentiate(*arrays: Array) -> tuple[list[Array], list[Any]]:
        point = _Subject(program, [*arrays[:count]], [*arrays[count:]], flat_tree, out_tree)
        linearized, (type,) = _linearize(point), point.result_types
        one, value = full((), 1, type.dtype, type.weak_type), linearized.outputs[0]
        # The backward pass must start where the forward one ended, not where new arrays go.
        if value.__class__ is ConcreteArray and value.device is not current_device():
            one = to_device(Constant(np.ones((), type.dtype), type), value.device)
        return linearized.outputs, _pullback(point, linearized)(one)

    if not is_shared:
        return differentiate
    remember(_differentiators, key, shared := replayed(differentiate), _MAX_DIFFERENTIATORS)
    return shared


@transform
def value_and_grad(
    fun: Callable[P, R],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> LikeFunction[P, tuple[R, Any]]:
    """A function that returns both the value of `fun` and its gradient. See `grad`.

    `fun` is evaluated once for both. With `has_aux` the result is ((value, aux), gradient).

    >>> value, gradient = ft.value_and_grad(lambda x: (x * x).sum())(jnp.array([1.0, 2.0]))
    >>> value.item(), gradient.tolist()
    (5.0, [2.0, 4.0])
    """

    @transform_of(fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        chosen, call = choose_arguments(fun, argnums, args, kwargs)
        check_differentiable("grad", fun, chosen, holomorphic, allow_int)
        subject = _trace_at("grad", fun, chosen, call, has_aux)
        _check_scalar_result(fun, subject, holomorphic)
        outputs, leaves = _differentiator(subject)(*subject.captures, *subject.primals)
        (value, aux), gradients = subject.rebuild(outputs), subject.in_tree.unflatten(leaves)
        gradient = gradients[0] if isinstance(argnums, (int, np.integer)) else gradients
        return ((value, aux) if has_aux else value), gradient

    return value_and_gradient


@transform
def grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> LikeFunction[P, Any]:
    """A function that returns the gradient of the scalar-valued `fun`.

    `argnums` picks the positional argument, or a tuple of them. Each may be a pytree, and its
    gradient has the same structure and shapes. With `has_aux`, `fun` returns (value, aux) and the
    new function returns (gradient, aux). A complex value needs `holomorphic`, a promise that `fun`
    is complex-differentiable. Integer arguments need `allow_int`, and get gradients of type float0.

    >>> ft.grad(lambda x: x**3)(2.0)
    Array(12., dtype=float32, weak_type=True)
    >>> ft.grad(lambda p, x: p["w"] @ x)({"w": jnp.ones(2)}, jnp.array([3.0, 4.0]))
    {'w': Array([3., 4.], dtype=float32)}
    """
    both = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @transform_of(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient
