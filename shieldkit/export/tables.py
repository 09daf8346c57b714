"""Tables as C: the costs of discrete pairs, and the observations that may follow each."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shieldkit.export.offers import Successors, Table
from shieldkit.export.plan import Plan
from shieldkit.export.printer import array, function, unsigned
from shieldkit.spaces.trees import Array


def pair_function(plan: Plan) -> str:
    """Return `pair_of`, which orders actions as `DiscreteActions.index` does."""
    body = ["long pair = (long)(observation[0] - observation_low[0]);"]
    for j, size in enumerate((plan.actions.high - plan.actions.low + 1).astype(int).tolist()):
        body.append(f"pair = pair * {size}L + (long)(action[{j}] - action_low[{j}]);")
    head = "long pair_of(const double *observation, const double *action)"
    return function(head, [*body, "return pair;"])


def look_up(name: str, table: Table, costs: Array, reads: list[int]) -> Iterator[str]:
    """Yield the arrays, and then `name(pair, memory, costs)`, which copies a pair's costs."""
    body, width = [], costs.shape[1]
    if table.keys is not None and table.columns is not None:
        count, size = table.keys.shape
        order = np.lexsort(table.keys.T[::-1])
        blocks = costs.reshape(count + 1, -1)
        costs = blocks[np.append(order, count)].reshape(costs.shape)
        yield array("double", f"{name}_keys", table.keys[order])
        yield array("long", f"{name}_places", np.take(reads, table.columns))
        body = [
            f"long low = 0, high = {count}, found = {count};",
            "while (low < high) { /* a binary search */",
            "    const long middle = (low + high) / 2;",
            f"    const double *key = {name}_keys + middle * {size};",
            "    int same = 0;",
            f"    while (same < {size} && key[same] == memory[{name}_places[same]]) same++;",
            f"    if (same == {size}) found = low = high = middle;",
            f"    else if (key[same] < memory[{name}_places[same]]) low = middle + 1;",
            "    else high = middle;",
            "}",
            f"pair += found * {len(costs) // (count + 1)}L;",
        ]
    # Most pairs share their costs with others. Bits are compared, so that NaN is shared too.
    rows, which = np.unique(costs.view(np.uint64), axis=0, return_inverse=True)
    yield array("double", f"{name}_costs", rows.view(np.float64))
    yield array(unsigned(len(rows) - 1), f"{name}_row", which)
    body.append(f"const double *row = {name}_costs + {width}L * {name}_row[pair];")
    body.append(f"for (int i = 0; i < {width}; i++) costs[i] = row[i];")
    yield function(f"void {name}(long pair, const double *memory, double *costs)", body)


def impossible(name: str, successors: Successors) -> Iterator[str]:
    """Yield the arrays, and then `name(last, observation)`, which says if that cannot follow."""
    yield array(unsigned(successors.offsets[-1]), f"{name}_first", successors.offsets)
    listed = successors.observations
    yield array(unsigned(listed.max(initial=0)), f"{name}_successors", listed)
    yield function(
        f"int {name}(const double *last, const double *observation)",
        [
            "const long pair = pair_of(last, last + OBSERVED);",
            f"for (uint32_t i = {name}_first[pair]; i < {name}_first[pair + 1]; i++)",
            f"    if ({name}_successors[i] == observation[0] - observation_low[0]) return 0;",
            "return 1;",
        ],
    )
