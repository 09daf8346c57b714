"""Searches over a table's support: backward from danger, and forward from the start."""

from __future__ import annotations

import numpy as np

from shieldkit.compiling import njit
from shieldkit.spaces.trees import Array


@njit
def losses(
    owner: Array, successor: Array, unsafe: Array, onward: Array, usable: Array, width: int
) -> tuple[Array, Array]:
    """Return `Game.steps` and `Game.cause`, in linear time. Only `usable` pairs save a state."""
    pairs = len(usable)
    states = pairs // width
    # The transitions into each state, as linked lists.
    latest = np.full(states, -1, np.int32)
    earlier = np.empty(len(successor), np.int32)
    for transition in range(len(successor)):
        if onward[transition]:
            earlier[transition] = latest[successor[transition]]
            latest[successor[transition]] = transition
    left = np.zeros(states, np.int32)  # usable actions that are not yet known to lose
    for pair in range(pairs):
        left[pair // width] += usable[pair]

    steps = np.zeros(pairs, np.int32)
    cause = np.full(pairs, -1, np.int32)
    queue = np.empty(pairs, np.int32)
    end = 0
    for dead_ends in (False, True):  # so that an unsafe outcome is the one named, if there is one
        for transition in range(len(successor)):
            stuck = dead_ends and onward[transition] and left[successor[transition]] == 0
            pair = owner[transition]
            if (unsafe[transition] or stuck) and steps[pair] == 0:
                steps[pair], cause[pair], queue[end] = 1, transition, pair
                end += 1
    # Breadth first, so a state falls with the action that holds out longest.
    done = 0
    while done < end:
        lost = queue[done]
        done += 1
        state = lost // width
        left[state] -= usable[lost]
        if usable[lost] and left[state] == 0:
            transition = latest[state]
            while transition >= 0:
                pair = owner[transition]
                if steps[pair] == 0:
                    steps[pair], cause[pair], queue[end] = steps[lost] + 1, cause[lost], pair
                    end += 1
                transition = earlier[transition]
    return steps, cause


@njit
def reachable(
    offsets: Array, successor: Array, onward: Array, allowed: Array, starts: Array, width: int
) -> Array:
    """Return which transitions can happen, under `allowed` pairs, up to the first unsafe one."""
    taken = np.zeros(len(successor), np.bool_)
    seen = np.zeros(len(allowed) // width, np.bool_)
    queue = np.empty(len(seen), np.int64)
    done = end = 0
    for state in starts:
        seen[state], queue[end] = True, state
        end += 1
    while done < end:
        state = queue[done]
        done += 1
        for pair in range(state * width, (state + 1) * width):
            if allowed[pair]:
                for transition in range(offsets[pair], offsets[pair + 1]):
                    taken[transition] = True
                    if onward[transition] and not seen[successor[transition]]:
                        seen[successor[transition]], queue[end] = True, successor[transition]
                        end += 1
    return taken
