"""All that a constraint may ask of a dynamics model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces.trees import Array

UNTRIED = "the log never has this action, so the model cannot say what it does"


def _no_margin(cost: Any, horizon: int, backup: Any) -> float:
    return 0.0


def _none_untried(actions: Array) -> Array:
    return np.zeros(len(actions), bool)


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A `step` function, with what is known of its error. The defaults are an exact model's.

    Attributes:
        step: `step(observations, actions)` predicts a batch of next observations.
        error_margin: `error_margin(cost, horizon, backup)` gives how far errors may raise each cost
            over a rollout. `backup` is None for a single step.
        error_tolerance: How far an observation may be from its prediction: a number, or one for
            each element.
        untried: `untried(actions)` gives bools [B], True where the model knows nothing.
        traceable: The same function as `step`, without the checks that would stop a trace of it.
        observation_space, action_space: The spaces that the model serves, bounds aside.
    """

    step: Callable[[Any, Array], Any]
    _: KW_ONLY
    error_margin: Callable[[Any, int, Any], ArrayLike] = _no_margin
    error_tolerance: ArrayLike | None = None
    untried: Callable[[Array], Any] = _none_untried
    traceable: Callable[[Any, Array], Any] | None = None
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None

    def __post_init__(self) -> None:
        check = OptionChecks("dynamics", getattr(self.step, "__name__", type(self.step).__name__))
        check.function("step", self.step, "(observations, actions)")
        check.function("error_margin", self.error_margin, "(cost, horizon, backup)")
        check.function("untried", self.untried, "a batch of actions")

    @property
    def knows_every_action(self) -> bool:
        return self.untried is _none_untried

    def __call__(self, observations: Any, actions: Array) -> Any:
        return self.step(observations, actions)

    @classmethod
    def of(cls, step: Callable[[Any, Array], Any]) -> Dynamics:
        """Return the record of a function, or of a callable object with some of these members."""
        if type(step) is cls:
            return step
        members = {field.name: getattr(step, field.name, None) for field in fields(cls)[1:]}
        return cls(step, **{name: value for name, value in members.items() if value is not None})
