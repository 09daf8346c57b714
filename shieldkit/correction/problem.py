"""What a projector may see and ask. Whatever it receives is a copy, or read-only."""

from __future__ import annotations

import operator
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from shieldkit.constraint import Linearization
from shieldkit.correction import hints, masks
from shieldkit.correction.graphs import OfferedGraph, graphs_agree, offered_graphs
from shieldkit.decision import Status
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.kernel.verify import verify
from shieldkit.spaces import BoxActions, DiscreteActions, trees
from shieldkit.spaces.differences import Limits
from shieldkit.spaces.trees import Array

_CORRECTED = Status.CORRECTED


class Problem:
    """The blocked rows of a batch, B of them, as a projector receives them. All is in NumPy.

    `all_costs`, `safe`, `values` and `risks` serve discrete actions, by index. `halfspaces`,
    `graphs`, `linearize`, `safe_actions` and `metric` serve a `Box`, and a mixed action as one flat
    vector. The rest serves any space.

    Where constraints give way, it is already loosened: what it calls safe is good enough.
    """

    _metric: Array | None = None  # for every row, in place of the caller's

    def __init__(self, blueprint: Blueprint, batch: Batch, index: Array) -> None:
        self._blueprint = blueprint
        self._batch = batch
        self._index = index

    def __len__(self) -> int:
        return len(self._index)

    @cached_property
    def observations(self) -> Any:
        """The observations of the blocked rows, [B, ...]."""
        return self._batch.observed(self._index)

    @cached_property
    def proposals(self) -> Array:
        """The blocked actions, [B, ...]. `Box` proposals may lie outside the bounds."""
        proposals: Array = self._batch.proposal.take(self._index, axis=0)
        return proposals

    @cached_property
    def values(self) -> Array | None:
        """The caller's Q-values or logits by action index, [B, count]; higher is better."""
        return None if self._batch.values is None else self._batch.values[self._index]

    @cached_property
    def metric(self) -> Array | None:
        """The caller's positive definite metric on `Box` actions, [B, n, n]."""
        if self._metric is not None:
            return self._metric[None].repeat(len(self), axis=0)
        return None if self._batch.metric is None else self._batch.metric[self._index]

    @cached_property
    def draws(self) -> Array:
        """A seeded number in [0, 1) for each row. Using no other randomness keeps replays exact."""
        batch, index = self._batch, self._index
        return batch.clock.draws(batch.row[index]) if batch.draw is None else batch.draw[index]

    @property
    def masked(self) -> bool:
        """Whether the environment's own action mask limits the actions too."""
        return self._batch.mask is not None

    def take(self, index: Array) -> Problem:
        """Return the problem of the rows with these indices, which may repeat."""
        taken = Problem(self._blueprint, self._batch, self._index[index])
        taken._metric = self._metric
        return taken

    def with_metric(self, metric: Array) -> Problem:
        """Return the same problem with this metric, [n, n], for every row."""
        problem = self.take(np.arange(len(self)))
        problem._metric = metric
        return problem

    def without(self, name: str) -> Problem:
        """Return the same problem with one constraint left out."""
        rest = tuple(each for each in self._blueprint.constraints if each.name != name)
        problem = Problem(replace(self._blueprint, constraints=rest), self._batch, self._index)
        problem._metric = self._metric
        return problem

    def costs(self, actions: Array) -> dict[str, Array]:
        """Return the worst costs [B] of finite actions, exactly as the shield will verify them."""
        space = self._blueprint.spaces.actions
        actions = space.parse(actions, len(self), "the action")
        _, costs, _ = verify(self._blueprint, self._batch, self._index, actions, _CORRECTED)
        return costs

    def is_safe(self, actions: Array) -> Array:
        """Return which of these actions the shield would accept, as bools [B]."""
        return masks.all_hold(self.costs(actions).values(), (len(self),))

    @property
    def ranked(self) -> bool:
        """Whether the shield has scorers."""
        return self._blueprint.corrector.ranks

    def risk(self, actions: Array) -> Array:
        """Return the scorers' total for safe actions, [B]."""
        scored = self._batch, self._index, actions, self.costs(actions)
        total: Array = sum(self._blueprint.corrector.scores(*scored).values(), np.zeros(len(self)))
        return total

    # Discrete actions

    @cached_property
    def all_costs(self) -> dict[str, Array]:
        """The worst cost of every action, [B, count], by constraint. Hints may supply them."""
        space, batch, costs = self._blueprint.spaces.actions, self._batch, {}
        assert isinstance(space, DiscreteActions)
        if batch.mask is not None:
            costs[space.limit] = space.joint(~batch.mask[self._index], operator.or_).astype(float)
        for constraint in self._blueprint.constraints:
            costs[constraint.name] = hints.all_costs(constraint, batch, self._index)
        return costs

    @cached_property
    def safe(self) -> Array:
        """Which actions satisfy every constraint, as bools [B, count]."""
        space = cast(DiscreteActions, self._blueprint.spaces.actions)
        return masks.all_hold(self.all_costs.values(), (len(self), space.count))

    def risks(self) -> Array | None:
        """Return the scorers' total for each safe action, [B, count]; None with no scorers."""
        if not self._blueprint.corrector.ranks:
            return None
        space = cast(DiscreteActions, self._blueprint.spaces.actions)
        risks = np.zeros(self.safe.shape)
        which, action = np.nonzero(self.safe)
        stride = self._batch.rows_at_once()
        for start in range(0, len(which), stride):
            pairs = which[start : start + stride], action[start : start + stride]
            costs = {name: every[pairs] for name, every in self.all_costs.items()}
            scored = self._batch, self._index[pairs[0]], space.every[pairs[1]], costs
            risks[pairs] = sum(self._blueprint.corrector.scores(*scored).values())
        return risks

    # Continuous actions

    def halfspaces(self) -> dict[str, tuple[Array, Array]]:
        """Return G [B or 1, m, n] and h [B or 1, m] of each constraint that is exactly linear."""
        pairs = {}
        for constraint in self._blueprint.constraints:
            if constraint.linear:
                form: Any = constraint.form
                normals, offsets = form.halfspaces(self._batch, self._index)
                pairs[constraint.name] = _private(normals), _private(offsets)
        return pairs

    def graphs(self) -> dict[str, OfferedGraph]:
        """Return the graphs that constraints offer, with what each reads in these rows."""
        return offered_graphs(self._blueprint, self._batch, self._index)

    def graphs_agree(
        self, graphs: Mapping[str, OfferedGraph], actions: Array, costs: Mapping[str, Array]
    ) -> bool:
        """Return whether the graphs give these `costs`. One that does not is traced again."""
        return graphs_agree(self._blueprint, graphs, actions, costs)

    def linearize(
        self, actions: Array, but: Container[str] = (), limits: Limits | None = None
    ) -> dict[str, Linearization]:
        """Linearise each other graded constraint at `actions`, clipped to the bounds, uncast.

        Args:
            actions: One for each row, [B, ...].
            but: The names of constraints to leave out.
            limits: Flat bounds [B or 1, n] within the space's, which finite differences keep to.
        """
        box = cast(BoxActions, self._blueprint.spaces.actions)
        actions = np.minimum(np.maximum(actions.reshape(-1, box.size), box.low), box.high)
        actions = actions.reshape(len(self._index), *box.shape)
        linearized = {}
        for constraint in self._blueprint.constraints:
            if constraint.graded and not (constraint.linear or constraint.name in but):
                linearized[constraint.name] = hints.linearize(
                    constraint, self._batch, self._index, actions, limits
                )
        return linearized

    def safe_actions(self) -> list[Array]:
        """Return the actions [B, ...] that constraints offer as known to be safe. Unverified."""
        offers = (
            hints.safe_action(c, self._batch, self._index) for c in self._blueprint.constraints
        )
        return [actions for actions in offers if actions is not None]


