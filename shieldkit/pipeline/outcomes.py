"""Telling the constraints what followed a decision, and reporting what they make of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.errors import InvalidInput
from shieldkit.pipeline.release import Gate
from shieldkit.spaces.numbers import numbers, show


def foresight(gate: Gate) -> Callable[..., bool] | None:
    """Return a test of single outcomes that need not be delivered, if there can be one."""
    if gate.recorder is not None and gate.recorder.every_step:
        return None
    spaces = gate.parts.observations.space, gate.parts.actions.space
    discrete = all(isinstance(space, Discrete) for space in spaces)
    return gate.memory.foreseen if discrete and gate.memory.foresights else None


def deliver(gate: Gate, row: int | None, after: Any, reward: Any, done: Any) -> None:
    """Validate and deliver the outcome of an awaited decision, as `Shield.observe` says."""
    awaited = gate.awaited
    if row is None and len(awaited) > 1:
        raise InvalidInput(f"environments {list(awaited)} await an outcome; pick one with row=")
    key = next(iter(awaited), None) if row is None else row
    if key not in awaited:
        return
    observation, action, rows = awaited[key]
    size = np.size(rows) if key is None else None
    after, reward, done = _validated(gate, size, after, reward, done)
    del awaited[key]

    reports, failure = gate.memory.observe((observation, action, after, reward, done), rows)
    recorder = gate.recorder
    if recorder is not None and recorder.every_step:
        gate.write(None, recorder.outcome, rows, after, reward, done)
    for reported, name, message in reports:
        gate.stats.model_errors += 1
        if recorder is not None:
            fields = {"constraint": name, "message": message}
            gate.write(None, recorder.event, "model_error", reported, fields)
        gate.warn_once(f"model {name}", f"constraint {name!r} has a wrong model: {message}")
    if failure is not None:
        gate.tolerate(failure)


def _validated(gate: Gate, size: int | None, after: Any, reward: Any, done: Any) -> tuple[Any, ...]:
    if size is not None:
        return (
            gate.parts.observations.many(after, size),
            numbers(reward, (size,), "the rewards").astype(np.float64),
            numbers(done, (size,), "done").astype(bool),
        )
    after = gate.parts.observations.one(after)
    try:
        return after, float(reward), bool(done)
    except (TypeError, ValueError):
        raise InvalidInput(
            f"observe needs a number and a bool; received {show(reward)} and {show(done)}"
        ) from None
