"""Trying the private copy before a shield relies on it."""

from __future__ import annotations

import copy
from typing import NamedTuple

import numpy as np

from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.simulator.draws import GlobalDraws
from shieldkit_plugins.constraints.lookahead.simulator.futures import (
    ENDED,
    HARM,
    OBSERVATION,
    Futures,
    Moment,
)
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Unsuitable

_EPISODES, _STEPS = 3, 16


class Tried(NamedTuple):
    """A step that followed on from the one before, with no snapshot put back in between."""

    before: Moment
    action: Array
    after: Moment


def started(futures: Futures, seed: int) -> Moment:
    """Return the start of an episode of a private copy."""
    made = futures.copies[seed % len(futures.copies)]
    with futures.lock, GlobalDraws():
        made.draw_from(np.random.default_rng(seed))
        observation, _ = made.private.reset(seed=seed)
        made.draw_from(made.calm)
        return futures.moment(made, made.take(made.private), trees.copy(observation))


def require_repeatable(futures: Futures) -> list[Tried]:
    """Raise unless a snapshot and an action decide a step. Return the steps that were tried."""
    actions, tried = futures.actions, []
    space = copy.deepcopy(actions.space)
    space.seed(0)
    with GlobalDraws() as draws:
        for seed in range(_EPISODES):
            moment = started(futures, seed)
            for _ in range(_STEPS):
                action = np.asarray(
                    actions.flatten(space.sample(), None, "a sample"), actions.dtype
                )
                moment.copy.calm.rewind()
                tried.append(Tried(moment, action, moment := futures.step(moment, action)))
                if moment.state[ENDED]:
                    break
    if draws.used:
        raise Unsuitable(
            "its step draws from the process's own generator, which a copy cannot do without "
            "disturbing the real draws; draw from self.np_random"
        )
    for before, action, after in reversed(tried):
        again = futures.after(before, action).state[HARM:]
        if not np.array_equal(again, after.state[HARM:], equal_nan=True):
            raise Unsuitable(
                f"one snapshot and action led to {show(after.state[OBSERVATION])} with a harm of "
                f"{after.state[HARM]:g}, and then to {show(again[2:])} with {again[0]:g}; the "
                "state must hold all that a step depends on, and chance come from self.np_random"
            )
    return tried
