"""The structure of a pytree."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from functrace.core.errors import located
from functrace.core.tree_nodes import BUILT_IN, MAPPINGS, NAMED_TUPLE, Rule, keys_of, rule_for

Node = tuple[type, Any, int] | None  # class, static data and number of children; None is a leaf


def _rule(kind: type) -> Rule:
    if (rule := rule_for(kind)) is None:
        raise TypeError(located(f"{kind} is not registered as a pytree node in this process."))
    return rule


class PyTreeDef:
    """A pytree without its leaves."""

    __slots__ = ("nodes", "num_leaves")

    def __init__(self, nodes: list[Node], num_leaves: int) -> None:
        """Each node follows its children, so that no method recurses."""
        self.nodes, self.num_leaves = nodes, num_leaves

    @property
    def num_nodes(self) -> int:
        return len(self.nodes)

    def is_leaf(self) -> bool:
        return self.nodes[-1] is None

    def fold(self, combine: Callable[[type, Any, Any], Any], leaves: Iterable[Any]) -> Any:
        """From the leaves up, by `combine(class, static data, tuple of children)`."""
        given = list(leaves)
        if len(given) != self.num_leaves:
            problem = f"{self} has {self.num_leaves} leaves, but {len(given)} were given."
            raise ValueError(located(problem))
        stack: list[Any] = []
        given.reverse()
        for node in self.nodes:
            if node is None:
                stack.append(given.pop())
            else:
                start = len(stack) - node[2]
                stack[start:] = (combine(node[0], node[1], tuple(stack[start:])),)
        return stack[0]

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The pytree of this structure that has these leaves."""
        return self.fold(_joined, leaves)

    def builder(self) -> Callable[[Sequence[Any]], Any]:
        """`unflatten` as straight-line code, which is several times as quick."""
        lines, names = ["def build(x):"], dict[str, Any]()

        def named(value: Any) -> str:
            names[name := f"c{len(names)}"] = value
            return name

        def statement(kind: type, data: Any, children: Sequence[str]) -> str:
            listed = "".join(f"{child}, " for child in children)
            if kind is dict:
                text = "{" + ", ".join(map("{}: {}".format, map(named, data), children)) + "}"
            elif kind is tuple or kind is list:
                text = f"({listed})" if kind is tuple else f"[{listed}]"
            elif (rule := _rule(kind)) is NAMED_TUPLE:
                text = f"{named(kind)}({listed})"
            else:
                text = f"{named(rule.join)}({named(data)}, ({listed}))"
            lines.append(f" n{len(lines)} = {text}")
            return f"n{len(lines) - 1}"

        root = self.fold(statement, map("x[{}]".format, range(self.num_leaves)))
        exec(compile("\n".join([*lines, f" return {root}"]), __file__, "exec"), names)
        return names.pop("build")

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The subtrees of `tree` that lie at this structure's leaves."""
        found, pending = [], [tree]
        for node in reversed(self.nodes):
            if node is None:
                found.append(pending.pop())
            else:
                pending += _required_children(*node, pending.pop())
        return found[::-1]

    def mismatches(self, tree: Any) -> list[tuple[str, str]]:
        """The path and the problem, wherever this structure fails to be a prefix of `tree`."""
        found, pending = [], [("", self, tree)]
        while pending:
            path, structure, node = pending.pop()
            if (root := structure.nodes[-1]) is None:
                continue
            if isinstance(children := _matching_children(*root, node), str):
                found.append((path, children))
            else:
                paths = [path + step_text(*root[:2], k) for k in range(root[2])]
                pending += reversed([*zip(paths, structure.children(), children)])
        return found

    def children(self) -> list["PyTreeDef"]:
        starts: list[int] = []  # of the subtrees that have no parent yet
        for place, node in enumerate(below := self.nodes[:-1]):
            if node and node[2]:
                del starts[len(starts) - node[2] + 1 :]
            else:
                starts.append(place)
        parts = (below[start:end] for start, end in zip(starts, [*starts[1:], len(below)]))
        return [PyTreeDef(nodes, nodes.count(None)) for nodes in parts]

    def child(self, index: int) -> "PyTreeDef":
        return self.children()[index]

    def compose(self, inner: "PyTreeDef") -> "PyTreeDef":
        """This structure with `inner` in place of each leaf."""
        nodes = [new for node in self.nodes for new in ([node] if node else inner.nodes)]
        return PyTreeDef(nodes, self.num_leaves * inner.num_leaves)

    def node_data(self) -> tuple[type, Any] | None:
        """The type and static data of the root, or None for a leaf."""
        root = self.nodes[-1]
        return root and (root[0], _public_data(*root[:2]))

    def paths(self, step: Callable[[type, Any, int], Any] | None = None) -> list[tuple[Any, ...]]:
        """The way to each leaf: keys and positions, or `step(class, static data, position)`."""
        found, pending = [], list[tuple[Any, ...]]([()])
        for node in reversed(self.nodes):
            path = pending.pop()
            if node is None:
                found.append(path)
            else:
                pending += [(*path, (step or _key)(*node[:2], k)) for k in range(node[2])]
        return found[::-1]

    def walk(
        self,
        f_node: Callable[[Any, Any], Any],
        f_leaf: Callable[[Any], Any] | None,
        leaves: Iterable[Any],
    ) -> Any:
        """Fold from the leaves up: `f_leaf(leaf)`, and `f_node(children, static data)`."""
        combine = lambda kind, data, children: f_node(children, _public_data(kind, data))
        return self.fold(combine, map(f_leaf, leaves) if f_leaf else leaves)

    def from_iterable_tree(self, nested: Any) -> Any:
        """Build the pytree from nested iterables that have its outline."""

        def leaves(tree: PyTreeDef, value: Any) -> list[Any]:
            if tree.is_leaf():
                return [value]
            pairs = zip(tree.children(), value, strict=True)
            return [leaf for child, part in pairs for leaf in leaves(child, part)]

        return self.unflatten(leaves(self, nested))

    def __eq__(self, other: object) -> bool:
        return type(other) is PyTreeDef and self.nodes == other.nodes

    def __hash__(self) -> int:
        return len(self.nodes) << 20 ^ self.num_leaves  # static data need not have a hash

    def __reduce__(self) -> tuple[Any, ...]:
        return PyTreeDef, (self.nodes, self.num_leaves)

    def __repr__(self) -> str:
        return f"PyTreeDef({self.fold(_node_text, '*' * self.num_leaves)})"


