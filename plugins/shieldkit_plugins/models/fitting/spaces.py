"""Whether a fitted model suits the spaces that it is asked about."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from shieldkit import ConfigError
from shieldkit.spaces import action_set
from shieldkit.spaces.layout import Space, leaves_of


def require_fitted_spaces(
    fitted: Any, observations: Any, actions: Any, who: str, other: str
) -> None:
    """Raise unless `fitted`, which has the two spaces as attributes, can serve `other`'s."""
    for what, own, given in (
        ("observation", fitted.observation_space, observations),
        ("action", fitted.action_space, actions),
    ):
        if own is not None and _shapes(own, what) != _shapes(given, what):
            raise ConfigError(
                f"{who} was fitted to {what}s in {own}, but {other} has {given}. For a log from "
                f"arrays or a table, give {what}_space= (or --env)"
            )


def _shapes(space: Space, what: str) -> dict[Any, Any]:
    """Return what two spaces must share for one model to serve both. Bounds do not count."""

    def shape(leaf: Space) -> Any:
        if isinstance(leaf, spaces.Discrete):
            return ("Discrete", int(leaf.n), int(leaf.start))
        if what == "observation" or isinstance(leaf, spaces.Box):
            return leaf.shape
        choices = action_set(leaf)
        return ("choices", choices.low.tolist(), choices.high.tolist())

    return {path: shape(leaf) for path, leaf in leaves_of(space).items()}
