"""Values as strict JSON holds them. Non-finite numbers become strings that `float` reads."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from math import isfinite
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit.decision import Status
from shieldkit.spaces.layout import from_parts, parts_of

Record = dict[str, Any]

FORMAT = 2
#: The log's word for each `Status`, by its value.
STATUSES = tuple(status.name.lower() for status in Status)


def plain(value: Any) -> Any:
    """Return `value` as lists, dicts, strings and finite Python numbers."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if isinstance(value, float | np.floating):
        if isfinite(value):
            return float(value)
        return "NaN" if value != value else "Infinity" if value > 0 else "-Infinity"
    if kind is int and -(2**63) <= value < 2**64:
        return value
    if kind is list or isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if kind is dict or isinstance(value, Mapping):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "c":
        return value.tolist() if value.dtype.kind in "iub" else plain(value.tolist())
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    # A lone surrogate, as in an undecodable file name, has no UTF-8 form.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def restored_action(value: Any, space: spaces.Space[Any]) -> Any:
    """Return an action from its `plain` form, for a shield to validate. It is not cast."""
    if (parts := parts_of(space)) is None:
        array = np.array(value)
        if array.dtype.kind == "U":  # it holds "NaN" or "Infinity"
            return np.array(value, float)
        return array if isinstance(space, spaces.Box) else array.astype(np.int64)
    if len(value) != len(parts):
        raise ValueError(f"expected an action of {len(parts)} parts")
    keys = {
        key: key if isinstance(value, list | tuple) or key in value else str(key) for key in parts
    }
    return from_parts(
        space, {k: restored_action(value[keys[k]], part) for k, part in parts.items()}
    )


def stamp(time: Any) -> str:
    """Return a time as the log writes it, so that the two compare as text. The default is UTC."""
    parsed = time if isinstance(time, datetime) else datetime.fromisoformat(str(time).strip())
    utc = parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return utc.isoformat(timespec="microseconds")


def describe_space(space: spaces.Space[Any]) -> dict[str, Any]:
    """Return a space's type and parameters."""
    fields: dict[str, Any]
    if isinstance(space, spaces.Discrete):
        fields = {"n": space.n, "start": space.start}
    elif isinstance(space, spaces.MultiDiscrete):
        fields = {"nvec": space.nvec, "start": space.start}
    elif isinstance(space, spaces.MultiBinary):
        fields = {"shape": space.shape}
    elif isinstance(space, spaces.Box):
        low, high = (b.flat[0] if np.unique(b).size == 1 else b for b in (space.low, space.high))
        fields = {"shape": space.shape, "dtype": str(space.dtype), "low": low, "high": high}
    elif isinstance(space, spaces.Dict):
        fields = {"spaces": {key: describe_space(part) for key, part in space.items()}}
    elif isinstance(space, spaces.Tuple):
        fields = {"spaces": [describe_space(part) for part in space.spaces]}
    else:
        fields = {"repr": repr(space)}
    described: dict[str, Any] = plain({"type": type(space).__name__, **fields})
    return described
