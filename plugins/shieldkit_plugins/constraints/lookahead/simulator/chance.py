"""A stochastic simulator: its calm step, plus an error within `disturbance`.

The bounds are on the elements of the state, since only those can be put back into a simulator. An
error is added before each step and not after it, so that the step's reward, ending and `info` feel
it. The cases are extreme ones that keep their direction, so the margin is an estimate.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.simulator.futures import OBSERVATION, Futures, Moment
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Unsuitable
from shieldkit_plugins.constraints.lookahead.simulator.trials import Tried

# An action that must have room is judged against wider bounds, as for any other model.
_WITH_ROOM = 1.25
_MOST_COMBINED, _MOST_GAIN, _NUDGE, _PROBED = 4, 8.0, 1e-4, 5
# An observation may be curved in the state, so the extreme cases do not quite enclose it.
_CURVED = 2.0
_ROUNDING = 1e-6


class Chance:
    """The bounds on a simulator's errors, and the cases that stand for them.

    Args:
        tried: Steps on which to measure how much of an error outlasts a step.
    """

    def __init__(self, futures: Futures, errors: Errors, tried: Sequence[Tried]) -> None:
        self.errors = errors
        shares = [_surviving(futures, step) for step in tried[:: max(1, len(tried) // _PROBED)]]
        self._gains: Array = 1 / np.median(shares, axis=0).clip(1 / _MOST_GAIN, 1.0)

    def pushes(self, room: bool = False) -> Array:
        """Return what each extreme case adds to the state before a step, [cases, n]."""
        bound = self.errors.disturbance * self._gains * (_WITH_ROOM if room else 1.0)
        if not (count := len(erring := np.flatnonzero(bound))):
            return np.zeros((0, len(bound)))
        if count <= _MOST_COMBINED:
            signs = np.array(list(itertools.product((-1.0, 1.0), repeat=count)))
        else:  # one element at a time, so far that the corners lie between these cases
            signs = count * np.vstack([np.eye(count), -np.eye(count)])
        pushes = np.zeros((len(signs), len(bound)))
        pushes[:, erring] = signs * bound[erring]
        return pushes

    def unforeseen(
        self, futures: Futures, before: Moment, action: Array, seen: Array, slack: float = 1.0
    ) -> Array:
        """Return which elements of a flat observation are further off than any extreme case."""
        calm, reach = futures.after(before, action).state[OBSERVATION], np.zeros(len(seen))
        for push in self.pushes():
            (case,) = futures.moments(futures.pushed(before.state[None], push))
            reach = np.fmax(reach, abs(futures.after(case, action).state[OBSERVATION] - calm))
        beyond: Array = ~(abs(seen - calm) <= slack * reach) & futures.differing(calm, seen)
        return beyond

    def require_covered(self, futures: Futures, tried: Sequence[Tried]) -> None:
        """Take each step again with draws of the copy's own. Raise if the cases miss an outcome."""
        draws, worst = np.random.default_rng(0), np.zeros_like(self._gains)
        for before, action, calm in tried:
            copy = before.copy
            copy.restore(before.snapshot)
            copy.draw_from(draws)
            seen = futures.step(before, action).state[OBSERVATION]
            error = beyond_rounding(copy.vector(copy.private), futures.vector(calm))
            copy.draw_from(copy.calm)
            over = (error > self.errors.disturbance).any()
            if (
                missed := self.unforeseen(futures, before, action, seen, 1 if over else _CURVED)
            ).any():
                if not over:
                    raise Unsuitable(
                        f"chance moves element {missed.argmax()} of its observation in a way that "
                        "no error in its state stands for, as a noisy sensor does; write a `step` "
                        "function, and give Avoid that with `noise` and `disturbance`"
                    )
                worst = np.maximum(worst, error)
        if worst.any():
            raise Unsuitable(
                f"chance moved its state by up to {show([float(f'{x:.3g}') for x in worst])} in a "
                f"step, which is beyond the disturbance of {show(self.errors.disturbance.tolist())}"
            )


def beyond_rounding(real: Array, simulated: Array) -> Array:
    """Return how far each element of a state lies from the simulated one."""
    errors: Array = np.maximum(abs(real - simulated) - _ROUNDING * abs(real), 0.0)
    return errors


def _surviving(futures: Futures, step: Tried) -> Array:
    """Return the share of a small error in each element that is still in it a step later."""
    after = futures.vector(step.after)
    nudges = _NUDGE * np.maximum(abs(futures.vector(step.before)), 1.0)
    shares = np.empty(len(after))
    for at, push in enumerate(np.diag(nudges)):
        (case,) = futures.moments(futures.pushed(step.before.state[None], push))
        shares[at] = abs(futures.vector(futures.after(case, step.action)) - after)[at] / nudges[at]
    return np.nan_to_num(shares, nan=1.0)
