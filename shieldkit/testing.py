"""Checks for plugin authors. Each raises `CheckFailed`, naming the broken promise and an example.

They draw seeded samples from the spaces. Pass `observations=` where few samples would be realistic.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shieldkit.constraint import Constraint, offered
from shieldkit.correction import hints
from shieldkit.correction.graphs import offered_graphs
from shieldkit.correction.problem import Problem
from shieldkit.correction.projector import Projector, RiskScorer
from shieldkit.decision import Status
from shieldkit.errors import ComponentError, NoSafeAction, ShieldError
from shieldkit.kernel.blueprint import BoundConstraint
from shieldkit.kernel.forms import Form
from shieldkit.kernel.inputs import Batch
from shieldkit.layers import single_spaces
from shieldkit.lent_state import first_state
from shieldkit.shield import Shield
from shieldkit.spaces import BoxActions, DiscreteActions, MixedActions, trees
from shieldkit.spaces.differences import differentiate
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

__all__ = ["CheckFailed", "check_constraint", "check_projector", "check_scorer"]

Space = spaces.Space[Any]

_MOST_STEPS = 256  # through which a constraint's state is driven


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
    """Check a constraint's costs, its hints, its state, and that it pickles.

    Costs must be numbers, the same when asked again, and independent of the batch's other rows.
    Some sampled action must be allowed, and some blocked.

    Args:
        constraint: The constraint, before any shield has bound it.
        observation_space: The space, or an environment in place of both spaces.
        action_space: Leave it out if an environment is given.
        ignores_action: The constraint is a tripwire, so its cost need not depend on the action.
        observations: Observations to use, where few samples of the space would be realistic.
        samples: How many pairs of an observation and an action are tried.
        seed: Of the samples.

    Raises:
        CheckFailed: The message names the broken promise, and gives an example.

    Examples:
        >>> import operator
        >>> from gymnasium.spaces import Discrete
        >>> import shieldkit as sk
        >>> from shieldkit.testing import check_constraint
        >>> check_constraint(sk.allow(operator.ge), Discrete(5), Discrete(3))
    """
    with _failing():
        if isinstance(env := observation_space, spaces.Space):
            if action_space is None:
                raise CheckFailed("give the action space too, or an environment in place of both")
            shield = Shield(env, action_space, [constraint])
        else:
            shield = Shield(*single_spaces(env), [constraint], env=env)
        sample = _Sample(shield, observations, samples, seed)
        (bound,), batch = shield._gate.blueprint.constraints, sample.batch
        if bound.commit is not None:
            _drive_state(sample)
        # The plain form, so that no table or compiled loop hides what the constraint itself does.
        form, actions, rows = (
            Form(bound.source, batch.spaces, first_state(bound.source)[1]),
            sample.actions,
            sample.rows,
        )

        costs = _first_costs(form, sample)
        sample.require(~np.isnan(costs), "the cost is NaN")
        sample.agree(costs, form.worst(batch, None, actions), "cost changes when asked again")
        alone = [form.worst(batch, row, actions[row]).item() for row in rows[:, None]]
        sample.agree(costs, alone, "a row's cost depends on the rest of the batch")
        _check_hints(bound, form, sample)
        for case in batch.cases(np.flatnonzero(costs > 0)[:8]) if bound.explain else ():
            given = case.observation, form.argument_one(case.proposal)
            try:
                form.call(case.states.get(bound.name), bound.source.explain, *given)
            except ComponentError as error:
                raise CheckFailed(f"{error}; explain is given one observation") from error

        (twin,) = sample.pickled()._gate.blueprint.constraints
        sample.agree(costs, twin.form.worst(batch, None, actions), "a copy disagrees")
        if (costs <= 0).all() or (costs > 0).all():
            raise CheckFailed(
                f"{form.label} {'allows' if costs[0] <= 0 else 'blocks'} all {len(costs)} samples;"
                " a cost <= 0 means safe. If that is right, pass observations= near the boundary"
            )
        others = (form.worst(batch, None, np.roll(actions, n, axis=0)) for n in range(1, 33))
        if not ignores_action and all(np.array_equal(costs, other) for other in others):
            raise CheckFailed(
                f"the cost of {form.label} does not depend on the action, so where it blocks one "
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

    Args:
        projector: The projector, before any shield has bound it.
        observation_space: That of the shield in which it is tried.
        action_space: That of the same shield.
        constraints: They must block some of the sampled actions.
        observations: As for `check_constraint`, and so are `samples` and `seed`.
    """
    with _failing():
        constraints = list(constraints)
        shield = Shield(observation_space, action_space, constraints, projector)
        sample = _Sample(shield, observations, samples, seed)
        actions, status = sample.decide(shield)
        if not status.any():
            raise CheckFailed("the constraints blocked no sample, so the projector never ran")
        problem = sample.problem().take(blocked := np.flatnonzero(status))
        answers, found, _ = shield.projector.project(problem)
        claimed = np.arange(len(blocked)) if found is None else np.flatnonzero(found)
        if len(claimed):
            kept = np.ones(len(status), bool)
            kept[blocked[claimed]] = problem.take(claimed).is_safe(np.asarray(answers)[claimed])
            sample.require(kept, "the projector offers an action that a constraint rejects")
        if _has_default(shield):
            _, possible = sample.decide(Shield(observation_space, action_space, constraints))
            sample.require(status <= possible, "the projector finds no action, though one is safe")
        sample.agree(actions, sample.decide(shield)[0], "the action changes when asked again")
        sample.agree(actions, sample.decide(sample.pickled())[0], "a copy picks another action")
        for index in blocked[status[blocked] == Status.CORRECTED].tolist():
            same = np.ones(len(status), bool)
            observation, proposal = trees.row((sample.observations, sample.proposals), index)
            single = shield.filter(observation, proposal, commit=False, row=index).action
            single = shield.actions.flatten(single, None, "the action")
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
    """Check that a scorer's risks are numbers that vary, repeat, ignore other rows, and pickle.

    Args:
        scorer: The scorer, before any shield has bound it.
        observation_space: That of the shield in which it is tried.
        action_space: That of the same shield.
        constraints: Any that the scorer needs. They must allow some of the sampled actions.
        observations: As for `check_constraint`, and so are `samples` and `seed`.
    """
    with _failing():
        shield = Shield(observation_space, action_space, constraints, scorers=[scorer])
        sample = _Sample(shield, observations, samples, seed)
        problem = sample.problem()
        safe = np.flatnonzero(problem.is_safe(sample.actions))
        if not len(safe):
            raise CheckFailed("the constraints blocked every sample, so the scorer never ran")
        arguments = sample.actions, problem.costs(sample.actions)

        def risks(shield: Shield, groups: Iterable[Array]) -> Array:
            risks = np.zeros(len(sample.rows))
            for rows in groups:
                scores = shield._gate.blueprint.corrector.scores
                (risks[rows],) = scores(sample.batch, rows, *trees.take(arguments, rows)).values()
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
        space, drawn = shield.actions, [action_space.sample() for _ in range(size)]
        #: As the kernel holds them, and as a caller gives them.
        self.actions: Array = np.array([space.flatten(one, None, "a sample") for one in drawn])
        self.proposals = space.value(self.actions)
        self.rows = np.arange(size)
        self.batch = Batch(
            shield._gate.blueprint.spaces, self.observations, self.actions, self.rows
        )
        shield._gate.standing.locate(self.batch)

    def problem(self) -> Problem:
        return Problem(self.shield._gate.blueprint, self.batch, self.rows)

    def decide(self, shield: Shield) -> tuple[Array, Array]:
        """Return the actions and statuses, with refusals among them."""
        decisions: Any
        try:
            decisions = shield.filter_batch(self.observations, self.proposals, commit=False)
        except NoSafeAction as error:
            decisions = error.decision
        for decision in decisions:
            if isinstance(decision.error, ComponentError):
                raise decision.error
        actions = trees.flat_rows(decisions.action) if shield.actions.mixed else decisions.action
        return actions, decisions.status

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
            observation, action = trees.row((self.observations, self.proposals), int(failing[0]))
            told = " against ".join(show(figure[failing[0]]) for figure in figures)
            raise CheckFailed(
                f"{complaint}, for observation {show(observation)} and action {show(action)}"
                + (f": {told}" if told else "")
            )


