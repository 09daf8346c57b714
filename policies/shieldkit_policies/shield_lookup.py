"""Finding the shield among an environment's wrappers."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from shieldkit import ConfigError, ShieldWrapper, VectorShieldWrapper
from shieldkit.layers import attributes, bare, changes_actions, have, layers, stacks

Shielded = ShieldWrapper | VectorShieldWrapper


def find_shield(env: Any) -> Shielded | None:
    """Return the live shield's wrapper. One in shadow mode changes nothing, so it counts as none.

    Raises:
        ConfigError: A wrapper above the live shield changes actions, or is a second shield. The
            masks and executed actions that the learner reads would then be the wrong ones.
    """
    for stack in stacks(env):
        for depth, layer in enumerate(stack):
            if _is_live(layer):
                _require_transparent(stack[:depth])
    if shields_inside(env):
        _require_transparent(list(layers(env)))
    return next(filter(_is_live, layers(env)), None)


def _is_live(layer: Any) -> bool:
    return isinstance(layer, Shielded) and not layer.shield.shadow


def shields_inside(env: Any) -> bool:
    """Return whether each sub-environment of a vector environment has a live shield of its own."""
    if not isinstance(env, gym.vector.VectorEnv):
        return False
    live = have(bare(env), "shield")
    if all(live):
        live = [not shield.shadow for shield in attributes(bare(env), "shield")]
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
        if changes_actions(wrapper):
            raise ConfigError(
                f"{type(wrapper).__name__} changes actions between the learner and the shield; "
                "apply it first, and call sk.wrap on the result"
            )
