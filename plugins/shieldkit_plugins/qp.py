"""The exact projection onto linear constraints and bounds, compiled with numba."""

from shieldkit_plugins.solvers.quadratic.batch import project, solve, warm
from shieldkit_plugins.solvers.quadratic.problem import (
    BAD_CONSTRAINT,
    BAD_METRIC,
    BAD_TARGET,
    EXPLANATIONS,
    INFEASIBLE,
    NOT_REPRESENTABLE,
    SOLVED,
    STALLED,
)

__all__ = [
    "BAD_CONSTRAINT",
    "BAD_METRIC",
    "BAD_TARGET",
    "EXPLANATIONS",
    "INFEASIBLE",
    "NOT_REPRESENTABLE",
    "SOLVED",
    "STALLED",
    "project",
    "solve",
    "warm",
]
