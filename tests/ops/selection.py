"""The rows of the operation tables, and which checks each takes in this run."""

import importlib
import pathlib
import zlib
from typing import NamedTuple

from tests.ops.spec import OpSpec


class Row(NamedTuple):
    id: str
    spec: OpSpec
    full: bool
    thorough: bool

    def draw(self, purpose, count):
        """A number below `count`, the same on every run."""
        return zlib.crc32(f"{self.id} {purpose}".encode()) % count

    def takes(self, check, one_in):
        return self.full or self.draw(check, one_in) == 0

    def dtypes(self, purpose):
        """The first element type, and all of the others or one."""
        first, *others = self.spec.dtypes
        return [
            first,
            *(others if self.full or not others else [others[self.draw(purpose, len(others))]]),
        ]


def table_rows(config):
    tables = pathlib.Path(__file__).with_name("tables").glob("[!_]*.py")
    areas = config.getoption("table") or sorted(path.stem for path in tables)
    thorough = config.getoption("thorough")
    return [
        Row(f"{area}.{spec.name}", spec, thorough or area == "primitives", thorough)
        for area in areas
        for spec in importlib.import_module(f"{__package__}.tables.{area}").SPECS
    ]
