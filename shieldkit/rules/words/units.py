"""Noticing that a rule mixes two units of one quantity, which would move a limit by their ratio."""

from __future__ import annotations

from shieldkit.rules.words.syntax import Unusable
from shieldkit.time_units import SECONDS_IN

_PREFIXES = ("", *"µmchkMG")
_PREFIXED = "W Wh VA var V A Ah J Pa bar N Nm Hz g m l L"

#: Each unit's quantity, and what tells it from the other units of that quantity.
#: Kelvin is left out, since a difference of two temperatures in °C is one.
_KNOWN: dict[str, tuple[str, object]] = {
    **{p + base: (base, p) for base in _PREFIXED.split() for p in _PREFIXES},
    **{name: ("time", seconds) for name, seconds in SECONDS_IN.items()},
    **{name: ("temperature", name) for name in ("°C", "°F")},
    **{name: ("angle", name) for name in ("rad", "deg")},
    **{name: ("speed", name) for name in ("m/s", "km/h", "mph")},
}


def require_alike(first: str, second: str) -> None:
    """Raise if these are known to be different units of the same quantity."""
    one, other = _KNOWN.get(first), _KNOWN.get(second)
    if one and other and one != other and one[0] == other[0]:
        raise Unusable(
            f"this mixes {first} and {second}; units are never converted, so give both in one "
            "unit, or multiply one side by the factor"
        )
