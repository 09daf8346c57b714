"""Actions that the logged controller did not take count as unsafe."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from shieldkit import Constraint, Context, LinearConstraint
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import DiscreteActions, observation_set, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.coding import choices
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.dvae.plugin import UsesModel
from shieldkit_plugins.models.fitting.features import action_features

# By default an action must be so common that, at its share, the whole log would hold this many.
_EVIDENCE = 1000
_LOOSEST, _STRICTEST = 0.01, 0.5


class UnseenActions(UsesModel, Constraint):
    """Allows an action only if the logged controller took it often enough in states like this one.

    The likeliest action is always allowed, so this constraint alone never leaves the shield without
    one. A choice that the log lacks altogether is never allowed. Each element of a `Box` action is
    taken to be normally distributed, so it must lie in a band around its likeliest value.

    Args:
        model: A fitted DVAE, which has learnt the controller's habits.
        share: How likely an action must be, as a share of the likeliest. The default relaxes as
            the log grows: it is 1,000 over the log's steps, kept between 0.01 and 0.5.
        name: The constraint's name in decisions and in the audit log.
    """

    def __init__(
        self, model: DVAE, share: float | None = None, name: str = "unseen_actions"
    ) -> None:
        super().__init__(model, name)
        if share is None:
            share = min(max(_EVIDENCE / model.report.steps, _LOOSEST), _STRICTEST)
        check = OptionChecks("constraint", name)
        self.share = check.number("share", share, "between 0 and 1", lambda x: 0 < x < 1)

    def bind(self, context: Context) -> Any:
        super().bind(context)
        # A subclass may have a cost of its own, which the band would not describe.
        if type(self) is UnseenActions and not (self._is_discrete or context.actions.mixed):
            return UnseenAmounts(self.model, self.share, self.name)
        return self

    def cost(self, observations: Any, actions: Array) -> Array:
        if self._is_discrete:
            return self._rarity(observations, actions) + math.log(self.share)
        normals, offsets = self._band(observations)
        features = action_features(self.model.coding.actions, actions, skip=0)
        costs: Array = features @ normals.T - offsets
        return costs

    def cost_all(self, observations: Any) -> Array:
        space = self.model.coding.actions
        assert isinstance(space, DiscreteActions)
        return space.joint(self._rarities(observations), np.maximum) + math.log(self.share)

    def safe_action(self, observations: Any) -> Any:
        """Return the likeliest actions."""
        if isinstance(space := self.model.coding.actions, DiscreteActions):
            return choices(space, -self._rarities(observations))
        return space.argument(self._distribution(observations)[0])

    def explain(self, observation: Any, action: Any) -> str:
        batch = observation_set(self.model.coding.observation_space).lift(observation)
        likelihood = np.exp(-self._rarity(batch, np.array([action])).max())
        return (
            f"in such a state the log has this action {likelihood:.2g} times as often as "
            f"{show(trees.row(self.safe_action(batch), 0))}, and it needs {self.share:.2g}"
        )

    @cached_property
    def _is_discrete(self) -> bool:
        return isinstance(self.model.coding.actions, DiscreteActions)

    @cached_property
    def _starts(self) -> Array:
        """Where each axis begins among the choices of all axes."""
        return np.cumsum((0, *self.model.coding.actions.sizes[:-1]))

    @cached_property
    def _normals(self) -> Array:
        identity = np.eye(len(self.model.coding.action_mean))
        return np.vstack([identity, -identity])

    def _rarity(self, observations: Any, actions: Array) -> Array:
        """Return how much less likely than the likeliest each axis is, as a logarithm."""
        space = self.model.coding.actions
        if self._is_discrete:
            chosen = (actions - space.low).reshape(len(actions), -1) + self._starts
            return np.asarray(self._rarities(observations)[np.arange(len(chosen))[:, None], chosen])
        likeliest, deviation = self._distribution(observations)
        taken, usual = (action_features(space, each, skip=0) for each in (actions, likeliest))
        rarity: Array = 0.5 * np.square((taken - usual) / deviation)
        return rarity

    def _rarities(self, observations: Any) -> Array:
        """Return how far each discrete choice's logit is below the best on its axis."""
        coding = self.model.coding
        logits = np.where(coding.action_mean > 0, self._habits(observations), -1e9)  # never taken
        best = np.maximum.reduceat(logits, self._starts, axis=1)
        rarities: Array = best.repeat(coding.actions.sizes, axis=1) - logits
        return rarities

    def _band(self, observations: Any) -> tuple[Array, Array]:
        """Return G and h over the action's features, where its likelihood falls to `share`."""
        likeliest, deviation = self._distribution(observations)
        middle = action_features(self.model.coding.actions, likeliest, skip=0)
        reach = deviation * math.sqrt(-2 * math.log(self.share))
        return self._normals, np.concatenate([reach + middle, reach - middle], axis=1)

    def _distribution(self, observations: Any) -> tuple[Array, Array]:
        """Return the likeliest actions within the bounds, and the deviations of their features."""
        coding, habits = self.model.coding, self._habits(observations)
        mean, spread = habits[:, : len(coding.action_mean)], habits[:, len(coding.action_mean) :]
        return coding.actions_of(mean), np.exp(spread.clip(-5, 5)) / coding.action_factor

    def _habits(self, observations: Any) -> Array:
        return self.model.predictor.habits(self.model.coding.states(observations))


class UnseenAmounts(LinearConstraint, UnseenActions):
    """The band as half-spaces, so that the network runs once and the projection is exact."""

    def halfspaces(self, observations: Any) -> tuple[Array, Array]:
        return self._band(observations)
