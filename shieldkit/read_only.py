"""Settings that cannot change once a component is built."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

# A config names a component after building it, and the shield owns `state`.
_CHANGEABLE = ("name", "state")
_OUR_MODULES = ("shieldkit.", "shieldkit_plugins.")


class ReadOnly:
    """Lets each public attribute be set once, and keeps a frozen copy of arrays and lists.

    A component works from what it derived from its settings, and the log states the settings. A
    later change would part the two in silence.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name not in _CHANGEABLE and _is_setting(type(self), name):
            if name in vars(self):
                raise AttributeError(
                    f"{type(self).__name__}.{name} is read-only; build a new one with the value "
                    "that you want, or write a rule that reads a value that changes"
                )
            value = _frozen(value)
        super().__setattr__(name, value)


def _is_setting(kind: type, name: str) -> bool:
    """A user's subclass may change its own attributes, but not the options of the built-in."""
    built_in = next(base for base in kind.__mro__ if base.__module__.startswith(_OUR_MODULES))
    return built_in is kind or name in inspect.signature(built_in).parameters


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.copy()
        value.flags.writeable = False
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
