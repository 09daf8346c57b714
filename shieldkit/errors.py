"""Every error and warning that shieldkit raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shieldkit.decision import Decision, Decisions


class ShieldError(Exception):
    """The root of shieldkit's errors. `decision` is set if the error ended a decision."""

    decision: Decision | Decisions | None = None


class NoSafeAction(ShieldError):
    """No action was found that satisfies every constraint."""


class NotANumber(ShieldError):
    """An observation, a proposal or a cost holds NaN, or a proposal is infinite."""


class ComponentError(ShieldError):
    """A constraint, projector, scorer or fallback raised, or returned something unusable."""


class InvalidInput(ShieldError, ValueError):
    """The caller passed the wrong shape, type or value. No fallback covers this."""


class ConfigError(ShieldError, ValueError):
    """A shield or a component cannot be built as it was described."""


class UnsafeSetup(ConfigError):
    """The description is valid, but it cannot protect this environment. `check` reports it."""


class AuditError(ShieldError):
    """An audit log cannot be written or read."""


class ShieldWarning(UserWarning):
    """Something failed that a fallback or shadow mode kept from raising, or a model is wrong."""


def blame(component: str, error: Exception) -> ComponentError:
    """Return the error that names `component` as the source of `error`, chained to it."""
    if isinstance(error, ComponentError):
        return error
    blamed = ComponentError(f"{component} raised {type(error).__name__}: {error}")
    blamed.__cause__ = error
    return blamed


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return the end of a message about a misspelt name: the nearest valid one, or them all."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(names)}" if names else "none is available"
