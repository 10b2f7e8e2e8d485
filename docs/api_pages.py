"""The pages of the API reference, as MyST Markdown, from the docstrings.

Sphinx's autodoc would read them as reStructuredText, and take ufuncs for plain values.
"""

import doctest
import enum
import importlib
import inspect
import pkgutil
import re

import functrace

INTERNAL = ("core", "kernels", "primitives", "transforms")
ONE_PAGE = ("functrace.scipy.stats",)  # these packages share a page with their modules


def public_modules(package=functrace):
    yield package
    folders = [path for path in getattr(package, "__path__", []) if "_jax_compat" not in path]
    for found in pkgutil.iter_modules(folders):
        if not found.name.startswith("_") and found.name not in INTERNAL * (package is functrace):
            yield from public_modules(importlib.import_module(f"{package.__name__}.{found.name}"))


def is_ours(value):
    function = getattr(value, "fget", None) or getattr(value, "func", value)
    return str(getattr(function, "__module__", "")).startswith("functrace")


def _prose(text):
    """Docstrings quote code as Markdown does, but `*` and `<` outside that are plain text."""
    escaped = lambda match: match[1] or {"<": "&lt;"}.get(match[0], "\\" + match[0])
    parts = []
    for paragraph in filter(str.strip, re.split(r"\n\s*\n", text)):
        lines = paragraph.strip("\n").splitlines()
        if all(line.startswith("  ") for line in lines):
            parts.append("```text\n" + inspect.cleandoc("\n" + paragraph) + "\n```")
            continue
        paragraph = re.sub(r"(`[^`]*`)|[*_<\[\\|{#]", escaped, "\n".join(map(str.strip, lines)))
        if re.match(r"[\w\\]+(, [\w\\]+)*: ", paragraph):  # a list of arguments
            paragraph = re.sub(r"^([\w\\]+(?:, [\w\\]+)*): ", r"- **\1**: ", paragraph, flags=re.M)
        parts.append(paragraph)
    return parts


def _docstring(value):
    text = inspect.cleandoc(value.__doc__ or "")
    if text.startswith(f"{getattr(value, '__name__', '')}(") and inspect.isclass(value):
        return []  # a dataclass's own
    parts = []
    for piece in doctest.DocTestParser().parse(text):
        if isinstance(piece, str):
            parts += _prose(piece)
            continue
        lines = ">>> " + piece.source.rstrip().replace("\n", "\n... ") + "\n" + piece.want
        is_more = parts and parts[-1].startswith("```pycon")
        parts.append((parts.pop().removesuffix("```") if is_more else "```pycon\n") + lines + "```")
    return parts


def _parameters(function):
    """Without annotations, which an editor shows better, or defaults that print an address."""

    def plain(parameter):
        is_opaque = parameter.default is not parameter.empty and "<" in repr(parameter.default)
        default = ... if is_opaque else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    if isinstance(function, enum.EnumType):
        return ""
    try:
        given = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a property, or a class that is made in C
        return ""
    shown = [plain(parameter) for parameter in given if parameter.name != "self"]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def _entry(name, value, is_member=False):
    parts = _docstring(value)
    if is_member:
        kind, fence = "method" if callable(value) else "property", ":::"
    else:
        kind, fence = "class" if inspect.isclass(value) else "function", "::::"
    for member in dir(value) if kind == "class" else ():
        found = getattr(value, member, None)
        if not member.startswith("_") and is_ours(found) and found.__doc__:
            parts.append(_entry(member, found, is_member=True))
    return "\n\n".join([f"{fence}{{py:{kind}}} {name}{_parameters(value)}", *parts, fence])


def _section(module, heading):
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    values = {name: value for name, value in values.items() if not inspect.ismodule(value)}
    described = {name: x for name, x in values.items() if callable(x) and is_ours(x)}
    title = module.__name__.removeprefix("functrace.")
    parts = [f"{heading} {title}", f":::{{py:module}} {module.__name__}\n:::", *_docstring(module)]
    if others := [f"`{name}`" for name in values if name not in described]:
        parts.append(f"Constants, types and other values: {', '.join(others)}.")
    return [*parts, *(_entry(*each) for each in described.items())] if values else []


def pages():
    """The Markdown of each page, by the name of its module."""
    found = {}
    for module in public_modules():
        page = next(filter(module.__name__.startswith, ONE_PAGE), module.__name__)
        if parts := _section(module, "#" if page == module.__name__ else "##"):
            found.setdefault(page, []).extend(parts)
    return {name: "\n\n".join(parts) for name, parts in found.items()}
