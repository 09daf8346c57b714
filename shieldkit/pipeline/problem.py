"""What a projector may see and ask. Whatever it receives is a copy, or read-only."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from shieldkit.constraint import Linearization
from shieldkit.pipeline.checks import Check
from shieldkit.pipeline.inputs import Batch, Case
from shieldkit.pipeline.parts import Parts
from shieldkit.spaces import BoxActions, DiscreteActions, tensors, trees
from shieldkit.spaces.trees import Array


class Problem:
    """The blocked rows of a batch, B of them.

    Attributes:
        slack: How far each row's costs may exceed zero, [B]. It is None unless the `least_unsafe`
            fallback is asking, and every cost given here already has it subtracted.
    """

    def __init__(
        self, parts: Parts, batch: Batch, frames: list[Any], slack: Array | None = None
    ) -> None:
        self._parts = parts
        self._batch = batch
        self._frames = frames
        self.slack = slack

    def __len__(self) -> int:
        return len(self._batch.rows)

    @cached_property
    def observations(self) -> Any:
        device = tensors.device_of(self._batch.proposals)
        return trees.copy(trees.moved(self._batch.observations, device))

    @cached_property
    def proposals(self) -> Array:
        """The blocked actions, [B, ...]. `Box` proposals may lie outside the bounds."""
        proposals: Array = trees.copy(self._batch.proposals)
        return proposals

    @cached_property
    def values(self) -> Array | None:
        """The caller's Q-values or logits by action index, [B, count]; higher is better."""
        values: Array | None = trees.copy(self._batch.values)
        return values

    @cached_property
    def metric(self) -> Array | None:
        """The caller's positive definite metric on `Box` actions, [B, n, n]."""
        return None if self._batch.metric is None else self._batch.metric.copy()

    @cached_property
    def draws(self) -> Array:
        """A seeded number in [0, 1) for each row. Using no other randomness keeps replays exact."""
        given = self._batch.draws
        return self._here(
            self._parts.clock.draws(self._batch.rows) if given is None else given.copy()
        )

    @property
    def masked(self) -> bool:
        """Whether the environment's own action mask limits the actions too."""
        return self._batch.masks is not None

    def take(self, index: Array) -> Problem:
        """Return the problem of the rows with these indices, which may repeat."""
        frames = [check.take(frame, index) for check, frame in self._pairs()]
        slack = None if self.slack is None else self.slack[index]
        return Problem(self._parts, self._batch.take(index), frames, slack)

    def with_metric(self, metric: Array) -> Problem:
        """Return the same problem with this metric, [n, n], for every row."""
        batch = replace(self._batch, metric=np.broadcast_to(metric, (len(self), *metric.shape)))
        return Problem(self._parts, batch, self._frames, self.slack)

    def costs(self, actions: Array) -> dict[str, Array]:
        """Return the worst costs [B] of finite actions, exactly as the shield will verify them."""
        space = self._parts.actions
        return self._verify(self._here(space.parse_in_place(actions, len(self), "the action")))[1]

    def is_safe(self, actions: Array) -> Array:
        """Return which of these actions the shield would accept, as bools [B]."""
        return self._here(all_hold(self.costs(actions), (len(self),)))

    # Discrete actions

    @cached_property
    def all_costs(self) -> dict[str, Array]:
        """The worst cost of every action, [B, count], by constraint."""
        space, masks = self._parts.actions, self._batch.masks
        assert isinstance(space, DiscreteActions)
        costs = {}
        if masks is not None:
            forbidden = space.joint(self._here(~masks), operator.or_)
            costs[space.limit] = tensors.cast(forbidden, np.float64)
        for check, frame in self._pairs():
            costs[check.name] = self._here(check.worst_all(frame, self._batch.rows))
        return costs

    @cached_property
    def safe(self) -> Array:
        """Which actions satisfy every constraint, as bools [B, count]."""
        assert isinstance(self._parts.actions, DiscreteActions)
        return self._here(all_hold(self.all_costs, (len(self), self._parts.actions.count)))

    def risks(self) -> Array | None:
        """Return the scorers' total for each safe action, [B, count]; None with no scorers."""
        if not self._parts.scorers:
            return None
        assert isinstance(self._parts.actions, DiscreteActions)
        risks = np.zeros(self.safe.shape)
        safe, all_costs = trees.moved((self.safe, self.all_costs), None)
        which, action = np.nonzero(safe)
        if len(which):
            scores = self._parts.scores(
                trees.take(self._batch.observations, which),
                self._parts.actions.every[action],
                {name: costs[which, action] for name, costs in all_costs.items()},
            )
            risks[which, action] = sum(scores.values())
        return self._here(risks)

    # Continuous actions

    def halfspaces(self) -> dict[str, tuple[Array, Array]]:
        """Return G [B or 1, m, n] and h [B or 1, m] of each constraint that is exactly linear."""
        return {
            check.name: (
                _readonly(frame[0]),
                _readonly(frame[1] if self.slack is None else frame[1] + self.slack[:, None]),
            )
            for check, frame in self._pairs()
            if check.linear
        }

    def linearize(self, actions: Array) -> dict[str, Linearization]:
        """Linearise each other graded constraint at `actions`, clipped to the bounds, uncast."""
        box = self._parts.actions
        assert isinstance(box, BoxActions)
        actions = np.clip(actions.reshape(len(self), -1), box.low, box.high)
        actions = actions.reshape(len(self), *box.shape)
        linearized = {}
        for check, frame in self._pairs():
            if check.constraint.graded and not check.linear:
                costs, gradients, equality = check.linearize(frame, actions, self._batch.rows)
                if self.slack is not None:
                    if equality:
                        costs, equality = np.hstack([costs, -costs]), False
                        gradients = np.hstack([gradients, -gradients])
                    costs = costs - self.slack[:, None]
                linearized[check.name] = Linearization(costs, gradients, equality)
        return linearized

    def safe_actions(self) -> list[Array]:
        """Return the actions [B, ...] that constraints offer as known to be safe. Unverified."""
        batch = self._batch
        offered = (
            check.safe_action(batch.observations, batch.rows) for check in self._parts.checks
        )
        return [actions for actions in offered if actions is not None]

    def _verify(self, actions: Array) -> tuple[Array, dict[str, Array]]:
        """Return parsed actions as they would be released, and their costs."""
        space = self._parts.actions
        actions, excess = space.settle(actions, self._batch.masks)
        costs = {} if excess is None else {space.limit: excess}
        for check, frame in self._pairs():
            worst = check.worst(frame, actions, self._batch.rows)
            costs[check.name] = worst if self.slack is None else worst - self.slack
        return actions, costs

    def _here(self, array: Array) -> Array:
        """Return an array where the projector works."""
        moved: Array = tensors.beside(array, self._batch.proposals)
        return moved

    def _pairs(self) -> zip[tuple[Check, Any]]:
        return zip(self._parts.checks, self._frames, strict=True)


