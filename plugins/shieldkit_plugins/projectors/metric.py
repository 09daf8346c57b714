"""A projector's `metric` option: checked when it is given, and read once the space is known."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, InvalidInput
from shieldkit.option_checks import OptionChecks
from shieldkit.spaces import BoxActions
from shieldkit.spaces.trees import Array


def checked_metric(projector: str, metric: ArrayLike | None) -> Array | None:
    if metric is None:
        return None
    check = OptionChecks("projector", projector)
    return check.numbers("metric", metric, "finite numbers", np.isfinite)


def metric_matrix(projector: str, metric: Array | None, space: BoxActions) -> Array | None:
    """Return M [n, n], from itself or its diagonal."""
    try:
        return None if metric is None else space.parse_metric(metric, None)
    except InvalidInput as error:
        raise ConfigError(f"projector {projector!r}: {error}") from None
