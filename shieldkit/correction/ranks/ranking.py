"""The order in which constraints give way, and asking projectors about what is left of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.problem import Problem
from shieldkit.correction.ranks.stand_ins import lasting
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.spaces.trees import Array


class Ranking:
    """The `required` constraints hold, and the violations of the `ranked` are minimised in turn.

    Attributes:
        names: Those of the required constraints, and then of the ranked.
        tie_breaks: Ranked constraints by name, each with a stand-in for its `lasting_cost`. Where
            one is broken, that is minimised last of all.
    """

    def __init__(
        self, required: Sequence[BoundConstraint], ranked: Sequence[BoundConstraint] = ()
    ) -> None:
        self.required, self.ranked = tuple(required), tuple(ranked)
        self.names = [constraint.name for constraint in (*required, *ranked)]
        self.tie_breaks = {c.name: lasting(c) for c in ranked if c.lasting_cost is not None}


def accepted_offers(
    correctors: Sequence[Corrector], problem: Problem
) -> Iterator[tuple[Array, Array]]:
    """Yield positions in the problem, with cast actions that it accepts. Each is asked in turn."""
    space, left = problem._blueprint.spaces.actions, np.arange(len(problem))
    for corrector in correctors:
        if not len(left):
            return
        found, offers, _ = corrector.project(problem.take(left))
        if len(at := left if found is None else left[found]):
            safe = problem.take(at).is_safe(offers)
            yield at[safe], space.settle(offers, None)[0][safe]
            left = left[~np.isin(left, at[safe])]


def groups(rows: Array, kinds: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the rows that share each kind, with that kind. `kinds` is [len(rows), k]."""
    while len(rows):
        alike = (kinds == kinds[0]).all(axis=1)
        yield rows[alike], kinds[0]
        rows, kinds = rows[~alike], kinds[~alike]