class SingleProblem:
    """One blocked proposal, for projectors that offer `project_one`."""

    __slots__ = ("_case", "_frames", "_parts")

    def __init__(self, parts: Parts, case: Case, frames: list[Any]) -> None:
        self._parts = parts
        self._case = case
        self._frames = frames

    def batch(self) -> Problem:
        """Return the same problem as a batch of one."""
        parts = self._parts
        frames = [check.lift(f) for check, f in zip(parts.checks, self._frames, strict=True)]
        batch = self._case.lift(parts.observations.lift(self._case.observation))
        return Problem(parts, batch, frames)

    @property
    def plain(self) -> bool:
        """Whether the caller gave neither values nor a metric, and there are no scorers."""
        return self._case.values is None and self._case.metric is None and not self._parts.scorers

    @property
    def values(self) -> list[float] | None:
        """The caller's Q-values or logits by action index; higher is better."""
        return None if self._case.values is None else self._case.values.tolist()

    @property
    def masked(self) -> bool:
        return self._case.mask is not None

    @property
    def observation(self) -> Any:
        return trees.copy(self._case.observation)

    @property
    def proposal(self) -> Any:
        return self._parts.actions.argument_one(self._case.proposal)

    @property
    def draw(self) -> float:
        case = self._case
        if case.draw is None:
            case.draw = self._parts.clock.draw(case.row)
        return case.draw

    def safe_indices(self) -> Sequence[int]:
        """Return the indices of the discrete actions that satisfy every constraint."""
        space, case = self._parts.actions, self._case
        assert isinstance(space, DiscreteActions)
        if case.mask is None:
            indices: Any = range(space.count)
        else:
            indices = np.flatnonzero(space.joint(case.mask[None], np.logical_and)).tolist()
        for position, check in enumerate(self._parts.checks):
            costs, candidates = check.worst_each(self._frames[position], case.row), indices
            indices = []
            for index in candidates:
                if costs[index] <= 0.0:
                    indices.append(index)
        safe: Sequence[int] = indices
        return safe

    def halfspaces(self) -> list[tuple[Array, Array]]:
        """Return G [1, m, n] and h [1, m] of each constraint that is exactly linear."""
        pairs = []
        for index in self._parts.linear:
            normals, offsets = self._frames[index]
            pairs.append((normals.copy(), offsets.copy()))
        return pairs


def _readonly(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def all_hold(costs: dict[str, Array], shape: tuple[int, ...]) -> Array:
    """Return where every cost is `<= 0`. This is what safe means, so NaN is unsafe."""
    if not costs:
        return np.ones(shape, dtype=bool)
    return reduce(operator.and_, [cost <= 0.0 for cost in costs.values()])
