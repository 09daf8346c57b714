"""Every error and warning that shieldkit raises."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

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


class WrongModel(ShieldError):
    """An outcome contradicted a constraint's model, so it verifies nothing there until a reset."""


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
    text = f"{component} raised {type(error).__name__}: {error}"
    if isinstance(error, AttributeError) and hasattr(error.obj, "_fields"):  # such as a `Step`
        text += f"; {suggest(str(error.name), error.obj._fields)}"
    blamed = ComponentError(text)
    blamed.__cause__ = error
    return blamed


def require_arguments(function: Callable[..., Any], component: str, *arguments: str) -> None:
    """Raise now if `function` cannot take these arguments, and not at the first step."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # compiled functions may not say
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ConfigError(
            f"{component} takes ({', '.join(signature.parameters)}), but is called with "
            f"({', '.join(arguments)})"
        ) from None


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return the end of a message about a misspelt name: the nearest valid one, or them all."""
    names = sorted(valid)
    lowered = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(word.lower(), lowered, n=1)
    if nearest:
        return f"did you mean {lowered[nearest[0]]!r}?"
    return f"choose from {', '.join(names)}" if names else "none is available"