def _joined(kind: type, data: Any, children: tuple[Any, ...]) -> Any:
    return children if kind is tuple else _rule(kind).join(data, children)


def _key(kind: type, data: Any, position: int) -> Any:
    if kind in MAPPINGS:
        return keys_of(kind, data)[position]
    return fields[position] if (fields := _rule(kind).fields) else position


def step_text(kind: type, data: Any, position: int) -> str:
    """How Python would reach a child, such as `['bias']` or `.weight`."""
    rule = _rule(kind)
    if fields := data._fields if rule is NAMED_TUPLE else rule.fields:
        return f".{fields[position]}"
    is_indexed = kind in BUILT_IN or issubclass(kind, tuple)
    return f"[{_key(kind, data, position)!r}]" if is_indexed else f"[<flat index {position}>]"


def _required_children(kind: type, data: Any, count: int, node: Any) -> Sequence[Any]:
    if isinstance(children := _matching_children(kind, data, count, node), str):
        raise ValueError(located(f"The pytrees differ in structure: {children}."))
    return children


def _matching_children(kind: type, data: Any, count: int, node: Any) -> list[Any] | str:
    """The children of `node`, or how it differs. One class of dictionary may stand for another."""
    if kind in MAPPINGS and type(node) in MAPPINGS:
        keys = keys_of(kind, data)
        if len(node) == count and all(map(node.__contains__, keys)):
            return [node[key] for key in keys]
        problem = f"expected the dictionary keys {keys}, but got {list(node)}"
    elif type(node) is kind:
        children, other = _rule(kind).split(node)
        if other is not data and other != data and kind is not collections.deque:
            problem = f"expected the static data {data!r} in {kind.__name__}, but got {other!r}"
        elif len(children := list(children)) != count:
            problem = f"expected {count} children in {kind.__name__}, but got {len(children)}"
        else:
            return children
    else:
        problem = f"expected {kind.__name__}, but got {type(node).__name__}"
    return problem


def _public_data(kind: type, data: Any) -> Any:
    return tuple(data) if kind is collections.OrderedDict else list(data) if kind is dict else data


def _node_text(kind: type, data: Any, children: tuple[str, ...]) -> str:
    listed = ", ".join(children)
    if kind is type(None):
        return "None"
    if kind is tuple:
        return f"({listed},)" if len(children) == 1 else f"({listed})"
    if kind is list:
        return f"[{listed}]"
    if kind is dict:
        return "{" + ", ".join(f"{key!r}: {child}" for key, child in zip(data, children)) + "}"
    if data is kind:
        return f"CustomNode(namedtuple[{kind.__name__}], [{listed}])"
    return f"CustomNode({kind.__name__}[{_public_data(kind, data)!r}], [{listed}])"
