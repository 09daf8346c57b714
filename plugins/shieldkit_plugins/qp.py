"""The exact projection onto linear constraints and bounds, compiled with numba.

`batch` holds the entry points and documents their arguments. Beneath it, `active_set` solves
one problem with the factors of `factors`, and `rounding` turns the solution into a float32 or
float64 point that passes the test in `certain`.
"""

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
