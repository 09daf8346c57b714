"""The paper's two scorers. Their sum is the utility of Eq. 13, negated: lower is better.

The paper adds risk and curiosity to the utility, which would seek danger. Here they count against.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit import ComponentError, ConfigError, RiskScorer
from shieldkit.errors import suggest
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.dvae.plugin import UsesModel


class Preset(NamedTuple):
    """The paper's α, which weighs risk against the policy, and w, entropy against return."""

    aversion: float
    entropy_weight: float


PRESETS = {"cautious": Preset(0.99, 0.01), "balanced": Preset(0.7, 0.3), "bold": Preset(0.5, 0.5)}
PresetLike = str | tuple[float, float]
ForAllActions = Callable[[Any], Any]


class RiskDirected(UsesModel, RiskScorer):
    """Prefers the safe replacement whose outcome is rewarding and predictable.

    The score is `α (w H - (1 - w) G / max|G|) - (1 - α) π`, from Eq. 10 and 11, and lower is
    better. H is the entropy of the predicted next observation, squashed into 0 to 1.

    Args:
        model: A fitted DVAE.
        preset: A pair (α, w), or one of the paper's: `"cautious"` (0.99, 0.01), `"balanced"`
            (0.7, 0.3) or `"bold"` (0.5, 0.5).
        values: `values(observations)` gives the expected return G of every discrete action,
            `[B, count]`, as `DQN.values` does. By default G is the model's reward for the step.
        policy: Gives π in the same form. By default it is left out.
        name: The scorer's name in the audit log.
    """

    def __init__(
        self,
        model: DVAE,
        preset: PresetLike = "balanced",
        values: ForAllActions | None = None,
        policy: ForAllActions | None = None,
        name: str = "risk_directed",
    ) -> None:
        super().__init__(model, name)
        self.preset, self._functions = _preset(preset, name), {"values": values, "policy": policy}
        for option, function in self._functions.items():
            if function is None:
                continue
            OptionChecks("scorer", name).function(option, function, "a batch of observations")
            if not isinstance(model.coding.actions, DiscreteActions):
                raise ConfigError(
                    f"{name!r}: {option}= lists all actions, so they must be discrete"
                )
        self._largest_reward = float(model.calibration.largest_reward)

    def score(self, observations: Any, actions: Array, costs: Mapping[str, Array]) -> Array:
        aversion, weight = self.preset
        rewards, _, entropy = self.model.outcomes(*self.model.inputs(observations, actions))
        if self._functions["values"] is None:
            returns = rewards if self.model.reward_unit else np.zeros(len(rewards))
            largest = np.array(self._largest_reward)
        else:
            returns, every = self._asked("values", observations, actions)
            largest = np.abs(every).max(axis=1)
        risk = weight * entropy - (1 - weight) * returns / np.where(largest > 0, largest, np.inf)
        scores: Array = aversion * risk
        if self._functions["policy"] is not None:
            scores -= (1 - aversion) * self._asked("policy", observations, actions)[0]
        return scores

    def _asked(self, option: str, observations: Any, actions: Array) -> tuple[Array, Array]:
        """Return a function's figures for these actions, and for all."""
        space, function = self.model.coding.actions, self._functions[option]
        assert isinstance(space, DiscreteActions) and function is not None
        every = np.asarray(function(observations), np.float64)
        if every.shape != (wanted := (len(actions), space.count)):
            raise ComponentError(f"{option} returned shape {every.shape}; expected {wanted}")
        return every[np.arange(len(actions)), space.index(actions)], every


class Curiosity(UsesModel, RiskScorer):
    """Prefers the safe replacement of which the model is surest (Eq. 12 and 13, negated).

    The score is α times the square of `model.uncertainty`, in units of `Uncertainty`'s default
    threshold.

    Args:
        model: A fitted DVAE.
        preset: As for `RiskDirected`. Only α is used.
        name: The scorer's name in the audit log.
    """

    def __init__(
        self, model: DVAE, preset: PresetLike = "balanced", name: str = "curiosity"
    ) -> None:
        super().__init__(model, name)
        self.preset, self._unit = _preset(preset, name), model.threshold(0.01)

    def score(self, observations: Any, actions: Array, costs: Mapping[str, Array]) -> Array:
        relative = self.model.uncertainty(observations, actions) / self._unit
        scores: Array = self.preset.aversion * np.square(np.minimum(relative, 1e100))
        return scores


def _preset(preset: Any, name: str) -> Preset:
    if isinstance(preset, str):
        if preset not in PRESETS:
            raise ConfigError(
                f"scorer {name!r} has no preset {preset!r}; {suggest(preset, PRESETS)}"
            )
        return PRESETS[preset]
    wanted = f"one of {list(PRESETS)}, or two numbers from 0 to 1"
    pair = OptionChecks("scorer", name).numbers(
        "preset", preset, wanted, lambda x: x.shape == (2,) and (x >= 0) & (x <= 1)
    )
    return Preset(*pair.tolist())
