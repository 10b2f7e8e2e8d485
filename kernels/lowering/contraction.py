"""FMA contraction: rounding `a * b + c` once.

That is wrong where the rounding of a product has to cancel the rounding of an equal one, as in
`a * a - b * b`. The two may lie in different kernels, and one may even be an argument. So
`mark_contractible` looks at the whole array program and flags the multiplications that are safe,
as LLVM's `contract` flag does. `contract` is the one pass that forms FMAs, in the loop IR.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from functrace.core import dtypes
from functrace.core.program import Atom, Equation, Literal, Program, Var, reader_counts
from functrace.kernels.ir.primitives import contractible_mul
from functrace.kernels.ir.scalar import Contractible, Node, Op, Reduce
from functrace.primitives import pointwise as ops
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.reductions import reduce

FMA_TYPES = frozenset([dtypes.float32, dtypes.float64])


def _is_sum_reduction(equation: Equation) -> bool:
    return equation.primitive is reduce and equation.params["op"] == "add"


def _passes_terms(equation: Equation) -> bool:
    return not equation.primitive.pointwise or equation.primitive.role in ("sum", "passes")


def _is_exact(product: Equation) -> bool:
    factors = (x.value for x in product.operands if isinstance(x, Literal))
    return any(abs(math.frexp(factor)[0]) == 0.5 for factor in factors)


def _horner_factors(step: Equation | None, producers: Mapping[Var, Equation]) -> Sequence[Atom]:
    """`a` and `b`, if the step is `a * b + constant`."""
    if step is None or step.primitive.role != "sum" or Literal not in map(type, step.operands):
        return ()
    made = (producers.get(x) for x in step.operands if isinstance(x, Var))
    return next((e.operands for e in made if e and e.primitive is ops.mul), ())


def _continues_polynomial(step: Equation, producers: Mapping[Var, Equation]) -> bool:
    """Whether it is a later step of Horner's rule, whose constant is a coefficient."""
    factors = [x for x in _horner_factors(step, producers) if isinstance(x, Var)]
    return sum(bool(_horner_factors(producers.get(x), producers)) for x in factors) == 1


def _exposed_values(program: Program) -> set[Atom]:
    """The values whose terms may cancel against a product, directly or further downstream."""
    products: set[Atom] = set(program.inputs)  # what may be a product, or a sum that holds one
    squares: set[Atom] = set()  # sums of squares, whose terms cannot cancel each other
    producers = program.producers()
    floats = {dtype for dtype in program.dtypes if dtype in dtypes.FLOATING}
    is_positive = lambda x: x.value >= 0 if type(x) is Literal else x in squares
    for equation in program.equations:
        primitive, operands, results, _, _ = equation
        passed = not products.isdisjoint(operands) and _passes_terms(equation)
        if passed or primitive.role == "product" or not primitive.is_plain:
            products.update([x for x in results if x.type.dtype in floats])
        if primitive is ops.mul:
            is_square = operands[0] is operands[1]
        else:
            adds = primitive in (ops.add, ops.accumulate) or _is_sum_reduction(equation)
            is_square = (adds or primitive.is_view) and all(map(is_positive, operands))
        if is_square:
            squares.update(results)

    def may_cancel(equation: Equation) -> bool:
        primitive, operands, results, _, _ = equation
        if not squares.isdisjoint(results):
            return False
        if primitive.role == "sum" and Literal in map(type, operands):  # it may be a folded product
            return not _continues_polynomial(equation, producers)
        if primitive.role in ("sum", "comparison"):
            return products.issuperset(operands) and operands[0] is not operands[1]
        return _is_sum_reduction(equation) or primitive in (cond, scan, while_)

    exposed: set[Atom] = set()
    for equation in reversed(program.equations):
        passes = not exposed.isdisjoint(equation.results) and (
            _passes_terms(equation)
            or equation.primitive is ops.mul
            and Literal in map(type, equation.operands)
        )
        if passes or may_cancel(equation):
            exposed.update([x for x in equation.operands if x.type.dtype in floats])
    return exposed


def mark_contractible(program: Program) -> Program:
    """`program` with `contractible_mul` for each product whose one reader, a sum, may absorb it."""
    readers, exposed = reader_counts(program), _exposed_values(program)
    safe: set[Atom] = set()
    equations: dict[object, Equation] = {}  # in order, by their first result

    def negated(atom: Atom, like: Equation) -> Atom:
        var = Var(atom.type)
        equations[var] = like._replace(primitive=ops.neg, operands=(atom,), results=(var,))
        return var

    def absorbing(total: Equation, side: int) -> Equation:
        product = equations.pop(total.operands[side])
        (a, b), (first, *_) = product.operands, total.operands
        if total.primitive is ops.sub:  # only additions are contracted
            a = negated(a, product) if side else a
            last = total.operands[1] if side else negated(total.operands[1], product)
            total = total._replace(primitive=ops.add, operands=(first, last))
        equations[product.results[0]] = product._replace(
            primitive=contractible_mul, operands=(a, b)
        )
        return total

    for equation in program.equations:
        primitive, operands, results, _, _ = equation
        if primitive is ops.mul and results[0].type.dtype in FMA_TYPES:
            if readers[results[0]] == 1 and (results[0] not in exposed or _is_exact(equation)):
                safe.add(results[0])
        elif primitive.role == "sum" or _is_sum_reduction(equation):
            size = results[0].type.size
            if sides := [n for n, x in enumerate(operands) if x in safe and x.type.size >= size]:
                equation = absorbing(equation, sides[-1])
        elif primitive in (cond, scan, while_):
            equation = equation._replace(params=equation.map_bodies(mark_contractible))
        equations[results[0] if results else object()] = equation
    return Program(program.inputs, tuple(equations.values()), program.outputs)


def contract(nodes: Sequence[Node], stored: Iterable[Node]) -> None:
    """Fuse each flagged product into its sum, in place, among all the `nodes` of a kernel.

    A product among the `stored` values stays: other kernels add its rounded value.
    """
    products = {node for node in nodes if type(node) is Contractible}.difference(stored)
    for node in nodes if products else ():
        if products.isdisjoint(node.operands):
            continue
        if (node.combine if isinstance(node, Reduce) else node.op) == Op.ADD:
            *others, last = node.operands
            for product, rest in (last, others), (node.operands[0], node.operands[1:]):
                if product in products:
                    node.op = Op.FMA if node.op == Op.ADD else node.op
                    node.operands = (*product.operands, *rest)
                    break
