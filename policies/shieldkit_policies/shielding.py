"""Finding the shield among an environment's wrappers."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from shieldkit import ConfigError, ShieldWrapper, VectorShieldWrapper
from shieldkit.wrappers.recipe import single_spaces

Shielded = ShieldWrapper | VectorShieldWrapper


def find_shield(env: Any) -> Shielded | None:
    """Return the outermost shield wrapper. One in shadow mode changes nothing, so it is skipped.

    Raises:
        ConfigError: A wrapper above it changes actions. The shield's masks and executed actions
            would then not be the learner's.
    """
    changer = None
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if isinstance(env, Shielded) and not env.shield.shadow:
            if changer is not None:
                raise ConfigError(
                    f"{type(changer).__name__} changes actions between the learner and the shield; "
                    "apply it first, and call sk.wrap on the result"
                )
            return env
        if (
            isinstance(env, gym.ActionWrapper | gym.vector.VectorActionWrapper)
            or single_spaces(env)[1] != single_spaces(env.env)[1]
        ):
            changer = env
        env = env.env
    return None


def shields_inside(env: Any) -> bool:
    """Return whether each sub-environment of a vector environment has a live shield of its own."""
    call = getattr(env.unwrapped, "call", None)
    if call is None or not isinstance(env, gym.vector.VectorEnv):
        return False
    # Asking outright would make an async worker without the attribute shut down.
    present = call("has_wrapper_attr", "shield")
    if any(present) and not all(present):
        raise ConfigError("only some sub-environments have a shield; wrap the vector environment")
    return all(present) and not all(shield.shadow for shield in call("shield"))
