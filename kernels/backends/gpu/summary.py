"""What the cost model needs to know of a kernel's statements, whatever their schedule."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from functrace.core.dtypes import FLOATING, INTEGER, float64
from functrace.kernels.backends.gpu.accesses import widest_vector
from functrace.kernels.backends.gpu.schedule import Path, statements_of
from functrace.kernels.backends.gpu.statements import is_affine
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store
from functrace.kernels.ir.scalar import Call, Const, Load, LoopVar, Node, Op, stride
from functrace.kernels.schedule.cost_model import Prices, price

Variables = frozenset[LoopVar]

LINE = 128  # bytes that caches tag
RANDOM = float(1 << 20)  # the stride of an index that is loaded
_PRICES = Prices(  # in instructions
    {Op.DIV: 10, Op.SQRT: 9, Op.QUOT: 3, Op.REM: 4, Op.BITCAST: 0}
    | dict.fromkeys([Op.FLOOR, Op.CEIL, Op.ROUND, Op.CONVERT], 2),
    calls={"exp": 9, "exp2": 5, "tanh": 18, "pow": 80},
    other_calls=30,
    division=25,
    wide=(2, 4),
)


def _slope(node: Node, variable: LoopVar) -> float:
    """How far an index moves for one step of a variable, where it moves evenly at all."""
    if variable not in node.free or node is variable:
        return float(node is variable)
    if node.dtype not in INTEGER or isinstance(node, Load) or not node.operands:
        return RANDOM
    if node.affine.terms != ((node, 1),):
        return min(abs(sum(k * _slope(atom, variable) for atom, k in node.affine.terms)), RANDOM)
    if node.op == Op.QUOT and isinstance(divisor := node.operands[1], Const):
        return _slope(node.operands[0], variable) / abs(divisor.value)
    if node.op in (Op.REM, Op.MIN, Op.MAX):
        return max(_slope(x, variable) for x in node.operands)
    return RANDOM


@dataclass(eq=False)
class Access:
    """Loads, or stores, of one slot in one loop, whose indices differ only by `offsets`."""

    slot: int
    itemsize: int
    size: int
    store: Store | None
    path: Path
    strides: dict[LoopVar, float]  # an int where it is exact
    alignment: int  # of the index's terms that are not loop variables
    offsets: tuple[int, ...]
    chain: int  # how many loads of its loop must end, one after another, before it has its index
    passes: int = 1  # over its loop, by siblings
    shares_slot: bool = False  # with another access, which may find its data in a cache

    @functools.cached_property
    def elements(self) -> int:
        """How many distinct ones it touches, at most."""
        return min(len(self.offsets) * math.prod(v.extent for v in self.strides), self.size)

    @functools.cached_property
    def byte_strides(self) -> tuple[tuple[LoopVar, float], ...]:
        return tuple((v, step * self.itemsize) for v, step in self.strides.items())

    @functools.cached_property
    def is_gathered(self) -> bool:
        return RANDOM in self.strides.values()

    @functools.cached_property
    def line_alignment(self) -> int:
        """In bytes, of the start of each run of nearby elements."""
        size = self.itemsize
        far = (int(x * size) for x in self.strides.values() if x * size >= LINE or x % 1)
        return math.gcd(self.alignment * size, self.offsets[0] * size, LINE, *far)

    def widest(self, variable: LoopVar, vector_bytes: int) -> int:
        """How many steps of a variable fill the widest vectors that are aligned."""
        step = self.strides.get(variable)
        if not isinstance(step, int) or step > len(self.offsets):
            return 1
        others = (k for v, k in self.strides.items() if v is not variable and isinstance(k, int))
        vector = widest_vector([self.alignment, *others], self.itemsize, vector_bytes)
        return vector // math.gcd(vector, step)


@dataclass(eq=False)
class Site:
    """All the loops that have one path; or, for the empty path, the statements outside loops."""

    path: Path
    children: list["Site"] = field(default_factory=list)
    passes: int = 0
    loop: Loop | None = None
    # Instructions by their free variables: in all passes, and without those that a pass repeats.
    total: Counter[Variables] = field(default_factory=Counter)
    distinct: Counter[Variables] = field(default_factory=Counter)
    last_use: dict[Node, int] = field(default_factory=dict)  # the last later pass to reuse each
    # Registers of values whose users have more free variables, by both sets.
    invariant: Counter[tuple[Variables, Variables]] = field(default_factory=Counter)
    reductions: Counter[Variables] = field(default_factory=Counter)
    reducing_passes: int = 0
    sums_floats: bool = False
    carries: int = 0
    accumulators: int = 0  # registers, for each iteration, of the partial stores here
    accesses: list[Access] = field(default_factory=list)
    seen: dict[Node, int] = field(default_factory=dict)  # the pass that first computes each node

    @functools.cached_property
    def nest(self) -> list["Site"]:
        """This site and all those inside it."""
        return [self, *(site for child in self.children for site in child.nest)]

    @functools.cached_property
    def reused(self) -> list[Counter[Variables]]:
        """After each pass, the registers of what later ones would reuse, by free variables."""
        held: list[Counter[Variables]] = [Counter() for _ in range(self.passes)]
        for node, last in self.last_use.items():
            for after in range(self.seen[node], last):
                held[after][node.free] += _registers(node)
        return held

    @functools.cached_property
    def alike(self) -> list[tuple[Access, int]]:
        """The accesses that cost differently, each with the number of slots that have it."""
        found: dict[object, tuple[Access, int]] = {}
        for a in self.accesses:
            if not (a.store and a.store.partial):
                kind = a.store and (a.store.combine,), a.itemsize, a.size, a.chain, a.passes
                key = a if a.shares_slot else (kind, a.alignment, a.offsets, *a.strides.items())
                found[key] = a, found.get(key, (a, 0))[1] + 1
        return list(found.values())

    @functools.cached_property
    def accumulates(self) -> bool:
        return any(site.accumulators for site in self.nest)


def _registers(node: Node) -> int:
    return 2 if node.dtype == float64 else 1


class Summary:
    """Of the statements that run at each point of the first `depth` grid variables."""

    def __init__(self, kernel: Kernel, depth: int) -> None:
        self.kernel, self.grid = kernel, kernel.grid[:depth]
        self.statements, self.root = statements_of(kernel, depth), Site(())
        self._homes: dict[Node, Site] = {}
        self._counted: set[object] = set()
        self._from_indices: set[Node] = set()  # which a compiler can compute again, and not keep
        self._visit(self.statements, self.root)
        self.accesses = [access for site in self.root.nest for access in site.accesses]
        touched, counts = Counter[int](), Counter(access.slot for access in self.accesses)
        for access in self.accesses:
            access.shares_slot = counts[access.slot] > 1
            touched[access.slot] += access.elements
        slots = kernel.slots
        self.bytes = sum(
            min(n, slots[k].size) * slots[k].dtype.itemsize for k, n in touched.items()
        )
        self.loops = [site.loop for site in self.root.nest if site.loop]

    def contiguous_bytes(self, variable: LoopVar, site: Site) -> int:
        """What neighbouring threads along this variable would access side by side."""
        return sum(
            a.itemsize * len(a.offsets) * math.prod(v.extent for v in a.strides)
            for inner in site.nest
            for a in inner.accesses
            if 0 < a.strides.get(variable, 0) <= len(a.offsets)
        )

    def _use(self, site: Site, operands: Sequence[Node], free: Variables, is_new: bool) -> None:
        for x in operands:
            if home := self._homes.get(x):
                if home is site and site.seen[x] < site.passes:
                    if is_new and x not in self._from_indices:
                        site.last_use[x] = site.passes
                elif x.free < free and (x, free) not in self._counted:
                    self._counted.add((x, free))
                    home.invariant[x.free, free] += _registers(x)

    def _visit(self, statements: Sequence[Statement], site: Site) -> None:
        site.passes += 1
        chains: dict[Node, int] = {}
        offsets: dict[object, tuple[Load | Store, set[int]]] = {}
        for s in statements:
            if isinstance(s, Loop):
                self._visit_loop(s, site)
                continue
            if isinstance(s, (Load, Store)):
                first = offsets.setdefault((s.slot, s.index.affine.terms), (s, set()))
                first[1].add(s.index.affine.constant)
            if isinstance(s, Store):
                self._use(site, s.operands, frozenset([*self.grid, *site.path]), True)
                site.accumulators += s.partial * _registers(s.value)
                continue
            chains[s] = isinstance(s, Load) + max([chains.get(x, 0) for x in s.operands])
            if not is_affine(s):
                is_new = s not in site.seen
                site.seen.setdefault(s, site.passes)
                self._homes[s] = site
                inner = (x for x in s.operands if self._homes.get(x) is site)
                if not isinstance(s, (Load, Call)) and self._from_indices.issuperset(inner):
                    self._from_indices.add(s)
                self._use(site, s.operands, s.free, is_new)
                count = 0 if isinstance(s, Load) else price(s, _PRICES)
                site.total[s.free] += count
                site.distinct[s.free] += count * is_new
        for s, constants in offsets.values():
            self._add_access(site, s, tuple(sorted(constants)), chains.get(s.index, 0))

    def _add_access(
        self, site: Site, s: Load | Store, offsets: tuple[int, ...], chain: int
    ) -> None:
        exact = {v: stride(s.index, v) for v in sorted(s.index.free, key=lambda v: v.number)}
        strides = {v: _slope(s.index, v) if k is None else abs(k) for v, k in exact.items()}
        for other in site.accesses:
            is_alike = (other.slot, other.strides, other.offsets) == (s.slot, strides, offsets)
            if is_alike and RANDOM not in strides.values():
                other.passes += 1
                return
        others = (k for atom, k in s.index.affine.terms if exact.get(atom) is None)  # type: ignore[call-overload]
        dtype, size, _ = self.kernel.slots[s.slot]
        store = s if isinstance(s, Store) else None
        access = Access(
            s.slot,
            dtype.itemsize,
            size,
            store,
            site.path,
            strides,
            math.gcd(*others),
            offsets,
            chain,
        )
        site.accesses.append(access)

    def _visit_loop(self, loop: Loop, parent: Site) -> None:
        path = (*parent.path, loop.variable)
        site = next((child for child in parent.children if child.path == path), None)
        if site is None:
            parent.children.append(site := Site(path, loop=loop))
        self._visit(loop.body, site)
        site.reducing_passes += bool(loop.reductions)
        site.carries += sum(_registers(carry.state) for carry in loop.carries)
        for node in loop.reductions:
            free, is_new = node.free | {loop.variable}, node not in parent.seen
            self._use(site, node.operands, free, is_new)
            parent.seen.setdefault(node, parent.passes)
            self._homes[node] = parent
            site.total[free] += 1
            site.distinct[free] += is_new
            site.reductions[node.free] += _registers(node) * is_new
            site.sums_floats |= node.combine == Op.ADD and node.dtype in FLOATING
