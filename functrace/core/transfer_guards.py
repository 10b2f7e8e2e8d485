"""The `transfer_guard` settings: logging or refusing transfers between the host and a device."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from functrace.core.errors import DeviceError, located
from functrace.core.types import ArrayType


class _Intent(threading.local):
    explicit = False


_intent = _Intent()


@contextlib.contextmanager
def explicit_transfers() -> Iterator[None]:
    """Within this, transfers are what the user has asked for."""
    before, _intent.explicit = _intent.explicit, True
    try:
        yield
    finally:
        _intent.explicit = before


def guard(level: str, direction: str, type: ArrayType) -> None:
    """Act on a transfer, at any `level` but "allow"."""
    if _intent.explicit and not level.endswith("_explicit"):
        return
    transfer = f"{direction} transfer of a {type} array."
    if level.startswith("log"):
        logging.getLogger("functrace").warning(located(f"A {transfer}"))
    else:
        remedy = [] if _intent.explicit else ["Make it explicit, with device_put or device_get."]
        raise DeviceError(located(f"Disallowed {transfer}", *remedy))
