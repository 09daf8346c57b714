"""Logging what a controller does, with the variety that fitting needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.errors import InvalidInput
from shieldkit.layers import changes_actions, layers
from shieldkit.option_checks import require_whole
from shieldkit.rollout import random_policy, rollout
from shieldkit.spaces import MixedActions, action_set, observation_set
from shieldkit.spaces.layout import require_numbers
from shieldkit.spaces.numbers import show
from shieldkit.transitions import Transitions, layout
from shieldkit.wrappers import ShieldWrapper
from shieldkit.wrappers.judge import Step


def record(
    env: gym.Env[Any, Any],
    controller: Callable[[Any], Any],
    steps: int = 5000,
    seed: int = 0,
    explore: float = 0.0,
    *,
    progress: Callable[[int], None] | None = None,
) -> Transitions:
    """Run a controller, resetting as episodes end, and return the steps that were executed.

    Args:
        env: A single environment. If it has a shield, the log holds what the shield let through.
            Otherwise a `Box` action is clipped to its bounds before it is executed and logged.
        controller: A function of the observation. It is called on every step, explored or not, and
            its `reset`, if it has one, as each episode starts.
        steps: How many steps to log.
        seed: Seeds the environment and the random actions.
        explore: The share of steps on which a random action is proposed instead. It really is
            executed, unless `env` has a shield that replaces it.
        progress: Called now and then with the number of steps taken.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> env = gym.make("CartPole-v1")
        >>> log = sk.record(env, lambda seen: int(seen[2] > 0), 200, explore=0.3)
        >>> log.save("pole.npz")
        >>> sk.Transitions.load("pole.npz").observations.shape
        (200, 4)
    """
    if not isinstance(env, gym.Env):
        raise InvalidInput(f"record needs a single Gymnasium environment; received {show(env)}")
    if not callable(controller):
        raise InvalidInput(f"the controller must be callable; received {show(controller)}")
    require_whole("steps", steps, 1, error=InvalidInput)
    require_whole("seed", seed, 0, error=InvalidInput)
    if not isinstance(explore, int | float | np.floating) or not 0 <= explore <= 1:
        raise InvalidInput(f"explore must be a share from 0 to 1; received {show(explore)}")
    require_numbers(env.observation_space, "a log", InvalidInput)

    rows = []
    for step in rollout(env, _Explorer(env, controller, explore, seed), steps, int(seed)):
        rows.append(step._replace(info={}))
        if progress is not None and not len(rows) % 256:
            progress(len(rows))
    rows[-1] = rows[-1]._replace(truncated=rows[-1].truncated or not rows[-1].terminated)
    return transitions_of(rows, env.observation_space, env.action_space)


def transitions_of(
    steps: Sequence[Step], observation_space: gym.Space[Any], action_space: gym.Space[Any]
) -> Transitions:
    valid = observation_set(observation_space).one
    before, actions, after, rewards, terminated, truncated, _ = map(list, zip(*steps, strict=True))
    if isinstance(space := action_set(action_space), MixedActions):
        actions = space.value(space.flatten_each(actions, "the action"))
    return Transitions(
        layout.stack([valid(observation) for observation in before]),
        actions,
        layout.stack([valid(observation) for observation in after]),
        rewards,
        terminated,
        truncated,
        observation_space=observation_space,
        action_space=action_space,
    )


def _is_shielded(env: gym.Env[Any, Any]) -> bool:
    """Return whether a shield replaces actions. Raise if it reports them in other terms."""
    changer = None
    for layer in layers(env):
        if isinstance(layer, ShieldWrapper):
            if changer is not None:
                raise InvalidInput(
                    f"{type(changer).__name__} changes actions before the shield sees them, so "
                    "what was executed cannot be logged in this environment's terms; apply "
                    "sk.wrap after that wrapper, or record the environment inside it"
                )
            return not layer.shield.shadow
        if changes_actions(layer):
            changer = layer
    return False


class _Explorer:
    """The controller, with a share of its actions replaced by random ones."""

    def __init__(
        self, env: gym.Env[Any, Any], controller: Callable[[Any], Any], share: float, seed: int
    ) -> None:
        self._controller = controller
        self._share = share
        self._random = random_policy(env.action_space, seed)
        self._draw = np.random.default_rng([seed, 2]).random
        self._actions = action_set(env.action_space)
        self._shielded = _is_shielded(env)

    def reset(self) -> None:
        if callable(reset := getattr(self._controller, "reset", None)):
            reset()

    def __call__(self, observation: Any) -> Any:
        action = self._controller(observation)  # always, as it may have a state to keep up
        if self._draw() < self._share:
            action = self._random(observation)
        if self._shielded:
            return action
        # Clipped here, since the log could not know whether the environment had clipped it.
        space = self._actions
        flat = space.flatten(action, None, "its action") if space.mixed else action
        parsed = space.parse_one(flat, "its action")
        if not np.isfinite(parsed).all():
            raise InvalidInput(f"its action must be finite; received {show(action)}")
        return space.value_one(space.settle_one(parsed, None)[0])
