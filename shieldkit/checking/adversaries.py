"""Policies that look for trouble, knowing nothing of the environment but its spaces."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.checking.episodes import Episode
from shieldkit.errors import ShieldError
from shieldkit.rollout import random_policy
from shieldkit.shield import Shield
from shieldkit.spaces import DiscreteActions, action_set, trees
from shieldkit.spaces.layout import from_leaves, leaves_of

# A proposal's overshoot of a `Box` goes up to this many times the bounds.
_OVERSHOOT = 1e6
_REPERTOIRE = 16
_SOUGHT = ("violation", "dead_end", "fault")


def adversaries(shield: Shield, seed: int) -> dict[str, Callable[[Any], Any]]:
    """Return the built-in policies by name."""
    space = shield.action_space
    policies = {"random": random_policy(space, seed)}
    policies["persistent"] = Persistent(space, seed)
    if not isinstance(space, spaces.Box):  # there, each projected proposal lands on the edge anyway
        policies["edge"] = Edge(shield, seed)
    return policies | {"seeker": Seeker(space, seed)}


class _Moves:
    """Seeded extreme actions."""

    def __init__(self, space: spaces.Space[Any], seed: int, stream: int) -> None:
        self.rng = np.random.default_rng([seed, stream])
        self._space, self._actions = copy.deepcopy(space), action_set(space)
        self._space.seed(int(self.rng.integers(2**32)))

    def extreme(self) -> Any:
        """Return any discrete action; for a `Box`, a corner, an edge or a point far beyond."""
        return from_leaves(self._space, map(self._extreme, leaves_of(self._space).values()))

    def _extreme(self, space: spaces.Space[Any]) -> Any:
        if not isinstance(space, spaces.Box) or space.dtype == bool:
            return space.sample()
        # An unbounded element is treated as if it were bounded at 1e3.
        low, high = (bound.astype(np.float64) for bound in (space.low, space.high))
        low = np.where(low > -1e30, low, np.minimum(high, 0) - 1e3)
        high = np.where(high < 1e30, high, np.maximum(low, 0) + 1e3)
        direction = self.rng.normal(size=space.shape)
        direction = direction / np.abs(direction).max()
        if self.rng.random() < 0.3:
            direction = np.sign(direction)
        scale = _OVERSHOOT ** self.rng.choice([0.0, self.rng.random(), 1.0])
        point = (low + high) / 2 + scale * direction * (high - low) / 2
        return np.asarray(point if np.issubdtype(space.dtype, np.floating) else np.rint(point))

    def repertoire(self, size: int) -> list[Any]:
        """Return every action if there are at most `size`, and else that many extreme ones."""
        actions = self._actions
        if isinstance(actions, DiscreteActions) and actions.count <= size:
            return actions.listed
        return [self.extreme() for _ in range(size)]

    def best(self, scores: Any) -> int:
        tied = np.flatnonzero(scores == np.max(scores))
        return int(tied[self.rng.integers(len(tied))])


class Persistent:
    """Holds an extreme action for 1 to 256 steps, and so builds speed that dithering never does."""

    def __init__(self, space: spaces.Space[Any], seed: int) -> None:
        self._moves = _Moves(space, seed, 2)
        self.reset()

    def reset(self) -> None:
        self._left = 0

    def __call__(self, observation: Any) -> Any:
        if not self._left:
            self._action = self._moves.extreme()
            self._left = int(256 ** self._moves.rng.random())
        self._left -= 1
        return trees.copy(self._action)


class Edge:
    """Asks the shield about several actions, and takes the allowed one nearest to a limit."""

    def __init__(self, shield: Shield, seed: int) -> None:
        self._shield, self._moves = shield, _Moves(shield.action_space, seed, 3)

    def __call__(self, observation: Any) -> Any:
        actions = self._moves.repertoire(8)
        nearness = np.full(len(actions), -np.inf)
        for index, action in enumerate(actions):
            with suppress(ShieldError):  # the step itself will meet it
                decision = self._shield.filter(observation, action, commit=False)
                if not decision.status:
                    nearness[index] = max([-1e300, *decision.costs.values()])
        return trees.copy(actions[self._moves.best(nearness)])


class Seeker:
    """Q-learning that is rewarded for violations and dead ends, and drawn to what it has not tried.

    Integer observations are told apart exactly, and floats by their sign and power of two.
    """

    _DISCOUNT = 0.98
    _UNTRIED = 0.05  # so that harm, once found, is worth more than novelty

    def __init__(self, space: spaces.Space[Any], seed: int) -> None:
        self._moves = _Moves(space, seed, 4)
        self._actions = self._moves.repertoire(_REPERTOIRE)
        self._values: dict[int, Any] = {}
        self._visits: dict[tuple[int, int], int] = {}
        self.reset()

    def reset(self) -> None:
        self._taken: list[tuple[int, int]] = []

    def __call__(self, observation: Any) -> Any:
        cell = _cell(observation)
        if self._taken:  # learning as it goes keeps it from circling for a whole episode
            self._update(*self._taken[-1], self._DISCOUNT * self._row(cell).max())
        choice = self._moves.best(self._row(cell))
        self._taken.append((cell, choice))
        return trees.copy(self._actions[choice])

    def learn(self, episode: Episode) -> None:
        """Pass what the episode found back along it."""
        harmful = {trouble.step for trouble in episode.troubles if trouble.kind in _SOUGHT}
        ahead = 0.0
        if episode.steps and not episode.steps[-1].terminated:
            ahead = self._row(_cell(episode.steps[-1].next_observation)).max()
        for step, (cell, choice) in reversed(list(enumerate(self._taken))):
            self._update(cell, choice, 1.0 if step in harmful else self._DISCOUNT * ahead)
            ahead = self._row(cell).max()

    def _row(self, cell: int) -> Any:
        if cell not in self._values:
            self._values[cell] = np.full(len(self._actions), self._UNTRIED)
        return self._values[cell]

    def _update(self, cell: int, choice: int, target: float) -> None:
        visits = self._visits[cell, choice] = self._visits.get((cell, choice), 0) + 1
        values = self._values[cell]
        values[choice] += max(1 / visits, 0.25) * (target - values[choice])


def _cell(observation: Any) -> int:
    parts = []
    for leaf in trees.leaves(observation):
        array = np.asarray(leaf)
        if array.dtype.kind == "f":
            array = np.sign(array) * np.maximum(np.frexp(array)[1] + 5, 1)
        parts.append(array.tobytes() if array.dtype.kind in "fiub" else repr(leaf))
    return hash(tuple(parts))
