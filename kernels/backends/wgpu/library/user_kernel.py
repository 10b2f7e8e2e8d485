"""A user's WGSL as a library kernel.

The user's entry point becomes a plain function, which one of ours calls with the built-in values
that it asks for. Ours can then cut the last workgroup short, and have more workgroups than one
dimension of a dispatch allows.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.types import ceil_div
from functrace.kernels.backends.wgpu.capabilities import MAX_WORKGROUPS, Shader, capabilities
from functrace.kernels.backends.wgpu.codegen.expressions import type_of
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable
from functrace.kernels.backends.wgpu.native import WgpuError
from functrace.kernels.backends.wgpu.parts import Part, Verbatim, WgslKernel, Zeroing
from functrace.kernels.backends.wgpu.pipelines import pipeline_for
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.kernels.runtime.user_kernel import UserCall

_ATTRIBUTES = r"((?:@\w+\s*(?:\([^()]*\))?\s*)*)"
_BINDING = re.compile(r"@binding\s*\(\s*(\d+)\w*\s*\)[^;]*?var\s*<([^>]*)>\s*\w+\s*:([^;]*);")
_BUILTIN = re.compile(r"@builtin\s*\(\s*(\w+)\s*\)(?=\s*\w+\s*:)")
_SCALAR = re.compile(r"[\s<](?:([fiu](?:32|64))\b|vec\d([fiu])\b)")
_ENTRY = "functrace_entry"
_WRAPPER = """
@compute @workgroup_size({block})
fn {entry}(
  @builtin(workgroup_id) place: vec3u,
  @builtin(local_invocation_id) local_invocation_id: vec3u{more}
) {{
  let num_workgroups = vec3u({grid});
  let workgroup_id = {group};
  let global_invocation_id = workgroup_id * vec3u({block}) + local_invocation_id;
  if workgroup_id.x < num_workgroups.x{guard} {{ {name}({arguments}); }}
}}
"""
_DERIVED = {"num_workgroups", "workgroup_id", "global_invocation_id", "local_invocation_id"}


def _require_bindings(call: UserCall, source: str) -> None:
    types, count = [*call.takes, *call.gives], len(call.takes)
    declared = {int(k): (space, type) for k, space, type in _BINDING.findall(source)}
    if sorted(declared) != list(range(len(types))):
        problem = (
            f"The kernel `{call.name}` has the bindings {sorted(declared)}, but must have "
            f"{len(types)}, numbered from 0: {count} for the arguments, then "
            f"{len(call.gives)} for the results."
        )
        raise TypeError(located(problem))
    for k, type in enumerate(types):
        what = f"argument {k}" if k < count else f"result {k - count}"
        space, found = re.sub(r"\s", "", declared[k][0]), _SCALAR.search(f" {declared[k][1]}")
        scalar = found and (found[1] or f"{found[2]}32")
        is_packed = type.dtype.itemsize < 4
        wanted = "u32" if is_packed else type_of(type.dtype)
        access = "storage,read" if k < count else "storage,read_write"
        if (space if "," in space else f"{space},read") != access or scalar not in (None, wanted):
            problem = (
                f"The kernel `{call.name}` has a binding of the wrong type for {what}, {type}."
            )
            remedy = f"Declare it `var<{access.replace(',', ', ')}>`, with elements of {wanted}."
            raise TypeError(located(problem, remedy))
        if type.nbytes > capabilities().page_bytes:
            most = f"{capabilities().page_bytes:,} bytes"
            raise ValueError(
                located(f"A kernel's {what} is {type}, but a binding has at most {most}.")
            )


def _launchable(call: UserCall) -> Launchable:
    # Comments become spaces, so that the compiler's log has the user's lines and columns.
    source = re.sub(r"//.*|/\*[\s\S]*?\*/", lambda x: re.sub(r"\S", " ", x[0]), call.source)
    _require_bindings(call, source)
    entry = re.search(rf"{_ATTRIBUTES}fn\s+{re.escape(call.name)}\s*\(([^{{]*)", source)
    if not entry:
        raise ValueError(located(f"The source has no function {call.name!r}."))
    grid, block = ((*sizes, 1, 1)[:3] for sizes in (call.grid, call.block))
    if call.shared_bytes or max(grid[1:]) > 1 and grid[0] > MAX_WORKGROUPS:
        problem = f"WGSL allows no shared_bytes, and {MAX_WORKGROUPS:,} workgroups along a side."
        raise ValueError(located(problem, "Declare `var<workgroup>`, and use a smaller grid."))
    down = max(ceil_div(grid[0], MAX_WORKGROUPS), 1)
    across, builtins = ceil_div(grid[0], down), _BUILTIN.findall(entry[2])
    blank = lambda text: re.sub(r"\S", " ", text)
    plain = blank(entry[1]) + _BUILTIN.sub(lambda x: blank(x[0]), entry[0][len(entry[1]) :])
    wrapper = _WRAPPER.format(
        entry=_ENTRY,
        name=call.name,
        block=", ".join(map(str, block)),
        grid=", ".join(map(str, grid)),
        group="place" if down == 1 else f"vec3u(place.y * {across} + place.x, 0, 0)",
        guard=f" && global_invocation_id.x < {call.threads}u" * (call.threads is not None),
        more="".join(f", @builtin({x}) {x}: u32" for x in builtins if x not in _DERIVED),
        arguments=", ".join(builtins),
    )
    text = source[: entry.start()] + plain + source[entry.end() :] + wrapper
    shader = Shader(text, "r" * len(call.takes) + "w" * len(call.gives), entry=_ENTRY)
    return Launchable(shader, (across, grid[1] * down, grid[2]))


@dataclass(frozen=True)
class _UserKernel(WgslKernel):
    summary: str
    own: tuple[Part, ...]

    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        return self.own


def lower_user_kernel(*operands: Array, call: UserCall) -> list[Array] | None:
    if call.language != "WGSL":
        return None
    launchable = _launchable(call)
    try:
        pipeline_for(launchable.shader)
    except WgpuError as error:
        problem = located(f"The kernel `{call.name}` does not compile.")
        raise RuntimeError(f"{problem}\n{str(error).strip()}") from None
    parts: list[Part] = [Zeroing(len(operands) + k) for k in range(len(call.gives)) if call.zeroed]
    parts += [Verbatim(launchable)] * all(call.grid)
    return library_call(*operands, kernel=_UserKernel(call.name, tuple(parts)), types=call.gives)
