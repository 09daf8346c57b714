"""Check the projection against DAQP on seeded random problems.

    python -m benchmarks.projection_oracle [--problems 100000] [--seed 0]

Each answer is compared with DAQP's: the same verdict on feasibility, and the same point within a
relative 1e-6. Each is also checked on its own, by the KKT conditions or by a Farkas certificate,
and that check decides where the two solvers differ. Every action that is rounded to float32 or
float64 is then verified with no tolerance, in four orders of summation.

The exit status is 1 if an answer is wrong or a rounded action breaks a constraint.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from dataclasses import dataclass

import daqp
import numpy as np
from scipy.optimize import linprog

from benchmarks.tables import table
from shieldkit_plugins import qp

KINDS = ("plain", "degenerate", "scaled", "infeasible", "borderline", "equalities")
AGREEMENT = 1e-6
CERTIFICATE = 1e-9
DAQP_INFINITY = 1e30
DAQP_EQUALITY = 5


@dataclass
class Problem:
    kind: str
    G: np.ndarray
    h: np.ndarray
    equal: np.ndarray
    low: np.ndarray
    high: np.ndarray
    target: np.ndarray
    metric: np.ndarray | None = None


def generate(seed: int, number: int) -> Problem:
    """Return one problem of up to 32 actions and 128 rows."""
    rng = np.random.default_rng([seed, number])
    kind = KINDS[number % len(KINDS)]
    n = int(rng.integers(1, rng.choice([4, 12, 32]) + 1))
    m = int(rng.integers(0, rng.choice([8, 32, 120]) + 1))
    inside = np.round(rng.uniform(-1, 1, n) * 64) / 64
    G = rng.normal(size=(m, n))
    if rng.random() < 0.25:
        G *= rng.random((m, n)) < 0.4
    slack = rng.exponential(1.0, m)
    equal = np.zeros(m, bool)

    if kind == "degenerate":
        # Eighths keep the arithmetic exact, so that many rows truly meet at one point.
        G = np.round(G * 8) / 8 if rng.random() < 0.5 else np.round(G)
        slack *= rng.random(m) < rng.random()
        if m > 1:
            copies = rng.integers(0, m, (2, m // 4 + 1))
            G[copies[0]] = G[copies[1]] * rng.choice([1.0, 2.0, 0.5, 0.0], (copies.shape[1], 1))
    elif kind == "borderline":
        slack = rng.normal(0.5, 0.7, m)
    elif kind == "equalities":
        count = min(m, int(rng.integers(1, n + 2)))
        equal[:count], slack[:count] = True, 0.0
        if count > 2:
            G[count - 1] = rng.normal(size=count - 1) @ G[: count - 1]
            slack[count - 1] = rng.choice([0.0, 0.0, 0.0, 0.1])
    h = G @ inside + slack

    if kind == "infeasible":
        rows = rng.normal(size=(int(rng.integers(0, 8)), n))
        levels = rows @ inside + rng.random(len(rows))
        weights = rng.uniform(0.1, 2.0, len(rows))
        G = np.vstack([G, rows, -weights @ rows])
        h = np.concatenate([h, levels, [-weights @ levels - 10.0 ** rng.uniform(-4, 0)]])
        equal = np.zeros(len(h), bool)
    target = inside + rng.normal(size=n) * rng.choice([0.3, 1.0, 10.0])
    if kind == "scaled" or rng.random() < 0.1:
        scales = 10.0 ** rng.uniform(-9, 9, len(h))
        if kind == "degenerate":
            scales = 2.0 ** np.round(np.log2(scales))
        G, h = G * scales[:, None], h * scales
        target = target * rng.choice([1.0, 1e3, 1e6])
    h[(rng.random(len(h)) < 0.02) & (kind != "infeasible")] = np.inf

    bounded = rng.random((2, n)) < rng.choice([0.0, 0.7, 1.0])
    low, high = np.where(bounded[0], -1.0, -np.inf), np.where(bounded[1], 1.0, np.inf)
    fixed = rng.random(n) < 0.02
    low[fixed] = high[fixed] = inside[fixed]
    metric = None
    if rng.random() < 0.3:
        axes = np.linalg.qr(rng.normal(size=(n, n)))[0]
        metric = (axes * 10.0 ** (rng.uniform(-2, 2, n) + rng.uniform(-3, 3))) @ axes.T
        metric = (metric + metric.T) / 2
    order = rng.permutation(len(h))
    return Problem(kind, G[order], h[order], equal[order], low, high, target, metric)


def call(routine, problem: Problem, dtype=np.float64) -> tuple[int, np.ndarray, np.ndarray]:
    """Run `qp.solve` or `qp.project` on one problem; return its status, action and multipliers."""
    m, n = problem.G.shape
    metric = np.empty((0, n, n)) if problem.metric is None else problem.metric[None]
    outputs = np.empty((1, n), dtype), np.empty((1, m + n)), np.empty(1, np.int8)
    rows = problem.G[None], problem.h[None], problem.equal
    routine(*rows, problem.low, problem.high, problem.target[None], metric, *outputs)
    return int(outputs[2][0]), outputs[0][0], outputs[1][0]


def unit_rows(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows that are on, at unit length, which is what other solvers expect."""
    on = np.isfinite(problem.h)
    lengths = np.linalg.norm(problem.G[on], axis=1)
    scales = np.where(lengths > 0, lengths, np.where(problem.h[on] != 0, abs(problem.h[on]), 1))
    return problem.G[on] / scales[:, None], problem.h[on] / scales, problem.equal[on]


