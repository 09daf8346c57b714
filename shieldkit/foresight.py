"""The shield's other hard constraints, as one that looks ahead may ask them about the future."""

from __future__ import annotations

from typing import Any

import numpy as np

from shieldkit.constraint import Context
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.monitors import follow
from shieldkit.spaces.trees import Array


class Other:
    """One bound constraint, judged by its definition in any state. Asking changes nothing.

    Methods take a batch of observations, flat states [B, size], and actions as the kernel holds
    them: one array, which for a mixed space is flat.

    Attributes:
        source: The constraint as it is bound.
        initial: Its flat state as an episode starts. It is empty if there is none.
        windows: Its `window_sums`. `following` leaves those sums to the caller.
        foreseeable: Whether its state follows from the actions, and not from their outcomes.
    """

    def __init__(self, bound: BoundConstraint, spaces: Context) -> None:
        self.bound, self._spaces = bound, spaces
        self.name, self.source, self.windows = bound.name, bound.source, bound.windows
        self.initial: Array = np.zeros(0) if bound.initial is None else bound.initial.ravel()
        self.foreseeable = bound.initial is None or not bound.observe or bound.source.watches

    def costs(self, observations: Any, states: Array, actions: Array) -> Array:
        """Return [B, k]."""
        costs = self.bound.form.costs(self._batch(observations, states, actions), None, actions)
        return costs[:, None] if costs.ndim == 1 else costs

    def following(self, observations: Any, states: Array, actions: Array) -> Array:
        """Return the flat states once these actions have been executed."""
        bound, batch = self.bound, self._batch(observations, states, actions)
        if bound.commit is None:
            return states
        after = dict(batch.states)
        arguments = batch.observed(None), bound.form.argument(actions)
        follow(bound, batch, None, after, bound.commit, arguments)
        return after[self.name].reshape(states.shape)

    def _batch(self, observations: Any, states: Array, actions: Array) -> Batch:
        batch = Batch(self._spaces, observations, actions)
        if (initial := self.bound.initial) is not None:
            batch.states = {self.name: states.reshape(len(states), *initial.shape).copy()}
        return batch