def _first_costs(form: Form, sample: _Sample) -> Array:
    """Return the samples' costs. The likeliest reason to fail is a cost written for one row."""
    try:
        return form.worst(sample.batch, None, sample.actions)
    except ComponentError as error:
        given = sample.observations, sample.proposals
        shapes = trees.map_leaves(lambda leaf: str(leaf.shape), given)
        raise CheckFailed(
            f"{str(error).strip()}; cost is given batches, here observations of shape {shapes[0]} "
            f"and actions of shape {shapes[1]}"
        ) from error


def _drive_state(sample: _Sample) -> None:
    """Commit sampled actions, from none in the first row to many in the last."""
    monitors, batch, size = sample.shield._gate.monitors, sample.batch, len(sample.rows)
    ((name, initial),) = trees.copy(dict(batch.states)).items()
    # Doubling, so that both the early states and the end of a long budget are among the samples.
    steps = np.geomspace(1, _MOST_STEPS + 1, size).astype(int) - 1
    for step in range(_MOST_STEPS):
        rows = np.flatnonzero(steps > step)
        states, failures = monitors.after_commit(
            batch.part(rows), sample.actions[(rows + step + 1) % size]
        )
        for error in failures.values():
            raise error
        if states:
            sample.shield._gate.standing.slide(batch.row[rows], states)
            batch.states[name][rows] = states[name]
    if np.array_equal(initial, batch.states[name], equal_nan=True):
        raise CheckFailed(
            f"the state of constraint {name!r} is unchanged after {_MOST_STEPS} steps; `commit` "
            "must return the next state"
        )


