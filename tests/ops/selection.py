"""The rows of the operation tables, and which checks each takes in this run."""

import importlib
import pathlib
from typing import NamedTuple

from tests.ops.spec import OpSpec
from tests.support.rotation import Rotation


class Row(NamedTuple):
    id: str
    spec: OpSpec
    rotation: Rotation

    @property
    def full(self):
        """Whether it takes every kind of check, as the primitives always do."""
        return self.rotation.thorough or self.id.startswith("primitives.")

    def drawn_for(self, check, one_in):
        return self.rotation.takes(f"{self.id} {check}", one_in)

    def takes(self, check, one_in):
        return self.full or self.drawn_for(check, one_in)

    def dtypes(self, purpose):
        """The first element type, and all of the others or one."""
        first, *others = self.spec.dtypes
        count = len(others) if self.full else 1
        return [first, *self.rotation.sample(f"{self.id} {purpose}", others, count)]


def table_rows(config):
    tables = pathlib.Path(__file__).with_name("tables").glob("[!_]*.py")
    areas = config.getoption("table") or sorted(path.stem for path in tables)
    return [
        Row(f"{area}.{spec.name}", spec, Rotation.of(config))
        for area in areas
        for spec in importlib.import_module(f"{__package__}.tables.{area}").SPECS
    ]
