"""Interpreters of jaxprs, as users write them."""

import enum

import numpy as np

import functrace as ft
from functrace.extend.core import ClosedJaxpr, Jaxpr, Literal, subjaxprs


def walk(closed, args, apply, constant=lambda value, aval: value):
    """`apply(eqn, operands)` gives what binding the equation would."""
    jaxpr = closed.jaxpr
    consts = [constant(x, var.aval) for x, var in zip(closed.consts, jaxpr.constvars)]
    env = dict(zip(jaxpr.constvars + jaxpr.invars, [*consts, *args], strict=True))
    read = lambda x: constant(x.val, x.aval) if isinstance(x, Literal) else env[x]
    for eqn in jaxpr.eqns:
        result = apply(eqn, list(map(read, eqn.invars)))
        results = result if eqn.primitive.multiple_results else [result]
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def rebound(closed, *args):
    """Bind each equation again."""
    bind = lambda eqn, xs: eqn.primitive.bind(*xs, **eqn.primitive.get_bind_params(eqn.params))
    return walk(closed, args, bind)


def names_in(jaxpr):
    """The names of the primitives, at any depth."""
    own = [eqn.primitive.name for eqn in jaxpr.eqns]
    return own + [name for body in subjaxprs(jaxpr) for name in names_in(body)]


def _jax_primitives(jax):
    from jax._src.lax import parallel
    from jax.extend.core import primitives

    found = [x for module in (jax.lax, primitives, parallel) for x in vars(module).values()]
    return {x.name: x for x in found if isinstance(x, jax.extend.core.Primitive)}


def in_jax(closed):
    """The function that binds JAX's primitives of the same names, with the same parameters."""
    import jax
    import jax.extend

    primitives = _jax_primitives(jax)

    def parameter(value):
        if isinstance(value, Jaxpr):
            return parameter(ClosedJaxpr(value, ())).jaxpr
        if isinstance(value, ClosedJaxpr):
            types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in value.in_avals]
            return jax.make_jaxpr(in_jax(value))(*types)
        if isinstance(value, enum.Enum):
            return getattr(jax.lax, type(value).__name__)[value.name]
        if hasattr(value, "_fields"):
            return getattr(jax.lax, type(value).__name__)(*value)
        return tuple(map(parameter, value)) if isinstance(value, tuple) else value

    def apply(eqn, operands):
        name, params = eqn.primitive.name, eqn.params
        if name == "custom_linear_solve":
            lengths = params["const_lengths"]
            constants = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return in_jax(params["jaxprs"].solve)(*constants, *operands[sum(lengths) :])
        if name == "jit" or "call_jaxpr" in params:
            return in_jax(params.get("jaxpr") or params["call_jaxpr"])(*operands)
        result = primitives[name].bind(*operands, **{k: parameter(x) for k, x in params.items()})
        found = [(x.shape, x.dtype) for x in jax.tree.leaves(result)]
        assert found == [(var.aval.shape, var.aval.dtype) for var in eqn.outvars], eqn
        return result

    constant = lambda value, aval: np.asarray(ft.device_get(value), aval.dtype)
    return lambda *args: walk(closed, args, apply, constant)
