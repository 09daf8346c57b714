"""How many steps of notice a search needs, to put off a failure that the policy would meet."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.avoid.plans import FOR_EVER, STAGES
from shieldkit_plugins.constraints.lookahead.avoid.practice import Practice

#: The lengths of notice that are tried, in steps.
NOTICES = 5, 10, 20, 40, 80
_CLOSE_CALLS, _PLANS, _RESCUED = 24, 24, 0.95

#: Given the last states of runs, says which are failures. With None, any cost above 0 is one.
Harmed = Callable[[Array], Array] | None


def notice_needed(
    practice: Practice, failing: Array, lived: Array, gains: Array, harmed: Harmed = None
) -> tuple[int, bool]:
    """Return the least notice that is enough, and whether no failure is further off than that.

    Args:
        failing, lived: States from which the policy fails, and after how many steps.
    """
    for notice in NOTICES:
        if not len(late := np.flatnonzero(lived > notice)[-_CLOSE_CALLS:]):
            return notice, True
        close = practice.run(failing[late], gains, (lived[late] - notice)[:, None])[0]
        if _rescued(practice, close, gains, 2 * notice, harmed) >= _RESCUED:
            return notice, False
    return NOTICES[-1], False


def _rescued(practice: Practice, states: Array, gains: Array, steps: int, harmed: Harmed) -> float:
    """Return the share of the states from which some held actions stay unharmed this long."""
    space, draw, count = practice.space, practice.generator, len(states)
    for _ in range(_PLANS):
        shape = len(states), STAGES, space.size
        actions = space(space.middle + space.reach * draw.normal(size=shape))
        ends = np.sort(draw.integers(1, steps + 1, shape[:2]), axis=1).astype(float)
        ends[:, -1] = FOR_EVER
        plans = np.hstack([actions.reshape(len(states), -1), ends])
        last, unharmed, _ = practice.run(states, gains, steps, plans)
        if not len(states := states[~unharmed if harmed is None else harmed(last)]):
            break
    return 1 - len(states) / count
