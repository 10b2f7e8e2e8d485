"""Compiling shaders to pipelines, and binding memory to those."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from wgpu import ShaderStage

from functrace.kernels.backends.wgpu.capabilities import Shader
from functrace.kernels.backends.wgpu.native import connection, ffi, lib

_WHOLE = (1 << 64) - 1
_BOUNDS_CHECKS = 1  # of the WGPUShaderRuntimeChecks flags
_ACCESS = {"r": lib.WGPUBufferBindingType_ReadOnlyStorage, "w": lib.WGPUBufferBindingType_Storage}


@functools.lru_cache(1024)
def _layouts(access: str, immediate_bytes: int) -> tuple[Any, Any]:
    """They are explicit, as automatic ones refuse a binding that the shader does not use."""
    rows = [
        {"binding": k, "visibility": ShaderStage.COMPUTE, "buffer": {"type": _ACCESS[mode]}}
        for k, mode in enumerate(access)
    ]
    entries = ffi.new("WGPUBindGroupLayoutEntry[]", rows)
    group = connection().made("BindGroupLayout", {"entryCount": len(rows), "entries": entries})
    groups = ffi.new("WGPUBindGroupLayout[]", [group])
    fields = {"bindGroupLayouts": groups, "immediateSize": immediate_bytes}
    return group, connection().made("PipelineLayout", {"bindGroupLayoutCount": 1, **fields})


def _module(shader: Shader) -> Any:
    """Loops get none of wgpu's counters, which would halve their speed."""
    opened, text = connection(), ffi.new("char[]", shader.source.encode())
    opened.check()
    fields = {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}, "code": [text, len(text) - 1]}
    wgsl = ffi.new("WGPUShaderSourceWGSL*", fields)
    descriptor = ffi.new("WGPUShaderModuleDescriptor*", [ffi.addressof(wgsl, "chain")])
    checks = _BOUNDS_CHECKS * shader.is_checked
    handle = lib.wgpuDeviceCreateShaderModuleTrusted(opened.device, descriptor, checks)
    return opened.owned("ShaderModule", handle)


class Pipeline:
    """A compiled shader. One that does not compile raises a `WgpuError` with the log."""

    def __init__(self, shader: Shader) -> None:
        self._connection = connection()
        self._group_layout, layout = _layouts(shader.access, shader.immediate_bytes)
        module, entry = _module(shader), ffi.new("char[]", shader.entry.encode())
        compute = {"module": module, "entryPoint": [entry, len(entry) - 1]}
        self.handle = connection().made("ComputePipeline", {"layout": layout, "compute": compute})

    def bind_group(self, spans: Sequence[tuple[Any, int]]) -> Any:
        """For buffers, each with the number of its bytes to bind, or 0 for all."""
        rows = [(ffi.NULL, k, buffer, 0, size or _WHOLE) for k, (buffer, size) in enumerate(spans)]
        entries = ffi.new("WGPUBindGroupEntry[]", rows)
        fields = {"layout": self._group_layout, "entryCount": len(rows), "entries": entries}
        return self._connection.made("BindGroup", fields)


_alive: "weakref.WeakValueDictionary[Shader, Pipeline]" = weakref.WeakValueDictionary()


@functools.lru_cache(512)
def pipeline_for(shader: Shader) -> Pipeline:
    """Programs share the pipelines that any of them still has, and the most recent others."""
    return _alive.get(shader) or _alive.setdefault(shader, Pipeline(shader))
