"""The errors that functrace raises, under its own names and under JAX's."""

from functrace.core.errors import (
    CheckError,
    DeviceError,
    KeyReuseWarning,
    LeakedTracerError,
    NotLinearError,
    RecompilationWarning,
    ShapeError,
    TracedValueError,
)

__all__ = [
    "CheckError",
    "ConcretizationTypeError",
    "DeviceError",
    "JaxRuntimeError",
    "KeyReuseWarning",
    "LeakedTracerError",
    "NonConcreteBooleanIndexError",
    "NotLinearError",
    "RecompilationWarning",
    "ShapeError",
    "TracedValueError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
]

# JAX has a class for each way of asking a tracer for its value. Here the message tells them apart.
ConcretizationTypeError = TracedValueError
NonConcreteBooleanIndexError = TracedValueError
TracerArrayConversionError = TracedValueError
TracerBoolConversionError = TracedValueError
TracerIntegerConversionError = TracedValueError
JaxRuntimeError = RuntimeError
UnexpectedTracerError = LeakedTracerError
