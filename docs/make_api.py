"""Write docs/api.md from the `__all__` and the docstrings of the public modules."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import functrace

PAGE = Path(__file__).with_name("api.md")
INTERNAL = ("core", "kernels", "primitives", "transforms")
# NumPy, SciPy and JAX document these well, so their names are only listed.
LISTED = ("numpy", "scipy", "example_libraries", "lax.linalg")
HEAD = """# API reference

Every public name, with the first sentence of its docstring; `help(name)` has the rest. Modules \
that mirror NumPy's or SciPy's are only listed. `make docs` writes this page.
"""


def public_modules(package=functrace):
    yield package
    folders = [path for path in getattr(package, "__path__", []) if "_jax_compat" not in path]
    for found in pkgutil.iter_modules(folders):
        if not found.name.startswith("_") and found.name not in INTERNAL * (package is functrace):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def parameters(function):
    """Only defaults that every Python prints alike are spelt out."""

    def shown(parameter):
        default = parameter.default
        plain = default is None or type(default) in (bool, int, float, str, tuple)
        default = default if plain or default is parameter.empty else Ellipsis
        return parameter.replace(annotation=parameter.empty, default=default)

    signature = inspect.Signature(list(map(shown, inspect.signature(function).parameters.values())))
    return str(signature).replace("Ellipsis", "...")


def entry(name, value):
    is_ours = str(getattr(value, "__module__", "")).startswith("functrace")
    if not is_ours or not callable(value):
        return f"- `{name}`"
    call = "" if inspect.isclass(value) else parameters(value)
    summary = " ".join((value.__doc__ or "").strip().split("\n\n")[0].split())
    sentence = summary.partition(". ")[0].removesuffix(".")
    is_written = sentence and not sentence.startswith(f"{name}(")  # as a dataclass's own is not
    return f"- `{name}{call}`" + (f": {sentence}." if is_written else "")


def section(module):
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    values = {name: value for name, value in values.items() if not inspect.ismodule(value)}
    title = f"## {module.__name__}\n\n{module.__doc__.splitlines()[0]}\n\n"
    if module.__name__.removeprefix("functrace.").startswith(LISTED):
        return title + ", ".join(f"`{name}`" for name in values) if values else ""
    return title + "\n".join(entry(*item) for item in values.items()) if values else ""


def page():
    return "\n\n".join([HEAD.strip(), *filter(None, map(section, public_modules()))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
