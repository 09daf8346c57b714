"""Finding the real environments beneath a shield, and making a private copy of each."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from shieldkit.layers import bare, changes_actions, single_spaces, stacks
from shieldkit.spaces.layout import Layout
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import (
    CartPoleRow,
    Given,
    Snapshots,
    Unsuitable,
    path_of,
    plain_snapshots,
)

_OBSERVERS = gym.ObservationWrapper, gym.vector.VectorObservationWrapper


class Functions(NamedTuple):
    """What the user gives for an environment that is not known."""

    factory: Callable[[], Any]
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], Any]


def copies_of(env: Any, functions: Functions | None, observed: gym.Space[Any]) -> list[Snapshots]:
    """Return the snapshots of an environment, or of each row of a vector environment."""
    found = stacks(env)
    for stack in found:
        _require_untranslated(stack)
    plant = bare(env)
    if functions is None and path_of(type(plant)).endswith(".cartpole.CartPoleVectorEnv"):
        return [CartPoleRow(plant, row) for row in range(plant.num_envs)]
    reals = [stack[-1] for stack in found]
    if not isinstance(reals[0], gym.Env):
        raise Unsuitable(
            f"{type(plant).__name__} has no sub-environments in this process; wrap each in its own "
            "shield, then make the vector"
        )
    copies = [_known(real) if functions is None else Given(real, *functions) for real in reals]
    if functions is not None:
        _require_private(copies)
    if Layout(own := reals[0].observation_space).columns != Layout(observed).columns:
        raise Unsuitable(
            f"unwrapped, its observations are in {own}, and the shield's in {observed}"
        )
    return copies


def _known(real: Any) -> Snapshots:
    if any(path_of(kind).endswith(".mujoco_env.MujocoEnv") for kind in type(real).__mro__):
        from shieldkit_plugins.constraints.lookahead.simulator.physics import Physics

        return Physics(real)
    if (snapshots := plain_snapshots(real)) is None:
        raise Unsuitable(
            f"{type(real).__name__} is neither MuJoCo nor classic control; give factory(), which "
            "makes another one, with get_state(env) and set_state(env, state)"
        )
    return snapshots


def _require_untranslated(stack: list[Any]) -> None:
    for layer, inner in itertools.pairwise(stack):
        # A shield takes the bounds beneath a `ClipAction`, so that never changes anything.
        acts = changes_actions(layer) and type(layer).__name__ != "ClipAction"
        is_wrapper = isinstance(layer, gym.Wrapper) and isinstance(inner, gym.Env)
        reshapes = is_wrapper and single_spaces(layer)[0] != single_spaces(inner)[0]
        if acts or reshapes or isinstance(layer, _OBSERVERS):
            what = "actions" if acts else "observations"
            raise Unsuitable(
                f"the wrapper {type(layer).__name__} changes {what}, and the private copy is "
                "unwrapped; put the shield inside that wrapper"
            )


def _require_private(copies: list[Snapshots]) -> None:
    for made in copies:
        if any(made.private is other.real for other in copies):
            raise Unsuitable("factory returned the real environment; it must make a new one")
        theirs, ours = single_spaces(made.private), single_spaces(made.real)
        if theirs != ours:
            raise Unsuitable(f"factory made one with the spaces {theirs}, and not {ours}")
        vars(made.private)["render_mode"] = None
        weakref.finalize(made, made.private.close)
