"""A seeded share of the problems in benchmarks/projection_oracle.py."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import projection_oracle as oracle
from shieldkit_plugins import qp


@pytest.fixture(autouse=True, scope="module")
def _compiled():
    qp.warm(np.float32)


@pytest.mark.parametrize("kind", oracle.KINDS)
def test_random_problems(kind):
    numbers = range(oracle.KINDS.index(kind), 1800, len(oracle.KINDS))
    findings = {number: oracle.judge(oracle.generate(1, number)) for number in numbers}
    wrong = {number: found for number, found in findings.items() if "wrong" in str(found)}
    assert not wrong
    counts = Counter(finding for found in findings.values() for finding in found)
    assert counts["agrees"] >= 0.97 * len(numbers)
    assert counts["float32: safe"] == counts["feasible"]
    assert counts["float64: safe"] >= 0.99 * counts["feasible"]


def test_a_problem_far_beyond_the_generator_s_sizes():
    rng = np.random.default_rng(0)
    n, m = 101, 603
    rows = rng.normal(size=(m, n)), rng.uniform(0.1, 1, m), np.zeros(m, bool)
    problem = oracle.Problem("large", *rows, -np.ones(n), np.ones(n), 3 * rng.normal(size=n))
    assert oracle.judge(problem)[:3] == ["feasible", "agrees", "float32: safe"]


def test_the_checks_reject_wrong_answers():
    rows = np.array([[1.0, 1.0], [-1.0, -1.0]]), np.array([1.0, 0.0]), np.zeros(2, bool)
    problem = oracle.Problem("by hand", *rows, np.full(2, -9.0), np.full(2, 9.0), np.ones(2))
    point, multipliers = np.array([0.5, 0.5]), np.array([0.5, 0, 0, 0])
    assert oracle.is_optimal(problem, point, multipliers)
    assert not oracle.is_optimal(problem, np.array([0.6, 0.4]), multipliers)
    assert not oracle.is_optimal(problem, np.array([0.4, 0.4]), 1.2 * multipliers)
    assert oracle.is_safe(problem, point)
    assert not oracle.is_safe(problem, point + 2.0**-52)
    both = np.array([1.0, 1, 0, 0])
    assert not oracle.proves_infeasible(problem, both)
    assert oracle.proves_infeasible(replace(problem, h=np.array([1.0, -2.0])), both)
