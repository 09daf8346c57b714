"""The shield around one environment."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
from numpy.typing import ArrayLike

from shieldkit.decision import Decision
from shieldkit.errors import ConfigError
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers import own_mask
from shieldkit.wrappers.recipe import Recipe, Step
from shieldkit.wrappers.watching import Watching


class ShieldWrapper(Watching, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Made by `wrap`. Each step's `info["shield"]` holds the `status` and the executed `action`.

    Attributes:
        shield: This wrapper's own shield.
        decision: The latest decision, with its reasons.
    """

    def __init__(self, env: gym.Env[Any, Any], recipe: Recipe) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, recipe=recipe)
        gym.Wrapper.__init__(self, env)
        _require_no_autoreset(env)
        self.shield = recipe.build(env)
        own_mask.require_last_word(self.shield, env, recipe.env_mask)
        self.decision: Decision | None = None
        self._recipe = recipe
        self._penalty = self.penalty
        self._masked = recipe.env_mask and isinstance(self.shield.actions, DiscreteActions)
        self._mask_in_observation = self._masked and own_mask.in_observation(env.observation_space)
        self._mask_method = own_mask.mask_method(env) if self._masked else None
        self._observes = self.shield.observes
        self._violation = recipe.violation
        self._mask: Any = None
        self._observation = self._advice = self._proposal = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._observation = self._advice = self._proposal = None
        observation, info = self.env.reset(seed=seed, options=options)
        self.shield.reset(seed=seed)
        self._see(observation, info)
        return observation, info

    def step(
        self, action: Any, *, values: ArrayLike | None = None, metric: ArrayLike | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Filter the action and execute the result. `values` and `metric` go to the shield."""
        before, shield = self._observation, self.shield
        if before is None:
            self._current()
        if self._advice is not None:
            values, metric = self._advised(values, metric)
        mask = self._mask if self._mask_method is None else self._own_mask()
        decision = shield.filter(before, action, values=values, metric=metric, mask=mask)
        self.decision, self._proposal = decision, decision.proposal
        executed = decision.action
        self._observation = None  # if the step raises, nobody knows where the environment is
        observation, reward, terminated, truncated, info = self.env.step(
            executed if type(executed) is int else trees.copy(executed)
        )
        if type(observation) is int and own_mask.KEY not in info:
            self._observation, self._mask = observation, None
        else:
            self._see(observation, info)
        report = {"status": decision.status, "action": executed}
        if self._violation is not None:
            step = Step(before, executed, observation, float(reward), terminated, truncated, info)
            report["violation"] = self._recipe.judge(shield, step, 0)
        if self._observes:
            shield.observe(observation, reward, terminated or truncated)
        if self._penalty and decision.status:
            reward = float(reward) - self._penalty
        return observation, reward, terminated, truncated, {**info, "shield": report}

    def action_masks(self) -> Array:
        """Return which actions are safe now, as bools.

        For `MultiDiscrete` and `MultiBinary` this lists each axis's choices in turn, and is True
        where some safe action uses that choice. It is advice: `step` enforces the joint mask.
        """
        actions = self.shield.actions
        joint = self.joint_mask()
        if joint.ndim == 1:
            return joint
        assert isinstance(actions, DiscreteActions)
        per_axis: Array = actions.per_axis(joint.reshape(1, -1))[0]
        return per_axis

    def joint_mask(self) -> Array:
        """Return `Shield.mask` for the current observation and the environment's own mask."""
        return self.shield.mask(self._current(), mask=self._own_mask(), batched=False)

    def close(self) -> None:
        try:
            self.env.close()
        finally:
            self.shield.close()

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        # Copies, since the environment may reuse its buffers and the policy may edit them.
        self._observation = trees.copy(observation)
        if self._masked and own_mask.KEY in info:
            self._mask = trees.copy(info[own_mask.KEY])
        else:
            self._mask = self._observation[own_mask.KEY] if self._mask_in_observation else None

    def _own_mask(self) -> Any:
        if self._mask is None and self._mask_method is not None:
            return self._mask_method()
        return self._mask


def _require_no_autoreset(env: gym.Env[Any, Any]) -> None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            raise ConfigError(
                "Autoreset would hide the start of each episode from the shield; put the shield "
                "inside it: Autoreset(sk.wrap(env, ...))"
            )
        env = env.env
