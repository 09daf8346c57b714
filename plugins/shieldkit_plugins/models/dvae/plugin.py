"""What the constraints and scorers that rest on a DVAE have in common."""

from __future__ import annotations

from typing import Any, Self

from shieldkit import ConfigError, Context
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.numbers import show
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces


class UsesModel(ReadOnly):
    """Holds a fitted model, and refuses a shield whose spaces are not the log's."""

    flat_actions = True

    def __init__(self, model: DVAE, name: str) -> None:
        self.name, self.model = name, fitted(model, type(self).__name__)

    def bind(self, context: Context) -> Self:
        spaces = context.observations.space, context.actions.space
        require_fitted_spaces(self.model, *spaces, repr(self.name), "the shield")
        return self


def fitted(model: Any, who: str) -> DVAE:
    if not isinstance(model, DVAE):
        raise ConfigError(f"{who} needs a model from DVAE.fit or DVAE.load; got {show(model)}")
    return model
