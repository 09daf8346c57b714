"""The one mechanism behind soft constraints, the fallback `"least_unsafe"` and named conflicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.correction.corrector import LISTED_AT_ONCE, Corrector
from shieldkit.correction.last_resorts import last_resort, last_resorts
from shieldkit.correction.projector import Projector
from shieldkit.correction.ranks import conflicts
from shieldkit.correction.ranks.listed import best_listed, best_mask
from shieldkit.correction.ranks.ranking import Ranking
from shieldkit.correction.ranks.searched import Search, finite_or_neutral
from shieldkit.deadline import was_cut
from shieldkit.decision import Status
from shieldkit.errors import ConfigError, NoSafeAction, NotANumber, ShieldError
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.spaces import Actions, BoxActions, DiscreteActions, trees
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.correction.ranks.linear import LinearRanks

NO_NUMBER = "no cost is a number, so no action is the least unsafe"


class Relaxer:
    """Finds the action whose violations are least, rank by rank, as the kernel's `Relaxer`.

    Args:
        corrector: The shield's own. It chooses among equally good actions.
        default: Binds the space's default projector, which is asked where the shield's own finds
            nothing. None if that is the shield's own.
    """

    def __init__(
        self,
        space: Actions,
        constraints: tuple[BoundConstraint, ...],
        corrector: Corrector,
        default: Callable[[], Projector] | None,
    ) -> None:
        self._space, self._corrector, self._default = space, corrector, default
        hard, soft = ([c for c in constraints if c.soft is flag] for flag in (False, True))
        self._relaxing, self._falling_back = Ranking(hard, soft), Ranking((), hard + soft)
        self._listed = isinstance(space, DiscreteActions) and space.count <= MAX_JOINT_ACTIONS
        self._linear: dict[Ranking, LinearRanks] = {}

    def prepare(self, constraints: tuple[BoundConstraint, ...]) -> None:
        """Bind and compile now, so that no decision has to."""
        if isinstance(self._space, BoxActions):
            from shieldkit.correction.ranks.linear import LinearRanks  # loads numba

            correctors = self._correctors
            if not self._space.mixed and all(
                c.graded and (c.linear or c.graph_inputs) and not c.lasting_cost
                for c in constraints
            ):
                self._linear = {
                    ranking: LinearRanks(self._space, ranking, correctors)
                    for ranking in (self._relaxing, self._falling_back)
                    if ranking.ranked
                }

    def offer_one(self, blueprint: Blueprint, case: Case, costs: Mapping[str, float]) -> Any:
        linear = self._linear.get(self._relaxing)
        if linear and (action := linear.best_one(blueprint, case, costs)) is not None:
            return action
        if was_cut() and not self._listed:
            return last_resort(blueprint, case, Status.RELAXED)
        actions, found = self._best(blueprint, self._relaxing, case.as_batch())
        return trees.row(actions, 0) if found.item() else None

    def offer(
        self, blueprint: Blueprint, batch: Batch, index: Array
    ) -> Iterator[tuple[Array, Array]]:
        if was_cut() and not (self._listed or self._linear):
            yield from last_resorts(blueprint, batch, index, Status.RELAXED)
            return
        for rows in self._strides(index):
            actions, found = self._best(blueprint, self._relaxing, _part(batch, rows))
            if found.any():
                yield rows[found], actions[found]

    def best_mask(self, blueprint: Blueprint, batch: Batch) -> Array:
        return best_mask(blueprint, self._relaxing, batch)[0]

    def least_unsafe(self, blueprint: Blueprint, batch: Batch) -> Array:
        """Return each row's action, with the hard constraints ranked too. Raise if one has none."""
        space: Any = self._space
        chosen = []
        for rows in self._strides(np.arange(len(batch))):
            part = _part(batch, rows)
            discrete = isinstance(part.spaces.observations.space, Discrete)
            if discrete and trees.nan_rows(part.observation) is not None:
                raise NotANumber(NO_NUMBER)
            axes = np.cumsum((0, *space.sizes))[:-1]
            if part.mask is not None and not np.logical_or.reduceat(part.mask, axes, 1).all():
                raise NoSafeAction("the environment's own mask allows no action")
            # Whatever failed may have been one of these.
            part.values = part.metric = None
            part.proposal = finite_or_neutral(part.proposal, space)
            actions, found = self._best(blueprint, self._falling_back, part)
            if not found.all():
                raise NotANumber(NO_NUMBER)
            chosen.append(actions)
        return np.concatenate(chosen)

    def conflict(self, blueprint: Blueprint, case: Case) -> tuple[str, ...]:
        try:
            if self._listed:
                return conflicts.listed_conflict(blueprint, case.as_batch())
            return conflicts.searched_conflict(blueprint, case.as_batch(), self._correctors)
        except ShieldError:
            return ()  # this only words an error, which must not be lost to another

    @cached_property
    def _correctors(self) -> list[Corrector]:
        with suppress(ConfigError):  # the default may not suit a space that is too large to list
            if self._default is not None:
                return [self._corrector, Corrector(self._default(), ())]
        return [self._corrector]

    def _best(self, blueprint: Blueprint, ranking: Ranking, batch: Batch) -> tuple[Array, Array]:
        if self._listed:
            # A fallback must work when the projector or a scorer is what failed.
            choosers = [self._corrector] if ranking is self._relaxing else []
            return best_listed(blueprint, ranking, batch, choosers)
        if ranking not in self._linear:
            return Search(blueprint, batch, self._correctors).best(ranking)
        actions, found, hopeless = self._linear[ranking].best(blueprint, batch)
        if len(rest := np.flatnonzero(~found & ~hopeless)):
            search = Search(blueprint, _part(batch, rest), self._correctors)
            actions[rest], found[rest] = search.best(ranking)
        return actions, found

    def _strides(self, index: Array) -> list[Array]:
        space: Any = self._space
        stride = LISTED_AT_ONCE // space.count if self._listed else len(index)
        return [index[start : start + stride] for start in range(0, len(index), stride)]


def _part(batch: Batch, rows: Array) -> Batch:
    """Return a copy of some rows, with the half-spaces that they were judged by."""
    part = batch.part(rows)
    for name, pair in batch.halfspaces.items():
        normals, offsets = (array if len(array) == 1 else array[rows] for array in pair)
        part.halfspaces[name] = normals, offsets
    return part