def ask_daqp(problem: Problem) -> np.ndarray | None:
    """Return DAQP's solution, or None if it finds none."""
    G, h, equal = unit_rows(problem)
    n = len(problem.target)
    metric = np.eye(n) if problem.metric is None else problem.metric / problem.metric.max()
    upper = np.minimum(np.concatenate([problem.high, h]), DAQP_INFINITY)
    lower = np.maximum(np.concatenate([problem.low, np.where(equal, h, -np.inf)]), -DAQP_INFINITY)
    sense = np.concatenate([np.zeros(n), equal * DAQP_EQUALITY]).astype(np.intc)
    point, _, flag, _ = daqp.solve(
        metric, -metric @ problem.target, G, upper, lower, sense, primal_tol=1e-9
    )
    return point if flag > 0 else None


def is_optimal(problem: Problem, point: np.ndarray, multipliers: np.ndarray) -> bool:
    """Return whether the KKT conditions hold, which makes `point` the one solution."""
    m, n = problem.G.shape
    rows, bounds = multipliers[:m], multipliers[m:]
    on = np.isfinite(problem.h)
    excess = problem.G @ point - problem.h
    tolerance = CERTIFICATE * abs(problem.G).sum(axis=1) * max(1.0, abs(point).max())
    tight = on & (problem.equal | (rows != 0))
    metric = np.eye(n) if problem.metric is None else problem.metric
    gradient = metric @ (point - problem.target) + rows @ problem.G + bounds
    terms = abs(metric) @ (abs(point) + abs(problem.target))
    return bool(
        (excess <= tolerance).all()
        and (abs(excess) <= tolerance)[tight].all()
        and (rows >= 0)[~problem.equal].all()
        and (rows == 0)[~on].all()
        and ((problem.low <= point) & (point <= problem.high)).all()
        and (point == problem.high)[bounds > 0].all()
        and (point == problem.low)[bounds < 0].all()
        and abs(gradient).max() <= CERTIFICATE * terms.max()
    )


def proves_infeasible(problem: Problem, multipliers: np.ndarray) -> bool:
    """Return whether the multipliers add the constraints up to 0 <= a negative number."""
    m, n = problem.G.shape
    normals = np.vstack([problem.G, np.eye(n)])
    levels = np.concatenate([problem.h, np.where(multipliers[m:] > 0, problem.high, problem.low)])
    used = multipliers != 0
    weights, normals, levels = multipliers[used], normals[used], levels[used]
    return bool(
        (multipliers[:m] >= 0)[~problem.equal].all()
        and abs(weights @ normals).max() <= 1e-12 * (abs(weights) @ abs(normals)).max()
        and weights @ levels < -CERTIFICATE * (abs(weights) @ abs(levels))
    )


