"""Finding the shield among an environment's wrappers."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from shieldkit import ConfigError, ShieldWrapper, VectorShieldWrapper
from shieldkit.wrappers.recipe import single_spaces

Shielded = ShieldWrapper | VectorShieldWrapper


def find_shield(env: Any) -> Shielded | None:
    """Return the live shield's wrapper. One in shadow mode changes nothing, so it counts as none.

    Raises:
        ConfigError: A wrapper above the live shield changes actions, or is a second shield. The
            masks and executed actions that the learner reads would then be the wrong ones.
    """
    found = None
    above: list[Any] = []
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if isinstance(env, Shielded) and not env.shield.shadow:
            _require_transparent(above)
            found = env
        above.append(env)
        env = env.env
    if shields_inside(env):
        _require_transparent(above)
    if isinstance(env, gym.vector.SyncVectorEnv):
        for part in env.envs:
            find_shield(part)
    return found


def shields_inside(env: Any) -> bool:
    """Return whether each sub-environment of a vector environment has a live shield of its own."""
    if not (isinstance(env, gym.vector.VectorEnv) and hasattr(env.unwrapped, "call")):
        return False
    call = env.unwrapped.call
    # Asking outright would make an async worker without the attribute shut down.
    live = call("has_wrapper_attr", "shield")
    if all(live):
        live = [not shield.shadow for shield in call("shield")]
    if any(live) and not all(live):
        raise ConfigError(
            "only some sub-environments have a live shield; call sk.wrap on the vector environment"
        )
    return all(live)


def _require_transparent(wrappers: list[Any]) -> None:
    for wrapper in wrappers:
        if isinstance(wrapper, Shielded):
            raise ConfigError(
                "one shield wraps another, and hides from the learner which action the inner one "
                "executed; give all the constraints to one sk.wrap"
            )
        if (
            isinstance(wrapper, gym.ActionWrapper | gym.vector.VectorActionWrapper)
            or single_spaces(wrapper)[1] != single_spaces(wrapper.env)[1]
        ):
            raise ConfigError(
                f"{type(wrapper).__name__} changes actions between the learner and the shield; "
                "apply it first, and call sk.wrap on the result"
            )
