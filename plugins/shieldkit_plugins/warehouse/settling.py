"""Turning a fleet's proposals into thrusts whose paths are all clear.

Every taxi begins by braking, which is clear, and changes only to a thrust that is clear of what the
others hold. First the proposals are heard. Then each taxi that was refused gets the nearest clear
thrust, and the refused taxis in its way *make way* for it, so that two that meet do not both stand.
Last, the refused proposals are heard again, as some of them now have room.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.compiling import entry_point, inlined
from shieldkit.envs.warehouse.motion import TAXI_REACH
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import (
    CLEAR,
    UNKNOWN,
    Physics,
    Workspace,
    claim_of,
    clamp,
    neighbours,
    stopping,
    survey,
)
from shieldkit_plugins.warehouse.paths import (
    Pair,
    Scene,
    adopt,
    brake_of,
    conflict,
    is_driven,
    paths_meet,
    velocity_after,
)

#: A taxi's standing: refused and still braking, given a clear thrust, or found to have none.
WAITING, SETTLED, STUCK = range(3)
_TIE = 1e-6  # among equally near thrusts, the weight that makes the slower one win
_IN_THE_WAY = 100.0  # more than any squared distance between thrusts


class Docket(NamedTuple):
    """What is known of each driven taxi of one fleet, by its place among them.

    Attributes:
        found: What its proposal was last refused for, or `CLEAR`.
        line: Not by place: the taxis that are making way, each for the one before it.
        wishes: The thrust that each taxi of the line would need to get on, [driven, 2].
    """

    proposals: Array
    found: Array
    standings: Array
    line: Array
    wishes: Array


@entry_point
def judge(
    fleets: Array, thrusts: Array, totals: Array, physics: Physics, work: Workspace, costs: Array
) -> None:
    """Fill in `costs` [B]: how many driven taxis' paths are not clear, if all get their thrust."""
    for row in range(len(fleets)):
        scene = Scene(fleets[row], thrusts[row], totals, physics, work)
        costs[row] = 0.0 if survey(scene.fleet, physics, work) else np.nan
        if costs[row] == 0:
            for taxi in range(physics.first, physics.past):
                adopt(scene, taxi, _pair(scene.thrusts, taxi - physics.first))
            for taxi in range(physics.first, physics.past):
                thrust = _pair(scene.thrusts, taxi - physics.first)
                costs[row] += conflict(scene, taxi, thrust) != CLEAR


@entry_point
def settle(
    fleets: Array,
    proposals: Array,
    orders: Array,
    levels: Array,
    totals: Array,
    physics: Physics,
    work: Workspace,
    standings: Array,
    line: Array,
    wishes: Array,
    thrusts: Array,
    found: Array,
    clear: Array,
) -> None:
    """Fill in each row of `thrusts`, `found` and `clear`. The three arrays before are scratch.

    `orders` lists each row's taxis by priority, and `levels` the thrusts to try on an axis. With no
    levels, the proposals are only heard. A row that shows no possible fleet keeps its thrusts.
    """
    for row in range(len(fleets)):
        scene = Scene(fleets[row], thrusts[row], totals, physics, work)
        docket = Docket(proposals[row], found[row], standings, line, wishes)
        clear[row] = survey(scene.fleet, physics, work)
        if not clear[row]:
            for agent in range(len(standings)):
                found[row, agent] = UNKNOWN
            continue
        for agent in range(len(standings)):
            thrusts[row, agent, 0], thrusts[row, agent, 1] = brake_of(scene, physics.first + agent)
            found[row, agent] = physics.first + agent  # in its own way, until it is heard
            standings[agent] = WAITING
        _hear(scene, docket, orders[row])
        if len(levels):
            for taxi in orders[row]:
                if _is_waiting(scene, docket, taxi):
                    _let_through(scene, docket, taxi, levels)
            _hear(scene, docket, orders[row])
        for standing in standings:
            clear[row] &= standing == SETTLED


@inlined
def _hear(scene: Scene, docket: Docket, order: Array) -> None:
    """Grant proposals in order. Go round again for those behind a taxi that has now moved off."""
    again = True
    while again:
        again = held_up = False
        for taxi in order:
            agent = taxi - scene.physics.first
            if docket.found[agent] >= 0:  # racks and the edge will not have moved
                proposal = _pair(docket.proposals, agent)
                docket.found[agent] = _conflict(scene, taxi, proposal, docket.found[agent])
                held_up |= docket.found[agent] >= 0
                if docket.found[agent] == CLEAR:
                    adopt(scene, taxi, proposal)
                    docket.standings[agent], again = SETTLED, held_up


@inlined
def _let_through(scene: Scene, docket: Docket, taxi: int, levels: Array) -> None:
    """Replace a refused taxi's thrust, and first those of the refused taxis in line before it."""
    first, line, last = scene.physics.first, docket.line, 0
    line[0], ahead = taxi, docket.found[taxi - first]
    docket.wishes[0, 0], docket.wishes[0, 1] = _pair(docket.proposals, taxi - first)
    docket.standings[taxi - first] = STUCK  # for now, so that the line does not come back to it
    while _is_waiting(scene, docket, ahead):
        last += 1
        line[last] = ahead
        if _replace(scene, docket, last, levels):
            last -= 1
            break
        ahead = _next_in_line(scene, docket, last)
    for link in range(last, -1, -1):
        _replace(scene, docket, link, levels)


