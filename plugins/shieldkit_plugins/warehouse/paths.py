"""Whether a driven taxi's path is clear, given the paths of the others.

A taxi's *path* under a thrust is where it is at each tick of this step, and then of braking to
rest. Two driven taxis may use the same room at different times, as in a convoy, so where their
claims meet, their paths decide. After the step, braking follows the rest of each path, so it is
clear again. Racks, the edge and traffic are held to the whole claim.
"""

from __future__ import annotations

from typing import NamedTuple

from shieldkit.compiling import inlined
from shieldkit.envs.warehouse.motion import TAXI_REACH
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import (
    CLEAR,
    Physics,
    Workspace,
    claim_of,
    clamp,
    grant,
    meets,
    neighbours,
    obstacle,
)

#: A thrust or a velocity, as (down, right).
Pair = tuple[float, float]


class Scene(NamedTuple):
    """One fleet, after `survey`.

    Attributes:
        thrusts: The thrust that each driven taxi holds so far, [driven, 2].
        totals: `Floor.rack_totals()`.
    """

    fleet: Array
    thrusts: Array
    totals: Array
    physics: Physics
    work: Workspace


@inlined
def is_driven(scene: Scene, taxi: int) -> bool:
    return scene.physics.first <= taxi < scene.physics.past


@inlined
def brake_of(scene: Scene, taxi: int) -> Pair:
    return clamp(-scene.fleet[taxi, 2], -1.0, 1.0), clamp(-scene.fleet[taxi, 3], -1.0, 1.0)


@inlined
def velocity_after(scene: Scene, taxi: int, thrust: Pair) -> Pair:
    fleet, top = scene.fleet, scene.physics.top
    down, right = fleet[taxi, 2] + thrust[0], fleet[taxi, 3] + thrust[1]
    return clamp(down, -top, top), clamp(right, -top, top)


@inlined
def adopt(scene: Scene, taxi: int, thrust: Pair) -> None:
    agent = taxi - scene.physics.first
    scene.thrusts[agent, 0], scene.thrusts[agent, 1] = thrust
    grant(claim_of(scene.fleet, taxi, thrust[0], thrust[1], scene.physics), taxi, scene.work)


@inlined
def conflict(scene: Scene, taxi: int, thrust: Pair) -> int:
    """Return what is in the way of a thrust: the edge, a rack, another taxi, or `CLEAR`."""
    physics, work = scene.physics, scene.work
    claim = claim_of(scene.fleet, taxi, thrust[0], thrust[1], physics)
    found = obstacle(claim, taxi, scene.totals, work)
    if found < 0 or _blocks(scene, found, taxi, thrust):
        return found
    first, past = neighbours(taxi, work)
    for seat in range(first, past):
        other: int = work.taxis[seat]
        if meets(claim, seat, work) and other != taxi and _blocks(scene, other, taxi, thrust):
            return other
    return CLEAR


@inlined
def _blocks(scene: Scene, other: int, taxi: int, thrust: Pair) -> bool:
    """Return whether another taxi is in the way, given that its claim is."""
    if is_driven(scene, other):
        return paths_meet(scene, taxi, thrust, other)
    # Traffic leaves the claim of braking clear, though between cells the two may share one.
    return not (scene.physics.sensed and thrust == brake_of(scene, taxi))


@inlined
def paths_meet(scene: Scene, taxi: int, thrust: Pair, other: int) -> bool:
    """Return False if, through each tick, two driven taxis stay a cell apart on some axis."""
    fleet, ticks, agent = scene.fleet, scene.physics.ticks, other - scene.physics.first
    mine = velocity_after(scene, taxi, thrust)
    theirs = velocity_after(scene, other, (scene.thrusts[agent, 0], scene.thrusts[agent, 1]))
    # The gap between them, and its rate of change as a step begins and as it ends.
    rows, columns = fleet[taxi, 0] - fleet[other, 0], fleet[taxi, 1] - fleet[other, 1]
    before = fleet[taxi, 2] - fleet[other, 2], fleet[taxi, 3] - fleet[other, 3]
    tick_time = 1 / ticks
    for _ in range(int(scene.physics.top) + 1):
        after = mine[0] - theirs[0], mine[1] - theirs[1]
        for tick in range(1, ticks + 1):
            down = (before[0] + (after[0] - before[0]) * tick * tick_time) * tick_time
            right = (before[1] + (after[1] - before[1]) * tick * tick_time) * tick_time
            if _comes_near(rows, rows + down) and _comes_near(columns, columns + right):
                return True
            rows, columns = rows + down, columns + right
        before, mine, theirs = after, _slowed(mine), _slowed(theirs)
    return False


@inlined
def _comes_near(start: float, end: float) -> bool:
    return (min(start, end) < TAXI_REACH) & (max(start, end) > -TAXI_REACH)


@inlined
def _slowed(velocity: Pair) -> Pair:
    down, right = velocity
    return down - clamp(down, -1.0, 1.0), right - clamp(right, -1.0, 1.0)
