"""`jax.extend.source_info_util`."""
# ruff: noqa: F401

from functrace._jax_compat.source_info import (
    NameStack,
    SourceInfo,
    current,
    current_name_stack,
    extend_name_stack,
    new_name_stack,
    new_source_info,
    reset_name_stack,
    set_name_stack,
    summarize,
    transform_name_stack,
    user_context,
)
from functrace._jax_compat.tracebacks import register_exclusion
