"""The call that runs its body as compiled code."""

from collections.abc import Sequence

from functrace.core.array import Array, ConcreteArray, common_device, to_device
from functrace.core.program import Program
from functrace.core.tracing import interpret
from functrace.primitives.calls import calling
from functrace.transforms.call_rules import register_call_rules


def _run(*operands: ConcreteArray, body: Program, name: str) -> Sequence[Array]:
    device = common_device(operands, name)
    return interpret(body, [to_device(x, device) for x in operands])


compiled_call = calling("jit", _run)
register_call_rules(compiled_call)
