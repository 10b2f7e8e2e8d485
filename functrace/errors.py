"""The errors that functrace raises, under its own names and under JAX's."""

from functrace.core.errors import (
    DeviceError,
    LeakedTracerError,
    NotLinearError,
    ShapeError,
    TracedValueError,
)

__all__ = [
    "ConcretizationTypeError",
    "DeviceError",
    "LeakedTracerError",
    "NonConcreteBooleanIndexError",
    "NotLinearError",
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
UnexpectedTracerError = LeakedTracerError
