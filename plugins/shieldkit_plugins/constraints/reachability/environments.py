"""What an environment, or each part of a vector environment, says of its own dynamics."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, UnsafeSetup
from shieldkit.layers import attributes, single_spaces, stacks
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.nested import Listing
from shieldkit_plugins.constraints.reachability.table import TransitionTable

# Outside one of these, states or actions no longer mean what they do in `P`.
_TRANSLATORS = (
    gym.ActionWrapper,
    gym.ObservationWrapper,
    gym.vector.VectorActionWrapper,
    gym.vector.VectorObservationWrapper,
)


class Reader:
    """Reads the tables of environments, and converts a `P` only if it differs from the last."""

    def __init__(self) -> None:
        self._last: tuple[Listing, TransitionTable] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, ()

    def table(self, env: Any) -> TransitionTable | None:
        """Return the environment's `P`, or None. Sub-environments must all have the same."""
        found = attributes(env, "P")
        return None if all(nested is None for nested in found) else self._common(found, env)

    def require_alike(self, env: Any) -> None:
        """Raise if sub-environments have different tables. A `P` that is no table is ignored."""
        found = attributes(env, "P")
        if len(found) > 1:
            try:
                self._converted(found[0], *single_spaces(env))
            except ConfigError:
                return
            self._common(found, env)

    def _common(self, found: list[Any], env: Any) -> TransitionTable | None:
        first = None
        for row, nested in enumerate(found):
            if nested is None:
                raise ConfigError(f"sub-environment {row} has no table `P`, though others have")
            table = self._converted(nested, *single_spaces(env))
            if first is None:
                first = table
            elif difference := first.difference(table):
                raise UnsafeSetup(
                    f"the tables of sub-environments 0 and {row} differ {difference}, and one "
                    "table cannot shield both; wrap each in its own shield, then make the vector"
                )
        return first

    def _converted(self, nested: Any, states: Any, actions: Any) -> TransitionTable:
        if isinstance(nested, TransitionTable):
            return nested.within(states, actions)
        listing, last = Listing.of(nested), self._last
        if last is None or listing != last[0]:
            last = listing, TransitionTable(*listing.columns(), states=states, actions=actions)
            self._last = last
        return last[1].within(states, actions)


def table_if_any(env: Any) -> TransitionTable | None:
    """Return the environment's `P`, if it has one that describes it as the shield sees it."""
    try:
        require_untranslated(env)
        return Reader().table(env)
    except ConfigError:
        return None


def own_starts(env: Any) -> Array | None:
    """Return the states in which an episode may begin, if the environment tells."""
    space = single_spaces(env)[0]
    found = [
        np.flatnonzero(distribution)
        for distribution in attributes(env, "initial_state_distrib")
        if np.shape(distribution) == (getattr(space, "n", None),)
    ]
    return np.unique(np.concatenate(found)) + getattr(space, "start", 0) if found else None


def require_untranslated(env: Any) -> None:
    """Raise if a wrapper changes the states or the actions on their way to or from `P`."""
    for stack in stacks(env):
        for layer in takewhile(lambda layer: not hasattr(layer, "P"), stack):
            if isinstance(layer, _TRANSLATORS):
                raise UnsafeSetup(
                    f"the wrapper {type(layer).__name__} changes observations or actions, so the "
                    "table `P` inside it does not describe this environment; put the shield inside "
                    "that wrapper, or give a TransitionTable of the wrapped environment"
                )
