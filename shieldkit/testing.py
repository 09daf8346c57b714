"""Checks for plugin authors. Each raises `CheckFailed`, naming the broken promise and an example.

They draw seeded samples from the spaces. Pass `observations=` where few samples would be realistic.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shieldkit.constraint import Constraint, Context, offers
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.decision import Status
from shieldkit.errors import ComponentError, NoSafeAction, ShieldError, blame
from shieldkit.pipeline.checks import Check
from shieldkit.pipeline.inputs import Batch
from shieldkit.pipeline.problem import Problem
from shieldkit.shield import Shield
from shieldkit.spaces import BoxActions, DiscreteActions, trees
from shieldkit.spaces.differences import differentiate
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.recipe import single_spaces

__all__ = ["CheckFailed", "check_constraint", "check_projector", "check_scorer"]

Space = spaces.Space[Any]


class CheckFailed(ShieldError, AssertionError):
    """A plugin does not keep its contract."""


def check_constraint(
    constraint: Constraint,
    observation_space: Space | gym.Env[Any, Any],
    action_space: Space | None = None,
    *,
    ignores_action: bool = False,
    observations: Sequence[Any] | None = None,
    samples: int = 256,
    seed: int = 0,
) -> None:
    """Check a constraint's costs, its shortcuts, its safe action, and that it pickles.

    Costs must be numbers, the same when asked again, and independent of the batch's other rows.
    Some sampled action must be allowed, and some blocked. The action must matter, unless
    `ignores_action` says that the constraint is a tripwire. An environment may be given in place
    of the two spaces.
    """
    with _failing():
        if isinstance(env := observation_space, spaces.Space):
            if action_space is None:
                raise CheckFailed("give the action space too, or an environment in place of both")
            shield = Shield(env, action_space, [constraint])
        else:
            shield = Shield(*single_spaces(env), [constraint], env=env)
        sample = _Sample(shield, observations, samples, seed)
        seen, actions, rows = sample.observations, sample.actions, sample.rows
        # Take one step, so that any state is not merely the one that episodes start with.
        memory = shield._gate.memory
        staged, failures = memory.stage(seen, actions[::-1], rows)
        for error in failures.values():
            raise error
        memory.apply(staged)
        # A plain check, so that no table or compiled loop hides what the constraint itself does.
        check = Check(shield.constraints[0], Context(shield.observations, shield.actions))
        check.states = shield._parts.checks[0].states

        costs = _first_costs(check, sample)
        sample.require(~np.isnan(costs), "the cost is NaN")
        sample.agree(costs, check.worst(seen, actions, rows), "cost changes when asked again")
        alone = [check.worst(trees.take(seen, i), actions[i], i).item() for i in rows[:, None]]
        sample.agree(costs, alone, "a row's cost depends on the rest of the batch")
        single = [check.worst_one(trees.row(seen, i), trees.row(actions, i), i) for i in sample]
        sample.agree(costs, single, "cost_one disagrees with cost")
        if isinstance(check.actions, DiscreteActions) and offers(check.constraint, "cost_all"):
            listed = check.worst_by_cost(seen, rows), check.worst_all(seen, rows)
            sample.agree(*listed, "cost_all disagrees with cost")
        if isinstance(check.actions, DiscreteActions) and offers(check.constraint, "cost_each"):
            each = [check.worst_each(trees.row(seen, i), i) for i in sample]
            sample.agree(check.worst_by_cost(seen, rows), each, "cost_each disagrees with cost")
        if isinstance(check.actions, BoxActions) and offers(check.constraint, "linearize"):
            _check_linearization(check, check.actions, sample)
        if (offered := check.safe_action(seen, rows)) is not None and check.states is None:
            safe = check.worst(seen, check.actions.settle(offered, None)[0], rows) <= 0
            if not safe.any():
                sample.require(safe, "its safe_action is never safe")
        for index in np.flatnonzero(costs > 0)[:8].tolist():
            if check.states is not None:
                check.constraint.state = check.states[index : index + 1].copy()
            action = check.actions.argument_one(trees.row(actions, index))
            try:
                check.constraint.explain(trees.copy(trees.row(seen, index)), action)
            except Exception as error:
                raise blame("explain, which is given one observation,", error)  # noqa: B904

        twin = sample.pickled()._parts.checks[0]
        sample.agree(costs, twin.worst(twin.frame(seen, rows), actions, rows), "a copy disagrees")
        if (costs <= 0).all() or (costs > 0).all():
            raise CheckFailed(
                f"{check.label} {'allows' if costs[0] <= 0 else 'blocks'} all {len(costs)} samples;"
                " a cost <= 0 means safe. If that is right, pass observations= near the boundary"
            )
        others = (check.worst(seen, np.roll(actions, n, axis=0), rows) for n in range(1, 33))
        if not ignores_action and all(np.array_equal(costs, other) for other in others):
            raise CheckFailed(
                f"the cost of {check.label} does not depend on the action, so where it blocks one "
                "it blocks all. Judge where the action leads, or pass ignores_action=True"
            )


def check_projector(
    projector: Projector,
    observation_space: Space,
    action_space: Space,
    constraints: Iterable[Constraint],
    *,
    observations: Sequence[Any] | None = None,
    samples: int = 256,
    seed: int = 0,
) -> None:
    """Check a projector under constraints that block some proposals.

    What it offers must be safe, and it must offer something wherever the default projector does.
    Its answers must repeat, and be the same singly, in a batch and after pickling.
    """
    with _failing():
        constraints = list(constraints)
        shield = Shield(observation_space, action_space, constraints, projector)
        sample = _Sample(shield, observations, samples, seed)
        actions, status = sample.decide(shield)
        if not status.any():
            raise CheckFailed("the constraints blocked no sample, so the projector never ran")
        problem = sample.problem(shield).take(blocked := np.flatnonzero(status))
        offered, found, _ = shield.projector.project(problem)
        claimed = np.arange(len(blocked)) if found is None else np.flatnonzero(found)
        if len(claimed):
            kept = np.ones(len(status), bool)
            kept[blocked[claimed]] = problem.take(claimed).is_safe(np.asarray(offered)[claimed])
            sample.require(kept, "the projector offers an action that a constraint rejects")
        if _has_default(shield):
            _, possible = sample.decide(Shield(observation_space, action_space, constraints))
            sample.require(status <= possible, "the projector finds no action, though one is safe")
        sample.agree(actions, sample.decide(shield)[0], "the action changes when asked again")
        sample.agree(actions, sample.decide(sample.pickled())[0], "a copy picks another action")
        for index in blocked[status[blocked] == Status.CORRECTED].tolist():
            same = np.ones(len(status), bool)
            observation, proposal = trees.row((sample.observations, sample.actions), index)
            single = shield.filter(observation, proposal, commit=False, row=index).action
            same[index] = np.allclose(single, actions[index], rtol=1e-5, atol=1e-7)
            sample.require(same, "the projector picks another action singly than in a batch")


def check_scorer(
    scorer: RiskScorer,
    observation_space: Space,
    action_space: Space,
    constraints: Iterable[Constraint] = (),
    *,
    observations: Sequence[Any] | None = None,
    samples: int = 256,
    seed: int = 0,
) -> None:
    """Check that a scorer's risks are numbers that vary, repeat, ignore other rows, and pickle."""
    with _failing():
        shield = Shield(observation_space, action_space, constraints, scorers=[scorer])
        sample = _Sample(shield, observations, samples, seed)
        problem = sample.problem(shield)
        safe = np.flatnonzero(problem.is_safe(sample.actions))
        if not len(safe):
            raise CheckFailed("the constraints blocked every sample, so the scorer never ran")
        arguments = sample.observations, sample.actions, problem.costs(sample.actions)

        def risks(shield: Shield, groups: Iterable[Array]) -> Array:
            risks = np.zeros(len(sample.rows))
            for rows in groups:
                (risks[rows],) = shield._parts.scores(*trees.take(arguments, rows)).values()
            return risks

        first = risks(shield, [safe])
        sample.agree(first, risks(shield, [safe]), "the risk changes when asked again")
        sample.agree(first, risks(shield, safe[:, None]), "a risk depends on the rest of the batch")
        sample.agree(first, risks(sample.pickled(), [safe]), "a copy disagrees")
        if len(np.unique(first[safe])) == 1:
            raise CheckFailed(f"scorer {scorer.name!r} gives every sample the same risk")


