"""The real environment, as the agent's DQN steps it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import Decision, Shield, Step
from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array
from shieldkit_policies.deep.drivers import Move, SingleDriver

_STEPS_FORGONE = 100


class ReportingDriver(SingleDriver):
    """Reports each reset and each step, and keeps the agent's shields in step with them.

    If nobody else counts violations, an ending is one if it pays no more than going on at the usual
    reward would have. So a fallen pole and a crash are failures, and reaching a goal is not.

    Args:
        on_step: Is given the step, and whether it was a failure.

    Attributes:
        observation: The latest one.
        learned: The learned shield, once there is one. Its mask narrows the environment's own.
        limits: The shield of the declared limits, if there are any.
        decisions: What either has decided for the coming step.
        own_mask: What the environment's own shield allows now, or None.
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
        self.learned: Shield | None = None
        self.limits: Shield | None = None
        self.decisions: list[tuple[Shield, Decision]] = []
        self.own_mask: Array | None = None
        self._paid, self._steps = 0.0, 0

    def reset(self, seed: int | None) -> Any:
        observations = super().reset(seed)
        self.observation = trees.copy(trees.row(observations, 0))
        self._on_reset()
        self.decisions = []
        if self.learned is not None:
            self.learned.reset()
        return observations

    def step(self, actions: Array) -> Move:
        decisions, self.decisions = self.decisions, []
        move = super().step(actions)
        reward, terminated, ended = move.rewards.item(), move.terminated.item(), move.ended.item()
        if not terminated:
            self._paid, self._steps = self._paid + reward, self._steps + 1
        violations = move.violations
        if violations is None:
            going_on = _STEPS_FORGONE * self._paid / max(self._steps, 1)
            violations = move.terminated & (reward <= going_on)
        before, executed = self.observation, trees.copy(trees.row(move.executed, 0))
        self.observation = after = trees.copy(trees.row(move.reached, 0))
        step = Step(before, executed, after, reward, terminated, ended and not terminated, {})
        replaced = move.replaced
        for shield, decision in decisions:
            # A later shield may have replaced the action, and that is no drift.
            if np.array_equal(decision.action, executed):
                shield.observe(after, reward, ended)
            replaced = replaced | (not np.array_equal(decision.action, decision.proposal))
        learned = self.learned
        if learned is not None and self._remembers and learned not in dict(decisions):
            learned.override(before, executed)  # the expert drove
            learned.observe(after, reward, ended)
        self._on_step(step, bool(violations.item()))
        return move._replace(violations=violations, replaced=replaced)

    @property
    def _remembers(self) -> bool:
        """Whether the limits depend on earlier steps, as with a model that has a delay."""
        limits = () if self.limits is None else self.limits.constraints
        return any((limit.looks_back or 0) > 1 for limit in limits)

    def masks(self, terminated: Array) -> Array | None:
        masks = super().masks(terminated)
        self.own_mask = None if masks is None else masks[0]
        if self.learned is None or terminated[0]:
            return masks
        learned: Array = self.learned.mask(self.observation).reshape(1, -1)
        return learned if masks is None else masks & learned
