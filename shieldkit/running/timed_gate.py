"""The gate of a shield with a deadline: the same one exit, with a countdown around it."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from shieldkit.deadline import COUNTDOWN, Countdown
from shieldkit.errors import AuditError, ConfigError, ShieldError
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces.numbers import show


class TimedGate(Gate):
    """A call is late if a search was stopped, or if it ended after the deadline, log included."""

    def __init__(self, blueprint: Blueprint, seed: int, deadline: float) -> None:
        super().__init__(blueprint, seed)
        self.deadline = deadline

    def release(self, inputs: Case | Batch, commit: bool) -> Any:
        countdown, decided = Countdown(self.deadline), None  # waiting for the lock counts too
        with self.lock:
            token, counted = COUNTDOWN.set(countdown), self.stats.decisions
            try:
                decided = super().release(inputs, commit)
            except ShieldError as error:
                decided = error.decision
                raise
            finally:
                COUNTDOWN.reset(token)
                if decided is not None and countdown.is_late():
                    decided.late = True
                    self._count(inputs, self.stats.decisions - counted, countdown.logged)
        return decided

    def _count(self, inputs: Case | Batch, late: int, logged: int) -> None:
        self.stats.late += late
        if self.log is not None and late > logged:
            # The action is committed, so it must be returned. The next write meets the failure.
            with suppress(AuditError):
                self.log.event("late", np.ravel(inputs.row).item(0), {"count": late - logged})


def checked_deadline(deadline: Any) -> float | None:
    if deadline is None:
        return None
    if isinstance(deadline, bool) or not isinstance(deadline, Real) or not 0.0 < deadline < inf:  # type: ignore[operator]
        raise ConfigError(
            f"deadline must be a number of seconds above 0; received {show(deadline)}"
        )
    return float(deadline)