class SingleProblem:
    """One blocked proposal, for projectors that offer `project_one`."""

    __slots__ = ("_blueprint", "_case")

    def __init__(self, blueprint: Blueprint, case: Case) -> None:
        self._blueprint = blueprint
        self._case = case

    def batch(self) -> Problem:
        """Return the same problem as a batch of one."""
        return Problem(self._blueprint, self._case.as_batch(), np.zeros(1, int))

    @property
    def plain(self) -> bool:
        """Whether the caller gave neither values nor a metric, and there are no scorers."""
        return (
            self._case.values is self._case.metric is None and not self._blueprint.corrector.ranks
        )

    @property
    def values(self) -> list[float] | None:
        """The caller's Q-values or logits by action index; higher is better."""
        return None if self._case.values is None else self._case.values.tolist()

    @property
    def masked(self) -> bool:
        """Whether the environment's own action mask limits the actions too."""
        return self._case.mask is not None

    @property
    def observation(self) -> Any:
        """A copy of the observation."""
        return trees.copy(self._case.observation)

    @property
    def proposal(self) -> Any:
        """A copy of the blocked action."""
        space, proposal = self._case.spaces.actions, self._case.proposal
        return proposal.copy() if space.mixed else space.argument_one(proposal)

    @property
    def draw(self) -> float:
        """The seeded number in [0, 1), as in `Problem.draws`."""
        case = self._case
        if case.draw is None:
            case.draw = case.clock.draw(case.row)
        draw: float = case.draw
        return draw

    def safe_indices(self) -> Sequence[int]:
        """Return the indices of the discrete actions that `Problem.safe` would call safe."""
        return masks.safe_indices(self._blueprint, self._case, True)

    def halfspaces(self) -> list[tuple[Array, Array]]:
        """Return G [1, m, n] and h [1, m] of each constraint that is exactly linear."""
        return [
            (normals.copy(), offsets.copy()) for normals, offsets in self._case.halfspaces.values()
        ]

    def graphs(self) -> dict[str, OfferedGraph]:
        """As `Problem.graphs`."""
        return offered_graphs(self._blueprint, self._case, None)

    def graphs_agree(
        self, graphs: Mapping[str, OfferedGraph], action: Array, costs: Mapping[str, float]
    ) -> bool:
        """As `Problem.graphs_agree`."""
        return graphs_agree(self._blueprint, graphs, action, costs)

    def costs(self, action: Any) -> dict[str, float]:
        """Return the worst costs of a finite action, exactly as the shield will verify them."""
        action = self._blueprint.spaces.actions.parse_one(action, "the action")
        return verify(self._blueprint, self._case, None, action, _CORRECTED)[1]


def _private(array: Array) -> Array:
    """Return one of G and h as a copy. It is one already, unless it stands for all rows."""
    return array.copy() if len(array) == 1 else array
