"""Comparing each real step with the simulated one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit import Outcome
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.simulator.chance import beyond_rounding
from shieldkit_plugins.constraints.lookahead.simulator.futures import ENDED, OBSERVATION, Moment
from shieldkit_plugins.constraints.lookahead.simulator.model import Simulated

_REMEDY = (
    "The state must hold all that a step depends on, and nothing else may move the real "
    "environment; if something does, bound it with disturbance="
)


def compare(
    model: Simulated, outcome: Outcome, rows: Array, actions: Array, can_act: Callable[[], bool]
) -> None:
    """Report the outcomes that the simulator did not predict, and widen the bounds they break."""
    futures, space, size = model.futures, model.executable, len(rows)
    before = model.layout.flatten(outcome.observation, size)
    seen = model.layout.flatten(outcome.next_observation, size)
    # A plant may or may not clip an action outside its bounds, as in shadow mode.
    inside = ((space.low <= actions) & (actions <= space.high)).all(axis=1)
    executed = actions.reshape(size, *model.actions.shape).astype(model.actions.dtype)
    for at in np.flatnonzero(inside).tolist():
        if (moment := futures.judged_at(int(rows[at]), before[at])) is None:
            continue  # someone else acted, and nothing was predicted
        action, done = executed[at, ...], bool(outcome.done[at])
        if model.chance is None:
            told, covered = _difference(model, futures.after(moment, action), seen[at], done), False
        elif done:
            continue  # the environment may have been reset, and its state with it
        else:
            told, covered = _excess(model, moment, action, seen[at], can_act)
        if told:
            outcome.report(f"after action {show(action)}, {told}", at, covered=covered)


def _difference(model: Simulated, predicted: Moment, seen: Array, done: bool) -> str:
    expected = predicted.state[OBSERVATION]
    if not np.array_equal(expected, seen):
        for at in np.flatnonzero(model.futures.differing(expected, seen))[:1]:
            return (
                f"element {at} of the observation was {seen[at]:.10g}, where the simulator gave "
                f"{expected[at]:.10g}. {_REMEDY}"
            )
    if predicted.state[ENDED] and not done:
        return f"the episode went on, where the simulator ended it. {_REMEDY}"
    return ""


def _excess(
    model: Simulated, moment: Moment, action: Array, seen: Array, can_act: Callable[[], bool]
) -> tuple[str, bool]:
    """Return what to say of an error beyond the bound, if any, and whether it is now covered."""
    futures, chance = model.futures, model.chance
    assert chance is not None
    errors, real = chance.errors, moment.copy.vector(moment.copy.real)
    expected = futures.vector(futures.after(moment, action))
    errors.expect(abs(expected - futures.vector(moment))[None])
    error = beyond_rounding(real, expected)
    error = np.where(error <= errors.lasting, 0.0, np.nan_to_num(error, nan=np.inf))
    # An angle that wraps around is far off in the state, and not in what is observed.
    if not (error.any() and chance.unforeseen(futures, moment, action, seen).any()):
        return "", False
    bound = errors.disturbance
    covered = errors.cover(error, can_act)
    if not (broke := error > bound).any():
        return "", False
    at = int(np.where(broke, error, 0.0).argmax())
    told = (
        f"element {at} of the state was {real[at]:.8g}, where the simulator gave {expected[at]:.8g}"
    )
    if covered:
        wider = show([float(f"{each:.3g}") for each in errors.disturbance])
        return f"{told}; the disturbance that it allows for is now {wider}", True
    return f"{told}, which it cannot cover; raise disturbance= or max_disturbance=", False
