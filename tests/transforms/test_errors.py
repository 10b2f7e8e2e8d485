"""An error names what is wrong, the user's line, and the remedy."""

import inspect

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import errors

ones = np.ones


def mismatched_shapes():
    ft.jit(lambda x, y: x + y)(ones((2, 3)), ones(4))  # here


def mismatched_product():
    jnp.ones((2, 3)) @ jnp.ones((2, 3))  # here


def grad_of_a_vector():
    ft.grad(jnp.sin)(ones(3))  # here


def grad_of_an_integer():
    ft.grad(lambda params: params["steps"] * 1.0)({"steps": 3})  # here


def unequal_vmap_sizes():
    ft.vmap(lambda images, labels: images)(ones((4, 2)), ones(5))  # here


def vmap_of_a_scalar():
    ft.vmap(lambda x, rate: x * rate)(ones(3), 0.1)  # here


def if_under_jit():
    def step(limit, batch):
        return 1.0 if batch["x"].sum() > 0 else limit  # here

    ft.jit(step)(1.0, {"x": ones(3)})


def if_under_vmap():
    ft.vmap(lambda x: x if x > 0 else -x)(ones(3))  # here


def numpy_under_grad():
    ft.grad(lambda weights: np.sin(weights).sum())(ones(3))  # here


def leaked_tracer():
    kept = []
    ft.jit(lambda x: kept.append(x * 2))(1.0)
    kept[0] + 1  # here


def unhashable_static_argument():
    ft.jit(lambda x, widths: x, static_argnums=1)(1.0, [2, 3])  # here


def misspelt_static_argument():
    ft.jit(lambda x, *, train: x, static_argnames=["train", "training"])  # here


def donation_past_the_last_argument():
    ft.jit(lambda params, batch: params, donate_argnums=(0, -2, 2))  # here


def mask_under_jit():
    ft.jit(lambda scores: scores[scores > 0])(ones(3))  # here


def numpy_table_under_jit():
    ft.jit(lambda row: ones(3)[row])(1)  # here


def string_argument():
    ft.jit(lambda x, mode: x)(1.0, "train")  # here


def assignment():
    jnp.ones(3)[0] = 2  # here


EXPECTED = {
    mismatched_shapes: (TypeError, "(2, 3) and (4,)", "Reshape"),
    mismatched_product: (TypeError, "(2, 3) and (2, 3)", "Transpose"),
    grad_of_a_vector: (TypeError, "`sin` returned float32[3]", ".sum()"),
    grad_of_an_integer: (TypeError, "params['steps'] is int32", "allow_int"),
    unequal_vmap_sizes: (ValueError, "images has 4, and labels has 5", "in_axes=None"),
    vmap_of_a_scalar: (ValueError, "axis 0 of rate", "in_axes=None"),
    if_under_jit: (errors.TracerBoolConversionError, "batch['x'] (float32[3])", "lax.cond"),
    if_under_vmap: (errors.ConcretizationTypeError, "argument x", "where"),
    numpy_under_grad: (errors.TracerArrayConversionError, "argument weights", "functrace.numpy"),
    leaked_tracer: (errors.UnexpectedTracerError, "kept.append(x * 2)", "Return it"),
    unhashable_static_argument: (ValueError, "widths", "tuple"),
    misspelt_static_argument: (ValueError, "['training']", "count from 0"),
    donation_past_the_last_argument: (ValueError, "[2]", "count from 0"),
    mask_under_jit: (errors.NonConcreteBooleanIndexError, "argument scores", "Keep shapes fixed"),
    numpy_table_under_jit: (errors.TracerArrayConversionError, "argument row", "functrace.numpy"),
    string_argument: (TypeError, "argument mode", "static_argnums"),
    assignment: (TypeError, "immutable", ".at[i].set(y)"),
}


@pytest.mark.parametrize("mistake", EXPECTED, ids=lambda mistake: mistake.__name__)
def test_message(mistake):
    error, culprit, remedy = EXPECTED[mistake]
    lines, first = inspect.getsourcelines(mistake)
    (line,) = [number for number, text in enumerate(lines, first) if "# here" in text]
    with pytest.raises(error) as caught:
        mistake()
    for part in culprit, f"at {__file__}:{line}:", remedy:
        assert part in str(caught.value)


def test_a_failed_trace_leaves_no_state_behind():
    with pytest.raises(TypeError):
        ft.grad(lambda x: if_under_jit())(1.0)
    assert not isinstance(jnp.ones(2) + 1, ft.core.Tracer)


def with_one_rule():
    product = ft.custom_jvp(lambda x, y: x * y)
    product.defjvps(lambda tangent, result, x, y: tangent * y)
    return product


def compiled_difference():
    return ft.jit(lambda y, x: y - x).lower(1.0, 2.0).compile()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ft.jvp(jnp.sin, (ones(2),), (ones(3),)), ValueError, "tangent"),
        (lambda: ft.jvp(jnp.sin, 1.0, 1.0), TypeError, "tuples"),
        (lambda: ft.jvp(lambda x: x * 2.0, (2,), (1.0,)), TypeError, "would be ignored"),
        (lambda: ft.jacfwd(abs, holomorphic=True)(1j), TypeError, "complex results"),
        (lambda: ft.make_jaxpr(jnp.sin, 1)(1.0), ValueError, "static_argnums"),
        (lambda: ft.grad(with_one_rule(), 1)(1.0, 2.0), TypeError, "1 rules for 2"),
        (lambda: compiled_difference()(y=1.0, x=2.0), TypeError, "structure"),
        (lambda: compiled_difference()([1.0, 2.0]), TypeError, "structure"),
        (lambda: ft.vjp(jnp.sin, 1.0)[1]((1.0, 2.0)), TypeError, "structure"),
        (lambda: ft.grad(jnp.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda: ft.grad(jnp.sin, has_aux=True)(1.0), TypeError, "must return"),
        (lambda: ft.grad(jnp.sin)(1j), TypeError, "holomorphic"),
        (lambda: ft.jit(abs, device=ft.devices()[0], backend="cpu"), ValueError, "not both"),
        (lambda: ft.custom_jvp(max)(1.0, -2.0, key=abs), TypeError, "must be positional"),
        (lambda: ft.custom_vjp(lambda x: x, nondiff_argnames=["y"]), ValueError, "takes"),
        (lambda: ft.grad(3), TypeError, "Expected a function"),
        (lambda: ft.vmap(jnp.add, (0,))(ones(2), ones(2)), ValueError, "in_axes"),
        (lambda: ft.vmap(jnp.sin, None)(1.0), ValueError, "axis_size"),
        (lambda: ft.vmap(jnp.sin, out_axes=None)(ones(2)), ValueError, "out_axes"),
        (lambda: ft.linear_transpose(jnp.sin, 1.0)(1.0), errors.NotLinearError, "sin"),
    ],
)
def test_misuse_of_a_transform(call, error, message):
    with pytest.raises(error, match=message):
        call()
