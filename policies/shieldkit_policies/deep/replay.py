"""Replay memory: states in a ring, each linked to the state that followed it.

A state is stored once, though it ends one transition and begins the next. Links serve any number of
interleaved episodes, and an n-step return is read by following them. A successor is always newer
than its source, so overwriting the oldest slots never leaves a link dangling.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit import ConfigError, InvalidInput
from shieldkit.spaces.trees import Array
from shieldkit_policies.deep.priorities import Priorities


class Sample(NamedTuple):
    """Transitions of up to n steps, whose target is `returns + discounts * V(reached)`.

    Attributes:
        slots: Where each begins.
        reached: The slot where it ends.
        returns: The discounted sum of its rewards.
        discounts: The discount over its steps, or 0 if it terminated.
        weights: Importance weights of at most 1, or None if the draw was uniform.
    """

    slots: Array
    reached: Array
    returns: Array
    discounts: Array
    weights: Array | None


class Replay:
    """Holds the latest `capacity` states. With an exponent, draws them by priority.

    Attributes:
        columns: Arrays by slot: `action`, and whatever `add` was given.
        transitions: How many of the states have a successor.
    """

    def __init__(self, capacity: int, discount: float, priority_exponent: float | None) -> None:
        self.capacity, self._discount = capacity, discount
        self.size = self.transitions = self._cursor = 0
        self.columns: dict[str, Array] = {}
        # A slot with no successor leads to itself, for no reward and no discount.
        self._successor = np.zeros(capacity, np.int64)
        self._reward = np.zeros(capacity, np.float32)
        self._factor = np.zeros(capacity, np.float32)
        self.priorities = None
        if priority_exponent is not None:
            self.priorities = Priorities(capacity, priority_exponent)

    def add(self, states: Mapping[str, Array]) -> Array:
        """Store a batch of states, given by column. Return their slots."""
        count = len(next(iter(states.values())))
        slots = np.arange(self._cursor, self._cursor + count)
        if self._cursor + count > self.capacity:
            slots %= self.capacity
        if self.size + count > self.capacity:
            old = slots[slots < self.size]
            self.transitions -= int(np.count_nonzero(self._successor[old] != old))
            if self.priorities is not None:
                self.priorities.remove(old)
        for name, values in states.items():
            self._column(name, values)[slots] = values
        self._successor[slots], self._reward[slots], self._factor[slots] = slots, 0.0, 1.0
        self._cursor = (self._cursor + count) % self.capacity
        self.size = min(self.size + count, self.capacity)
        return slots

    def link(
        self, slots: Array, actions: Array, rewards: Array, terminated: Array, reached: Array
    ) -> None:
        """Record the step from each slot. A truncated one needs no mark: nothing follows it."""
        self._column("action", actions)[slots] = actions
        self._successor[slots], self._reward[slots] = reached, rewards
        self._factor[slots] = self._discount * ~terminated
        self.transitions += len(slots)
        if self.priorities is not None:
            self.priorities.insert(slots)

    def sample(
        self, count: int, n_step: int, generator: np.random.Generator, importance: float = 1.0
    ) -> Sample:
        """Draw transitions, with replacement. `importance` is the exponent of their weights."""
        if not self.transitions:
            raise InvalidInput("the replay holds no step to learn from yet; call learn first")
        if self.priorities is None:
            slots, weights = self._uniform(count, generator), None
        else:
            slots, weights = self.priorities.draw(count, generator, importance)
        returns, discounts = self._reward[slots], self._factor[slots]
        reached = self._successor[slots]
        for _ in range(n_step - 1):
            returns += discounts * self._reward[reached]
            discounts *= self._factor[reached]
            reached = self._successor[reached]
        return Sample(slots, reached, returns, discounts, weights)

    def arrays(self) -> dict[str, Array]:
        """Return the contents, for a checkpoint."""
        links: dict[str, Array] = {
            "successor": self._successor,
            "reward": self._reward,
            "factor": self._factor,
        }
        arrays = {name: array[: self.size] for name, array in (self.columns | links).items()}
        if self.priorities is not None:
            arrays["priorities"] = self.priorities.array(self.size)
        return arrays | {"cursor": np.array(self._cursor)}

    def restore(self, arrays: dict[str, Array]) -> None:
        self._cursor, self.size = int(arrays.pop("cursor")), len(arrays["successor"])
        self._successor[: self.size] = successor = arrays.pop("successor")
        self._reward[: self.size] = arrays.pop("reward")
        self._factor[: self.size] = arrays.pop("factor")
        self.transitions = int(np.count_nonzero(successor != np.arange(self.size)))
        if self.priorities is not None:
            self.priorities.restore(arrays.pop("priorities"))
        for name, values in arrays.items():
            self._column(name, values)[: self.size] = values

    def _uniform(self, count: int, generator: np.random.Generator) -> Array:
        slots = np.empty(0, np.int64)
        while len(slots) < count:
            drawn = (generator.random(2 * count) * self.size).astype(np.int64)
            slots = np.concatenate([slots, drawn[self._successor[drawn] != drawn]])
        return slots[:count]

    def _column(self, name: str, like: Any) -> Array:
        if name not in self.columns:
            try:
                self.columns[name] = np.zeros((self.capacity, *like.shape[1:]), like.dtype)
            except MemoryError:
                size = self.capacity * like[0].nbytes / 2**30
                raise ConfigError(
                    f"a replay of {self.capacity:,} states needs {size:,.1f} GiB for its {name}; "
                    "lower replay_size"
                ) from None
        return self.columns[name]
