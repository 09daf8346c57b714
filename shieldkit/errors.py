"""Every error and warning that shieldkit raises."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from shieldkit.deadline import COUNTDOWN

if TYPE_CHECKING:
    from shieldkit.decision import Decision, Decisions


def printable(text: object) -> str:
    """Return text with control characters spelt out, so that a terminal does not obey them."""
    text = str(text)
    return text if text.isprintable() else "".join(map(_spelt_out, text))


def _spelt_out(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


class _PlainText(Exception):
    """A message may quote a user's text, in which only line breaks keep their effect."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class ShieldError(_PlainText):
    """The root of shieldkit's errors.

    Attributes:
        decision: The decision that it ended, if it ended one.
        component: The component at fault, as in `"constraint 'speed'"`, if one is.
    """

    decision: Decision | Decisions | None = None
    component = ""

    @property
    def brief(self) -> str:
        """The message, without any part that would take time to find."""
        return str(self)

    def reworded(self, message: str) -> Self:
        """Return a new error of the same kind, cause and component."""
        error = type(self)(message)
        error.__cause__, error.component = self.__cause__, self.component
        return error


class NoSafeAction(ShieldError):
    """No action was found that satisfies every hard constraint."""

    _conflict: tuple[str, ...] | Callable[[], tuple[str, ...]] = ()
    _conflict_is_worded = False

    @property
    def conflict(self) -> tuple[str, ...]:
        """The fewest constraints that leave no action, by name; none if a projector is at fault.

        They are sought when this or the message is first read, so that a fallback stays quick.
        """
        if callable(self._conflict):
            if COUNTDOWN.get() is not None:  # nor may the search make a decision late
                return ()
            self._conflict = self._conflict()
        return self._conflict

    @property
    def brief(self) -> str:
        return super().__str__()

    def reworded(self, message: str) -> Self:
        error = super().reworded(message)
        error._conflict_is_worded, error._conflict = bool(self.conflict), self._conflict
        return error

    def __str__(self) -> str:
        if self._conflict_is_worded or not self.conflict:
            return self.brief
        *others, last = [printable(repr(name)) for name in self.conflict]
        if not others:
            return f"{self.brief}. {last} alone allows nothing here"
        return f"{self.brief}. The smallest set that conflicts is {', '.join(others)} and {last}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"_conflict": self.conflict}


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


class ShieldWarning(_PlainText, UserWarning):
    """Something failed that a fallback or shadow mode kept from raising, or a model is wrong."""


def blame(component: str, error: Exception) -> ComponentError:
    """Return the error that names `component` as the source of `error`, chained to it."""
    if isinstance(error, ComponentError):
        error.component = error.component or component
        return error
    text = f"{component} raised {type(error).__name__}: {error}"
    if isinstance(error, AttributeError) and hasattr(error.obj, "_fields"):  # such as a `Step`
        text += f"; {suggest(str(error.name), error.obj._fields)}"
    blamed = ComponentError(text)
    blamed.__cause__, blamed.component = error, component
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
