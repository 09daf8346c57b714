"""What a log's values are called, in the form in which a shield takes that."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from shieldkit.errors import ConfigError, InvalidInput
from shieldkit.spaces.labels import Label, labels_of
from shieldkit.spaces.layout import Space
from shieldkit.spaces.numbers import show

#: By how much the steps of two logs may differ, as a share, for them to be joined.
_SAME_STEP = 0.1


def checked(spaces: Mapping[str, Space], step_seconds: Any, **given: Any) -> dict[str, Any]:
    """Return those of `observation_names`, `action_names` and `step_seconds` that are known."""
    names = {}
    for key, value in given.items():
        if value is not None:
            if _labels(spaces, key, value) is value:
                raise InvalidInput(f"{key} must be text, as in ['power [kW]'], and not a shield's")
            names[key] = json.loads(json.dumps(value, default=list))
    if step_seconds is not None:
        number = isinstance(step_seconds, Real) and not isinstance(step_seconds, bool)
        if not (number and 0 < step_seconds < math.inf):
            raise InvalidInput(f"step_seconds must be above 0; received {show(step_seconds)}")
        names["step_seconds"] = float(step_seconds)
    return names


def fitting(spaces: Mapping[str, Space], key: str, names: Any) -> Any:
    """Return the names if they suit the space, and otherwise None."""
    try:
        _labels(spaces, key, names)
    except InvalidInput:
        return None
    return names


def joined(spaces: Mapping[str, Space], each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the names for logs that are joined. Raise if their numbers mean different things."""
    names: dict[str, Any] = {}
    seen: dict[str, list[Any]] = {}
    for key, value in (item for other in each for item in other.items()):
        names.setdefault(key, value)
        for earlier in () if value in seen.setdefault(key, []) else seen[key]:
            if key == "step_seconds":
                clash = not math.isclose(earlier, value, rel_tol=_SAME_STEP)
            else:
                clash = _clash(_labels(spaces, key, earlier), _labels(spaces, key, value))
            if clash:
                raise InvalidInput(
                    f"cannot join logs whose {key} are {show(earlier)} and {show(value)}; bring "
                    "them to the same order, units and step first"
                )
        seen[key] += [] if value in seen[key] else [value]
    return names


def _clash(first: Sequence[Label], second: Sequence[Label]) -> bool:
    """Return whether one place has two units, or one name has two places."""
    units = {label.place: label.unit for label in first}
    places = {label.name: label.place for label in first}
    return any(
        places.get(name, place) != place or (unit and units.get(place, "") not in ("", unit))
        for name, unit, place in second
    )


def _labels(spaces: Mapping[str, Space], key: str, names: Any) -> tuple[Label, ...]:
    try:
        return labels_of(spaces[key.replace("names", "space")], names, key)
    except ConfigError as error:
        raise InvalidInput(str(error)) from None
