"""Automatic differentiation. Reverse mode is JVP, partial evaluation and transposition."""
