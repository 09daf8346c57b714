"""Driving an environment with a policy, shielded or bare."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.errors import ConfigError, blame
from shieldkit.spaces import trees
from shieldkit.wrappers.judge import Step


def random_policy(space: gym.Space[Any], seed: int) -> Callable[[Any], Any]:
    """Return a policy that samples a private copy of the space."""
    space = copy.deepcopy(space)
    # Not the seed itself: the environment would draw the very same numbers.
    space.seed(int(np.random.SeedSequence([seed, 1]).generate_state(1)[0]))
    return lambda observation: space.sample()


def instantiated(policy: Callable[..., Any], env: Any) -> Callable[[Any], Any]:
    """Return a policy that was named. A class is called, with `env` if it has that parameter."""
    if not isinstance(policy, type):
        return policy
    try:
        wanted = {"env": env} if "env" in inspect.signature(policy).parameters else {}
        made: Callable[[Any], Any] = policy(**wanted)
    except Exception as error:
        raise ConfigError(f"cannot make the policy {policy.__name__}: {error}") from error
    return made


def rollout(
    env: gym.Env[Any, Any], policy: Callable[[Any], Any], steps: int, seed: int | None
) -> Iterator[Step]:
    """Yield `steps` steps, resetting the environment and the policy as episodes end.

    A step's action is the one that was executed, which under a shield may not be the policy's.
    """
    observation, ended = None, True
    for count in range(steps):
        if ended:
            observation, _ = env.reset(seed=None if count else seed)
        before = trees.copy(observation)
        try:
            if ended and callable(reset := getattr(policy, "reset", None)):
                reset()
            action = policy(observation)
        except Exception as error:
            raise blame("the policy", error)  # noqa: B904 (`blame` sets the cause)
        executed = trees.copy(action)
        observation, reward, terminated, truncated, info = env.step(action)
        executed = info["shield"]["action"] if "shield" in info else executed
        ended = terminated or truncated
        after = trees.copy(observation)
        yield Step(before, executed, after, float(reward), bool(terminated), bool(truncated), info)


@dataclass
class Returns:
    """Adds up the rewards of a rollout."""

    steps: int = 0
    total_reward: float = 0.0
    episodes: list[float] = field(default_factory=list)  #: the return of each that has ended
    _running: float = 0.0

    def add(self, step: Step) -> None:
        self.steps += 1
        self.total_reward += step.reward
        self._running += step.reward
        if step.terminated or step.truncated:
            self.episodes.append(self._running)
            self._running = 0.0

    def as_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "episodes": len(self.episodes),
            "mean_return": float(np.mean(self.episodes)) if self.episodes else None,
            "total_reward": self.total_reward,
        }
