"""Deep Q-learning that explores and bootstraps within a shield's mask."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shieldkit import NotANumber
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_policies.choices import allowed_by, listed_actions
from shieldkit_policies.deep.off_policy import OffPolicyLearner, States
from shieldkit_policies.deep.replay import Sample
from shieldkit_policies.settings import DQNSettings


class DQN(OffPolicyLearner[DQNSettings]):
    """Deep Q-learning for discrete actions. By default it is double, dueling and 10-step.

    A blocked action is never tried, so its value is never corrected. The network therefore also
    learns to predict the shield's mask, and the trained agent picks among the actions that it
    expects the shield to allow. That is imitation, and guarantees nothing. There is no
    distributional head, and there are no noisy layers.

    Attributes:
        was_masked: Whether a shield has ever ruled an action out.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import ManhattanHazard
        >>> from shieldkit_policies import DQN
        >>> grid = gym.make("shieldkit/Cliff-v0").unwrapped
        >>> cliff = ManhattanHazard(grid.hazards, grid.next_position)
        >>> envs = sk.wrap(gym.make_vec("shieldkit/Cliff-v0", num_envs=8), [cliff])
        >>> agent = DQN(envs, warmup=100).learn(steps=200)
        >>> agent.violations, agent.values([36]).shape
        (0, (1, 4))
    """

    kind = "dqn"
    settings_model = DQNSettings

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """Return the best action within `mask`, which by default is the predicted one."""
        allowed = None if mask is None else allowed_by(mask, self._actions)[None]
        best = self._greedy(self._predict(self._inputs_for(observation)), allowed)
        return trees.copy(self._actions.listed[best[0]])

    def act(self, observations: Any) -> Array:
        """Return the greedy actions for a batch of observations."""
        return self._actions.every[self._greedy(self._outputs_for(observations), None)]

    def values(self, observations: Any) -> Array:
        """Return Q for a batch, [B, actions]. A blocked action's value means nothing."""
        values: Array = self._q(self._outputs_for(observations))
        return values

    def _outputs_for(self, observations: Any) -> Array:
        batch = self._validator.many(observations, self._validator.batch_size(observations) or 1)
        if trees.has_nan(batch):
            raise NotANumber(f"{type(self).__name__}: NaN in the observations")
        return self._predict(self.network.features(batch))

    def _outputs(self) -> int:
        self._actions = listed_actions(self.action_space, type(self).__name__)
        self.was_masked = False
        # Each action's advantage, the state's value, and each action's logit of being allowed.
        return 2 * self._actions.count + 1

    def _q(self, outputs: Any) -> Any:
        """Return the action values in a network's outputs, an array or a tensor."""
        count = self._actions.count
        advantages = outputs[:, :count]
        if not self.settings.dueling:
            return advantages
        return advantages + (outputs[:, count] - advantages.mean(1))[:, None]

    def _greedy(self, outputs: Array, allowed: Array | None) -> Array:
        count = self._actions.count
        if allowed is None and self.was_masked:
            logits = outputs[:, count + 1 :]
            allowed = logits >= np.minimum(logits.max(axis=1, keepdims=True), 0)
        return _best(outputs[:, :count], allowed)

    def _ask_shield(self, inputs: Array, terminated: Array) -> States:
        masks = self._driver.masks(terminated)
        if masks is None:
            masks = np.ones((len(inputs), self._actions.count), bool)
        elif not self.was_masked:
            self.was_masked = not masks.all()
        return {"mask": masks}

    def _restricted(self, states: States) -> Array | None:
        return np.asarray(~states["mask"].all(axis=1)) if self.was_masked else None

    def _explore(self, states: States) -> Array:
        masks = states["mask"]
        wandering = self.random.random(len(masks)) < self.settings.epsilon_at(self.steps)
        wanderers = np.count_nonzero(wandering)
        if wanderers == len(masks):
            scores = self.random.random(masks.shape)
        else:
            scores = self._predict(states["features"])[:, : self._actions.count]
            if wanderers:
                scores[wandering] = self.random.random((wanderers, self._actions.count))
        return self._actions.every[_best(scores, masks if self.was_masked else None)]

    def _remember(self, slots: Array, executed: Array) -> Array:
        index = self._actions.index(executed) if len(slots) else slots
        if self.was_masked:
            # Where nothing was safe, the fallback is the one action whose value is learnt.
            self.replay.columns["mask"][slots, index] = True
        return index.astype(np.int64, copy=False)

    def _estimates(self, sample: Sample) -> tuple[Tensor, Tensor, Tensor | None]:
        columns, count = self.replay.columns, self._actions.count
        reached, inputs = (
            self._tensor(columns["features"].take(slots, axis=0))
            for slots in (sample.reached, sample.slots)
        )
        passes, gap = [(self.target, reached)], self.settings.action_gap
        passes += [(self.network, reached)] if self.settings.double else []
        predicted = self._predict_all([*passes, (self.target, inputs)] if gap else passes)
        later = self._q(predicted[0])
        targets = td_targets(
            sample.returns,
            sample.discounts,
            later,
            predicted[1][:, :count] if self.settings.double else later,
            columns["mask"][sample.reached] if self.was_masked else None,
        )
        if gap:
            targets -= gap * self._regrets(self._q(predicted[-1]), sample.slots)
        outputs = self.network.forward(inputs)
        # Q(x, u) is linear in the outputs, and one product is the cheapest form to differentiate.
        mix = np.zeros(outputs.shape, np.float32)
        if self.settings.dueling:
            mix[:, :count], mix[:, count] = -1 / count, 1
        mix[np.arange(len(mix)), columns["action"][sample.slots]] += 1
        values = (outputs * self._tensor(mix)).sum(1)
        imitation = None
        if self.was_masked:
            masks = self._tensor(columns["mask"][sample.slots].astype(np.float32))
            logits = outputs[:, count + 1 :]
            imitation = torch.nn.functional.binary_cross_entropy_with_logits(logits, masks)
        return values, self._tensor(targets), imitation

    def _regrets(self, values: Array, slots: Array) -> Array:
        """Return how far each stored action's value is below the best allowed one's."""
        columns, rows = self.replay.columns, np.arange(len(slots))
        best = _best(values, columns["mask"][slots] if self.was_masked else None)
        regrets: Array = np.maximum(values[rows, best] - values[rows, columns["action"][slots]], 0)
        return regrets

    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        return super().arrays(checkpoint) | {"was_masked": np.array(self.was_masked)}

    def restore(self, arrays: dict[str, Array]) -> None:
        super().restore(arrays)
        self.was_masked = bool(arrays["was_masked"])


def td_targets(
    returns: Array, discounts: Array, values: Array, ranking: Array, allowed: Array | None
) -> Array:
    """Return `returns + discounts * values[u]`, where u is the allowed action that ranks highest.

    Args:
        returns: [B].
        discounts: [B], and 0 after a termination.
        values: The target network's Q at the states reached, [B, actions].
        ranking: The same; or, for double Q-learning, the trained network's.
        allowed: The shield's masks at those states, or None.
    """
    targets: Array = returns + discounts * values[np.arange(len(values)), _best(ranking, allowed)]
    return targets


def _best(scores: Array, allowed: Array | None) -> Array:
    """Return each row's best allowed action, or its best of all if none is allowed."""
    if allowed is not None:
        scores = np.where(allowed | ~allowed.any(axis=1, keepdims=True), scores, -np.inf)
    best: Array = scores.argmax(axis=1)
    return best
