"""Trying policies out in the model, from the states that reckless driving leads to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import STAGES, Holding, Planned, plan_size
from shieldkit_plugins.constraints.lookahead.errors import Errors
from shieldkit_plugins.constraints.lookahead.extremes import in_error

#: The most steps of a run.
LONGEST = 400
_LONGEST_BURST, _NEIGHBOURS = 100, 64


class Practice:
    """Runs of many policies at once. States are those of a `Course`, and gains are a `Policy`'s.

    Args:
        runner: Gives a `Rollouts`, or its compiled twin, for a recovery.
        columns: The elements of the plant's state that a policy reads.
    """

    def __init__(
        self, runner: Callable[[Planned], Any], space: Any, columns: Array, errors: Errors
    ) -> None:
        self._runner, self.space, self.columns, self._errors = runner, space, columns, errors
        self._free = runner(Planned(space, columns, None))
        self.course = self._free.course
        self.weight: int | None = getattr(self._free, "weight", None)
        self.generator = np.random.default_rng(0)

    def towards(self, holding: Holding) -> Any:
        """Return a runner whose runs end once they have dwelt in this set."""
        return self._runner(Planned(self.space, self.columns, None, holding))

    def run(
        self,
        states: Array,
        gains: Array,
        steps: Any,
        plans: Array | None = None,
        runner: Any = None,
    ) -> tuple[Array, Array, Array]:
        """Return the last states, which of them are unharmed, and how many steps each run took."""
        course, size = self.course, plan_size(self.space)
        starts = states.copy()
        starts[:, course.turn] = starts[:, course.dwell] = starts[:, course.breach] = 0.0
        starts[:, course.plan][:, :size] = 0.0 if plans is None else plans
        starts[:, course.plan][:, size:] = gains.reshape(-1, course.recovery.plan_size - size)
        ends, worst = (runner or self._free).run(starts, np.zeros((len(starts), 1)) + steps)
        return ends, worst <= 0, ends[:, course.turn.start]

    def in_error(self, states: Array) -> Array:
        """Return the states, each in an extreme case of the errors."""
        if not self.course.erring:
            return states
        every = np.arange(len(self._errors.noise))
        signs = self.generator.choice([-1.0, 1.0], (len(states), 1, len(every)))
        return in_error(self.course, self._errors, states, every, signs)[:, 0]

    def explored(self, starts: Array, gains: Array, count: int, rounds: int = 2) -> Array:
        """Return unharmed states that bursts of actions and misadjusted policies lead to.

        Each round sets out from the loneliest states that the policy can save, and so gets further.
        """
        found, sources = [starts], starts[self.run(starts, gains, LONGEST // 4)[1]]
        for _ in range(rounds):
            origins = self.spread_out(sources if len(sources) else starts, count)
            found.append(reached := self._strayed(origins, gains))
            sources = np.concatenate([sources, reached[self.run(reached, gains, LONGEST // 4)[1]]])
        return np.concatenate(found)

    def spread_out(self, states: Array, count: int) -> Array:
        """Draw states, the more often the further they lie from others."""
        read = states[:, self.columns]
        read = read / np.where((spread := read.std(axis=0)) > 0, spread, 1.0)
        apart = np.square(read[:, None] - self.drawn(read, _NEIGHBOURS)).sum(axis=2)
        weights = np.partition(apart, 2, axis=1)[:, 2] ** 1.5 + 1e-9
        weights = np.minimum(weights, np.quantile(weights, 0.97))
        return states[self.generator.choice(len(states), count, p=weights / weights.sum())]

    def drawn(self, states: Array, count: int) -> Array:
        return states[self.generator.integers(len(states), size=count)]

    def _strayed(self, states: Array, gains: Array) -> Array:
        draw, space, count = self.generator, self.space, len(states)
        actions = space(space.middle + space.reach * draw.normal(size=(count, STAGES, space.size)))
        ends = np.rint(_LONGEST_BURST ** draw.uniform(-0.3, 1, (count, STAGES))).cumsum(axis=1)
        ends *= draw.random((count, 1)) < 0.6
        plans = np.hstack([actions.reshape(count, -1), ends])
        askew = gains * draw.lognormal(0.0, 0.3, (count, *gains.shape))
        offsets = draw.normal(size=(count, space.size)) * 10 ** draw.uniform(-1, 1.3, (count, 1))
        askew[..., -1] += offsets
        lived = self.run(states, askew, LONGEST // 2, plans)[2]
        stops = np.ceil((lived - 1) * np.sqrt(draw.random(count)))
        reached, unharmed, _ = self.run(states, askew, stops[:, None], plans)
        low, high = self.course.model.layout.bounds
        seen = self.course.model.observed(reached[:, self.course.plant])
        kept: Array = reached[unharmed & ((low <= seen) & (seen <= high)).all(axis=1)]
        return kept
