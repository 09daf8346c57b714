"""What the single and the vector wrapper both hold between steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from numpy.typing import ArrayLike

from shieldkit.errors import InvalidInput
from shieldkit.pickling import CloudPickled
from shieldkit.shield import Shield
from shieldkit.spaces import trees
from shieldkit.wrappers.recipe import Recipe, Step


class ResetNeeded(InvalidInput, gym.error.ResetNeeded):
    """There is no observation to judge an action by."""


class Watching(CloudPickled):
    """The observation that the next action will be judged by, and any advice for that step."""

    env: Any
    shield: Shield
    _recipe: Recipe
    _observation: Any = None
    _proposal: Any = None
    _advice: tuple[ArrayLike | None, ArrayLike | None] | None = None

    @property
    def current_observation(self) -> Any:
        """A copy of what the shield sees now, which outer wrappers have not changed."""
        return trees.copy(self._current())

    @property
    def penalty(self) -> float:
        """What is subtracted from the reward of a replaced proposal; 0 in shadow mode."""
        return 0.0 if self.shield.shadow else self._recipe.penalty

    @property
    def violation(self) -> Callable[[Step], Any] | None:
        """The function that judges whether a step did harm, from `wrap` or from the config."""
        return self._recipe.violation

    def advise(self, *, values: ArrayLike | None = None, metric: ArrayLike | None = None) -> None:
        """Give the next `step` its `values` or `metric`, past outer wrappers that drop keywords."""
        self._advice = trees.copy((values, metric))

    def render(self) -> Any:
        """Render. An environment with `mark_proposal(action)` is first told what was proposed."""
        mark = getattr(self.env.unwrapped, "mark_proposal", None)
        if mark is not None and self._proposal is not None:
            mark(self._proposal)
        return self.env.render()

    def _current(self) -> Any:
        if self._observation is None:
            raise ResetNeeded("call reset() first: the shield has no observation to judge by")
        return self._observation

    def _advised(self, values: Any, metric: Any) -> tuple[Any, Any]:
        """Use up the advice. What `step` was given itself wins."""
        (kept_values, kept_metric), self._advice = self._advice or (None, None), None
        return kept_values if values is None else values, kept_metric if metric is None else metric
