"""A user's CUDA C as a library kernel.

The user's `__global__` function is compiled as a device function and inlined into a kernel of ours.
That kernel finds buffers as generated ones do and loads scalars from them, so one graph serves all
addresses and values. The C++ compiler checks the function's parameters against the arguments.
"""

import importlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.types import ArrayType
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.codegen.nvrtc import compile_source
from functrace.kernels.backends.cuda.codegen.prelude import PRELUDE
from functrace.kernels.backends.cuda.parts import CudaKernel, Part, SourceLaunch, zeroing
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.kernels.runtime.user_kernel import UserCall

_MISMATCH = "mismatch: "

# The last RESULTS pointers among the parameters get the results, and the others get the arguments.
_MATCHING = r"""
namespace matching {
template <class T> struct Kind { static constexpr int code = 0; };  // void, vectors and structs
template <class T> struct Kind<const T> : Kind<T> {};
template <class T> struct Kind<volatile T> : Kind<T> {};
#define KIND(T, sign) \
  template <> struct Kind<T> { static constexpr int code = sign * (int)sizeof(T); };
#define INTEGERS(T) KIND(signed T, 1) KIND(unsigned T, 1)
KIND(float, -1) KIND(double, -1) KIND(bool, 1) KIND(char, 1)
INTEGERS(char) INTEGERS(short) INTEGERS(int) INTEGERS(long) INTEGERS(long long)

template <class P> struct Parameter {
  static constexpr bool is_pointer = false;
  static constexpr bool takes(int code, bool is_float, bool is_scalar) {
    return is_scalar && !(is_float && Kind<P>::code > 0);
  }
  template <class Buffer> static INLINE P from(Buffer buffer) { return (P)buffer.value(); }
};
template <class T> struct Parameter<T*> {
  static constexpr bool is_pointer = true;
  static constexpr bool takes(int code, bool, bool) {
    return !Kind<T>::code || Kind<T>::code == code;
  }
  template <class Buffer> static INLINE T* from(Buffer buffer) { return (T*)buffer.at; }
};

template <class... P> struct Signature {
  static constexpr int count = sizeof...(P), pointers = (0 + ... + Parameter<P>::is_pointer);
  static constexpr int slot(int place) {
    const bool is_pointer[] = {Parameter<P>::is_pointer..., false};
    int results = 0;  // up to and including this place
    for (int k = 0, seen = 0; k <= place; k++)
      results += is_pointer[k] && ++seen > pointers - RESULTS;
    return is_pointer[place] && results ? count - RESULTS + results - 1 : place - results;
  }
  static constexpr bool takes(int wanted, int code, bool is_float, bool is_scalar) {
    int place = 0;
    return (... && (slot(place++) != wanted || Parameter<P>::takes(code, is_float, is_scalar)));
  }
};
template <class... P> Signature<P...> signature(void (*)(P...));
template <int SLOT> struct Buffer;

template <int... PLACES, class... P> INLINE void call(void (*f)(P...), const char* const* at) {
  using S = Signature<P...>;
  if constexpr (S::count == sizeof...(PLACES) && S::pointers >= RESULTS)
    f(Parameter<P>::from(Buffer<S::slot(PLACES)>{at[S::slot(PLACES)]})...);
}
}
"""

_ENTRY = """
INLINE void user_function(const char* const* at);

KERNEL(user_kernel, {block}, {count} + 1) {{
  if ({guarded} && blockIdx.x * (uint64)blockDim.x + threadIdx.x >= slots.at[{count}]) return;
  const char* const at[] = {{{slots}}};
  user_function(at);
}}
"""

_CALL = """
using Found = decltype(matching::signature(user::{name}));
static_assert(Found::count == {count} && Found::pointers >= RESULTS, "{wrong_count}");
{buffers}
INLINE void user_function(const char* const* at) {{ matching::call<{places}>(user::{name}, at); }}
"""

_AS_DEVICE_CODE = """
#undef __global__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__ __device__ __forceinline__
#define __launch_bounds__(...)
#define __grid_constant__
"""


