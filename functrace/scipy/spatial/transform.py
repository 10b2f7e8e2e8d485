"""Rotations in three dimensions, under the names of `jax.scipy.spatial.transform`."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace import random
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.numpy._factorizations import strongly_inexact
from functrace.primitives.movement import require_shapes
from functrace.tree_util import register_dataclass

__all__ = ["Rotation", "Slerp"]

_SMALL = 1e-6  # a squared angle below which two terms of a series are exact to rounding


def _floats(x: Any, name: str, *trailing: int) -> Array:
    (x,) = strongly_inexact(jnp.asarray(x))
    problem = f"The shape of `{name}` must end in {trailing}, but is {x.shape}."
    require_shapes(x.shape[-len(trailing) :] == trailing, problem)
    return x


def _squares(x: Array) -> Array:
    return (x * x).sum(-1, keepdims=True)


def _joined(vector: Array, scalar: Array) -> Array:
    return jnp.concatenate([vector, scalar], -1)


def _composed(p: Array, q: Array) -> Array:
    """The product of quaternions: q and then p."""
    p, q = jnp.broadcast_arrays(p, q)
    (u, s), (v, t) = ((x[..., :3], x[..., 3:]) for x in (p, q))
    return _joined(s * v + t * u + jnp.cross(u, v), s * t - (u * v).sum(-1, keepdims=True))


def _axes(seq: str, least: int) -> list[int]:
    if not re.fullmatch(f"[xyz]{{{least},3}}|[XYZ]{{{least},3}}", seq) or re.search(r"(.)\1", seq):
        count = "three" if least == 3 else "one to three"
        problem = f"`seq` must be {count} of 'xyz', or of 'XYZ', with none twice running: {seq!r}."
        raise ValueError(located(problem))
    return ["xyz".index(letter) for letter in seq.lower()]


@register_dataclass
@dataclass(frozen=True, eq=False)
class Rotation:
    """A rotation, or an array of them: a pytree of unit quaternions, with the scalar part last."""

    quat: Array

    @classmethod
    def from_quat(cls, quat: Any, *, scalar_first: bool = False) -> "Rotation":
        """From quaternions of any length but zero."""
        quat = _floats(quat, "quat", 4)
        quat = jnp.roll(quat, -1, -1) if scalar_first else quat
        return cls(quat / jnp.linalg.norm(quat, axis=-1, keepdims=True))

    @classmethod
    def from_rotvec(cls, rotvec: Any, degrees: bool = False) -> "Rotation":
        """From vectors along the axis, whose length is the angle."""
        vector = _floats(rotvec, "rotvec", 3) * (math.pi / 180 if degrees else 1)
        square = _squares(vector)
        small = square < _SMALL
        angle = jnp.sqrt(jnp.where(small, 1, square))
        scale = jnp.where(small, 0.5 - square / 48, jnp.sin(angle / 2) / angle)
        return cls(_joined(vector * scale, jnp.where(small, 1 - square / 8, jnp.cos(angle / 2))))

    @classmethod
    def from_mrp(cls, mrp: Any) -> "Rotation":
        """From modified Rodrigues parameters: the axis times the tangent of a quarter angle."""
        square = _squares(vector := _floats(mrp, "mrp", 3))
        return cls(_joined(2 * vector, 1 - square) / (1 + square))

    @classmethod
    def from_matrix(cls, matrix: Any) -> "Rotation":
        """From matrices that are orthogonal, or nearly so."""
        m = _floats(matrix, "matrix", 3, 3)
        trace, turned = jnp.trace(m, axis1=-2, axis2=-1)[..., None], m.mT
        skew = (m - turned)[..., [2, 0, 1], [1, 2, 0]]
        block = m + turned + jnp.where(jnp.eye(3, dtype=bool), (1 - trace)[..., None], 0)
        # Each row is a multiple of the quaternion. The greatest loses the fewest digits.
        parts = [_joined(block, skew[..., None]), _joined(skew, 1 + trace)[..., None, :]]
        rows = jnp.concatenate(parts, -2)
        best = jnp.diagonal(rows, axis1=-2, axis2=-1).argmax(-1)[..., None, None]
        return cls.from_quat(jnp.take_along_axis(rows, best, -2)[..., 0, :])

    @classmethod
    def from_euler(cls, seq: str, angles: Any, degrees: bool = False) -> "Rotation":
        """From angles about fixed axes, as in "xyz", or about the body's own, as in "XYZ"."""
        axes, angles = _axes(seq, 1), jnp.asarray(angles)
        if len(axes) == 1 and angles.shape[-1:] != (1,):
            angles = angles[..., None]
        halves = _floats(angles, "angles", len(axes)) * (math.pi / 360 if degrees else 0.5)

        def turn(axis: int, half: Array) -> Array:
            parts = [jnp.sin(half) if k == axis else jnp.zeros_like(half) for k in range(3)]
            return jnp.stack([*parts, jnp.cos(half)], -1)

        turns = [turn(axis, halves[..., place]) for place, axis in enumerate(axes)]
        return cls(functools.reduce(_composed, turns if seq.isupper() else turns[::-1]))

    @classmethod
    def identity(cls, num: int | None = None, dtype: Any = float) -> "Rotation":
        """No rotation, once or `num` times."""
        shape = (4,) if num is None else (num, 4)
        return cls(jnp.broadcast_to(jnp.array([0, 0, 0, 1], dtype), shape))

    @classmethod
    def random(cls, random_key: Array, num: int | None = None) -> "Rotation":
        """One rotation or `num`, from the uniform distribution."""
        return cls.from_quat(random.normal(random_key, (4,) if num is None else (num, 4)))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """All of these in one array."""
        return cls(jnp.concatenate([jnp.atleast_2d(rotation.quat) for rotation in rotations]))

    @property
    def single(self) -> bool:
        """Whether this is one rotation, and not an array of them."""
        return self.quat.ndim == 1

    def __len__(self) -> int:
        if self.single:
            raise TypeError(located("A single rotation has no length, and takes no index."))
        return len(self.quat)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "Rotation":
        len(self)
        return Rotation(self.quat[index])

    def __iter__(self) -> Iterator["Rotation"]:
        return (self[index] for index in range(len(self)))

    def __mul__(self, other: "Rotation") -> "Rotation":
        """`other`, and then this."""
        return Rotation.from_quat(_composed(self.quat, other.quat))

    def inv(self) -> "Rotation":
        """The rotation that undoes this."""
        return Rotation(_joined(-self.quat[..., :3], self.quat[..., 3:]))

    def apply(self, vectors: Any, inverse: bool = False) -> Array:
        """The vectors, rotated. Their leading axes broadcast with those of the rotations."""
        matrix, vectors = self.as_matrix(), _floats(vectors, "vectors", 3)
        pair = jnp.broadcast_arrays(matrix.mT if inverse else matrix, vectors[..., None, :])
        return jnp.multiply(*pair).sum(-1)

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """Unit quaternions. If `canonical`, the first of w, x, y, z that is not 0 is positive."""
        quat = self.quat
        if canonical:
            rolled = jnp.roll(quat, 1, -1)
            first = jnp.take_along_axis(rolled, (rolled != 0).argmax(-1, keepdims=True), -1)
            quat = jnp.where(first < 0, -quat, quat)
        return jnp.roll(quat, 1, -1) if scalar_first else quat

    def as_matrix(self) -> Array:
        """Orthogonal matrices, which act on columns."""
        x, y, z, w = jnp.unstack(self.quat, axis=-1)
        rows = [
            [w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z],
        ]
        return jnp.stack([jnp.stack(row, -1) for row in rows], -2)

    def as_mrp(self) -> Array:
        """Modified Rodrigues parameters, for an angle of at most half a turn."""
        quat = self.as_quat(canonical=True)
        return quat[..., :3] / (1 + quat[..., 3:])

    def as_rotvec(self, degrees: bool = False) -> Array:
        """Vectors along the axis, whose length is the angle: at most half a turn."""
        quat = self.as_quat(canonical=True)
        small = (square := _squares(quat[..., :3])) < _SMALL**1.5
        sine = jnp.sqrt(jnp.where(small, 1, square))
        scale = jnp.where(small, 2 + square / 3, 2 * jnp.arctan2(sine, quat[..., 3:]) / sine)
        return quat[..., :3] * scale * (180 / math.pi if degrees else 1)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """Three angles, as for `from_euler`. Where two axes line up, the third angle is 0.

        By Bernardes and Viollet, "Quaternion to Euler angles conversion" (2022).
        """
        order = 1 if seq.islower() else -1
        i, j, last = _axes(seq, 3)[::order]
        k = 3 - i - j
        sign = (i - j) * (j - k) * (k - i) // 2
        a, b, c, d = (self.quat[..., axis] for axis in (3, i, j, k))
        d = d * sign
        if last != i:
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * jnp.arctan2(jnp.hypot(c, d), jnp.hypot(a, b))
        plus, minus = jnp.arctan2(b, a), jnp.arctan2(d, c)
        reach = max(1e-7, 8 * float(jnp.finfo(middle.dtype).eps))
        minus = jnp.where(middle <= reach, -order * plus, minus)
        plus = jnp.where(middle >= math.pi - reach, -order * minus, plus)
        first, third = plus - minus, plus + minus
        if last != i:
            middle, third = middle - math.pi / 2, third * sign
        angles = jnp.stack([first, middle, third][::order], -1)
        angles = jnp.where(abs(angles) > math.pi, angles - 2 * math.pi * jnp.sign(angles), angles)
        return angles * (180 / math.pi if degrees else 1)

    def magnitude(self) -> Array:
        """The angle in radians."""
        return 2 * jnp.arctan2(jnp.linalg.norm(self.quat[..., :3], axis=-1), abs(self.quat[..., 3]))

    def mean(self, weights: Any = None) -> "Rotation":
        """The rotation whose matrix is nearest to these, by weighted least squares."""
        quat = self.quat.reshape(-1, 4)
        weighted = quat
        if weights is not None:
            weights = jnp.asarray(weights, quat.dtype)
            problem = f"`weights` must have shape {quat.shape[:1]}, not {weights.shape}."
            require_shapes(weights.shape == quat.shape[:1], problem)
            weighted = quat * weights[:, None]
        return Rotation(jnp.linalg.eigh(jnp.dot(weighted.T, quat, precision="float32"))[1][:, -1])


