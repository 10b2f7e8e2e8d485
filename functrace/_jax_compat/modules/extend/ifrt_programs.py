"""`jax.extend.ifrt_programs`, for XLA's runtime. It can only be imported."""

from functrace._jax_compat.absent import absent

ifrt_programs = absent("jax.extend.ifrt_programs.ifrt_programs")
