"""The public form of a pytree's structure."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import optree

from functrace.core.trees import NAMESPACE, Tree, flatten


class PyTreeDef:
    """A pytree without its leaves. It wraps optree's structure, to offer JAX's methods."""

    __slots__ = ("spec",)

    def __init__(self, spec: Tree) -> None:
        self.spec = spec

    @property
    def num_leaves(self) -> int:
        return self.spec.num_leaves

    @property
    def num_nodes(self) -> int:
        return self.spec.num_nodes

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """The pytree of this structure that has these leaves."""
        return self.spec.unflatten(leaves)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """The subtrees of `tree` that lie at this structure's leaves."""
        return self.spec.flatten_up_to(tree)

    def children(self) -> list["PyTreeDef"]:
        return list(map(PyTreeDef, self.spec.children()))

    def compose(self, inner: "PyTreeDef") -> "PyTreeDef":
        """This structure with `inner` in place of each leaf."""
        return PyTreeDef(self.spec.compose(inner.spec))

    def node_data(self) -> tuple[type, Any] | None:
        """The type and static data of the root, or None for a leaf."""
        if self.spec.is_leaf():
            return None
        root: Any = self.spec.one_level()
        kind, data = root.walk(range(root.num_leaves), lambda kind, data, children: (kind, data))
        return kind, tuple(data) if kind is collections.OrderedDict else data

    def walk(
        self,
        f_node: Callable[[Any, Any], Any],
        f_leaf: Callable[[Any], Any] | None,
        leaves: Iterable[Any],
    ) -> Any:
        """Fold from the leaves up: `f_leaf(leaf)`, and `f_node(children, static data)`."""
        return self.spec.walk(leaves, lambda kind, data, children: f_node(children, data), f_leaf)

    def from_iterable_tree(self, nested: Any) -> Any:
        """Build the pytree from nested iterables that have its outline."""

        def leaves(spec: Tree, value: Any) -> list[Any]:
            if spec.is_leaf():
                return [value]
            pairs = zip(spec.children(), value, strict=True)
            return [leaf for child, part in pairs for leaf in leaves(child, part)]

        return self.unflatten(leaves(self.spec, nested))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PyTreeDef) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash((self.spec.num_leaves, self.spec.num_nodes, self.spec.type))

    def __reduce__(self) -> tuple[Any, ...]:
        return PyTreeDef, (self.spec,)

    def __repr__(self) -> str:
        return f"PyTreeDef({self.spec.walk(['*'] * self.num_leaves, _node_text)})"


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
    data = tuple(data) if kind is collections.OrderedDict else data
    return f"CustomNode({kind.__name__}[{data!r}], [{listed}])"


def tree_flatten(
    tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], PyTreeDef]:
    """The leaves from left to right, and the structure. `is_leaf` can stop the descent."""
    leaves, spec = flatten(tree, is_leaf)
    return leaves, PyTreeDef(spec)


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple whose entries have these structures."""
    specs = [treedef.spec for treedef in treedefs]
    return PyTreeDef(optree.treespec_tuple(specs, namespace=NAMESPACE))
