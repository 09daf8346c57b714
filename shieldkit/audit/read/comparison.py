"""Holding a replayed decision against the logged one."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from shieldkit.audit.encoding import STATUSES, plain
from shieldkit.audit.read.changes import Change, Replay
from shieldkit.audit.read.phrases import verdict
from shieldkit.audit.read.steps import LoggedStep
from shieldkit.decision import Decision

# A batch and a single step may round differently, which is no change of mind.
_CLOSE = {"rtol": 1e-6, "atol": 1e-9}


class Comparison:
    """Counts changes into a `Replay`, and lists the first `top` of each kind.

    Attributes:
        strayed: With a stateful constraint, whether another action would ever have been executed.
    """

    def __init__(self, result: Replay, top: int | None) -> None:
        self._result, self._top = result, top
        self.blocked_by: Counter[str] = Counter()
        self.allowed_by: Counter[str] = Counter()
        self.strayed = False

    def add(self, step: LoggedStep, decision: Decision, stateful: bool) -> None:
        result, record = self._result, step.record
        result.replayed += 1
        before, after = record["status"], STATUSES[decision.status]
        if step.violated or (stateful and not self.strayed):
            strays = not same(decision.would_execute, record["executed"])
            result.violations_blocked += step.violated and strays
            self.strayed |= strays
        if before == after and (after == "passed" or same(decision.would_execute, verdict(record))):
            return
        if before == "passed":
            kind = "newly_blocked"
            self.blocked_by.update(name for name, _ in decision.reasons)
        elif after == "passed":
            kind = "newly_allowed"
            self.allowed_by.update(reason["constraint"] for reason in record["reasons"])
        else:
            kind = "replaced_differently"
        setattr(result, kind, getattr(result, kind) + 1)
        if self._top is None or getattr(result, kind) <= self._top:
            reasons = [reason._asdict() for reason in decision.reasons]
            keys = "run", "env", "episode", "step", "observation", "proposed"
            change = Change(
                kind,
                *step.where,
                **{key: record[key] for key in keys},
                before=_side(before, verdict(record), record["reasons"], record.get("error")),
                after=_side(after, decision.would_execute, reasons, decision.error),
            )
            result.changes.append(change)


def same(action: Any, logged: Any) -> bool:
    """Return whether an action is the logged one, but for rounding."""
    if action is None or logged is None or type(action) is int:
        return bool(action is logged or (type(action) is int and action == logged))
    if type(action) in (dict, tuple):
        if isinstance(action, dict) and isinstance(logged, dict):
            action, logged = [*action.values()], [logged.get(str(key)) for key in action]
        return (
            type(logged) is list and len(logged) == len(action) and all(map(same, action, logged))
        )
    if action.tolist() == logged if isinstance(action, np.ndarray) else action == logged:
        return True
    try:
        floating = np.asarray(action).dtype.kind == "f"
        return floating and np.allclose(action, np.array(logged, float), equal_nan=True, **_CLOSE)
    except (TypeError, ValueError):
        return False


def _side(status: str, action: Any, reasons: Any, error: Any) -> dict[str, Any]:
    side: dict[str, Any] = plain(
        {"status": status, "action": action, "reasons": reasons, "error": error}
    )
    return side
