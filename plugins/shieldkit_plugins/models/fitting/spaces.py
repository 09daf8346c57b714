"""Whether a fitted model suits the spaces that it is asked about."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from shieldkit import ConfigError
from shieldkit.spaces import action_set


def require_fitted_spaces(
    fitted: Any, observations: Any, actions: Any, who: str, other: str
) -> None:
    """Raise unless `fitted`, which has the two spaces as attributes, can serve `other`'s."""
    for what, own, given in (
        ("observation", fitted.observation_space, observations),
        ("action", fitted.action_space, actions),
    ):
        if _layout(own, what) != _layout(given, what):
            raise ConfigError(
                f"{who} was fitted to {what}s in {own}, but {other} has {given}. For a log from "
                f"arrays or a table, give {what}_space= (or --env)"
            )


def _layout(space: spaces.Space[Any], what: str) -> Any:
    """Return what two spaces must share for one model to serve both. Bounds do not count."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part, what) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_layout(part, what) for part in space]
    if isinstance(space, spaces.Discrete):
        return ("Discrete", int(space.n), int(space.start))
    if what == "observation" or isinstance(space, spaces.Box):
        return space.shape
    choices = action_set(space)
    return ("choices", choices.low.tolist(), choices.high.tolist())
