"""Gymnasium's form of a transition table: `P[state][action]` lists the outcomes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from shieldkit import ConfigError
from shieldkit.spaces.trees import Array


class Listing(NamedTuple):
    """`P` with its nesting undone. Two of them compare far faster than either converts to arrays.

    Attributes:
        states, actions: The keys of the two levels, in order.
        widths, lengths: How many actions each state has, and how many outcomes each action.
    """

    states: list[Any]
    widths: list[int]
    actions: list[Any]
    lengths: list[int]
    outcomes: list[tuple[Any, ...]]

    @classmethod
    def of(cls, P: Any) -> Listing:
        """Copy `P`, whose two levels may each be mappings or sequences."""
        with _worded():
            states, by_state = _entries([P])
            actions, by_pair = _entries(by_state)
            # Only a tuple cannot be edited later. One that is a tuple already is not copied.
            outcomes = list(map(tuple, chain.from_iterable(by_pair)))
            return cls(states, list(map(len, by_state)), actions, list(map(len, by_pair)), outcomes)

    def columns(self) -> tuple[Array, Array, Array, Array, Array, Array]:
        """Return state, action, next state, probability, reward and terminated."""
        with _worded():
            if sizes := set(map(len, self.outcomes)) - {4}:
                raise ValueError(f"one has {min(sizes)} items")
            flat = chain.from_iterable(self.outcomes)
            cells = np.fromiter(flat, np.float64, 4 * len(self.outcomes)).reshape(-1, 4)
            lengths = np.array(self.lengths, np.int64)
            state = np.repeat(self.states, self.widths).repeat(lengths)
            action = np.repeat(self.actions, lengths)
        probability, next_state, reward, terminated = cells.T
        return state, action, np.ascontiguousarray(next_state), probability, reward, terminated


def _entries(levels: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the keys and the values of all these containers, one container after another."""
    keys: Iterable[Any] = levels
    values: Iterable[Any] = levels
    if levels and hasattr(levels[0], "values"):
        values = map(methodcaller("values"), levels)  # lazily, or the garbage collector wakes
    else:
        keys = map(range, map(len, levels))
    return list(chain.from_iterable(keys)), list(chain.from_iterable(values))


@contextmanager
def _worded() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            "P[state][action] must be a list of (probability, next_state, reward, terminated) "
            f"tuples: {error}"
        ) from None
