"""What the look-ahead constraints read from a `step`, and when they call it wrong."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit_plugins import BackupRollout, Barrier, Dynamics, Halfspaces

PLANE, NUDGE = spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (2,))


def fence(seen):
    return seen[:, :1] - 1


def barrier(step, cost=fence, **options):
    return Barrier(step, cost, 0.5, **options)


def rollout(step, cost=fence, **options):
    return BackupRollout(step, cost, np.zeros_like, 5, **options)


either = pytest.mark.parametrize("ahead", [barrier, rollout])


def reports(constraint, before, action, after, done=False):
    (bound,) = sk.Shield(PLANE, NUDGE, [constraint]).constraints
    outcome = sk.Outcome(*(np.array([value]) for value in (before, action, after, 0.0, done)))
    bound.observe(outcome)
    return len(outcome.reports)


@either
def test_the_members_of_a_step_are_read_once(ahead):
    class Fitted:
        error_tolerance = 0.5
        __call__ = staticmethod(np.add)

        def error_margin(self, cost, horizon, backup):
            return 0.125

        def untried(self, actions):
            return actions[:, 1] > 0.5

    step = Fitted()
    constraint = ahead(step)
    step.untried = None
    assert (constraint.margin, constraint.tolerance) == (0.125, 0.5)
    shield = sk.Shield(PLANE, NUDGE, [constraint])
    assert 0 <= shield.filter([0.0, 0.0], [0.0, 1.0]).action[1] <= 0.5


@either
def test_a_record_adds_them_to_a_plain_function(ahead):
    record = Dynamics(np.add, error_tolerance=0.25, observation_space=spaces.Box(0, 1, (3,)))
    assert Dynamics.of(record) is record and ahead(record).tolerance == 0.25
    with pytest.raises(sk.ConfigError, match="was fitted to observations"):
        sk.Shield(PLANE, NUDGE, [ahead(record)])
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.error_tolerance = 1
    with pytest.raises(sk.ConfigError, match="error_margin must be a function.*received 0.1"):
        Dynamics(np.add, error_margin=0.1)


@either
@pytest.mark.parametrize(
    "options", [{}, {"margin": 0.1}, {"margin": [0, 0.1], "labels": ["a", "b"]}]
)
def test_a_cost_with_no_columns_passes(ahead, options):
    walls = []
    constraint = ahead(np.add, lambda seen: seen[:, :1] - np.array(walls), **options)
    shield = sk.Shield(PLANE, NUDGE, [constraint, Halfspaces([[0, 1]], [0.5])])
    assert shield.filter([0.5, 0.0], [1.0, 0.0]).status == sk.Status.PASSED
    shield.observe([1.5, 0.0], 0.0, False)
    assert shield.filter([0.5, 0.0], [1.0, 1.0]).action == pytest.approx([1, 0.5])
    assert shield.constraints[0].findings() == []
    walls += [1.0, 2.0]
    assert shield.filter([0.5, 0.0], [1.0, 0.0]).action[0] <= 0.5


def stiff(seen, actions):
    return np.column_stack([seen[:, 0], 1e4 * (seen[:, 0] - 0.3)])


def switching(seen, actions):
    return np.column_stack([seen[:, 0], seen[:, 0] > 0.3])


@either
@pytest.mark.parametrize("step", [stiff, switching])
def test_rounding_that_the_dynamics_amplify_is_no_contradiction(ahead, step):
    exact = np.array([[0.3, 0.0]])
    before, after = exact[0].astype(np.float32), step(exact, None)[0].astype(np.float32)
    assert abs(step(before[None].astype(float), None)[0, 1] - after[1]) > 1e-4
    assert reports(ahead(step), before, [0.0, 0.0], after) == 0
    assert reports(ahead(step), before, [0.0, 0.0], after + 3) == 1


@either
@pytest.mark.parametrize("margin", [0, 0.1])
@pytest.mark.parametrize(
    ("action", "after", "done", "count"),
    [
        (0.25, 0.25, True, 0),
        (0.25, 0.75, False, 1),
        (0.25, 0.75, True, 0),  # it ends safely, though not as predicted
        (0.25, 1.25, True, 1),  # it ends in harm that was not foreseen
        (-2.0, 0.75, False, 0),  # the action lay outside the bounds
    ],
)
def test_what_counts_as_a_contradiction(ahead, margin, action, after, done, count):
    constraint = ahead(np.add, margin=margin)
    assert reports(constraint, [0.0, 0.0], [action, 0.0], [after, 0.0], done) == count


@pytest.mark.parametrize(("after", "count"), [(0.5, 0), (1.5, 1)])
def test_a_limit_that_comes_into_view_need_only_hold(after, count):
    def in_view(seen):
        return np.where(seen[:, 0] > 0.49, seen[:, 0] - 1, -np.inf)

    constraint = rollout(np.add, in_view, margin=0.1, tolerance=2)
    assert reports(constraint, [0.0, 0.0], [0.48, 0.0], [after, 0.0]) == count
