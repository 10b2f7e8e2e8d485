"""The sample of slow checks that one run of the suite takes, all drawn from one seed."""

import datetime
import random
import subprocess
from typing import NamedTuple

import pytest

from tests.support.processes import ROOT


class Rotation(NamedTuple):
    """A draw depends only on the seed and on its own name. So every worker makes the same draws,
    whichever tests are selected. A `thorough` run takes everything."""

    seed: int
    thorough: bool = False

    @classmethod
    def of(cls, config):
        return cls(config.getoption("rotation"), config.getoption("thorough"))

    def _generator(self, name):
        return random.Random(f"{self.seed} {name}")

    def choice(self, name, options):
        return self._generator(name).choice(options)

    def sample(self, name, options, count):
        """`count` of the options, in their order."""
        if self.thorough or count >= len(options):
            return list(options)
        chosen = self._generator(name).sample(range(len(options)), count)
        return [options[i] for i in sorted(chosen)]

    def takes(self, name, one_in):
        """Whether this run is among the one in `one_in` that take the named check."""
        return self.thorough or self._generator(name).randrange(one_in) == 0


def in_rotation(cases, slow, one_in):
    """The parameters of a test, of which each `slow` one runs with one seed in `one_in`."""
    assert set(slow) <= set(cases)
    mark = pytest.mark.rotating(one_in)
    return [pytest.param(case, marks=mark) if case in slow else case for case in cases]


def default_seed():
    """It comes from the commit, so that a commit's run repeats. Outside git it is the date."""
    try:
        commit = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=ROOT, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return int(f"{datetime.date.today():%Y%m%d}")
    return int(commit[:6], 16)