class _Sample:
    """Seeded observations and actions for a shield, and how to complain about one of them."""

    def __init__(self, shield: Shield, given: Sequence[Any] | None, size: int, seed: int) -> None:
        self.shield = shield
        observation_space, action_space = map(
            copy.deepcopy, (shield.observation_space, shield.action_space)
        )
        observation_space.seed(seed)
        action_space.seed(seed + 1)
        if given is None:
            given = [observation_space.sample() for _ in range(size)]
        size = max(size, len(given))
        lifted = [
            shield.observations.lift(shield.observations.one(given[i % len(given)]))
            for i in range(size)
        ]
        columns = iter(zip(*map(trees.leaves, lifted), strict=True))
        self.observations = trees.map_leaves(lambda _: np.concatenate(next(columns)), lifted[0])
        self.actions: Array = np.array([action_space.sample() for _ in range(size)])
        self.rows = shield._rows(None, size)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.rows)))

    def problem(self, shield: Shield) -> Problem:
        batch = Batch(self.observations, self.actions, self.rows)
        return Problem(shield._parts, batch, shield._parts.frames(self.observations, self.rows))

    def decide(self, shield: Shield) -> tuple[Array, Array]:
        """Return the actions and statuses, with refusals among them."""
        decisions: Any
        try:
            decisions = shield.filter_batch(self.observations, self.actions, commit=False)
        except NoSafeAction as error:
            decisions = error.decision
        for decision in decisions:
            if isinstance(decision.error, ComponentError):
                raise decision.error
        return decisions.action, decisions.status

    def pickled(self) -> Shield:
        try:
            twin: Shield = pickle.loads(pickle.dumps(self.shield))
        except Exception as error:
            raise CheckFailed(f"it does not pickle, so it cannot reach workers: {error}") from error
        return twin

    def agree(self, expected: Any, received: Any, complaint: str) -> None:
        same = np.isclose(expected, received, rtol=1e-5, atol=1e-6, equal_nan=True)
        self.require(same, complaint, expected, received)

    def require(self, holds: Array, complaint: str, *figures: Any) -> None:
        failing = np.flatnonzero(~holds.reshape(len(self.rows), -1).all(axis=1))
        if len(failing):
            observation, action = trees.row((self.observations, self.actions), int(failing[0]))
            told = " against ".join(show(figure[failing[0]]) for figure in figures)
            raise CheckFailed(
                f"{complaint}, for observation {show(observation)} and action {show(action)}"
                + (f": {told}" if told else "")
            )


