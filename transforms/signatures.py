"""What a type checker knows of a transformed function."""

from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R", covariant=True)


class LikeFunction(Protocol[P, R]):
    """It takes the parameters `P` of the function that was transformed, and returns an `R`.

    Their number and names are checked. The types of the first six positional ones are not, since a
    transform makes arrays of floats and NumPy arrays before the function sees them.
    """

    __name__: str

    def __get__(self, instance: Any, owner: Any = None) -> Any: ...

    @overload
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Rest], R]",
        a: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Any, Rest], R]",
        a: Any,
        b: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Any, Any, Rest], R]",
        a: Any,
        b: Any,
        c: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Any, Any, Any, Rest], R]",
        a: Any,
        b: Any,
        c: Any,
        d: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Any, Any, Any, Any, Rest], R]",
        a: Any,
        b: Any,
        c: Any,
        d: Any,
        e: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
    @overload
    def __call__(
        self: "LikeFunction[Concatenate[Any, Any, Any, Any, Any, Any, Rest], R]",
        a: Any,
        b: Any,
        c: Any,
        d: Any,
        e: Any,
        f: Any,
        /,
        *args: Rest.args,
        **kwargs: Rest.kwargs,
    ) -> R: ...
