"""The pluggy hooks, and the factories that they return."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from shieldkit.errors import ConfigError, ShieldError, blame

if TYPE_CHECKING:
    from pydantic import BaseModel

hookspec = pluggy.HookspecMarker("shieldkit")
hookimpl = pluggy.HookimplMarker("shieldkit")
"""The decorator that marks a plugin's function as the hook of the same name."""


def resolved(value: Any) -> Any:
    """Return `value`, imported first if it is a `"module:attribute"` string."""
    return pkgutil.resolve_name(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Factory:
    """Tells how to make a component from a config.

    `build` and `config` may be `"module:attribute"` strings, which are imported only when needed.

    Args:
        name: The `type` by which a config selects it.
        build: Called with the config's fields as keywords, and with `env` if it has a parameter of
            that name. Returns the component.
        config: A pydantic model of the options, best an `sk.Config`. With None, the options are
            `build`'s parameters, and their values are passed on as the config has them.
    """

    name: str
    build: Callable[..., Any] | str
    config: type[BaseModel] | str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.build, str) or callable(self.build)):
            raise ConfigError(
                f"factory {self.name!r} needs the class, or a function that makes one; received an "
                f"instance of {type(self.build).__name__}"
            )
        if not (isinstance(self.config, str | None) or hasattr(self.config, "model_fields")):
            raise ConfigError(
                f"factory {self.name!r} needs an sk.Config class as its third argument, as in "
                "sk.Factory(name, build, config)"
            )

    def create(self, options: Mapping[str, Any], env: Any) -> Any:
        """Make the component from options that are already valid."""
        try:
            build = resolved(self.build)
            extra = {"env": env} if "env" in inspect.signature(build).parameters else {}
            return build(**options, **extra)
        except ShieldError:
            raise
        except Exception as error:
            raise blame(f"building {self.name!r}", error)  # noqa: B904 (`blame` sets the cause)


@hookspec
def shieldkit_constraints() -> Iterable[Factory]:
    """Return factories of `Constraint`s."""
    raise NotImplementedError


@hookspec
def shieldkit_projectors() -> Iterable[Factory]:
    """Return factories of `Projector`s."""
    raise NotImplementedError


@hookspec
def shieldkit_risk_scorers() -> Iterable[Factory]:
    """Return factories of `RiskScorer`s."""
    raise NotImplementedError


@hookspec
def shieldkit_policy_loaders() -> Iterable[Callable[[Path], Callable[[Any], Any]]]:
    """Return functions that load a saved policy, or raise a `ShieldError` if they cannot."""
    raise NotImplementedError


@hookspec
def shieldkit_commands() -> Mapping[str, Any]:
    """Return commands by name: Typer command functions or apps, or `"module:attribute"`s."""
    raise NotImplementedError
