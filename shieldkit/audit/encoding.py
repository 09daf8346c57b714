"""Values as strict JSON holds them. Non-finite numbers become strings that `float` reads."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

import numpy as np
from gymnasium import spaces


def plain(value: Any) -> Any:
    """Return `value` as lists, dicts, strings and finite Python numbers."""
    kind = type(value)
    if kind is int or kind is str or value is None or kind is bool:
        return value
    if isinstance(value, float):
        if isfinite(value):
            return float(value)
        return "NaN" if value != value else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, np.ndarray | np.generic):
        exact = value.dtype.kind in "iub" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return value.tolist() if exact else plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value)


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
