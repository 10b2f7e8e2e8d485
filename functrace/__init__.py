"""functrace: grad, vmap and jit for NumPy-style Python, on the CPU and on CUDA."""

from typing import TYPE_CHECKING

from functrace import _exports, numpy, sharding  # the last two give Array its methods
from functrace import core as core
from functrace._contexts import (
    check_tracer_leaks,
    checking_leaks,
    debug_infs,
    debug_key_reuse,
    debug_nans,
    default_matmul_precision,
    default_prng_impl,
    disable_jit,
    enable_checks,
    enable_custom_prng,
    enable_x64,
    ensure_compile_time_eval,
    explain_cache_misses,
    legacy_prng_key,
    log_compiles,
    named_call,
    named_scope,
    no_tracing,
    numpy_dtype_promotion,
    numpy_rank_promotion,
    threefry_partitionable,
    transfer_guard,
    transfer_guard_device_to_device,
    transfer_guard_device_to_host,
    transfer_guard_host_to_device,
)
from functrace._jax_compat.stand_in import install
from functrace._jax_compat.stand_in import load_ipython_extension as load_ipython_extension
from functrace._jax_compat.stand_in import pytest_addoption as pytest_addoption
from functrace._jax_compat.stand_in import pytest_report_header as pytest_report_header
from functrace._placement import (
    block_until_ready,
    copy_to_host_async,
    default_backend,
    default_device,
    device_count,
    device_get,
    device_put,
    devices,
    effects_barrier,
    live_arrays,
    local_device_count,
    local_devices,
)
from functrace.core.array import Array
from functrace.core.axes import process_count, process_index
from functrace.core.devices import Device
from functrace.core.dtypes import float0
from functrace.core.settings import config
from functrace.sharding import NamedSharding, PartitionSpec, reshard, set_mesh
from functrace.sharding._arrays import (
    Shard,
    make_array_from_callback,
    make_array_from_process_local_data,
    make_array_from_single_device_arrays,
)
from functrace.sharding._meshes import make_mesh
from functrace.sharding._pmap import device_put_replicated, device_put_sharded, pmap
from functrace.sharding._shard_map import shard_map, smap
from functrace.transforms import rules as _rules  # noqa: F401
from functrace.transforms.abstract import ShapeDtypeStruct, eval_shape
from functrace.transforms.autodiff.api import (
    grad,
    jvp,
    linear_transpose,
    linearize,
    value_and_grad,
    vjp,
)
from functrace.transforms.autodiff.closures import closure_convert, custom_gradient
from functrace.transforms.autodiff.custom_rules import custom_jvp, custom_vjp
from functrace.transforms.autodiff.jacobians import hessian, jacfwd, jacrev
from functrace.transforms.batching.api import vmap
from functrace.transforms.control_flow.callbacks import pure_callback
from functrace.transforms.control_flow.checkpoint import checkpoint
from functrace.transforms.jit.api import clear_caches, jit
from functrace.transforms.sharding.explicit_axes import typeof

if TYPE_CHECKING:  # what loads on first use
    from functrace import ad_checkpoint as ad_checkpoint
    from functrace import algorithms as algorithms
    from functrace import checkpoint_policies as checkpoint_policies
    from functrace import custom_batching as custom_batching
    from functrace import custom_derivatives as custom_derivatives
    from functrace import debug as debug
    from functrace import distributed as distributed
    from functrace import dlpack as dlpack
    from functrace import dtypes as dtypes
    from functrace import errors as errors
    from functrace import example_libraries as example_libraries
    from functrace import experimental as experimental
    from functrace import export as export
    from functrace import extend as extend
    from functrace import flatten_util as flatten_util
    from functrace import image as image
    from functrace import lax as lax
    from functrace import monitoring as monitoring
    from functrace import nn as nn
    from functrace import ops as ops
    from functrace import optim as optim
    from functrace import profiler as profiler
    from functrace import quant as quant
    from functrace import random as random
    from functrace import ref as ref
    from functrace import runtime as runtime
    from functrace import scipy as scipy
    from functrace import stages as stages
    from functrace import test_util as test_util
    from functrace import testing as testing
    from functrace import tree as tree
    from functrace import tree_util as tree_util
    from functrace import typing as typing
    from functrace._environment import print_environment_info
    from functrace._explain import explain
    from functrace._files.formats import load, save
    from functrace._jax_compat.jaxpr.tracing import make_jaxpr
    from functrace.ref import Ref, empty_ref, free_ref, freeze, new_ref
    from functrace.transforms.jit.two_passes import fwd_and_bwd

__version__ = "0.1.0"
__version_info__ = tuple(map(int, __version__.split(".")))  # noqa: RUF048
P = PartitionSpec
jacobian = jacrev
remat = checkpoint

__all__ = [
    "Array",
    "Device",
    "NamedSharding",
    "P",
    "Ref",
    "ShapeDtypeStruct",
    "Shard",
    "block_until_ready",
    "check_tracer_leaks",
    "checking_leaks",
    "checkpoint",
    "clear_caches",
    "closure_convert",
    "config",
    "copy_to_host_async",
    "custom_gradient",
    "custom_jvp",
    "custom_vjp",
    "debug_infs",
    "debug_key_reuse",
    "debug_nans",
    "default_backend",
    "default_device",
    "default_matmul_precision",
    "default_prng_impl",
    "device_count",
    "device_get",
    "device_put",
    "device_put_replicated",
    "device_put_sharded",
    "devices",
    "disable_jit",
    "effects_barrier",
    "empty_ref",
    "enable_checks",
    "enable_custom_prng",
    "enable_x64",
    "ensure_compile_time_eval",
    "eval_shape",
    "explain",
    "explain_cache_misses",
    "float0",
    "free_ref",
    "freeze",
    "fwd_and_bwd",
    "grad",
    "hessian",
    "install",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "legacy_prng_key",
    "linear_transpose",
    "linearize",
    "live_arrays",
    "load",
    "local_device_count",
    "local_devices",
    "log_compiles",
    "make_array_from_callback",
    "make_array_from_process_local_data",
    "make_array_from_single_device_arrays",
    "make_jaxpr",
    "make_mesh",
    "named_call",
    "named_scope",
    "new_ref",
    "no_tracing",
    "numpy",
    "numpy_dtype_promotion",
    "numpy_rank_promotion",
    "pmap",
    "print_environment_info",
    "process_count",
    "process_index",
    "pure_callback",
    "remat",
    "reshard",
    "save",
    "set_mesh",
    "shard_map",
    "sharding",
    "smap",
    "threefry_partitionable",
    "transfer_guard",
    "transfer_guard_device_to_device",
    "transfer_guard_device_to_host",
    "transfer_guard_host_to_device",
    "typeof",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Submodules and a few functions load on first use, which keeps `import functrace` quick.
_exports.add_jax_names(
    globals(),
    explain="functrace._explain",
    **dict.fromkeys(["Ref", "empty_ref", "free_ref", "freeze", "new_ref"], "functrace.ref"),
    fwd_and_bwd="functrace.transforms.jit.two_passes",
    print_environment_info="functrace._environment",
    load="functrace._files.formats",
    make_jaxpr="functrace._jax_compat.jaxpr.tracing",
    save="functrace._files.formats",
)
_exports.add_jax_names(vars(core))  # from here, as the core knows nothing of the layers above it


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
