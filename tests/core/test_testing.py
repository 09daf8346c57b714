"""The checkers accept the built-ins, and catch each way of breaking a contract."""

import itertools
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import shieldkit as sk
from shieldkit.testing import CheckFailed, check_constraint, check_projector, check_scorer
from shieldkit_plugins import ActionRate, Halfspaces, Lagrangian, LagrangianArgmax, Margin, Masking
from tests.worlds import Fuel, cliff_hazard

CLIFF = Discrete(48), Discrete(4)
PLANE = Box(-1, 1, (2,)), Box(-1, 1, (2,))
DISC = sk.limit(lambda obs, action: action @ action, at_most=0.5, name="disc")


def constraint(**members):
    def cost(self, observations, actions):
        return actions.reshape(len(actions), -1)[:, 0] - 0.5

    return type("Plugin", (sk.Constraint,), {"name": "plugin", "cost": cost} | members)()


def test_the_built_ins_pass():
    for each in (cliff_hazard(), Fuel(3)):
        check_constraint(each, *CLIFF)
    for each in (DISC, Halfspaces([[1, 1]], [0]), ActionRate(0.5)):
        check_constraint(each, *PLANE)
    for each in (Masking(), LagrangianArgmax()):
        check_projector(each, *CLIFF, [cliff_hazard()])
    check_projector(Lagrangian(), *PLANE, [DISC, Halfspaces([[1, 1]], [0])], samples=16)
    check_scorer(Margin(), *CLIFF, [cliff_hazard()])


def test_an_environment_may_stand_for_its_spaces_and_a_tripwire_may_ignore_the_action():
    check_constraint(cliff_hazard(), gym.make("CliffWalking-v1"))
    check_constraint(constraint(cost=lambda s, o, a: o - 24), *CLIFF, ignores_action=True)
    with pytest.raises(CheckFailed, match="give the action space too"):
        check_constraint(cliff_hazard(), CLIFF[0])


TICKS = itertools.count()


@pytest.mark.parametrize(
    ("members", "spaces", "message"),
    [
        ({"name": ""}, CLIFF, "needs a `name`"),
        ({"cost": lambda s, o, a: a > 0}, CLIFF, "use sk.allow"),
        ({"cost": lambda s, o, a: 0.0}, CLIFF, r"returned shape \(\)"),
        (
            {"cost": lambda s, o, a: np.where(o == 7, np.nan, a - 1)},
            CLIFF,
            "NaN, for observation 7",
        ),
        ({"cost": lambda s, o, a: a - next(TICKS)}, CLIFF, "changes when asked again"),
        ({"cost": lambda s, o, a: a - a.mean()}, CLIFF, "depends on the rest of the batch"),
        ({"cost": lambda s, o, a: -1.0 - a}, CLIFF, "allows all 256 samples"),
        ({"cost_all": lambda s, o: np.zeros((len(o), 4))}, CLIFF, "cost_all disagrees"),
        ({"safe_action": lambda s, o: np.full(len(o), 3)}, CLIFF, "never safe"),
        (
            {"explain": lambda s, o, a: 1 / 0},
            CLIFF,
            "raised ZeroDivisionError.* explain is given one",
        ),
        ({"cost": lambda s, o, a: o[0] + a[:, 0]}, PLANE, r"given batches, .* shape \(256, 2\)"),
        ({"cost": lambda s, o, a: o - 24}, CLIFF, "does not depend on the action"),
        ({"lock": threading.Lock()}, CLIFF, "does not pickle"),
        (
            {"linearize": lambda s, o, a: (a[:, :1] - 0.5, -np.ones((len(a), 1, 2)))},
            PLANE,
            "gradients are not those of the costs",
        ),
    ],
)
def test_a_faulty_constraint_is_caught(members, spaces, message):
    with pytest.raises(CheckFailed, match=message):
        check_constraint(constraint(**members), *spaces)


@pytest.mark.parametrize(
    ("project", "message"),
    [
        (lambda p: sk.Projection(p.proposals), "an action that a constraint rejects"),
        (lambda p: sk.Projection(p.proposals, np.zeros(len(p), bool)), "though one is safe"),
        (
            lambda p: sk.Projection(np.full(len(p), next(TICKS) % 2)),
            "when asked again|a copy picks",
        ),
        (lambda p: sk.Projection(np.full(len(p), int(len(p) > 1))), "singly than in a batch"),
        (lambda p: 1 / 0, "projector 'plugin' raised ZeroDivisionError"),
    ],
)
def test_a_faulty_projector_is_caught(project, message):
    members = {"name": "plugin", "project": lambda self, problem: project(problem)}
    rule = sk.allow(lambda obs, action: action < 2)
    with pytest.raises(CheckFailed, match=message):
        check_projector(type("Plugin", (sk.Projector,), members)(), *CLIFF, [rule])


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda actions: actions * np.nan, "returned NaN"),
        (lambda actions: actions * 0, "the same risk"),
        (lambda actions: actions / (actions.max() + 1), "depends on the rest of the batch"),
    ],
)
def test_a_faulty_scorer_is_caught(score, message):
    members = {"name": "plugin", "score": lambda self, obs, actions, costs: score(actions)}
    with pytest.raises(CheckFailed, match=message):
        check_scorer(type("Plugin", (sk.RiskScorer,), members)(), *CLIFF)
