"""The options that the constraints with a model share, and their checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import Constraint
from shieldkit.option_checks import OptionChecks
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.model import BadResult, Model
from shieldkit_plugins.models.dynamics import Dynamics

BATCH = "a batch of observations"
MAX_DELAY = 100


class ModelOptions(Constraint, ReadOnly):
    """Holds the options that `BackupRollout` describes. Some are checked only once it is bound."""

    horizon: Any = 1
    _backup: Any = None
    _model: Model

    _SETTINGS = ("dynamics",)  # which `step` became; an update compares it too

    def __init__(
        self,
        step: Callable[[Any, Array], Any],
        cost: Callable[[Any], Any],
        margin: ArrayLike | None,
        tolerance: ArrayLike | None,
        rounding: float | None,
        labels: Sequence[str] | None,
        name: str,
        static: bool,
        trace: bool,
        delay: int = 0,
        disturbance: ArrayLike = 0.0,
        noise: ArrayLike = 0.0,
        max_disturbance: ArrayLike | None = None,
    ) -> None:
        self.name = name
        check = OptionChecks("constraint", name)
        self._dynamics = Dynamics.of(check.function("step", step, f"{BATCH} and actions"))
        self.static, self.trace = check.flag("static", static), check.flag("trace", trace)
        # Which actions a fitted model knows is no part of a graph, so `cost` must add that.
        self.graph_defines = static and self._dynamics.knows_every_action and not self.rolls_out
        self._cost = check.function("cost", cost, BATCH)
        if margin is None:
            margin = self._dynamics.error_margin(cost, self.horizon or 1, self._backup)
        wanted = "0 or more and finite: a number, or one for each cost"
        self.margin = check.numbers(
            "margin", margin, wanted, lambda x: x.size and x.ndim < 2 and (x >= 0) & (x < np.inf)
        )
        if tolerance is None:
            tolerance = self._dynamics.error_tolerance
        if tolerance is not None:
            tolerance = check.numbers("tolerance", tolerance, "0 or more", lambda x: x >= 0)
        if rounding is not None:
            rounding = check.number("rounding", rounding, "from 0 to 1", lambda x: 0 <= x <= 1)
        if labels is not None and not (labels := check.names("labels", labels, "the costs")):
            raise check.refusal("labels", "a name for each cost", [])
        self.tolerance, self._rounding, self.labels = tolerance, rounding, labels
        delay, found = whole_steps(check, "delay", delay, 0, MAX_DELAY), self._dynamics.delay
        if found and delay not in (0, found):
            raise check.refusal("delay", f"left out, since the model has one of {found}", delay)
        self.delay = delay or found
        bounds = {"disturbance": disturbance, "noise": noise, "max_disturbance": max_disturbance}
        self.disturbance, self.noise, self.max_disturbance = (
            None
            if bound is None and option == "max_disturbance"
            else check.numbers(
                option, bound, "0 or more and finite", lambda x: (x >= 0) & (x < np.inf)
            )
            for option, bound in bounds.items()
        )

    def _per_element(self, option: str, owner: Any = None) -> Array:
        value, size = getattr(owner or self, option), self._model.layout.size
        value = None if value is None else np.asarray(value)
        if value is not None and value.size not in (1, size):
            wanted = f"a number, or {size} of them like an observation"
            raise OptionChecks("constraint", self.name).refusal(option, wanted, value)
        each: Array = np.zeros(size) + (0.0 if value is None else value.ravel())
        if option in ("noise", "disturbance") and value is not None and value.size < size:
            # A mode beside real elements cannot be off by a fraction, and has no next value to try.
            each *= self._model.layout.real | (each >= 1)
        return each

    def _margins(self, width: int) -> Array:
        """Return the margin of each of `width` costs."""
        if self.margin.size not in (1, width) or len(self.labels or range(width)) != width:
            option = "margin" if self.margin.size not in (1, width) else "labels"
            raise BadResult(
                f"{self._model.label} returned {width} costs for each observation, but {option} "
                f"has {len(getattr(self, option))} entries; give one for each cost"
            )
        return self.margin

    def _label(self, column: int, width: int) -> str:
        if self.labels:
            return f"the limit on {self.labels[column]}"
        return "the limit" if width == 1 else f"limit {column}"


def whole_steps(check: OptionChecks, option: str, value: Any, least: int, most: int) -> int:
    wanted = f"a whole number from {least} to {most:,}"
    return int(check.number(option, value, wanted, lambda x: least <= x <= most and x == int(x)))
