"""The warehouse's rules of motion in plain Python and exact fractions, sharing no code with it."""

import itertools
from fractions import Fraction

COMPASS = [(0, 0), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
BESIDE_A_RACK = Fraction(3, 4)


def comes_within(gap, closing, reach):
    """Whether `gap + t * closing` is nearer 0 than `reach` on both axes, for some t in [0, 1]."""
    begin, end = Fraction(0), Fraction(1)
    for start, speed in zip(gap, closing, strict=True):
        if speed == 0:
            if abs(start) >= reach:
                return False
        else:
            times = (-reach - start) / speed, (reach - start) / speed
            begin, end = max(begin, min(times)), min(end, max(times))
    return begin < end


def minus(a, b):
    return a[0] - b[0], a[1] - b[1]


def hits_the_building(rows, place, move):
    """Everything beyond the edge counts as racks."""
    near = [
        range(int(min(p, p + m)) - 1, int(max(p, p + m)) + 2)
        for p, m in zip(place, move, strict=True)
    ]
    return any(
        comes_within(minus(place, (row, column)), move, BESIDE_A_RACK)
        for row, column in itertools.product(*near)
        if not (0 <= row < len(rows) and 0 <= column < len(rows[0])) or rows[row][column] == "#"
    )


def crashes_in_tick(rows, places, moves):
    rough = [(float(row), float(column)) for row, column in places]
    pairs = [
        (a, b)
        for a, b in itertools.combinations(range(len(places)), 2)
        if max(map(abs, minus(rough[a], rough[b]))) < 10
    ]
    crashed = {i for i in range(len(places)) if hits_the_building(rows, places[i], moves[i])}
    while True:
        for a, b in pairs:
            if comes_within(minus(places[a], places[b]), minus(moves[a], moves[b]), 1):
                crashed |= {a, b}
        after = [(0, 0) if i in crashed else move for i, move in enumerate(moves)]
        if after == moves:
            return crashed
        moves = after


def thrusts_of(site, action):
    if site.control == "discrete":
        return [COMPASS[index] for index in action.reshape(-1).tolist()]
    return [
        tuple(Fraction(round(float(push - pull) * 256), 256) for pull, push in (each[:2], each[2:]))
        for each in action.reshape(-1, 4)
    ]


def step(site, observation, action):
    """Return the positions and velocities after a step, as rows of four, and who crashed."""
    taxis = [list(map(Fraction, taxi)) for taxi in observation.reshape(site.taxis, -1).tolist()]
    thrusts = thrusts_of(site, action) + [taxi[7:] for taxi in taxis[len(site.driven) :]]
    places, speeds = [taxi[:2] for taxi in taxis], [taxi[2:4] for taxi in taxis]
    top, ticks, crashed = site.max_speed, site.ticks, set()
    gains = [
        [Fraction(max(-top, min(top, v + a)) - v, ticks) for v, a in zip(*pair, strict=True)]
        for pair in zip(speeds, thrusts, strict=True)
    ]
    for _ in range(ticks):
        speeds = [(v[0] + g[0], v[1] + g[1]) for v, g in zip(speeds, gains, strict=True)]
        moves = [(v[0] / ticks, v[1] / ticks) for v in speeds]
        for taxi in crashes_in_tick(site.floor.rows, places, moves):
            moves[taxi] = speeds[taxi] = gains[taxi] = (Fraction(0), Fraction(0))
            crashed.add(taxi)
        places = [(p[0] + m[0], p[1] + m[1]) for p, m in zip(places, moves, strict=True)]
    return [[*place, *speed] for place, speed in zip(places, speeds, strict=True)], crashed
