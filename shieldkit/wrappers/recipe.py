"""The arguments of `wrap`, kept so that an environment rebuilt from its spec gets a shield too."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Collection, Iterator
from typing import Any, Self

import gymnasium as gym
import numpy as np

from shieldkit.errors import ConfigError, suggest
from shieldkit.layers import single_spaces
from shieldkit.pickling import CloudPickled
from shieldkit.shield import Shield
from shieldkit.spaces.numbers import show
from shieldkit.wrappers.judge import as_violation

_WRAPPER_OPTIONS = {"penalty": 0.0, "violation": None, "env_mask": True, "allow_wrappers": ()}
_SHIELD_OPTIONS = [
    name
    for name, parameter in inspect.signature(Shield).parameters.items()
    if parameter.default is not parameter.empty and name != "env"
]


class Recipe(CloudPickled):
    """Builds a shield for each wrapper, all calling the user's own rule objects."""

    def __init__(self, constraints: Any, options: dict[str, Any]) -> None:
        valid = [*_SHIELD_OPTIONS, *_WRAPPER_OPTIONS]
        for name in options.keys() - valid:
            raise ConfigError(f"wrap has no option {name!r}; {suggest(name, valid)}")
        own: dict[str, Any] = dict(_WRAPPER_OPTIONS)
        self._configured = isinstance(constraints, str | os.PathLike) or hasattr(
            constraints, "wrapper_options"
        )
        if self._configured:
            from shieldkit.config.shield_config import as_config  # loads pydantic

            constraints = as_config(constraints)
            own |= constraints.wrapper_options()
        given = {name: _kept(value) for name, value in options.items()}
        own |= {name: given.pop(name) for name in own if name in given}
        self._source = _kept(constraints)
        self._options = given
        self.penalty: float = own["penalty"]
        self.violation = as_violation(own["violation"])
        self.env_mask: bool = own["env_mask"]
        self.allow_wrappers: Collection[str] = own["allow_wrappers"]
        if not isinstance(self.env_mask, bool | np.bool_):
            raise ConfigError(f"env_mask must be True or False; received {show(self.env_mask)}")
        names = self.allow_wrappers
        if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
            raise ConfigError(
                f"allow_wrappers must be a list of names, such as ['StickyAction']: {show(names)}"
            )
        if (
            not isinstance(self.penalty, int | float | np.number)
            or not 0 <= float(self.penalty) < math.inf
        ):
            raise ConfigError(
                f"penalty is subtracted, so it must be 0 or more; received {show(self.penalty)}"
            )

    def build(self, env: Any, action_space: gym.Space[Any]) -> Shield:
        options = {"constraints": self._source, **self._options}
        if self._configured:
            options = self._source.options(env, self._options)
        return Shield(single_spaces(env)[0], action_space, env=env, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Gymnasium copies specs freely, and a copied rule would read stale values


def _kept(value: Any) -> Any:
    """Return an argument in a form that a second build reads as the first one did."""
    return list(value) if isinstance(value, Iterator | list) else value