@inlined
def _next_in_line(scene: Scene, docket: Docket, link: int) -> int:
    """Return a refused taxi that boxes this one in, ahead or else to a side, or `CLEAR`."""
    down, right = velocity_after(scene, docket.line[link - 1], _pair(docket.wishes, link - 1))
    down, right = clamp(down, -1.0, 1.0), clamp(right, -1.0, 1.0)
    for wish in ((down, right), (right, -down), (-right, down)):
        other = conflict(scene, docket.line[link], wish)
        if _is_waiting(scene, docket, other):
            docket.wishes[link, 0], docket.wishes[link, 1] = wish
            return other
    return CLEAR


@inlined
def _replace(scene: Scene, docket: Docket, link: int, levels: Array) -> bool:
    """Give a taxi of the line the clear thrust nearest its proposal, or leave it braking.

    Thrusts that take it out of the way of the taxi before it come first. Returns whether one does.
    """
    fleet, physics, taxi = scene.fleet, scene.physics, docket.line[link]
    proposal, brake = _pair(docket.proposals, taxi - physics.first), brake_of(scene, taxi)
    room, shunned = (np.inf, np.inf, np.inf, np.inf), (0.0, 0.0)
    if link:
        wish = _pair(docket.wishes, link - 1)
        room = claim_of(fleet, docket.line[link - 1], wish[0], wish[1], physics)
        shunned = _rival_thrust(scene, docket, taxi)
    best, least, blocker = brake, np.inf, docket.found[taxi - physics.first]
    # With thrusters, the brake and the proposal may lie between the levels.
    start = -2 if len(levels) > 3 else 0
    for i in range(start, len(levels)):
        down = brake[0] if i == -2 else proposal[0] if i == -1 else levels[i]
        for j in range(start, len(levels)):
            right = brake[1] if j == -2 else proposal[1] if j == -1 else levels[j]
            cost = (down - proposal[0]) ** 2 + (right - proposal[1]) ** 2
            cost += _TIE * (abs(fleet[taxi, 2] + down) + abs(fleet[taxi, 3] + right))
            if link and cost < least:
                rows, columns = _travel(scene, taxi, (down, right))
                stays = _within(fleet[taxi, 0] + rows, room[0], room[1])
                stays &= _within(fleet[taxi, 1] + columns, room[2], room[3])
                cost += _IN_THE_WAY * (stays or rows * shunned[0] + columns * shunned[1] > 0.5)
            if cost < least and _conflict(scene, taxi, (down, right), blocker) == CLEAR:
                best, least = (down, right), cost
    adopt(scene, taxi, best)
    docket.standings[taxi - physics.first] = SETTLED if least < np.inf else STUCK
    return least < _IN_THE_WAY


@inlined
def _conflict(scene: Scene, taxi: int, thrust: Pair, suspect: int) -> int:
    """As `conflict`, but quicker where the taxi that was in the way before still is."""
    if suspect != taxi and is_driven(scene, suspect) and paths_meet(scene, taxi, thrust, suspect):
        return suspect
    return conflict(scene, taxi, thrust)


@inlined
def _rival_thrust(scene: Scene, docket: Docket, taxi: int) -> Pair:
    """Return the proposal of another taxi that waits for this one's place, or no thrust.

    Leaving in that direction would let the rival follow at once, and take the room that was made.
    """
    first, past = neighbours(taxi, scene.work)
    for seat in range(first, past):
        other = scene.work.taxis[seat]
        agent = other - scene.physics.first
        wants_it = is_driven(scene, other) and docket.found[agent] == taxi
        if wants_it and docket.standings[agent] == WAITING:
            return _pair(docket.proposals, agent)
    return 0.0, 0.0


@inlined
def _is_waiting(scene: Scene, docket: Docket, taxi: int) -> bool:
    """Return whether what stands in the way is a driven taxi that has no thrust yet."""
    return is_driven(scene, taxi) and docket.standings[taxi - scene.physics.first] == WAITING


@inlined
def _travel(scene: Scene, taxi: int, thrust: Pair) -> Pair:
    """Return how far a thrust and the braking after it take a taxi."""
    (down, right), lag = velocity_after(scene, taxi, thrust), scene.physics.lag
    return (
        down - lag * (down - scene.fleet[taxi, 2]) + stopping(down, lag),
        right - lag * (right - scene.fleet[taxi, 3]) + stopping(right, lag),
    )


@inlined
def _within(place: float, low: float, high: float) -> bool:
    return low - TAXI_REACH < place < high + TAXI_REACH


@inlined
def _pair(array: Array, index: int) -> Pair:
    return array[index, 0], array[index, 1]
