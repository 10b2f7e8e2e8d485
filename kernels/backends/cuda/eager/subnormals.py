"""Making CuPy's kernels keep subnormal float32 numbers, but only while they run for functrace.

CuPy compiles every kernel with `-ftz=true`, has no setting for it, and shares each kernel among all
its callers. So a kernel gets a twin, compiled on first need with the other behaviour, and each
launch picks one of the two. The rest of the program runs the machine code that it always did.
"""

import functools
import gc
import re
from collections.abc import Callable, Iterable
from typing import Any

from cupy.cuda import Function, Module, compiler


class _WithoutFlushing(tuple[str, ...]):
    """Compiler options to which CuPy cannot add that one."""

    def __add__(self, more: Iterable[Any]) -> "_WithoutFlushing":  # type: ignore[override]
        return _WithoutFlushing(x for x in (*self, *more) if x != "-ftz=true")


class _TwinnedModule(Module):
    """`build(keeps)` compiles it with or without subnormals, as `thread.outer` will ask."""

    def __init__(self, build: Callable[[bool], Any], thread: Any) -> None:
        self.thread, self.keeps = thread, bool(thread.outer)
        self.twin = functools.cache(functools.partial(build, not self.keeps))
        built = build(self.keeps)
        self.ptr, built.ptr = built.ptr, 0  # whichever has the handle unloads it
        self._set_mapping(built.mapping)

    def get_function(self, name: str | bytes) -> Any:
        return _TwinnedFunction(self, name.decode() if isinstance(name, bytes) else name)


class _TwinnedFunction(Function):
    def __init__(self, module: _TwinnedModule, name: str) -> None:
        super().__init__(module, name)
        self._thread, self._flushes = module.thread, not module.keeps
        self._twin = functools.cache(lambda: module.twin().get_function(name))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        fits = (not self._thread.outer) is self._flushes
        Function.__call__(self if fits else self._twin(), *args, **kwargs)

    def linear_launch(self, *args: Any, **kwargs: Any) -> None:
        fits = (not self._thread.outer) is self._flushes
        Function.linear_launch(self if fits else self._twin(), *args, **kwargs)


_retired: list[Any] = []  # they stay loaded, as a graph that the program captured may hold them


def _forget_kernels() -> None:
    """Those that CuPy compiled earlier have no twins. It will fetch them from its disk cache.

    `cupy.clear_memo` misses the ufuncs, and would reset the variables of the program's RawModules.
    """
    _retired.extend(x for x in gc.get_objects() if type(x) is Function)
    for memo in gc.get_referrers(*_retired) if _retired else ():
        for key, value in list(memo.items()) if type(memo) is dict else ():
            # CuPy's keys hold the number of a GPU, and a tuple that describes the arguments.
            if type(value) is Function and type(key) is tuple and {int, tuple} <= {*map(type, key)}:
                del memo[key]


_COMPLEX_HEADER = "#include <cupy/complex.cuh>"
_NEEDS_COMPLEX_HEADER = re.compile(r"complex|thrust|\bcub\b|FLT_|DBL_")


def _trimmed(source: str) -> str:
    """Half of the time to compile a kernel goes to a header that few of them use."""
    rest = source.replace(_COMPLEX_HEADER, "", 1)
    return source if _NEEDS_COMPLEX_HEADER.search(rest) else rest


def keep_while(thread: Any) -> None:
    """From now on, kernels keep subnormals when launched while `thread.outer` is set."""
    compile_module = compiler._compile_module_with_cache

    def compile_twinned(source: str, options: tuple[str, ...] = (), **settings: Any) -> Any:
        if settings.get("to_ltoir"):  # bytes for a linker, not a module
            return compile_module(source, options, **settings)

        def build(keeps: bool) -> Any:
            if not keeps:
                return compile_module(source, options, **settings)
            try:
                lean = _WithoutFlushing((*options, "--minimal"))
                return compile_module(_trimmed(source), lean, **settings)
            except compiler.CompileException:
                return compile_module(source, _WithoutFlushing(options), **settings)

        return _TwinnedModule(build, thread)

    compiler._compile_module_with_cache = compile_twinned
    _forget_kernels()
