"""Registering classes as pytree nodes, and the keys that name a node's children."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from functrace.core.errors import located
from functrace.core.tree_nodes import MAPPINGS, NAMED_TUPLE, Rule, keys_of, register, rule_for

Class = TypeVar("Class", bound=type)
Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
Unflatten = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class SequenceKey:
    """A position in a list or tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class DictKey:
    """A key of a dictionary."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    """An attribute of a named tuple or a dataclass."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class FlattenedIndexKey:
    """A position among the children of a class that was registered without keys."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


# Each registered class, with its way to flatten with keys if it has one.
_KEYED: dict[type, Flatten | None] = {}


def _register(
    nodetype: type,
    flatten: Flatten,
    unflatten: Unflatten,
    keyed: Flatten | None,
    fields: Sequence[str] = (),
) -> None:
    register(nodetype, Rule(flatten, unflatten, fields))
    _KEYED[nodetype] = keyed


def register_pytree_node(
    nodetype: type,
    flatten_func: Flatten,
    unflatten_func: Unflatten,
    flatten_with_keys_func: Flatten | None = None,
) -> None:
    """Make `nodetype` a container that transforms look inside.

    `flatten_func(node)` returns (children, static data), and `unflatten_func(static data,
    children)` builds the node again. Nodes have equal structures if their static data are equal.
    `flatten_with_keys_func` gives (key, child) for each child, so that paths can name them.
    """
    _register(nodetype, flatten_func, unflatten_func, flatten_with_keys_func)


def register_pytree_node_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten` and the class method `tree_unflatten`."""
    node: Any = cls
    register_pytree_node(cls, node.tree_flatten, node.tree_unflatten)
    return cls


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: Flatten,
    unflatten_func: Unflatten,
    flatten_func: Flatten | None = None,
) -> None:
    """As `register_pytree_node`, where `flatten_with_keys` gives (key, child) for each child."""

    def without_keys(node: Any) -> tuple[list[Any], Any]:
        pairs, data = flatten_with_keys(node)
        return [child for _, child in pairs], data

    _register(nodetype, flatten_func or without_keys, unflatten_func, flatten_with_keys)


def register_pytree_with_keys_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten_with_keys` and the class method `tree_unflatten`."""
    node: Any = cls
    plain = getattr(cls, "tree_flatten", None)
    register_pytree_with_keys(cls, node.tree_flatten_with_keys, node.tree_unflatten, plain)
    return cls


def register_static(cls: Class) -> Class:
    """Make each instance a node with no leaves, so that jit keys on its value."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, children: node)
    return cls


def static(**kwargs: Any) -> Any:
    """A `dataclasses.field` that `register_dataclass` treats as static."""
    metadata = {"static": True, **(kwargs.pop("metadata", None) or {})}
    return dataclasses.field(metadata=metadata, **kwargs)


def _split_fields(
    nodetype: type, data: Sequence[str] | None, meta: Sequence[str] | None, dropped: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    fields = dataclasses.fields(nodetype) if dataclasses.is_dataclass(nodetype) else None
    kept = [field for field in fields or () if field.init and field.name not in dropped]
    if data is None and meta is None and fields is not None:
        meta = [field.name for field in kept if field.metadata.get("static")]
        data = [field.name for field in kept if field.name not in meta]
    if data is None or meta is None:
        problem = f"register_dataclass needs both data_fields and meta_fields for {nodetype}."
        raise TypeError(located(problem, "For a dataclass, both may be left out."))
    expected = sorted(field.name for field in kept)
    if fields is not None and sorted([*data, *meta]) != expected:
        problem = f"data_fields and meta_fields must name each of {expected} once."
        raise ValueError(located(problem, f"They are {list(data)} and {list(meta)}."))
    return tuple(data), tuple(meta)


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> Class:
    """Register a dataclass: `data_fields` are children, and `meta_fields` are static.

    By default a field is static if its metadata has `static=True`. `drop_fields` are neither, and
    take their defaults when a node is rebuilt. It works as a decorator.
    """
    data, meta = _split_fields(nodetype, data_fields, meta_fields, drop_fields)

    def flatten(node: Any) -> tuple[Iterable[Any], Any]:
        children = [getattr(node, name) for name in data]
        return children, tuple([getattr(node, name) for name in meta])

    def flatten_with_keys(node: Any) -> tuple[Iterable[Any], Any]:
        children, values = flatten(node)
        return list(zip(map(GetAttrKey, data), children)), values

    def unflatten(values: Any, children: Any) -> Any:
        return nodetype(**dict(zip(data + meta, (*children, *values))))

    _register(nodetype, flatten, unflatten, flatten_with_keys, data)
    return nodetype


def is_tree_node(typ: type) -> bool:
    """Whether instances of this type are containers, and not leaves."""
    return rule_for(typ) is not None


def flatten_one_level(tree: Any) -> tuple[list[Any], Any]:
    """The children of a node, and its static data."""
    if (rule := rule_for(type(tree))) is None:
        raise ValueError(located(f"A {type(tree).__name__} is a leaf, and has no children."))
    children, data = rule.split(tree)
    return list(children), data


def flatten_one_level_with_keys(tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """A (key, child) pair for each child of a node, and its static data."""
    if keyed := _KEYED.get(type(tree)):
        pairs, data = keyed(tree)
        return list(pairs), data
    (children, data), kind = flatten_one_level(tree), type(tree)
    keys: Iterable[Any]
    if kind in MAPPINGS:
        keys = map(DictKey, keys_of(kind, data))
    elif rule_for(kind) is NAMED_TUPLE:
        keys = map(GetAttrKey, tree._fields)
    else:
        is_indexed = kind not in _KEYED and isinstance(tree, Sequence)
        keys = map(SequenceKey if is_indexed else FlattenedIndexKey, range(len(children)))
    return list(zip(keys, children)), data


def keystr(keys: Iterable[Any], *, simple: bool = False, separator: str = "") -> str:
    """A path as text, such as `['layers'][0].weight`. `simple` leaves out the punctuation.

    `separator` goes between the keys.

    >>> [(path, leaf)] = ft.tree.leaves_with_path({"layers": [7]})
    >>> ft.tree_util.keystr(path), ft.tree_util.keystr(path, simple=True, separator="/")
    ("['layers'][0]", 'layers/0')
    """
    ours = (SequenceKey, DictKey, GetAttrKey, FlattenedIndexKey)
    bare = lambda key: next(iter(vars(key).values())) if isinstance(key, ours) else key
    return separator.join(str(bare(key) if simple else key) for key in keys)
