"""Documenting functions that a factory made."""

import inspect
from collections.abc import Callable
from typing import Any


def extend_doc(function: Callable[..., Any], details: str) -> None:
    """Add what is true of one function to the docstring that its whole family has."""
    function.__doc__ = "\n\n".join(map(inspect.cleandoc, (function.__doc__ or "", details)))
