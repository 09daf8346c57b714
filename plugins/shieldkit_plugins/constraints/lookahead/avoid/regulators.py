"""Linear policies worth trying, from about a thousand steps of the model.

It fits linear models to those steps, and solves them for regulators. Those only propose: runs in
the model pick among them, and a rollout verifies every use of one.
"""

from __future__ import annotations

import itertools

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import Model

_RUNS, _RIDGE, _LOOKAHEAD = 96, 1e-6, 200
#: The weights of acting that are tried.
_ACTING = 0.01, 1.0, 100.0


def linear_fits(model: Model, starts: Array, columns: Array) -> list[LinearFit]:
    """Return one that averages over contacts and the like, and one that is true at the starts."""
    wide, near = _steps(model, starts, 8, 1.0), _steps(model, starts, 1, 0.1)
    fits = [LinearFit(*wide, starts, columns, np.ones(len(columns), bool))]
    # An element such as the cosine of a small angle has no slope there, and would only mislead.
    linear = LinearFit(*near, starts, columns, np.ones(len(columns), bool)).explained > 0.9
    if linear.any():
        fits.append(LinearFit(*near, starts, columns, linear))
    return fits


def _steps(model: Model, starts: Array, steps: int, force: float) -> tuple[Array, Array, Array]:
    """Return states, random actions as a `Policy` wishes them, and the states that follow."""
    space, draw, taken = model.executable, np.random.default_rng(0), []
    states = starts[draw.integers(len(starts), size=_RUNS * max(1, 3 // steps))]
    rest = np.where(space.whole, space.middle, space.neutral)
    for _ in range(steps):
        wishes = draw.uniform(-1, 1, (len(states), space.size))
        wishes *= np.where(space.whole, 1.0, force * draw.random((len(states), 1)))
        actions = space(rest + space.reach * wishes)
        after = model.advance(states, actions)
        taken.append((states, (actions - rest) / _nonzero(space.reach), after))
        goes_on = (model.costs(after) <= 0).all(axis=1) & (after != states).any(axis=1)
        if not len(states := after[goes_on]):
            break
    before, wishes, after = (np.nan_to_num(np.vstack(part)) for part in zip(*taken, strict=True))
    return before, wishes, after


class LinearFit:
    """`next = A @ seen + B @ wish`, where `seen` is the `used` ones of some columns, and then a 1.

    Attributes:
        explained: The share of each used element's movement that it accounts for.
    """

    def __init__(
        self, before: Array, wishes: Array, after: Array, starts: Array, columns: Array, used: Array
    ) -> None:
        self._used, self._columns = np.append(used, True), columns[used]
        self._home, n = starts[:, self._columns].mean(axis=0), len(self._columns)
        seen = before[:, self._columns]
        x = np.column_stack([seen - self._home, np.ones(len(seen)), wishes])
        y = after[:, self._columns] - seen
        x = x / (scale := _size(x))
        fitted = np.linalg.solve(x.T @ x + _RIDGE * len(x) * np.eye(x.shape[1]), x.T @ y)
        slopes = np.vstack([fitted.T / scale, np.zeros(x.shape[1])])
        self._a, self._b = np.eye(n + 1) + slopes[:, : n + 1], slopes[:, n + 1 :]
        self._moves = _size(y)
        self.explained: Array = 1 - np.square((y - x @ fitted) / self._moves).mean(axis=0)

    def regulators(self, visited: Array) -> list[Array]:
        """Return a `Policy`'s gains for a plant that strays as far as the `visited` states.

        Some bring it to rest wherever it is, and the others bring it back to where episodes start.
        """
        n, found = len(self._home), []
        moving = (self._a - np.eye(n + 1))[:n] / self._moves[:, None]
        straying = np.append(_size(visited[:, self._columns] - self._home) ** -2.0, 0.0)
        for weights, acting in itertools.product((moving.T @ moving, np.diag(straying)), _ACTING):
            gains = np.zeros((self._b.shape[1], len(self._used)))
            gains[:, self._used] = own = -self._solved(weights / n, acting)
            gains[:, -1] -= own[:, :-1] @ self._home
            if np.isfinite(gains).all():
                found.append(gains)
        return found

    def _solved(self, weights: Array, acting: float) -> Array:
        """Iterate Riccati's equation, which need not converge where something cannot be steered."""
        a, b, value = self._a, self._b, weights
        for _ in range(_LOOKAHEAD):
            if not np.isfinite(curve := acting * np.eye(b.shape[1]) + b.T @ value @ b).all():
                return np.full(b.T.shape, np.nan)
            gains: Array = np.linalg.lstsq(curve, np.nan_to_num(b.T @ value @ a))[0]
            closed = a - b @ gains
            value = weights + acting * gains.T @ gains + closed.T @ value @ closed
        return gains


def _size(values: Array) -> Array:
    """Return each column's root mean square, or 1 if that is 0."""
    return _nonzero(np.sqrt(np.square(values).mean(axis=0)))


def _nonzero(scales: Array) -> Array:
    return np.where(scales > 0, scales, 1.0)
