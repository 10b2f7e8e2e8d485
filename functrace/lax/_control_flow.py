"""Loops and branches whose bodies are traced once and compiled."""

import builtins
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array, is_array_like
from functrace.core.dimensions import Dimension, as_dimension
from functrace.core.errors import CheckError, ShapeError, entry_point, located
from functrace.core.float0 import flatten_values, map_values
from functrace.core.program import Atom, Program, Var
from functrace.core.refs import (
    Ref,
    RefUses,
    flatten_arguments,
    read,
    sliced,
    with_ref_arguments,
    write,
)
from functrace.core.settings import config
from functrace.core.tracing import Input, Tracer, interpret, slice_input, trace_closed
from functrace.core.types import ArrayType
from functrace.lax._bodies import (
    leaf_arrays,
    leaf_names,
    require_functions,
    require_same_types,
    stage_loop_body,
    value_without_jit,
    widened_like,
)
from functrace.lax._repeated_draws import watch_draws
from functrace.primitives import control
from functrace.primitives.movement import (
    concatenated,
    flip,
    reshaped,
    slice_axis,
    stacked,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import converted, like, maximum, minimum
from functrace.transforms.batching.api import vmap
from functrace.transforms.control_flow.bodies import rewired, sharing_inputs
from functrace.transforms.control_flow.callbacks import call_unless
from functrace.transforms.flags import flagged
from functrace.transforms.staging import Staged, argument_arrays, name_of, stage

__all__ = ["associative_scan", "cond", "fori_loop", "map", "scan", "switch", "while_loop"]

_NOTHING = trees.flatten(None)[1]
_NO_OPERAND: Any = object()


def _sequences(construct: str, xs: Any, length: Any) -> tuple[list[Array], trees.Tree, int]:
    """The leaves of `xs`, its structure, and the length that they share."""
    leaves, tree = flatten_values(xs)
    arrays = leaf_arrays(construct, "xs", leaves, tree)
    lengths = {x.shape[:1] for x in arrays}
    lengths |= set() if length is None else {(as_dimension(length),)}
    if not lengths:
        raise ValueError(located(f"{construct} has nothing to run over.", "Give xs, or length."))
    if len(lengths) > 1 or () in lengths or min(lengths) < (0,):
        found = [f"{name} is {x.type}" for name, x in zip(leaf_names("xs", tree), arrays)]
        found += [] if length is None else [f"length is {length}"]
        problem = f"{construct} needs leading axes of one length, but {', and '.join(found)}."
        raise ShapeError(located(problem))
    return arrays, tree, lengths.pop()[0]


def _check_unroll(unroll: Any) -> None:
    if unroll is not None and operator.index(unroll) < 0:
        raise ValueError(located(f"unroll must be a boolean or a count, not {unroll}."))


def _scan(
    construct: str, function: Any, step: Any, init: Any, xs: Any, length: Any, reverse: bool = False
) -> tuple[Any, Any]:
    sequences, tree, length = _sequences(construct, xs, length)
    if config.disable_jit and length:
        direction, carry, ys = -1 if reverse else 1, map_values(as_array, init), []
        for i in range(length)[::direction]:
            rows = [reshaped(slice_axis(x, 0, i, i + 1), x.shape[1:]) for x in sequences]
            carry, y = step(carry, tree.unflatten(rows))
            ys.append(y)
        return carry, map_values(lambda *rows: stacked(promote(*rows)), *ys[::direction])
    slices = [slice_input(x) for x in sequences]
    body = stage_loop_body(construct, function, step, init, slices, tree)
    operands, carries = body.captures + body.sorted_carries(body.initial, 0), sum(body.changing)
    program, fixed = body.step(), len(operands) - carries
    if length > 1 and construct != "map":  # like vmap, a map often shares a key on purpose
        watch_draws(construct, program, fixed)
    results = control.scan(
        *operands,
        *sequences,
        body=program,
        fixed=fixed,
        carries=carries,
        length=length,
        reverse=bool(reverse),
    )
    return body.final(results[:carries]), body.emitted.unflatten(results[carries:])


@entry_point
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each slice `x` along the first axis of `xs`.

    Returns the last carry and the `y`s, stacked in the order of `xs` even when `reverse` runs from
    the last slice to the first. All three may be pytrees. The carry starts as `init`, and must keep
    its structure, shapes and types. Without `xs`, `length` gives the number of steps, and `x` is
    None. `f` is traced, not called at each step, so compiling takes no longer for a long loop.

    `unroll` has no effect: a step of a native loop costs only its work. Nor has `_split_transpose`,
    a hint to JAX's compiler.

    >>> ft.lax.scan(lambda total, x: (total + x, total), jnp.int32(0), jnp.array([1, 2, 3]))
    (Array(6, dtype=int32), Array([0, 1, 3], dtype=int32))
    """
    require_functions("scan", f)
    _check_unroll(unroll)

    def step(carry: Any, x: Any) -> tuple[Any, Any]:
        result = f(carry, x)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            problem = f"In scan, `{name_of(f)}` must return a pair (carry, y), not {result!r}."
            raise TypeError(located(problem, "Return (carry, None) if there is nothing to stack."))
        return result[0], result[1]

    leaves, tree = trees.flatten(xs)
    if not (places := [place for place, x in enumerate(leaves) if type(x) is Ref]):
        return _scan("scan", f, step, init, xs, length, reverse)

    def step_with_refs(carry: Any, slices: list[Any]) -> tuple[Any, Any]:
        flat = with_ref_arguments(lambda *x: step(carry, tree.unflatten(x)), places)
        (carry, y), written = flat(*slices)
        return carry, (y, written)

    with sliced(leaves, places) as contents:
        carry, (ys, written) = _scan("scan", f, step_with_refs, init, contents, length, reverse)
    for place, x in written.items():
        write(leaves[place], x)
    return carry, ys


def _flag(result: Any, function: Any) -> Array:
    flag = as_array(result) if is_array_like(result) else None
    if flag is None or flag.ndim or flag.dtype != dtypes.bool_:
        found = repr(result) if flag is None else flag.type
        problem = f"In while_loop, `{name_of(function)}` must return a boolean scalar, not {found}."
        raise TypeError(located(problem))
    return flag


def _while(construct: str, function: Any, cond_fun: Any, body_fun: Any, carry: Any) -> Any:
    going = lambda carry: _flag(cond_fun(carry), cond_fun)
    if config.disable_jit:
        carry = map_values(as_array, carry)
        while flag := value_without_jit(going(carry)):
            carry = body_fun(carry)
        if flag is not None:
            return carry
    step = lambda carry, _: (body_fun(carry), None)
    body = stage_loop_body(construct, function, step, carry, [], _NOTHING)
    test, test_captures, _ = stage(
        lambda *leaves: going(body.restored(leaves)),
        [x.type for x in body.initial],
        f"{construct} of `{name_of(cond_fun)}`",
        lambda i: [*leaf_names("carry", body.carry), *["of type Ref"] * len(body.refs.written)][i],
        refs=(refs := RefUses()),
    )
    if refs.writes > len(body.refs.written):
        problem = f"In {construct}, `{name_of(cond_fun)}` writes to a Ref."
        raise NotImplementedError(located(problem, "Write to it in the body."))
    test = rewired(test, body.sorted_carries(test.inputs, len(test_captures)), test.outputs[:1])
    test, advance = sharing_inputs([test, body.step()], [len(test_captures), len(body.captures)])
    operands = test_captures + body.captures + body.sorted_carries(body.initial, 0)
    fixed = len(operands) - sum(body.changing)
    watch_draws(construct, advance, fixed)
    return body.final(control.while_(*operands, test=test, body=advance, fixed=fixed))


@entry_point
def while_loop(
    cond_fun: Callable[[Any], Any],
    body_fun: Callable[[Any], Any],
    init_val: Any,
    *,
    max_steps: int | None = None,
    truncate: bool = False,
) -> Any:
    """Repeat `value = body_fun(value)` while `cond_fun(value)` holds, and return the last value.

    The value starts as `init_val`, a pytree, and must keep its structure, shapes and types.
    `cond_fun` returns a boolean scalar.

    Unlike in JAX, reverse mode works. It keeps 32 values and recomputes the others, so n steps take
    O(n log n) time. With `max_steps` it takes time and memory in proportion to that instead. A loop
    that needs more steps raises `CheckError`, unless `truncate` asks for the value that it has
    reached.

    >>> ft.lax.while_loop(lambda n: n < 100, lambda n: 2 * n, 1).item()
    128
    """
    require_functions("while_loop", cond_fun, body_fun)
    if max_steps is None:
        if truncate:
            raise ValueError(located("while_loop cannot truncate without max_steps."))
        return _while("while_loop", body_fun, cond_fun, body_fun, init_val)
    if not config.disable_jit:  # settle the carry's types, so that the two branches agree
        plain = lambda carry, _: (body_fun(carry), None)
        body = stage_loop_body("while_loop", body_fun, plain, init_val, [], _NOTHING)
        init_val = body.restored(body.initial)
        watch_draws("while_loop", body.step(), len(body.captures) + body.changing.count(False))

    tested = lambda value: (_flag(cond_fun(value), cond_fun), value)

    def step(pair: Any, _: None) -> tuple[Any, None]:
        going, value = pair
        finished = lambda same: (False, same)
        return cond(going, lambda value: tested(body_fun(value)), finished, value), None

    def fail() -> None:
        problem = (
            f"while_loop reached max_steps={max_steps} while `{name_of(cond_fun)}` still held."
        )
        remedy = "Allow more steps, or pass truncate=True to get the value that it has reached."
        raise CheckError(located(problem, remedy))

    start = tested(map_values(as_array, init_val))
    (going, value), _ = _scan("while_loop", body_fun, step, start, None, max_steps)
    if not truncate:
        call_unless(~as_array(going), fail, (), {})
    return value


class _Counted(NamedTuple):
    """The carry of a fori_loop."""

    i: Any
    value: Any


@entry_point
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: int | bool | None = None,
) -> Any:
    """Repeat `value = body_fun(i, value)` for `i` in `range(lower, upper)`.

    It is a `scan` if the bounds are known while tracing, and a `while_loop` if they are not.
    As in JAX, known float bounds are truncated, and traced ones run while `i < upper`.

    The value starts as `init_val`, a pytree, and must keep its structure, shapes and types. `i` is
    traced, so it can index an array but not a list. Unlike in JAX, reverse mode works with traced
    bounds too. `unroll` has no effect.

    >>> ft.lax.fori_loop(1, 5, lambda i, product: product * i, 1).item()
    24
    """
    require_functions("fori_loop", body_fun)
    _check_unroll(unroll)
    start, stop = promote(lower, upper)
    are_floats = all(as_array(x).dtype in dtypes.FLOATING for x in (lower, upper))
    if start.ndim or stop.ndim or start.dtype not in dtypes.INTEGER and not are_floats:
        given = " and ".join(str(as_array(x).type.as_seen) for x in (lower, upper))
        problem = f"fori_loop needs integer scalars, or two floats, as bounds, not {given}."
        raise TypeError(located(problem))
    start = converted(start, start.dtype, start.weak_type and stop.weak_type)
    advance = lambda pair: _Counted(pair.i + 1, body_fun(pair.i, pair.value))
    if isinstance(lower, (Tracer, Dimension)) or isinstance(upper, (Tracer, Dimension)):
        going = lambda pair: pair.i < stop
        return _while("fori_loop", body_fun, going, advance, _Counted(start, init_val)).value
    steps = range(int(lower), int(upper))
    # Known bounds count as Python integers, unless they were made wide on purpose.
    plain = are_floats or start.itemsize <= 4 and steps.stop < 2**31
    init = _Counted(steps.start if plain else start, init_val)
    step = lambda pair, _: (advance(pair), None)
    return _scan("fori_loop", body_fun, step, init, None, len(steps))[0].value


@entry_point
def map(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    """Apply `f` to each slice along the first axis of `xs` in turn, and stack the results.

    With `batch_size`, each step is a `vmap` over that many slices; 0 means all of them.

    `xs` and the results may be pytrees. It gives the values of `vmap(f)(xs)`, but holds the
    intermediates of only one step at a time.

    >>> ft.lax.map(jnp.sum, jnp.arange(6).reshape(3, 2), batch_size=2)
    Array([1, 5, 9], dtype=int32)
    """
    require_functions("map", f)
    each = lambda g, xs: _scan("map", f, lambda _, x: (None, g(x)), None, xs, None)[1]
    sequences, tree, length = _sequences("map", xs, None)
    if batch_size is None:
        return each(f, xs)
    if batch_size < 0:
        raise ValueError(located(f"map's batch_size must not be negative, but is {batch_size}."))
    if not 0 < batch_size < length:
        return vmap(f)(xs)
    steps = length // batch_size
    whole = steps * batch_size
    batches = [
        reshaped(slice_axis(x, 0, 0, whole), (steps, batch_size, *x.shape[1:])) for x in sequences
    ]
    ys = each(vmap(f), tree.unflatten(batches))
    ys = map_values(lambda y: reshaped(y, (whole, *y.shape[2:])), ys)
    if whole == length:
        return ys
    rest = vmap(f)(tree.unflatten([slice_axis(x, 0, whole, length) for x in sequences]))
    return map_values(lambda *parts: concatenated(parts, 0), ys, rest)


def _passed_once(
    branches: Sequence[Program], operands: list[Array]
) -> tuple[Sequence[Program], list[Array]]:
    """Branches that close over one array each bring it, and then none could update it in place."""
    keys = [x.variable if isinstance(x, Tracer) else place for place, x in enumerate(operands)]
    distinct = dict(zip(keys, operands))
    if len(distinct) == len(operands):
        return branches, operands

    def run(branch: Program, *inputs: Array) -> list[Array]:
        given = dict(zip(distinct, inputs))
        return interpret(branch, [given[key] for key in keys])

    types = [x.type for x in distinct.values()]
    fewer = [trace_closed(functools.partial(run, branch), types) for branch in branches]
    return fewer, list(distinct.values())


def _choose(index: Array, branches: Sequence[Program], operands: Sequence[Array]) -> list[Array]:
    """Bind cond. An operand that every branch returns as it is goes round it, so that an enclosing
    loop can see that it does not change."""

    def forwarded(branch: Program) -> list[int | None]:
        places: dict[Atom, int] = {var: place for place, var in enumerate(branch.inputs)}
        return [places.get(atom) for atom in branch.outputs]

    columns = zip(*builtins.map(forwarded, branches))
    places = [column[0] if len(set(column)) == 1 else None for column in columns]
    computed = [place is None for place in places]
    branches = tuple(rewired(b, outputs=flagged(b.outputs, computed)) for b in branches)
    results = iter(control.cond(index, *operands, branches=branches))
    return [next(results) if place is None else operands[place] for place in places]


def _writing(every: RefUses, branch: Staged, own: RefUses) -> Staged:
    """A branch that gives the contents of every ref that some branch writes."""
    if not every.written:
        return branch
    program, captures, tree = branch
    last = dict(zip(own.written, program.outputs[tree.num_leaves :]))
    unwritten = {ref: Var(ref.inner_aval) for ref in every.written if ref not in last}
    contents = (last[ref] if ref in last else unwritten[ref] for ref in every.written)
    outputs = (*program.outputs[: tree.num_leaves], *contents)
    program = Program((*unwritten.values(), *program.inputs), program.equations, outputs)
    return Staged(program, [*builtins.map(read, unwritten), *captures], tree)


def _branch(
    construct: str, index: Array, branches: dict[str, Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    """Call the branch at an int32 `index` that is in range. The keys name branches for errors."""
    functions, labels = list(branches.values()), list(branches)
    require_functions(construct, *functions)
    if (chosen := value_without_jit(index)) is not None:
        return functions[chosen](*operands)
    leaves, tree = flatten_arguments(tuple(operands))
    describe = lambda i: leaf_names("operands", tree)[i]
    arrays = argument_arrays(leaves, describe)

    def staged(function: Any, widest: Sequence[ArrayType] = ()) -> tuple[Staged, RefUses]:
        def flat(*inputs: Array) -> Any:
            result = function(*tree.unflatten(inputs))
            if not widest:
                return result
            found, structure = flatten_values(result)
            return structure.unflatten(builtins.map(widened_like, found, widest))

        name = f"{construct} of `{name_of(function)}`"
        inputs, refs = [Input(x.type, like=x) for x in arrays], RefUses()
        return stage(flat, inputs, name, describe, refs=refs), refs

    # JAX traces `true_fun` first, and a function that repeats only once. That shows where a library
    # counts the keys that it hands out.
    order = -1 if construct == "cond" else 1
    distinct = {id(function): function for function in functions[::order]}
    once = {key: staged(function) for key, function in distinct.items()}
    with_uses, refs = [once[id(function)] for function in functions], RefUses()
    refs.written = {ref: None for _, own in with_uses for ref in own.written}
    traced = [_writing(refs, *pair) for pair in with_uses]
    for label, other in zip(labels, traced):
        if other.tree != traced[0].tree:
            problem = f"The branches of {construct} return different structures."
            found = f"{labels[0]} gives {traced[0].tree}, but {label} gives {other.tree}."
            raise TypeError(located(problem, found))
    columns = zip(*(branch.program.output_types for branch in traced))
    widest = [max(column, key=lambda type: type.dtype.itemsize) for column in columns]
    traced = [
        branch
        if all(builtins.map(ArrayType.matches, branch.program.output_types, widest))
        else _writing(refs, *staged(function, widest))
        for function, branch in zip(functions, traced)
    ]
    results = [(f"in {label}", b.program.output_types) for label, b in zip(labels, traced)]
    for other_results in results[1:]:
        problem = f"The branches of {construct} return different types."
        require_same_types(problem, "result", traced[0].tree, results[0], other_results)
    programs = sharing_inputs([b.program for b in traced], [len(b.captures) for b in traced])
    captures = [x for branch in traced for x in branch.captures]
    chosen_results = _choose(index, *_passed_once(programs, captures + arrays))
    return traced[0].tree.unflatten(refs.commit(chosen_results))


def _operands(construct: str, operands: Sequence[Any], operand: Any) -> Sequence[Any]:
    if operand is not _NO_OPERAND and operands:
        raise TypeError(located(f"{construct} takes operands by position or operand=, not both."))
    return operands if operand is _NO_OPERAND else (operand,)


@entry_point
def cond(
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = _NO_OPERAND,
) -> Any:
    """`true_fun(*operands)` if the scalar `pred` is true or nonzero, else `false_fun(*operands)`.

    `pred` may be traced, which Python's `if` does not allow. The branches must return the same
    structure, shapes and types. Under `vmap`, a branch that a batch element skips affects neither
    its values nor its gradients. To choose element by element, use `numpy.where`.

    >>> x = jnp.array([1, -3])
    >>> ft.lax.cond(x.sum() > 0, lambda x: x, lambda x: -x, x)
    Array([-1,  3], dtype=int32)
    """
    if not callable(true_fun) and len(operands) == 2:  # JAX's old form: each operand, then its use
        first, use_first, second, use_second = true_fun, false_fun, *operands
        return cond(pred, lambda: use_first(first), lambda: use_second(second))
    flag = as_array(pred, "The predicate of cond")
    if flag.ndim:
        problem = f"The predicate of cond must be a scalar, not {flag.type}."
        raise TypeError(located(problem, "Use numpy.where(...) to choose element by element."))
    index = cast(cast(flag, dtypes.bool_), dtypes.int32)
    branches = {"false_fun": false_fun, "true_fun": true_fun}
    return _branch("cond", index, branches, _operands("cond", operands, operand))


@entry_point
def switch(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """`branches[index](*operands)`. An index out of range takes the nearest branch.

    `index` is an integer scalar, and may be traced. The branches must return the same structure,
    shapes and types.

    >>> ft.lax.switch(1, [jnp.negative, jnp.square], jnp.array([2, 3]))
    Array([4, 9], dtype=int32)
    """
    number = as_array(index, "The index of switch")
    if number.ndim or number.dtype not in dtypes.INTEGER:
        problem = f"The index of switch must be an integer scalar, not {number.type}."
        raise TypeError(located(problem))
    labelled = {f"branch {i}": branch for i, branch in enumerate(branches)}
    if not labelled:
        raise ValueError(located("switch needs at least one branch."))
    last = min(len(labelled) - 1, dtypes.limits(number.dtype)[1])
    number = cast(minimum(maximum(number, like(number, 0)), like(number, last)), dtypes.int32)
    return _branch("switch", number, labelled, _operands("switch", operands, operand))


def _interleaved(first: Array, second: Array, axis: int) -> Array:
    """Alternate elements along an axis. `first` is as long as `second`, or one longer."""
    first, second = promote(first, second)
    count, shape = second.shape[axis], list(second.shape)
    shape[axis] *= 2
    pairs = reshaped(stacked([slice_axis(first, axis, 0, count), second], axis + 1), shape)
    if first.shape[axis] == count:
        return pairs
    return concatenated([pairs, slice_axis(first, axis, count, count + 1)], axis)


@entry_point
def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Every prefix of `elems` along `axis`, combined by an associative `fn`, in O(log n) rounds.

    `fn(a, b)` gets many pairs at once, along `axis`. With `reverse` the prefixes start at the end.

    `elems` may be a pytree of arrays with one length along `axis`. `fn` need not be commutative:
    `a` is the part that the scan met first.

    >>> ft.lax.associative_scan(jnp.maximum, jnp.array([1, 3, 2, 5]))
    Array([1, 3, 3, 5], dtype=int32)
    """
    require_functions("associative_scan", fn)
    leaves, tree = trees.flatten(elems)
    arrays = leaf_arrays("associative_scan", "elems", leaves, tree)
    if not arrays:
        return elems
    axis += arrays[0].ndim if axis < 0 else 0
    if any(not 0 <= axis < x.ndim or x.shape[axis] != arrays[0].shape[axis] for x in arrays):
        problem = f"associative_scan needs one length along axis {axis} of all its arrays"
        raise ShapeError(located(f"{problem}, but got {[x.type for x in arrays]}."))

    def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
        return list(tree.flatten_up_to(fn(tree.unflatten(earlier), tree.unflatten(later))))  # type: ignore[arg-type]

    def part(xs: list[Array], start: int, stop: int, step: int = 1) -> list[Array]:
        return [slice_axis(x, axis, start, stop, step) for x in xs]

    def prefixes(xs: list[Array]) -> list[Array]:
        """Scan the sums of pairs, which gives every second prefix, then fill in the others."""
        length = xs[0].shape[axis]
        if length < 2:
            return xs
        odd = prefixes(combine(part(xs, 0, length - 1, 2), part(xs, 1, length, 2)))
        even = part(xs, 0, 1)
        if length > 2:
            others = combine(part(odd, 0, (length - 1) // 2), part(xs, 2, length, 2))
            even = [concatenated(promote(*pair), axis) for pair in zip(even, others)]
        return [_interleaved(a, b, axis) for a, b in zip(even, odd)]

    ordered = lambda xs: [flip(x, axes=(axis,)) for x in xs] if reverse else xs
    return tree.unflatten(ordered(prefixes(ordered(arrays))))
