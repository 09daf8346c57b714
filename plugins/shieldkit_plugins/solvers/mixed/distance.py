"""How far the numbers of a mixed action lie from a proposal's."""

from __future__ import annotations

import numpy as np

from shieldkit import Problem
from shieldkit.spaces import MixedActions
from shieldkit.spaces.trees import Array

#: A proposal further than this beyond a bound counts as this far, so that no square overflows.
FARTHEST = 1e100


def distances(problem: Problem, space: MixedActions, actions: Array) -> Array:
    """Return `d @ M @ d` of each flat action [B, n], less that of the clipped proposal.

    Subtracting a huge proposal itself would round the differences between actions away. A problem
    of one row may be given any number of actions.
    """
    near = problem.proposals.clip(space.low, space.high)
    beyond = (problem.proposals - near).clip(-FARTHEST, FARTHEST)
    moves = np.where(space.switches, 0.0, actions - near).clip(-FARTHEST, FARTHEST)
    weighted = moves if problem.metric is None else (problem.metric @ moves[..., None])[..., 0]
    squares: Array = (weighted * (moves - 2 * beyond)).sum(axis=1)
    return squares
