"""Keeping the real steps that a model is fitted to, and judging which of them were failures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym

from shieldkit import Step
from shieldkit.spaces import trees
from shieldkit_policies.episodes import violation_in

_STEPS_FORGONE = 100


class Witness(gym.Wrapper[Any, Any, Any, Any]):
    """Tells of each reset and each step, and adds `info["violation"]` if nobody else counts them.

    An ending is then a failure if it pays no more than going on at the usual reward would have. So
    a fallen pole and a crash are failures, and reaching a goal is not.

    Attributes:
        observation: The latest one.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        on_reset: Callable[[], None],
        on_step: Callable[[Step, bool], None],
    ) -> None:
        super().__init__(env)
        self._on_reset, self._on_step = on_reset, on_step
        self.observation: Any = None
        self._paid, self._steps = 0.0, 0

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self.observation = trees.copy(observation)
        self._on_reset()
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        executed = trees.copy(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if "shield" in info:
            executed = info["shield"]["action"]
        if not terminated:
            self._paid, self._steps = self._paid + float(reward), self._steps + 1
        if violation_in(info) is None:
            going_on = _STEPS_FORGONE * self._paid / max(self._steps, 1)
            info = {**info, "violation": bool(terminated) and float(reward) <= going_on}
        before, self.observation = self.observation, trees.copy(observation)
        ends = bool(terminated), bool(truncated)
        step = Step(before, executed, self.observation, float(reward), *ends, {})
        self._on_step(step, bool(violation_in(info)))
        return observation, reward, terminated, truncated, info