def is_safe(problem: Problem, action: np.ndarray) -> bool:
    """Return whether the bounds and inequalities hold exactly, and the equalities to rounding."""
    point = action.astype(np.float64)
    terms = problem.G * point
    sums = np.array(
        [
            problem.G @ point,
            terms.cumsum(axis=1)[:, -1],
            terms[:, ::-1].cumsum(axis=1)[:, -1],
            [math.fsum(row) for row in terms],
        ]
    )
    equal = problem.equal & np.isfinite(problem.h)
    ulps = 4 * np.finfo(action.dtype).eps * abs(problem.G).sum(axis=1) * abs(point).max()
    return bool(
        (sums - problem.h <= 0)[:, ~problem.equal].all()
        and (abs(sums[0] - problem.h) <= ulps + 1e-13 * abs(problem.G).sum(axis=1))[equal].all()
        and ((problem.low <= point) & (point <= problem.high)).all()
    )


def has_interior(problem: Problem) -> bool:
    """Return whether a linear programme finds a point 1e-5 inside every inequality row."""
    G, h, equal = unit_rows(problem)
    room = 1e-5 * G.any(axis=1)
    result = linprog(
        np.zeros(G.shape[1]),
        A_ub=G[~equal],
        b_ub=(h - room)[~equal],
        A_eq=G[equal],
        b_eq=h[equal],
        bounds=np.column_stack([problem.low, problem.high]),
    )
    return result.status == 0


def judge(problem: Problem) -> list[str]:
    """Return the findings for one problem. Those that start with "wrong" are failures."""
    status, point, multipliers = call(qp.solve, problem)
    if status not in (qp.SOLVED, qp.INFEASIBLE):
        return [f"wrong: {qp.EXPLANATIONS[status]}"]
    reference = ask_daqp(problem)
    if status == qp.INFEASIBLE:
        if not proves_infeasible(problem, multipliers):
            return ["wrong: no Farkas certificate"]
        return ["infeasible", "agrees" if reference is None else "differs: DAQP found a point"]
    if not is_optimal(problem, point, multipliers):
        return ["wrong: the KKT conditions fail"]

    findings, size = ["feasible"], max(1.0, abs(point).max())
    if reference is None:
        findings.append("differs: DAQP found no point")
    elif abs(point - reference).max() > AGREEMENT * size:
        findings.append("differs: DAQP found another point")
    else:
        findings.append("agrees")
    for dtype in map(np.dtype, (np.float32, np.float64)):
        status, action, _ = call(qp.project, problem, dtype)
        if status == qp.NOT_REPRESENTABLE:
            shape = "with" if has_interior(problem) else "without"
            findings.append(f"{dtype}: no point found in a set {shape} an interior")
        elif status != qp.SOLVED or not is_safe(problem, action):
            findings.append(f"wrong: the {dtype} action is unsafe")
        else:
            findings.append(f"{dtype}: safe")
            if abs(action - point).max() > 1e4 * np.finfo(dtype).eps * size:
                findings.append(f"{dtype}: rounding moved it by more than 10,000 eps")
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    counts: Counter[str] = Counter()
    for number in range(options.problems):
        problem = generate(options.seed, number)
        for finding in judge(problem):
            counts[finding] += 1
            if finding.startswith("wrong"):
                print(f"problem {number} ({problem.kind}): {finding}", file=sys.stderr)
    wrong = sum(count for finding, count in counts.items() if finding.startswith("wrong"))
    rows = [("drawn", options.problems), *sorted(counts.items()), ("wrong or unsafe", wrong)]
    print(table(("Finding", "Problems"), rows))
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
