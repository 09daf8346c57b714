"""A constraint's costs and next state as graphs, for rollouts and for export."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from shieldkit.constraint import StepGraphs, offered
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.tracing.upkeep import Stop, Untraceable

T = TypeVar("T")

# A subclass that overrides one of these is no longer what its parent's graphs say.
_DESCRIBED = ("cost", "row_cost", "halfspaces", "commit")


def step_graphs(constraint: BoundConstraint) -> StepGraphs:
    """Return a bound constraint's graphs, or raise `Untraceable` with the reason.

    They may be traced now, so keep them. What `observe` does to the state is no part of them.
    """
    source, form = constraint.source, constraint.form
    if all(offered(source, "step_graphs", describing=method) for method in _DESCRIBED):
        return asked(constraint, source.step_graphs)
    defined = getattr(form, "graph", None)
    costs = defined or (constraint.graph and form.call(None, constraint.graph))
    if not costs:
        reports = [report for report in source.compilations() if report.reason]
        stops = {report.function: Stop(report.reason or "", report.line) for report in reports}
        raise Untraceable(stops or {"cost": Stop("it offers no graph")})
    if offered(source, "extra"):
        raise Untraceable({"extra": Stop("its graph reads values that only its own code can give")})
    if constraint.commit and not form.follows:
        raise Untraceable({"commit": Stop("it keeps state, and offers no `commit_graph`")})
    following = form.call(None, source.commit_graph) if form.follows else None
    return StepGraphs(costs, following, defines=defined is not None)


def asked(constraint: BoundConstraint, method: Callable[[], T]) -> T:
    """Call a constraint's method, and blame it for anything that it raises but `Untraceable`."""

    def attempt() -> T | Untraceable:
        try:
            return method()
        except Untraceable as error:
            return error

    if isinstance(found := constraint.form.call(None, attempt), Untraceable):
        raise found
    return found
