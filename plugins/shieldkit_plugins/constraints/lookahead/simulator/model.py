"""The simulator as the engine's model, and rollouts that spend as few of its steps as they can."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from shieldkit import ComponentError, Context, Step
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.course import Course
from shieldkit_plugins.constraints.lookahead.model import Model
from shieldkit_plugins.constraints.lookahead.rollouts import Rollouts
from shieldkit_plugins.constraints.lookahead.simulator.chance import Chance
from shieldkit_plugins.constraints.lookahead.simulator.futures import (
    CUT_SHORT,
    ENDED,
    HARM,
    OBSERVATION,
    Futures,
    Moment,
)
from shieldkit_plugins.constraints.lookahead.simulator.real import Functions, copies_of
from shieldkit_plugins.constraints.lookahead.simulator.snapshots import Unsuitable


class Simulated(Model):
    """A model whose states are those of `Futures`.

    Attributes:
        env: The real environment or vector environment.
        chance: Its bounded errors, or None if it is to have none.
    """

    chance: Chance | None = None

    def __init__(
        self,
        env: Any,
        harm: Callable[[Step], Any],
        functions: Functions | None,
        spaces: Context,
        label: str,
        noisy: bool,
    ) -> None:
        super().__init__({}, spaces, label, rounding=0.0, width=1)
        self.size = OBSERVATION.start + self.layout.size
        self.env, self._harm, self._given, self._noisy = env, harm, functions, noisy
        self._spaces = Context(spaces.observations, spaces.actions)
        self._kept: list[Moment] = []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "futures"}

    @cached_property
    def futures(self) -> Futures:
        """Made on first use, so that an unpickled model follows the unpickled environment."""
        copies = copies_of(self.env, self._given, self.layout.space)
        return Futures(copies, self._harm, self._spaces, self._noisy)

    def present(self, rows: Array, observations: Any) -> Array:
        try:
            return self.futures.present(rows, observations)
        except Unsuitable as error:
            raise ComponentError(self.refusal(error)) from error.__cause__

    def advance(self, states: Array, actions: Array) -> Array:
        try:
            return self.futures.advance(states, actions.reshape(-1, *self.actions.shape))
        except Unsuitable as error:
            raise ComponentError(self.refusal(error)) from error.__cause__

    def costs(self, states: Array) -> Array:
        return np.where(states[:, ENDED] == CUT_SHORT, 1.0, states[:, HARM])[:, None]

    def observed(self, states: Array) -> Array:
        return states[:, OBSERVATION]

    def probes(self, states: Array) -> Array:
        return states[None]  # a snapshot is exact, so there is no rounding to allow for

    def refusal(self, error: Unsuitable) -> str:
        return f"{self.label} cannot simulate the environment: {error}"

    @contextmanager
    def practising(self) -> Iterator[None]:
        """Keep no tree inside this block, but only the states that `keep` is given."""
        self.futures.practising = set()
        try:
            yield
        finally:
            self.futures.practising, self._kept = None, []

    def keep(self, states: Array) -> None:
        if (reached := self.futures.practising) is not None:
            self._kept += self.futures.moments(states)
            reached.clear()


class SimulatedRollouts(Rollouts):
    """Each ends at its first harm, is taken in every extreme case, and only once in a decision.

    The recovery's own action needs only half the horizon. So where the search loses the whole
    horizon for a moment, the stored plan is still good while it goes on looking.
    """

    def __init__(self, course: Course, horizon: int, margins: Callable[[int], Array]) -> None:
        super().__init__(course, horizon, margins)
        assert isinstance(course.model, Simulated)
        self._model = course.model
        self._by_room = [Rollouts(course, steps, margins) for steps in (half(horizon), horizon)]

    def judged(self, starts: Array, actions: Array, hasty: bool = True) -> tuple[Array, Array]:
        course, chance, known = self.course, self._model.chance, self._model.futures.judged
        inputs = np.hstack([starts, actions])
        if not course.rules:  # it matters only then whether a search or the shield is asking
            inputs[:, course.breach] = 0.0
        bound = b"" if chance is None else chance.errors.disturbance.tobytes()
        keys = [row.tobytes() + bound for row in inputs]
        new = np.array([key not in known for key in keys], bool)
        for room in False, True:
            if len(rows := np.flatnonzero(new & (starts[:, course.room.start] == room))):
                found = self._worst(starts[rows], actions[rows], room)
                known.update(zip([keys[row] for row in rows], found, strict=True))
        costs = np.array([known[key] for key in keys]).reshape(-1, 1 + course.further_costs)
        return costs, np.zeros_like(costs)

    def run(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        ends, worst = super().run(starts, stops)
        self._model.keep(ends)
        return ends, worst

    def _worst(self, starts: Array, actions: Array, room: bool) -> Array:
        """Return the costs with no error, and where those are safe, the highest of any case."""
        rollouts, course, model = self._by_room[room], self.course, self._model
        costs = rollouts.peaks(course.advance(starts, actions), True).costs
        if model.chance is None or not len(safe := np.flatnonzero((costs <= 0).all(axis=1))):
            return costs
        if len(pushes := model.chance.pushes(room)):
            cases = np.tile(starts[safe], (len(pushes), 1))
            plants = starts[safe, course.plant]
            cases[:, course.plant] = np.vstack([model.futures.pushed(plants, p) for p in pushes])
            after = course.advance(cases, np.tile(actions[safe], (len(pushes), 1)))
            worst = rollouts.peaks(after, True).costs.reshape(len(pushes), len(safe), -1)
            costs[safe] = np.maximum(costs[safe], worst.max(axis=0))
        return costs


def half(horizon: int) -> int:
    return (horizon + 1) // 2
