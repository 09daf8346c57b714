"""Decisions of the Python shield, for the self-test. No environment is stepped for them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shieldkit.decision import Decision, Status
from shieldkit.errors import ShieldError, ShieldWarning
from shieldkit.export.offers import Prediction, Successors
from shieldkit.export.plan import Plan
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Case
from shieldkit.spaces.layout import Layout, from_leaves
from shieldkit.spaces.trees import Array
from shieldkit.tracing.tracer import samples

#: How many decisions are recorded, unless they would hold more than this many numbers.
DECISIONS, _MOST_NUMBERS = 96, 8192
_EPISODE = 24


class Recorded(NamedTuple):
    """One decision. `costs` are the proposal's, and `action` is zeros where it was refused."""

    restart: bool
    status: int
    observation: Array
    proposal: Array
    costs: Array
    action: Array


def record(plan: Plan, blueprint: Blueprint) -> list[Recorded]:
    """Decide seeded proposals behind a new gate. It is told no outcome, so nothing is learnt."""
    # C searches for no certificate, so neither does this.
    constraints = tuple(replace(each, certificate=None) for each in blueprint.constraints)
    blueprint = replace(blueprint, constraints=constraints)
    width = plan.observations.size + 2 * plan.actions.size + len(plan.parts)
    count = max(min(DECISIONS, _MOST_NUMBERS // width), 4)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", ShieldWarning)
        return list(_Recording(plan, Gate(blueprint, plan.seed)).decisions(count))


class _Recording:
    """Observations follow a model where there is one, and are drawn from their space otherwise."""

    def __init__(self, plan: Plan, gate: Gate) -> None:
        self._plan, self._gate, self._random = plan, gate, np.random.default_rng(0)
        self._modelled = next((part for part in plan.parts if part.model is not None), None)

    def decisions(self, count: int) -> Iterator[Recorded]:
        observation, age, self._tries = None, 0, count
        for at in range(count):
            if restart := observation is None or age == _EPISODE:
                self._gate.reset(None, None)
                observation, age = self._start(), 0
            assert observation is not None
            proposal, age = self._proposal(), age + 1
            if at >= count - 2:  # these two show whether the target's arithmetic keeps a NaN
                spoilt = (proposal, observation)[count - 1 - at]
                spoilt[0] = np.nan
            case, decision = self._decide(observation, proposal, commit=True)
            action = np.zeros(len(proposal))
            if decision.status != Status.REFUSED:
                action[:] = np.ravel(decision.action)
            costs = np.array([decision.costs.get(part.name, np.nan) for part in self._plan.parts])
            yield Recorded(restart, decision.status, observation, proposal, costs, action)
            stops = decision.status in (Status.REFUSED, Status.FALLBACK) or at >= count - 3
            observation = None if stops else self._following(observation, action, case)

    def _decide(self, observation: Array, proposal: Array, commit: bool) -> tuple[Case, Decision]:
        plan, spaces = self._plan, self._plan.spaces
        flat = spaces.actions.flatten(_value(plan.actions.layout, proposal), None, "the action")
        seen = spaces.observations.one(_value(plan.observations, observation))
        case = Case(spaces, seen, spaces.actions.parse_one(flat, "the action"))
        try:
            return case, self._gate.release(case, commit)
        except ShieldError as error:
            if not isinstance(error.decision, Decision):
                raise
            return case, error.decision

    def _start(self) -> Array:
        """Prefer an observation at which some action is safe, since more is tested there."""
        observation = self._drawn(self._plan.observations)
        while self._tries:  # shared by all episodes, since a search that fails is slow
            status = self._decide(observation, self._proposal(), commit=False)[1].status
            if status not in (Status.REFUSED, Status.FALLBACK):
                break
            observation, self._tries = self._drawn(self._plan.observations), self._tries - 1
        return observation

    def _proposal(self) -> Array:
        actions = self._plan.actions
        proposal = self._drawn(actions.layout)
        chosen = self._random.integers(
            actions.low[actions.switches], actions.high[actions.switches] + 1
        )
        proposal[actions.switches] = chosen
        beyond = self._random.choice([1.0, 1.0, 1.0, 3.0])
        return np.where(actions.layout.real, beyond * proposal, proposal)

    def _drawn(self, layout: Layout) -> Array:
        return _cast(layout, samples(layout, self._random, 2)[self._random.integers(2)])

    def _following(self, observation: Array, action: Array, case: Case) -> Array | None:
        layout, part = self._plan.observations, self._modelled
        if part is None:
            return self._drawn(layout)
        model = part.model
        if isinstance(model, Successors):
            space: Any = self._plan.spaces.actions
            chosen = space.index(action.astype(np.int64).reshape(1, *space.shape)).item()
            pair = int(observation[0] - layout.bounds[0, 0]) * space.count + chosen
            listed = model.observations[model.offsets[pair] : model.offsets[pair + 1]]
            following = layout.bounds[0] + self._random.choice(listed) if len(listed) else None
        else:
            assert isinstance(model, Prediction)
            state = np.ravel(case.states.get(part.name, ()))[: len(part.initial)]
            last = np.concatenate([observation, action, state])[None]
            following = _cast(layout, model.expected(last, NO_EXTRA, NO_EXTRA)[0])
        if following is None or not np.isfinite(following).all():
            return None
        outside = (following < layout.bounds[0]) | (following > layout.bounds[1])
        return None if (outside & ~layout.real).any() else following


def _cast(layout: Layout, row: Array) -> Array:
    single = layout.per_column(leaf.dtype == np.float32 for leaf in layout.leaves.values())
    return np.where(single, row.astype(np.float32), np.where(layout.real, row, np.rint(row)))


def _value(layout: Layout, row: Array) -> Any:
    """Return a row in its space's form, with floats in the space's own type where they fit it."""
    leaves = []
    for path, leaf in layout.leaves.items():
        block = row[layout.columns[path]].reshape(leaf.shape or ())
        cast = block.astype(leaf.dtype)
        leaves.append(cast if np.array_equal(cast, block) else block)
    return from_leaves(layout.space, iter(leaves))