class Slerp(NamedTuple):
    """Interpolation between rotations at a constant angular speed. Make one with `init`."""

    times: Array
    timedelta: Array
    rotations: Rotation
    rotvecs: Array

    @classmethod
    def init(cls, times: Any, rotations: Rotation) -> "Slerp":
        """From two or more rotations, at increasing times."""
        if not isinstance(rotations, Rotation):
            raise TypeError(located(f"`rotations` must be a Rotation, not {type(rotations)}."))
        times, shape = jnp.asarray(times, rotations.quat.dtype), rotations.quat.shape[:-1]
        problem = (
            f"Slerp needs two or more times, one for each of {shape} rotations: {times.shape}."
        )
        require_shapes(times.ndim == 1 and len(times) > 1 and times.shape == shape, problem)
        steps = (rotations[:-1].inv() * rotations[1:]).as_rotvec()
        return cls(times, jnp.diff(times), rotations[:-1], steps)

    def __call__(self, times: Any) -> Rotation:
        """The rotations at these times. Beyond either end, the nearest step goes on."""
        times = jnp.asarray(times, self.times.dtype)
        step = (jnp.searchsorted(self.times, times) - 1).clip(0, len(self.timedelta) - 1)
        fraction = (times - self.times[step]) / self.timedelta[step]
        return self.rotations[step] * Rotation.from_rotvec(self.rotvecs[step] * fraction[..., None])
