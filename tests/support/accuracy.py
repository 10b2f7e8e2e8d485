"""The bounds that docs/limits.md gives for the maths functions."""

import re

from tests.support.processes import ROOT


def documented_bounds():
    """By (name, type), for those that are not left to C."""
    page = (ROOT / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+|C) \| ([\d.]+|C) \|$", page, re.M)
    cells = (((name, f"float{n}"), x) for name, *bounds in rows for n, x in zip((32, 64), bounds))
    return {function: float(bound) for function, bound in cells if bound != "C"}
