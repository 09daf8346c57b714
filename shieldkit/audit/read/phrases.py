"""Logged values as short text for people."""

from __future__ import annotations

from typing import Any

from shieldkit.audit.observations import is_shrunk

_MOST_ITEMS = 12
_MOST_CHARACTERS = 400
_KINDS = ("added", "removed", "changed")


def brief(value: Any, depth: int = 0) -> str:
    """Return a logged value on one line, with floats rounded and long lists cut."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if is_shrunk(value):
        return f"<{brief(value.get('dtype'))} array of shape {brief(value.get('shape'), 1)}>"
    if not isinstance(value, list | dict):
        text = "none" if value is None else str(value)
    elif depth > 4:
        text = "..."
    elif isinstance(value, list):
        items = [brief(item, depth + 1) for item in value[:_MOST_ITEMS]]
        text = f"[{', '.join(items)}{', ...' * (len(value) > _MOST_ITEMS)}]"
    else:
        text = f"{{{', '.join(f'{key}: {brief(item, depth + 1)}' for key, item in value.items())}}}"
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def percent(rate: float | None) -> str:
    """Return a rate as a percentage, which is 0% or 100% only if it is exactly that."""
    if rate is None:
        return "-"
    return ">99.9%" if 0.999 < rate < 1 else f"{100 * rate:.3g}%"


def moment(time: str) -> str:
    """Return a logged time to the second."""
    return f"{time[:19].replace('T', ' ')} UTC"


def place(record: dict[str, Any]) -> str:
    return "env {env}, episode {episode}, step {step}".format_map(record)


def verdict(record: dict[str, Any]) -> Any:
    """Return the action that a live shield released or, in shadow mode, would have."""
    return record.get("would_execute", record["executed"])


def mapping(value: Any) -> dict[str, Any]:
    """Return an optional table of a record, or an empty one if something else is there."""
    return value if isinstance(value, dict) else {}


def harms_in(record: dict[str, Any]) -> list[str]:
    """Return the names that a violation's record gives to the harm."""
    harms = record.get("harms")
    return [brief(harm) for harm in harms] if isinstance(harms, list) else []


def changed_names(changes: dict[str, Any]) -> list[list[str]]:
    """Return the constraints that an update added, removed and changed."""
    listed = (changes.get(key) for key in _KINDS)
    return [list(map(str, names)) if isinstance(names, list) else [] for names in listed]


def change(record: dict[str, Any]) -> str:
    """Return what an update or a restored state changed, in words."""
    changes = mapping(record.get("changes"))
    said = ["state restored"] * (record["event"] == "restored")
    for name, values in mapping(changes.get("parameters")).items():
        was, now = map(mapping(values).get, ("from", "to"))
        said.append(f"{name} {'' if was is None else f'from {exact(was)} '}to {exact(now)}")
    for kind, names in zip(_KINDS, changed_names(changes), strict=True):
        said += [f"{kind} {', '.join(names)}"] * bool(names)
    return brief("; ".join(said) or "the same constraints and parameters")


def exact(value: Any) -> str:
    """A threshold is not rounded, since the reader may be about to change it by a little."""
    return repr(value) if isinstance(value, float) else brief(value)
