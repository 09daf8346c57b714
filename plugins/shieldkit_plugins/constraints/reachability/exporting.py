"""A solved `Reachability` as the tables that C reads."""

from __future__ import annotations

import numpy as np

from shieldkit.export.offers import MAX_PAIRS, Offer, Successors, Table, too_large
from shieldkit.tracing.upkeep import Stop, Untraceable
from shieldkit_plugins.constraints.reachability.product import Product
from shieldkit_plugins.constraints.reachability.solution import Solution
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_UNSURE = Stop("it follows rewards and episodes' ends, which C is not told; use max_risk=0")


def offer_of(solution: Solution, table: TransitionTable) -> Offer:
    if solution.budget is not None:
        raise Untraceable({"budget of risk": _UNSURE})
    # C is told of no end, so an episode must go on by a transition that does not end it.
    going_on = np.append(0, np.cumsum(~table.terminated))
    model = Successors(going_on[table.offsets], table.successor[~table.terminated])
    if not isinstance(product := solution.table, Product):
        return Offer(model=model)
    rows, codes, situations = product.listing()
    if (pairs := (len(rows) + 1) * table.state_count * table.action_count) > MAX_PAIRS:
        raise too_large(pairs)
    # Where a fallback has left the product, Python solves again. C allows nothing there.
    costs = np.full((pairs // table.action_count, table.action_count), np.inf)
    costs[codes] = solution.game.by_state(solution.costs)[situations]
    columns, costs = product.memory.telling_columns(), costs.reshape(-1, 1)
    return Offer(Table(costs, costs, columns, rows[:, columns]), model)
