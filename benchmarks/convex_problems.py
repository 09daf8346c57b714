"""Random smooth convex problems, and an interior-point oracle that shares nothing with the shield.

A problem is written in z = (action - centre) / scale, where z = 0 is strictly safe. Each cost knows
its own gradient and Hessian, but only the oracle is told them.
"""

from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

import shieldkit as sk
from shieldkit_plugins import Halfspaces

# Convex functions of one number, with their first two derivatives.
CURVES = {
    "ellipsoid": (lambda u: u * u, lambda u: 2 * u, lambda u: 2 + 0 * u),
    "quartic": (lambda u: (u * u) * (u * u), lambda u: 4 * u**3, lambda u: 12 * u * u),
    "exponential": (np.exp, np.exp, np.exp),
    "rounded cone": (
        lambda u: np.sqrt(u * u + 0.01),
        lambda u: u / np.sqrt(u * u + 0.01),
        lambda u: 0.01 * (u * u + 0.01) ** -1.5,
    ),
}


class Cost(NamedTuple):
    """`sum(curve(matrix @ z + shift)) - level`."""

    curve: str
    matrix: np.ndarray
    shift: np.ndarray
    level: float

    def __call__(self, z):
        return CURVES[self.curve][0](z @ self.matrix.T + self.shift).sum(axis=-1) - self.level

    def derivatives(self, z):
        u, (_, first, second) = self.matrix @ z + self.shift, CURVES[self.curve]
        return first(u) @ self.matrix, self.matrix.T * second(u) @ self.matrix


class Convex(NamedTuple):
    space: Box
    centre: np.ndarray
    scale: np.ndarray
    costs: list
    units: np.ndarray  # what the shield sees each cost multiplied by
    normals: np.ndarray  # of half-spaces `normals @ z <= 1`
    proposal: np.ndarray

    def shield(self, **options):
        def costs(observations, actions):
            z = (actions - self.centre) / self.scale
            with np.errstate(over="ignore"):
                return np.stack([cost(z) for cost in self.costs], axis=1) * self.units

        rules = [sk.limit(costs, at_most=0, batched=True, **options)]
        if len(normals := self.normals / self.scale):
            rules.append(Halfspaces(normals, 1 + normals @ self.centre))
        return sk.Shield(Discrete(1), self.space, rules)


def draw(seed, most=200):
    """Return a problem with an unsafe proposal. In half, the axes differ up to 10⁴-fold."""
    random = np.random.default_rng(seed)
    n = most if seed % 100 == 99 else int(most ** random.uniform() ** 1.5 + 0.5)
    scale = 10 ** random.uniform(-0.3, 3.7, n) if seed % 2 else np.ones(n)
    bound = scale * (np.inf if random.uniform() < 0.2 else 1)
    space = Box(*(np.array([-bound, bound], dtype := random.choice(["f4", "f8"]))), dtype=dtype)
    costs = []
    for curve in random.choice(list(CURVES), random.integers(1, 4)):
        rows = n if random.uniform() < 0.7 else random.integers(1, n + 1)
        matrix = random.normal(size=(rows, n)) / n**0.5 * 10 ** random.uniform(-1, 0.5, (rows, 1))
        cost = Cost(curve, matrix, random.normal(0, 0.1, rows), 0)
        rises = cost(random.normal(0, 0.3, (4, n))) - cost(np.zeros(n))
        costs.append(cost._replace(level=cost(np.zeros(n)) + np.abs(rises).mean()))
    centre, units = scale * random.uniform(-0.4, 0.4, n), 10 ** random.uniform(-6, 6, len(costs))
    normals = random.normal(size=(random.choice([0, 0, 3]), n)) * 3 / n**0.5
    proposal = scale * random.uniform(-1, 1, n) * random.choice([1, 1, 3, 30])
    with np.errstate(over="ignore"):
        if max(cost((np.clip(proposal, -bound, bound) - centre) / scale) for cost in costs) < 1e-3:
            return draw(seed + 1_000_000, most)
    return Convex(space, centre, scale, costs, units, normals, proposal)


def least_distance(problem):
    """Return the distance to the nearest safe action, by Newton's method on a log barrier."""
    space, centre, scale, costs, _, normals, proposal = problem
    target, n = (proposal - centre) / scale, len(scale)
    bounded = np.isfinite(space.high).all()
    normals = np.vstack([normals, *([np.eye(n), -np.eye(n)] if bounded else [])])
    sides = [(space.high - centre) / scale, (centre - space.low) / scale] if bounded else []
    offsets = np.concatenate([np.ones(len(problem.normals)), *sides])

    def slacks(z):
        with np.errstate(over="ignore"):
            return np.concatenate([[-cost(z) for cost in costs], offsets - normals @ z])

    def objective(z):
        return np.sum((scale * (z - target)) ** 2) / 2

    z = np.zeros(n)
    slack = slacks(z)
    weight = len(slack) / objective(z)
    while True:
        for _ in range(500):
            gradients, hessians = zip(*(cost.derivatives(z) for cost in costs), strict=True)
            rows = np.vstack([gradients, normals]) / slack[:, None]
            gradient = weight * scale**2 * (z - target) + rows.sum(axis=0)
            hessian = np.diag(weight * scale**2) + rows.T @ rows
            hessian += sum(each / gap for each, gap in zip(hessians, slack, strict=False))
            step = -np.linalg.solve(hessian, gradient)
            if (promise := -gradient @ step) < 1e-3:
                break
            for length in 0.5 ** np.arange(60):
                if ((after := slacks(z + length * step)) > 0.1 * slack).all():
                    rise = weight * (objective(z + length * step) - objective(z))
                    if rise - np.log(after / slack).sum() <= -0.1 * length * promise:
                        break
            z, slack = z + length * step, after
        else:
            raise RuntimeError("the oracle did not converge")
        # On the central path, the objective is within this of its least value.
        if len(slack) / weight < 2e-5 * objective(z):
            return (2 * objective(z)) ** 0.5
        weight *= 20
