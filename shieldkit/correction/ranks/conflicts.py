"""The smallest set of hard constraints that no action satisfies together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, combinations, islice
from typing import Any

import numpy as np

from shieldkit.correction.corrector import Corrector
from shieldkit.correction.ranks.searched import Search
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.inputs import Batch

#: How many sets are tried, smallest first, for listed actions and for others. Past that, the answer
#: is a set from which no constraint can be left out.
MAX_LISTED_TRIALS, MAX_SEARCHED_TRIALS = 4096, 256


def listed_conflict(blueprint: Blueprint, batch: Batch) -> tuple[str, ...]:
    """The batch has one row. The environment's mask counts as a constraint."""
    space: Any = blueprint.spaces.actions
    row = np.zeros(1, int)
    allowed = {} if batch.mask is None else {space.limit: space.joint(batch.mask, np.logical_and)}
    allowed |= {c.name: c.form.worst_all(batch, row) <= 0.0 for c in blueprint.hard}
    bits = {name: np.packbits(verdicts) for name, verdicts in allowed.items()}

    def conflicts(names: Sequence[str]) -> bool:
        return bool(names) and not np.bitwise_and.reduce([bits[name] for name in names]).any()

    return _smallest(list(bits), conflicts, MAX_LISTED_TRIALS)


def searched_conflict(
    blueprint: Blueprint, batch: Batch, correctors: Sequence[Corrector]
) -> tuple[str, ...]:
    """The batch has one row. A set conflicts if no projector finds an action for it."""
    search, hard = Search(blueprint, batch, correctors), {c.name: c for c in blueprint.hard}

    def conflicts(names: Sequence[str]) -> bool:
        return not search.require([hard[name] for name in names]).item()

    return _smallest(list(hard), conflicts, MAX_SEARCHED_TRIALS)


def _smallest(
    names: list[str], conflicts: Callable[[Sequence[str]], bool], trials: int
) -> tuple[str, ...]:
    if not conflicts(names):
        return ()
    kept = list(names)
    for name in reversed(names):
        if conflicts(rest := [other for other in kept if other != name]):
            kept = rest
    # None of these can be left out, but a smaller set may hold others.
    smaller = chain.from_iterable(combinations(names, size) for size in range(1, len(kept)))
    untried = (some for some in smaller if not set(some) <= set(kept))
    return next(filter(conflicts, islice(untried, trials)), tuple(kept))
