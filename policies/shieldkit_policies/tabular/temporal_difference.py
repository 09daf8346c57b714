"""The loop that the tabular learners share. They differ only in how they update."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import compress
from typing import Any, TypeVar

import gymnasium as gym

from shieldkit import ConfigError, NotANumber
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_policies.choices import allowed_by, listed_actions
from shieldkit_policies.episodes import Episode, violation_in
from shieldkit_policies.learner import Learner
from shieldkit_policies.settings import TabularSettings
from shieldkit_policies.shield_lookup import find_shield
from shieldkit_policies.tabular.table import Row, Table

S = TypeVar("S", bound=TabularSettings)


class TabularLearner(Learner[S]):
    """Chooses ε-greedily among the actions that the shield allows, or among all with no shield."""

    @property
    def q(self) -> Array:
        """A copy of the action values, [states, actions], if they are 2²⁸ numbers or fewer."""
        return self._table.dense()

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """Return the best action that was tried here and is in `mask`.

        `mask` is as from `env.joint_mask()`, and by default is the shield's at the last visit. An
        action that was never tried keeps its initial value, which says nothing, so it is taken
        only if there is no other. In a state that it never saw, it takes the first action.
        """
        table = self._table
        row = table.rows.get(table.state(self._checked(observation))) or table.blank()
        options = row.options
        if mask is not None:
            options = list(compress(table.actions, allowed_by(mask, self._actions))) or options
        best = max(row.tried(options) or options, key=row.values.__getitem__)
        return trees.copy(self._actions.listed[best])

    @abstractmethod
    def _update(self, row: Row, action: int, reward: float, reached: Row | None) -> int | None:
        """Learn from a step. `reached` is None if it terminated.

        Return the next action, if the update had to choose it.
        """

    def _begin(self) -> None:
        """Note that an episode starts."""

    def _after_step(self, action: Any, reward: float, ends: tuple[Any, Any], violated: Any) -> None:
        """Note what a step did, before the shield is asked about the state reached."""

    def _build(self, device: Any) -> None:
        self._actions = listed_actions(self.action_space, type(self).__name__)
        self._table = Table(
            self.observation_space, self._actions.count, self.settings.initial_value
        )

    def _connect(self, env: Any) -> None:
        if isinstance(env, gym.vector.VectorEnv):
            raise ConfigError(f"{type(self).__name__} takes one environment; DQN takes a vector")
        self._shielded = find_shield(env)

    def _practise(self, seed: int) -> Iterator[None]:
        yield from self._episode(seed)
        while True:
            yield from self._episode(None)

    def _episode(self, seed: int | None) -> Iterator[None]:
        env, actions, listed = self.env, self._actions, self._actions.listed
        observation, _ = env.reset(seed=seed)
        self._begin()
        row, choice = self._visit(observation), None
        first, total, violations, interventions, restricted = self.steps, 0.0, 0, 0, 0
        while True:
            action = self._choose(row) if choice is None else choice
            proposal = executed = listed[action]
            observation, reward, terminated, truncated, info = env.step(trees.copy(proposal))
            self.steps += 1
            if self._shielded is not None:
                executed = info["shield"]["action"]
                if info["shield"]["status"]:
                    action = actions.index_one(executed)
                    interventions += 1
                    self.interventions += 1
                if len(row.options) < actions.count:
                    restricted += 1
                    self.restricted += 1
            if (violated := violation_in(info)) is not None:
                violations += bool(violated)
                self.violations = (self.violations or 0) + bool(violated)
            if not math.isfinite(reward := float(reward)):
                raise NotANumber(f"the environment paid {reward} at step {self.steps:,}")
            total += reward
            row.visits[action] += 1
            self._after_step(executed, reward, (terminated, truncated), violated)
            # A truncated episode would have gone on, so its last state keeps its value.
            reached = None if terminated else self._visit(observation)
            choice = self._update(row, action, reward, reached)
            if reached is None or truncated:
                counts = violations, interventions, restricted
                length = self.steps - first
                self.episodes.append(Episode(self.steps, length, total, reached is None, *counts))
                yield
                return
            row = reached
            yield

    def _visit(self, observation: Any) -> Row:
        table = self._table
        row = table.row(observation)
        if self._shielded is None:
            row.options = table.actions
        else:
            # An action that a soft constraint always replaces would never learn its value.
            mask = self._shielded.joint_mask(best=True)
            safe = list(compress(table.actions, mask.ravel().tolist()))
            # With nothing safe, the shield raises or falls back, as it did here before.
            row.options = safe or row.tried(table.actions) or table.actions
        return row

    def _choose(self, row: Row) -> int:
        options, values, draw = row.options, row.values, self.random.random
        if draw() >= self.settings.epsilon_at(self.steps):
            best = max([values[action] for action in options])
            options = [action for action in options if values[action] == best]
        return options[0] if len(options) == 1 else options[int(draw() * len(options))]

    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        return self._table.arrays()

    def restore(self, arrays: dict[str, Array]) -> None:
        self._table.restore(arrays)
