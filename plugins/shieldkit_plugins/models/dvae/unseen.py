"""Actions that the logged controller did not take count as unsafe."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from shieldkit import Constraint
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
    """Allows an action only if the log's controller took it often enough in states like this one.

    The model has learnt the controller's habits. There is a cost for each axis or element of the
    action: `log(share) - log(likelihood / the likeliest choice's)`. The likeliest action is always
    allowed, so this constraint alone never leaves the shield without one.

    Args:
        share: How likely an action must be, beside the likeliest. The default relaxes as more is
            observed: it is 1,000 over the log's steps, kept between 0.01 and 0.5.
    """

    def __init__(
        self, model: DVAE, share: float | None = None, name: str = "unseen_actions"
    ) -> None:
        super().__init__(model, name)
        if share is None:
            share = min(max(_EVIDENCE / model.report.steps, _LOOSEST), _STRICTEST)
        check = OptionChecks("constraint", name)
        self.share = check.number("share", share, "between 0 and 1", lambda x: 0 < x < 1)

    def cost(self, observations: Any, actions: Array) -> Array:
        coding, habits = self.model.coding, self._habits(observations)
        if isinstance(space := coding.actions, DiscreteActions):
            chosen = action_features(space, actions, skip=0) > 0
            rarity = self._rarities(habits, space)[chosen].reshape(len(actions), -1)
        else:
            mean, spread = np.hsplit(habits, 2)
            likeliest = coding.controls(coding.actions_of(mean), len(actions))  # within bounds
            offsets = coding.controls(actions, len(actions)) - likeliest
            rarity = 0.5 * np.square(offsets / np.exp(spread.clip(-5, 5)))
        costs: Array = rarity + math.log(self.share)
        return costs

    def cost_all(self, observations: Any) -> Array:
        space = self.model.coding.actions
        assert isinstance(space, DiscreteActions)
        rarities = self._rarities(self._habits(observations), space)
        return space.joint(rarities, np.maximum) + math.log(self.share)

    def safe_action(self, observations: Any) -> Any:
        """Return the likeliest actions."""
        coding, habits = self.model.coding, self._habits(observations)
        if isinstance(space := coding.actions, DiscreteActions):
            return choices(space, -self._rarities(habits, space))
        return space.argument(coding.actions_of(np.hsplit(habits, 2)[0]))

    def explain(self, observation: Any, action: Any) -> str:
        batch = observation_set(self.model.coding.observation_space).lift(observation)
        likelihood = self.share * np.exp(-self.cost(batch, np.array([action])).max())
        return (
            f"in such a state the log has this action {likelihood:.2g} times as often as "
            f"{show(trees.row(self.safe_action(batch), 0))}, and it needs {self.share:.2g}"
        )

    def _habits(self, observations: Any) -> Array:
        return self.model.predictor.habits(self.model.coding.states(observations))

    def _rarities(self, logits: Array, space: DiscreteActions) -> Array:
        """Return how far each choice's logit is below the best on its axis."""
        logits = np.where(self.model.coding.action_mean > 0, logits, -1e9)  # never taken at all
        best = np.maximum.reduceat(logits, np.cumsum((0, *space.sizes[:-1])), axis=1)
        rarities: Array = np.repeat(best, space.sizes, axis=1) - logits
        return rarities