def _check_hints(bound: BoundConstraint, form: Form, sample: _Sample) -> None:
    batch, rows, space = sample.batch, sample.rows, sample.shield.actions
    if isinstance(space, DiscreteActions) and (hint := offered(bound.source, "cost_all", "cost")):
        hinted = hints.all_costs(replace(bound, cost_all=hint), batch, rows)
        sample.agree(form.worst_all(batch, rows), hinted, "cost_all disagrees with cost")
    if isinstance(space, BoxActions) and bound.linearize:
        _check_linearization(bound, space, sample)
    for name, offer in offered_graphs(sample.shield._gate.blueprint, batch, None).items():
        if not offer.defines and not offer.graph.equality:
            actions = np.array(sample.actions, np.float64).reshape(len(rows), -1)
            hinted = offer.graph.costs(*offer[1:3], actions).max(axis=1, initial=-np.inf)
            real = form.worst(batch, None, sample.actions)
            sample.agree(real, hinted, f"the graph of {name!r} disagrees with cost")
    if (believed := hints.safe_action(bound, batch, rows)) is not None and bound.initial is None:
        safe = form.worst(batch, None, space.settle(believed, None)[0]) <= 0
        if not safe.any():
            sample.require(safe, "its safe_action is never safe")


def _check_linearization(bound: BoundConstraint, box: BoxActions, sample: _Sample) -> None:
    batch, actions = sample.batch, sample.actions.astype(np.float64)
    costs, gradients, equality = hints.linearize(bound, batch, sample.rows, actions)
    if not equality:
        worst = bound.form.worst(batch, None, actions)
        sample.agree(worst, costs.max(axis=1, initial=-np.inf), "linearize disagrees with cost")
    _, slopes = differentiate(
        lambda rows, at: hints.linearize(bound, batch, rows, at).costs, actions, box
    )
    if isinstance(box, MixedActions):  # a step of one, or of none, tells no slope
        slopes = np.where(box.whole, gradients, slopes)
    slopes = np.where(np.isfinite(slopes), slopes, gradients)  # a row that is off has no slope
    close = np.abs(slopes - gradients) <= 1e-2 * np.abs(slopes).max() + 1e-9
    close = (close | ~np.isfinite(costs)[..., None]).all(axis=(1, 2))
    if close.mean() < 0.9:  # a few samples may sit on a kink
        sample.require(close, "the gradients are not those of the costs", slopes, gradients)


def _has_default(shield: Shield) -> bool:
    actions = shield.actions
    if isinstance(actions, MixedActions):
        return actions.combinations <= 2**12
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