def _buffer(call: UserCall, slot: int, type: ArrayType) -> str:
    """How the buffer in `slot` reads as a scalar, and the check of the parameter that gets it."""
    dtype, count = type.dtype, len(call.takes)
    is_half, is_float = dtype in dtypes.HALF, dtype in dtypes.INEXACT
    stored = c_type(dtype)
    value = f"from_{stored}(*(const {stored}*)at)" if is_half else f"*(const {stored}*)at"
    code = -dtype.itemsize if is_float and not is_half else dtype.itemsize
    what = f"argument {slot}" if slot < count else f"result {slot - count}"
    # No shape is named, so that all shapes share the compiled code.
    found = f"{'an array' if type.ndim else 'a scalar'} of {dtype}"
    problem = f"{_MISMATCH}has a parameter of the wrong type for {what}, which is {found}"
    return (
        f"template <> struct matching::Buffer<{slot}> {{ const char* at; "
        f"INLINE auto value() {{ return {value}; }} }};\n"
        f"static_assert(Found::count != {count + len(call.gives)} || "
        f'Found::takes({slot}, {code}, {int(is_float)}, {int(not type.ndim)}), "{problem}");'
    )


def _wrapped(call: UserCall) -> str:
    types = [*call.takes, *call.gives]
    count, inputs = len(types), len(call.takes)
    origins = ["inputs"] * inputs + ["outputs"] * len(call.gives)
    entry = _ENTRY.format(
        block=math.prod(call.block),
        count=count,
        guarded=int(call.threads is not None),
        slots=", ".join(f"SLOT({origin}, {k})" for k, origin in enumerate(origins)),
    )
    wrong_count = (
        f"{_MISMATCH}must have {count} parameters: {inputs} for the arguments, "
        f"and a pointer for each of {len(call.gives)} results"
    )
    ending = _CALL.format(
        name=call.name,
        count=count,
        wrong_count=wrong_count,
        buffers="\n".join(_buffer(call, slot, type) for slot, type in enumerate(types)),
        places=", ".join(map(str, range(count))),
    )
    # The namespace keeps the user's names apart from the prelude's. Headers must be outside it.
    includes = re.findall(r"^\s*#\s*include.*", call.source, re.M)
    own = ["namespace user {", '#line 1 "source"', call.source, '#line 1 "wrapper"', "}"]
    results = f"constexpr int RESULTS = {len(call.gives)};"
    return "\n".join([*includes, entry, _AS_DEVICE_CODE, *own, results, _MATCHING, ending])


def _options(source: str) -> tuple[str, ...]:
    """Unmarked functions, such as the constexpr ones above, are device code."""
    finder = importlib.import_module("cuda.pathfinder").find_nvidia_header_directory
    folders = [finder(name) for name in ("cudart", "cccl")] if "include" in source else []
    return "--device-as-default-execution-space", *(f"--include-path={x}" for x in folders if x)


def _require_compiles(call: UserCall, launch: SourceLaunch) -> None:
    """Report a failure in terms of the user's source. The result waits in the disk cache."""
    try:
        compile_source(PRELUDE + launch.source, launch.options)
    except RuntimeError as error:
        log = str(error).partition("\n    1  ")[0].strip()
        if found := re.search(f'failed with "{_MISMATCH}([^"]*)"', log):
            rule = "Arrays go to pointers to their element type, and scalars go by value."
            raise TypeError(located(f"The kernel `{call.name}` {found[1]}.", rule)) from None
        lines = (f"{number:5}  {line}" for number, line in enumerate(call.source.split("\n"), 1))
        problem = located(f"The kernel `{call.name}` does not compile.")
        raise RuntimeError("\n".join([problem, log, *lines])) from None


@dataclass(frozen=True)
class _UserKernel(CudaKernel):
    launches: tuple[SourceLaunch, ...]

    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        return self.launches


def lower_user_kernel(*operands: Array, call: UserCall) -> list[Array]:
    if call.shared_bytes > (most := driver.limits().shared_bytes):
        problem = f"shared_bytes={call.shared_bytes:,}, but a block of this GPU can have {most:,}."
        raise ValueError(located(problem))
    arguments = (*range(len(operands) + len(call.gives)), np.uint64(call.threads or 0))
    geometry = call.grid, call.block, arguments, call.shared_bytes
    launch = SourceLaunch(_wrapped(call), "user_kernel", *geometry, True, _options(call.source))
    _require_compiles(call, launch)
    sizes = enumerate((type.nbytes for type in call.gives), len(operands))
    launches = [zeroing(slot, size) for slot, size in sizes if size and call.zeroed]
    kernel = _UserKernel((*launches, launch) if all(call.grid) else tuple(launches))
    return library_call(*operands, kernel=kernel, types=call.gives)
