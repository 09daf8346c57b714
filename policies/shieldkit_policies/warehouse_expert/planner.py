"""One step's plan for a whole fleet.

A taxi's *berth* is the cell in which it would come to rest if it braked now. Taxis choose in order
of their berth's distance to their target, nearest first. Each takes the clear thrust that brings
its berth nearest. One that can gain nothing reserves the next cell of its route, and has whoever
stands there make way: the line of taxis from that cell to the nearest empty one moves up in turn.

The first taxi therefore always gains soon, and can only lose its place to one that is nearer still,
so some order is always completed. That needs a way round every cell: a floor with no dead ends.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shieldkit.compiling import entry_point, inlined
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import (
    CLEAR,
    Physics,
    Workspace,
    claim_of,
    clamp,
    grant,
    neighbours,
    obstacle,
    stopping,
    survey,
)
from shieldkit_policies.warehouse_expert.routes import NO_ROUTE


class Board(NamedTuple):
    """Scratch arrays for one fleet at a time. Cells are numbered as in `Routes`.

    Attributes:
        berths, done: For each taxi, its berth and whether it has chosen.
        holders: For each cell, the taxi whose berth it is or will be, or -1.
        reserved: For each cell, whether a waiting taxi has asked for it.
        visits, queue, parents: For the search that finds an empty cell.
    """

    width: int
    berths: Array
    done: Array
    holders: Array
    reserved: Array
    visits: Array
    queue: Array
    parents: Array

    @staticmethod
    def of(taxis: int, width: int, cells: int) -> Board:
        berths, done, queue, parents = np.zeros((4, taxis + 1), np.int64)
        holders, reserved, visits = np.zeros((3, cells), np.int64)
        return Board(width, berths, done, holders, reserved, visits, queue, parents)


@entry_point
def plan(
    fleets: Array,
    berths: Array,
    orders: Array,
    slots: Array,
    distances: Array,
    caution: float,
    totals: Array,
    physics: Physics,
    work: Workspace,
    board: Board,
    thrusts: Array,
) -> None:
    """Change `thrusts` [B, taxis, 2], which come in as the brakes, to the plan.

    `orders` may list only the first taxis. The others then stay as they are.
    """
    for row in range(fleets.shape[0]):
        fleet = fleets[row]
        if not survey(fleet, physics, work):
            continue
        for cell in range(len(board.holders)):
            board.holders[cell], board.reserved[cell], board.visits[cell] = -1, 0, -1
        for taxi in range(fleet.shape[0]):
            board.berths[taxi], board.done[taxi] = berths[row, taxi], taxi >= orders.shape[1]
            board.holders[berths[row, taxi]] = taxi
        for taxi in orders[row]:
            if board.done[taxi]:
                continue
            board.done[taxi] = 1
            route = distances[slots[row, taxi]]
            mover, goal = taxi, int(np.int64(-1))  # not a literal, or `_steer` compiles twice
            for _ in range(2):  # the taxi itself, and then whoever is to make way for it
                thrust = thrusts[row, mover]
                moved = _steer(
                    fleet, mover, route, goal, caution, totals, physics, work, board, thrust
                )
                if goal >= 0:
                    board.reserved[goal] = 1
                if moved or goal >= 0:
                    break
                mover, goal = _make_way(taxi, route, board)
                if mover < 0:
                    break


@inlined
def _steer(
    fleet: Array,
    taxi: int,
    route: Array,
    goal: int,
    caution: float,
    totals: Array,
    physics: Physics,
    work: Workspace,
    board: Board,
    thrust: Array,
) -> bool:
    """Choose a taxi's thrust, along `route` or else to the cell `goal`. Return whether it gains."""
    (first, past), limit = neighbours(taxi, work), physics.top
    for seat in range(first, past):
        other = work.taxis[seat]
        down, right = fleet[other, 0] - fleet[taxi, 0], fleet[other, 1] - fleet[taxi, 1]
        if other != taxi and abs(down) <= caution and abs(right) <= caution:
            limit = 1.0
    berth = chosen = board.berths[taxi]
    least = np.inf
    for option in range(9):
        down, speed_down, row = _aim(fleet[taxi, 0], fleet[taxi, 2], option // 3 - 1, physics)
        right, speed_right, column = _aim(fleet[taxi, 1], fleet[taxi, 3], option % 3 - 1, physics)
        cell = (row + 1) * board.width + column + 1
        if not 0 <= cell < len(route) or _speeds(speed_down, fleet[taxi, 2], limit):
            continue
        if _speeds(speed_right, fleet[taxi, 3], limit) or _trespasses(berth, cell, board):
            continue
        to_go = route[cell] if goal < 0 else 0 if cell == goal else 1 if cell == berth else NO_ROUTE
        score = to_go + (abs(speed_down) + abs(speed_right)) / 16
        if score < least and to_go <= (route[berth] if goal < 0 else 1):
            claim = claim_of(fleet, taxi, down, right, physics)
            if obstacle(claim, taxi, totals, work) == CLEAR:
                thrust[0], thrust[1], least, chosen = down, right, score, cell
                grant(claim, taxi, work)
    board.holders[chosen] = taxi
    return bool(route[chosen] < route[berth] or route[berth] == 0)


@inlined
def _aim(position: float, speed: float, change: int, physics: Physics) -> tuple[float, float, int]:
    """On one axis, aim at a whole speed and a cell's centre. Return the thrust, speed and berth."""
    place = position + physics.lag * speed
    wanted = math.floor(place + 0.5) - place + math.floor(speed + 0.5) + change
    final = clamp(speed + clamp(wanted - speed, -1.0, 1.0), -physics.top, physics.top)
    rest = place + final - physics.lag * final + stopping(final, physics.lag)
    return final - speed, final, math.floor(rest + 0.5)


@inlined
def _speeds(final: float, speed: float, limit: float) -> bool:
    """Return whether a taxi would be over the limit without braking as hard as it can."""
    return abs(final) > limit + 0.5 and abs(final) > abs(speed) - 0.5


@inlined
def _trespasses(berth: int, cell: int, board: Board) -> bool:
    """Return whether the rectangle from a berth to a cell holds another cell that is reserved."""
    width = board.width
    for row in range(min(berth, cell) // width, max(berth, cell) // width + 1):
        for column in range(min(berth % width, cell % width), max(berth % width, cell % width) + 1):
            if board.reserved[row * width + column] and row * width + column != berth:
                return True
    return False


@inlined
def _make_way(taxi: int, route: Array, board: Board) -> tuple[int, int]:
    """Reserve the next cell of a blocked taxi. Return who is to move for it and to where, or -1."""
    berth, width = board.berths[taxi], board.width
    sides = (-width, 1, width, -1)
    wanted = np.int64(-1)
    for side in sides:
        cell, holder = berth + side, board.holders[berth + side]
        nearer = route[cell] < route[berth] and not board.reserved[cell]
        if nearer and (holder < 0 or (wanted < 0 and not board.done[holder])):
            wanted = cell
    if wanted < 0:
        return -1, -1
    board.reserved[wanted] = 1
    if board.holders[wanted] < 0:
        return -1, -1

    board.queue[0], board.parents[0], board.visits[wanted], head, tail = wanted, -1, taxi, 0, 1
    while head < tail:
        empty = np.int64(-1)
        for side in sides:
            cell, holder = board.queue[head] + side, board.holders[board.queue[head] + side]
            if route[cell] == NO_ROUTE or board.reserved[cell] or board.visits[cell] == taxi:
                continue
            if holder < 0 and (empty < 0 or route[cell] > route[empty]):  # off the route, if it can
                empty = cell
            elif holder >= 0 and not board.done[holder]:
                board.queue[tail], board.parents[tail], board.visits[cell] = cell, head, taxi
                tail += 1
        if empty >= 0:
            link = head
            while link >= 0:
                board.done[board.holders[board.queue[link]]] = 1
                link = board.parents[link]
            return board.holders[board.queue[head]], int(empty)
        head += 1
    return -1, -1
