"""Merging collectives of one kind into buckets, since each costs a meeting of the devices.

A reduction waits for later ones, and cheap equations that read it wait too, until something else
needs it or its bucket is full. So gradients leave in a few large messages while the backward pass
goes on. Gathers move the other way, to join an earlier one: the same, with the program reversed.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from functrace.core.program import Atom, Equation, Program, Var
from functrace.primitives.collectives import over_devices

BUCKET_BYTES = 1 << 25
Ends = Callable[[Equation], Sequence[Atom]]


class _Scheduler:
    """An equation must follow those whose `gives` it has among its `needs`."""

    def __init__(self, ops: Collection[str], needs: Ends, gives: Ends) -> None:
        self.ops, self.needs, self.gives = ops, needs, gives
        self.done: list[list[Equation]] = []
        self.buckets: dict[Hashable, list[Equation]] = {}
        self.sizes: dict[Hashable, int] = {}
        self.places: dict[Hashable, int] = {}
        self.waiting: list[Equation] = []
        self.awaited: dict[Atom, set[Hashable]] = {}  # the buckets that each atom depends on

    def blockers(self, equation: Equation) -> set[Hashable]:
        return {key for x in self.needs(equation) for key in self.awaited.get(x, ())}

    def hold(self, equation: Equation, keys: Iterable[Hashable]) -> None:
        for x in self.gives(equation):
            if type(x) is Var:
                self.awaited.setdefault(x, set()).update(keys)

    def send(self, keys: Collection[Hashable]) -> None:
        for key in keys:  # it leaves as soon as its last member can
            self.done[self.places[key]] = self.buckets.pop(key)
        self.awaited = {
            x: left for x, own in self.awaited.items() if (left := own.difference(keys))
        }
        self.done += [[x] for x in self.waiting if not self.blockers(x)]
        self.waiting = [x for x in self.waiting if self.blockers(x)]

    def add(self, equation: Equation) -> None:
        primitive, blockers = equation.primitive, self.blockers(equation)
        if blockers and (primitive.pointwise or primitive.index_map):
            self.waiting.append(equation)
            self.hold(equation, blockers)
            return
        if blockers:
            self.send(blockers)
        if primitive is not over_devices or equation.params["pattern"].op not in self.ops:
            self.done.append([equation])
            return
        key = tuple(equation.params.items())
        size = sum(
            max(x.type.nbytes, y.type.nbytes) for x, y in zip(equation.operands, equation.results)
        )
        self.sizes[key] = size + (self.sizes[key] if key in self.buckets else 0)
        self.buckets.setdefault(key, []).append(equation)
        self.places[key] = len(self.done)
        self.done.append([])
        self.hold(equation, [key])
        if self.sizes[key] >= BUCKET_BYTES:
            self.send([key])

    def run(self, equations: Iterable[Equation]) -> list[list[Equation]]:
        for equation in equations:
            self.add(equation)
        self.send(list(self.buckets))
        return list(filter(None, self.done))


def _merged(bucket: Sequence[Equation]) -> Equation:
    if len(bucket) == 1:
        return bucket[0]
    operands = [x for equation in bucket for x in equation.operands]
    return bucket[0].rebound(operands, [x for equation in bucket for x in equation.results])


def with_buckets(program: Program) -> Program:
    if not program.uses(over_devices):
        return program
    operands, results = (lambda e: e.operands), (lambda e: e.results)
    equations = [e._replace(params=e.map_bodies(with_buckets)) for e in program.equations]
    later = _Scheduler(("sum", "max", "min", "scatter", "swap", "permute"), operands, results)
    earlier = _Scheduler(("gather",), results, operands)
    equations = list(map(_merged, later.run(equations)))
    equations = [_merged(bucket[::-1]) for bucket in earlier.run(reversed(equations))]
    return Program(program.inputs, tuple(reversed(equations)), program.outputs)