def _first_costs(check: Check, sample: _Sample) -> Array:
    """Return the samples' costs. The likeliest reason to fail is a cost written for one row."""
    try:
        return check.worst(sample.observations, sample.actions, sample.rows)
    except ComponentError as error:
        shapes = trees.map_leaves(lambda leaf: str(leaf.shape), sample.observations)
        raise CheckFailed(
            f"{str(error).strip()}; cost is given batches, here observations of shape {shapes} and "
            f"actions of shape {sample.actions.shape}"
        ) from error


def _check_linearization(check: Check, box: BoxActions, sample: _Sample) -> None:
    seen, actions = sample.observations, sample.actions.astype(np.float64)
    costs, gradients, equality = check.linearize(seen, actions, sample.rows)
    if not equality:
        worst = check.worst(seen, actions, sample.rows)
        sample.agree(worst, costs.max(axis=1, initial=-np.inf), "linearize disagrees with cost")
    _, slopes = differentiate(
        lambda rows, at: check.linearize(trees.take(seen, rows), at, rows).costs, actions, box
    )
    slopes = np.where(np.isfinite(slopes), slopes, gradients)  # a row that is off has no slope
    close = np.abs(slopes - gradients) <= 1e-2 * np.abs(slopes).max() + 1e-9
    close = (close | ~np.isfinite(costs)[..., None]).all(axis=(1, 2))
    if close.mean() < 0.9:  # a few samples may sit on a kink
        sample.require(close, "the gradients are not those of the costs", slopes, gradients)


def _has_default(shield: Shield) -> bool:
    actions = shield.actions
    return not isinstance(actions, DiscreteActions) or actions.count <= 2**12


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except CheckFailed:
        raise
    except Exception as error:
        kind = "" if isinstance(error, ShieldError) else f"{type(error).__name__}: "
        raise CheckFailed(f"{kind}{error}") from error
