"""Ways to extend functrace."""

from functrace.extend import core

__all__ = ["core"]
