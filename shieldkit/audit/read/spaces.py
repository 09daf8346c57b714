"""The spaces that a run was logged in."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

from shieldkit.audit.encoding import Record, describe_space
from shieldkit.audit.read.phrases import mapping
from shieldkit.audit.read.steps import MISFITS
from shieldkit.errors import AuditError
from shieldkit.shield import Shield
from shieldkit.transitions.layout import space_from

GIVE_ENV = "give the environment, as with --env"
_KEYS = ("observation_space", "action_space")


class LoggedSpaces(gym.Env[Any, Any]):
    """Stands in for an environment of which only the spaces are needed."""

    def __init__(self, start: Record) -> None:
        if start["event"] != "start":
            raise AuditError(f"the log does not begin with its spaces; {GIVE_ENV}")
        try:
            self.observation_space = space_from(start["observation_space"])
            self.action_space = space_from(start["action_space"])
        except (*MISFITS, AssertionError) as error:
            raise AuditError(f"the log's spaces cannot be rebuilt: {error}; {GIVE_ENV}") from None

    def __repr__(self) -> str:
        return "the log"

    __str__ = __repr__


def require_spaces(start: Record, shield: Shield) -> None:
    """Raise unless a run's values can be given to this shield."""
    for key in _KEYS:
        space = getattr(shield, key)
        if _layout(start[key]) != _layout(describe_space(space)):
            raise AuditError(
                f"run {start['run']} was logged in {start.get('env_id') or 'an environment'} "
                f"with another {key.replace('_', ' ')} than {space}; replay it in that "
                "environment, or choose another run"
            )


def _layout(space: Any) -> Any:
    """Return what two described spaces must share for values to pass from one to the other."""
    space = mapping(space)
    sizes = [space.get(key) for key in ("type", "shape", "n", "nvec", "start")]
    return sizes, {key: _layout(part) for key, part in _parts(space).items()}


def _parts(space: Any) -> dict[Any, Any]:
    parts = mapping(space).get("spaces")
    return dict(enumerate(parts)) if isinstance(parts, list) else mapping(parts)
