"""How closely a deadline of 1 ms is kept on problems that need more, and what is released by then.

    python -m benchmarks.deadline [--decisions 2000] [JOB ...]

Each action is judged afresh by a shield with no deadline. The figures are in CPU time, and so is
the shield's own clock here: a process that is kept waiting would stop its searches early.
"""

import argparse
import time

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from scipy.special import i0

import shieldkit as sk
from benchmarks import chargers
from benchmarks.timing import target
from shieldkit import deadline

SECONDS, WITHOUT = 0.001, 3
CELL = Discrete(1)


def heat(observation, action):
    """A smooth limit that no tracer can follow."""
    return i0(2 * action).sum()


def jobs(random, count):
    """Yield names, a shield's spaces and constraints, and blocked proposals with observations."""
    rules = chargers.WRITINGS["one untraced yes/no rule"]()
    wishes = [(0, wish) for wish in chargers.proposals(count)]
    yield "chargers, a yes/no rule", (CELL, Box(0, 32, (6,)), rules), wishes

    box, wild = Box(-1, 1, (6,)), [(0, a) for a in random.uniform(0.5, 1, (count, 6))]
    hot = sk.limit(heat, at_most=6.5)
    wavy = sk.limit(lambda o, a: i0(3 * np.sin(6 * a)).sum(), at_most=9, name="wavy")
    yield "untraced smooth limits", (CELL, box, [hot, wavy]), wild
    busy = sk.soft(sk.limit(lambda o, a: i0(a + 1).sum(), at_least=20, name="busy"))
    yield "a soft limit that gives way", (CELL, box, [hot, busy]), wild

    whole = sk.allow(lambda o, a: i0(a / 20).sum() <= 4, trace=False)
    counts = [(0, a) for a in random.integers(40, 99, (count, 3))]
    yield "whole numbers", (CELL, Box(0, 99, (3,), np.int64), [whole]), counts

    mixed = Dict(on=MultiBinary(5), power=Box(-1, 1, (2,)))
    shared = sk.limit(lambda o, a: heat(o, a["power"]) + a["on"].sum(), at_most=3.5)
    settings = [(0, {"on": np.ones(5, np.int8), "power": a[:2]}) for _, a in wild]
    yield "switches", (CELL, mixed, [shared]), settings


def timed(shield, cases):
    milliseconds, decisions = [], []
    for case in cases:
        start = time.thread_time()
        try:
            decision = shield.filter(*case)
        except sk.NoSafeAction as error:
            decision = error.decision
        milliseconds.append(1e3 * (time.thread_time() - start))
        decisions.append((decision.status, decision.action, decision.late))
    return np.array(milliseconds), decisions


def main(count, chosen):
    deadline.perf_counter, unverified = time.thread_time, 0
    for name, arguments, cases in jobs(np.random.default_rng(0), count):
        if chosen and not any(word in name for word in chosen):
            continue
        free, hurried = sk.Shield(*arguments), sk.Shield(*arguments, deadline=SECONDS)
        needed = np.median(timed(free, cases[:WITHOUT])[0])
        timed(hurried, cases[:5])
        taken, decisions = timed(hurried, cases)
        statuses, actions, late = zip(*decisions, strict=True)
        judge = sk.Shield(*arguments[:2], [c for c in free.constraints if c.name not in free.soft])
        for (observation, _), action in zip(cases, actions, strict=True):
            unverified += action is not None and bool(judge.filter(observation, action).status)
        beside = (
            f"median {np.median(taken):.2f} ms, against {needed:.1f} with none; "
            f"{np.mean(late):.0%} stopped, {statuses.count(sk.Status.REFUSED) / count:.0%} refused"
        )
        label = f"A deadline of 1 ms, p99.9: {name}"
        target(label, np.percentile(taken, 99.9), "ms", at_most=1.3, beside=beside)
    target("Under that deadline, actions that break a hard limit", unverified, "actions", at_most=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", help="only those whose name holds one of these words")
    parser.add_argument("--decisions", type=int, default=2000)
    given = parser.parse_args()
    main(given.decisions, given.jobs)
