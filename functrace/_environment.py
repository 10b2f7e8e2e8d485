"""What a report of a fault should say of the system."""

import importlib.metadata
import os
import platform
import sys

from functrace._placement import devices

_PACKAGES = "functrace", "numpy", "scipy", "numba", "llvmlite", "ml_dtypes", "wgpu"
_OPTIONAL_PREFIXES = "cupy", "cuda-", "nvidia-"


def print_environment_info(return_string: bool = False) -> str | None:
    """Print, or return, the versions in use, the devices, and the variables that give settings."""
    installed = {x.name: x.version for x in importlib.metadata.distributions() if x.name}
    names = [x for x in sorted(installed) if x in _PACKAGES or x.startswith(_OPTIONAL_PREFIXES)]
    lines = [f"{name}: {installed[name]}" for name in names]
    lines += f"python: {sys.version}", f"platform: {platform.platform()}", f"devices: {devices()}"
    lines += (f"{k}={v}" for k, v in os.environ.items() if k.startswith(("FUNCTRACE_", "JAX_")))
    if return_string:
        return "\n".join(lines)
    print(*lines, sep="\n")
    return None
