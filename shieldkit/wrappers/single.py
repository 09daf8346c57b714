"""The shield around one environment."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from shieldkit.decision import Decision
from shieldkit.errors import ComponentError
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.judge import Step
from shieldkit.wrappers.own_mask import ENFORCED, KEY, METHOD, in_observation, mask_method
from shieldkit.wrappers.recipe import Recipe
from shieldkit.wrappers.shielded import CLEAN_REFUSALS, Shielded
from shieldkit.wrappers.step_watch import watched


class ShieldWrapper(Shielded, gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Made by `wrap`. Each step's `info["shield"]` holds the `status` and the executed `action`.

    It also holds `violation` if that option was given, and `replaced` under soft constraints. The
    wrapper passes `check_env` and pickles, lambdas included. `gym.make(env.spec)` builds a new
    shield that calls the same rule objects. Outer wrappers hide its attributes, so reach them with
    `env.get_wrapper_attr("action_masks")`.

    Attributes:
        shield: This wrapper's own shield.
        decision: The latest decision, with its reasons.
        violation_error: Why the `violation` function could not judge the latest step, if so.
    """

    def __init__(self, env: gym.Env[Any, Any], recipe: Recipe) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, recipe=recipe)
        gym.Wrapper.__init__(self, env)
        self._attach(env, recipe)
        self.decision: Decision | None = None
        self.violation_error: ComponentError | None = None
        self._harmless = self.shield.harmless_outcomes
        self._mask: Any = None
        self._mask_in_observation = self._masked and in_observation(env.observation_space)
        self._mask_method = mask_method(env, METHOD) if self._masked else None
        obeys = self._nested and not self.shield.shadow
        self._enforced = mask_method(env, ENFORCED) if obeys else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self._reset_beneath(seed, options)
        self.shield.reset(seed=seed)
        self._see(observation, info)
        self._note_masks(self._mask is not None or bool(self._mask_method or self._enforced))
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
        mask = self._own_mask() if self._mask_method or self._nested else self._mask
        decision = None
        try:
            decision = shield.filter(before, action, values=values, metric=metric, mask=mask)
            self.decision, self._proposal = decision, decision.proposal
            sent = executed = decision.action
            if type(executed) is not int or not (type(before) is int or type(action) is int):
                sent = _in_kind(executed, action, before)
            observation, reward, terminated, truncated, info = (
                watched(self._hooks, self.env, "step", sent) if self._hooks else self.env.step(sent)
            )
            if type(observation) is int and KEY not in info:
                self._observation, self._mask = observation, None
            else:
                self._see(observation, info)
            if self._nested:
                executed = self._executed_beneath(executed, info)
            report = {"status": decision.status, "action": executed}
            if shield.soft:
                report["replaced"] = decision.replaced
            if self._judge is not None:
                step = Step(
                    before, executed, observation, float(reward), terminated, truncated, info
                )
                report["violation"], self.violation_error = self._judge(step, 0)
            if shield.observes:
                done, harmless = bool(terminated or truncated), self._harmless
                seen = type(observation) is int and (before, sent, observation, float(reward), done)
                if not (harmless and seen in harmless):
                    shield.observe(observation, reward, done)
        except BaseException as error:
            if decision is not None or not isinstance(error, CLEAN_REFUSALS):
                self._observation = None  # the shield's state may be ahead of the environment
            raise
        if self._penalty and decision.replaced:
            reward = float(reward) - self._penalty
        return observation, reward, terminated, truncated, {**info, "shield": report}

    @property
    def harms(self) -> list[str]:
        """The names that `violation` gave to the harm in the latest step."""
        return [] if self._judge is None else list(self._judge.harms)

    def action_masks(self) -> Array:
        """Return which actions are safe now, as bools.

        For `MultiDiscrete` and `MultiBinary` this lists each axis's choices in turn, and is True
        where some safe action uses that choice. It is advice: `step` enforces the joint mask.

        Gymnasium's `action_space.sample(mask)` wants it cast to int8.
        """
        actions = self.shield.actions
        joint = self.joint_mask()
        if joint.ndim == 1:
            return joint
        assert isinstance(actions, DiscreteActions)
        per_axis: Array = actions.per_axis(joint.reshape(1, -1))[0]
        return per_axis

    def joint_mask(self, *, best: bool = False) -> Array:
        """Return `Shield.mask` for the current observation and the environment's own mask."""
        return self.shield.mask(self._current(), mask=self._own_mask(), batched=False, best=best)

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        # Copies, since the environment may reuse its buffers and the policy may edit them.
        self._observation = trees.copy(observation)
        if self._masked and KEY in info:
            self._mask = trees.copy(info[KEY])
        else:
            self._mask = self._observation[KEY] if self._mask_in_observation else None

    def _own_mask(self) -> Any:
        mask = self._mask
        if mask is None and self._mask_method is not None:
            mask = self._mask_method()
        if self._enforced is None:
            return mask
        return tensors.moved(self._enforced(), None) & (
            mask is None or self.shield.actions.parse_mask(mask, None)
        )


def _in_kind(executed: Any, proposal: Any, observation: Any) -> Any:
    """Return a copy of the action: a tensor, if both the caller and the environment use tensors."""
    if (device := trees.device_of(proposal)) is None or trees.device_of(observation) is None:
        return trees.copy(executed)
    return trees.moved(trees.map_leaves(np.asarray, executed), device)
