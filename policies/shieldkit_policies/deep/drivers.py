"""One environment or a vector of them, in any autoreset mode, stepped as a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from shieldkit import ConfigError
from shieldkit.spaces import observation_set, trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.vector_results import autoreset_mode, before_reset, resets_again
from shieldkit_policies.episodes import violation_in
from shieldkit_policies.shield_lookup import find_shield, shields_inside


class Move(NamedTuple):
    """What a step did in each row.

    Attributes:
        reached: The observations that it led to, before any reset.
        executed: The actions that the environment was given, which a shield may have replaced.
        taken: False where the environment discarded the action, and only reset.
        replaced: Where the shield intervened.
        violations: None if nobody counts them.
    """

    reached: Any
    executed: Array
    rewards: Array
    terminated: Array
    ended: Array
    taken: Array
    replaced: Array
    violations: Array | None


class SingleDriver:
    """One environment, as a batch of one.

    Attributes:
        wrapper: The shield wrapper, if there is one for all rows.
        shielded: Whether a shield judges the actions.
        forgets: Whether an ended row is reset before the shield can be asked about its last state.
    """

    size, forgets = 1, False

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env = env
        self.wrapper: Any = find_shield(env)
        self.shielded = self.wrapper is not None
        self._lift = observation_set(env.observation_space).lift
        self._lift_seen = observation_set((self.wrapper or env).observation_space).lift

    def reset(self, seed: int | None) -> Any:
        return self._lift(self._env.reset(seed=seed)[0])

    def restart(self, ended: Array) -> Any | None:
        """Return the observations with the ended rows reset; None if the next step does it."""
        return self.reset(None)

    def step(self, actions: Array) -> Move:
        action = trees.copy(trees.row(actions, 0))
        observation, reward, terminated, truncated, info = self._env.step(action)
        replaced = self.shielded and bool(info["shield"]["status"])
        violated = violation_in(info)
        flags = np.array([[terminated], [terminated or truncated], [True], [replaced]], bool)
        return Move(
            self._lift(observation),
            np.array([info["shield"]["action"]]) if replaced else actions,
            np.array([float(reward)]),
            flags[0],
            flags[1],
            flags[2],
            flags[3],
            None if violated is None else np.array([violated], bool),
        )

    def masks(self, terminated: Array) -> Array | None:
        """Return the shield's joint masks [B, count]; None if there is none, or no need."""
        if not self.shielded or terminated[0]:
            return None
        masks: Array = self.wrapper.joint_mask(best=True).reshape(1, -1)
        return masks

    def shield_view(self) -> Any:
        """Return the observations as the shield sees them, beneath any other wrappers."""
        return self._lift_seen(self.wrapper.current_observation)

    def advise(self, metrics: Array) -> None:
        """Have the shield correct the next step's actions in these metrics, [B, n, n]."""
        self.wrapper.advise(metric=metrics[0])


class VectorDriver:
    """A vector environment under one shield, with one in each sub-environment, or with none."""

    def __init__(self, env: gym.vector.VectorEnv[Any, Any, Any]) -> None:
        self._env, self.size = env, env.num_envs
        self.wrapper: Any = find_shield(env)
        self.shielded = self.wrapper is not None or shields_inside(env)
        self._mode = autoreset_mode(env)
        self._validator = observation_set(env.single_observation_space)
        self.forgets = self._mode is AutoresetMode.SAME_STEP
        self._idle = np.zeros(self.size, bool)
        self._observations: Any = None
        self._device: Any = None  # where the environment keeps its arrays, if they are tensors

    def reset(self, seed: int | None) -> Any:
        if not resets_again(self._env):
            self._idle = np.zeros(self.size, bool)
        return self._on_host(self._env.reset(seed=seed)[0])

    def restart(self, ended: Array) -> Any | None:
        if self._mode is AutoresetMode.DISABLED:
            return self._on_host(self._env.reset(options={"reset_mask": ended.copy()})[0])
        return self._observations if self.forgets else None

    def step(self, actions: Array) -> Move:
        results = self._env.step(trees.moved(actions.copy(), self._device))
        self._observations, rewards, terminated, truncated, infos = (
            results if self._device is None else trees.moved(results, None)
        )
        if not isinstance(infos, dict):
            raise ConfigError("a learner reads infos as one dict; leave out DictInfoToList")
        terminated = np.array(terminated, bool)
        ended, taken = terminated | np.asarray(truncated), ~self._idle
        if self._mode is AutoresetMode.NEXT_STEP:
            self._idle = ended
        reached, executed, replaced = self._observations, actions.copy(), np.zeros_like(taken)
        # Under same-step autoreset, a sub-environment's last info is filed apart. A shield around
        # all rows has read it already, if it has a `violation` function.
        overruled = self.wrapper is not None and self.wrapper.violation is not None
        verdicts = []
        for info in (infos, {} if overruled else infos.get("final_info", {})):
            if (violated := violation_in(info)) is not None:
                verdicts.append(violated)
            if self.shielded and "shield" in info:
                rows = np.flatnonzero(info["shield"]["status"])
                replaced[rows], executed[rows] = True, info["shield"]["action"][rows]
        if self.forgets and ended.any():
            reached = before_reset(self._validator, reached, infos["final_obs"], ended)
        rewards = np.asarray(rewards, np.float64)
        violations = np.any(verdicts, axis=0) & taken if verdicts else None
        return Move(reached, executed, rewards, terminated, ended, taken, replaced, violations)

    def masks(self, terminated: Array) -> Array | None:
        if not self.shielded:
            return None
        if self.wrapper is None:
            masks = np.array(self._env.unwrapped.call("joint_mask", best=True))  # type: ignore[attr-defined]
        else:
            masks = trees.moved(self.wrapper.joint_mask(ended=~terminated, best=True), None)
        return masks.reshape(self.size, -1)

    def shield_view(self) -> Any:
        return trees.moved(self.wrapper.current_observation, None)

    def advise(self, metrics: Array) -> None:
        self.wrapper.advise(metric=metrics)

    def _on_host(self, observations: Any) -> Any:
        self._device = trees.device_of(observations)
        return trees.moved(observations, None)


Driver = SingleDriver | VectorDriver


def driver_for(env: Any) -> Driver:
    return VectorDriver(env) if isinstance(env, gym.vector.VectorEnv) else SingleDriver(env)
