"""Rotations and vector quantization, against SciPy."""

import itertools

import numpy as np
import pytest
import scipy.cluster.vq
import scipy.spatial.transform as reference

import functrace as ft
import functrace.numpy as jnp
from functrace.scipy.cluster.vq import vq
from functrace.scipy.spatial.transform import Rotation, Slerp

pytestmark = pytest.mark.usefixtures("double_precision")
RNG = np.random.default_rng(0)
QUATERNIONS = np.vstack([RNG.normal(size=(20, 4)), np.eye(4), [[1e-5, 0, 2e-5, -1]]])
SEQUENCES = [a + b + c for a, b, c in itertools.product("xyz", repeat=3) if a != b != c]


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-9)


def both(quaternions=QUATERNIONS):
    return Rotation.from_quat(quaternions), reference.Rotation.from_quat(quaternions)


@pytest.mark.parametrize("form", ["matrix", "rotvec", "mrp"])
def test_each_form_and_back(form):
    ours, theirs = both()
    expected = getattr(theirs, f"as_{form}")()
    close(getattr(ours, f"as_{form}")(), expected)
    again = getattr(Rotation, f"from_{form}")(expected)
    close(again.as_matrix(), theirs.as_matrix())


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_euler_angles_with_and_without_a_lock(case):
    for seq in map(case, SEQUENCES):
        locks = (0, 180) if seq[0] == seq[2] else (-90, 90)
        angles = [[20, 50, -110], [-170, -30, 95], *([35, lock, 60] for lock in locks)]
        ours, theirs = (
            kind.from_euler(seq, angles, True) for kind in (Rotation, reference.Rotation)
        )
        close(ours.as_quat(), theirs.as_quat())
        close(ours.as_euler(seq, degrees=True), theirs.as_euler(seq, degrees=True))


def test_operations():
    (ours, theirs), vectors, weights = both(), RNG.normal(size=(25, 3)), RNG.random(25)
    close((ours[0] * ours.inv()).as_quat(True), (theirs[0] * theirs.inv()).as_quat(True))
    close(ours.apply(vectors, inverse=True), theirs.apply(vectors, inverse=True))
    close(ours.magnitude(), theirs.magnitude())
    close(ours.mean(weights).as_matrix(), theirs.mean(weights).as_matrix())
    (ours, theirs), knots, times = both(QUATERNIONS[:3]), [0, 1, 4], [0, 0.3, 1, 2.5, 4]
    expected = reference.Slerp(knots, theirs)(times)
    close(Slerp.init(knots, ours)(times).as_matrix(), expected.as_matrix())


@pytest.mark.rotating(3)
def test_the_derivative_at_no_rotation_is_finite():
    there_and_back = lambda vector: Rotation.from_rotvec(vector).as_rotvec()
    close(ft.jit(ft.jacrev(there_and_back))(jnp.zeros(3)), np.eye(3))


def test_vq():
    points, codes = RNG.normal(size=(30, 3)), RNG.normal(size=(4, 3))
    for found, expected in zip(vq(points, codes), scipy.cluster.vq.vq(points, codes), strict=True):
        close(found, expected)
