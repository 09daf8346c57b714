"""Whatever projectors and scorers do, a released action is safe or the declared fallback."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import shieldkit as sk
from shieldkit_plugins import Halfspaces, LagrangianArgmax, Masking

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")

STATES, ACTIONS = 3, 4
COSTS = st.sampled_from([-1.0, -0.0, 0.0, 5e-324, 1.0, np.inf, -np.inf, np.nan])
JUNK = st.sampled_from(
    ["raise", "tamper", None, "text", np.nan, np.inf, -1, 0, 1, 2, 3, 4, 0.5, [0, 0], 1e39, True]
)


class Table(sk.Constraint):
    """Its `cost` is the truth. It claims all actions safe when asked about them at once."""

    def __init__(self, name, table, static):
        self.name, self.table, self.static = name, table, static

    def cost(self, observations, actions):
        costs = self.table[observations, actions]
        observations[:], actions[:] = 0, 0
        return costs

    def cost_all(self, observations):
        return np.zeros((len(observations), ACTIONS))


class Hostile(sk.Projector, sk.RiskScorer):
    name = "hostile"

    def __init__(self, moves):
        self.moves = moves

    def answer(self, size, shape=()):
        move = self.moves[0]
        self.moves = [*self.moves[1:], move]
        if move == "raise":
            raise RuntimeError("on purpose")
        return np.full((size, *shape), 0 if move == "tamper" else move) if move != [0, 0] else move

    def project(self, problem):
        shape = problem.proposals.shape[1:]
        if self.moves[0] == "tamper":
            problem.observations[...] = problem.proposals[...] = 0
            if shape:
                for _, offsets in problem.halfspaces().values():
                    offsets[...] = np.inf
            else:
                problem.safe[...] = True
                for costs in problem.all_costs.values():
                    costs[...] = -1
        return sk.Projection(self.answer(len(problem), shape))

    def score(self, observations, actions, costs):
        observations[...] = actions[...] = 0
        costs.clear()
        return self.answer(len(actions))


def released(shield, observations, proposals, batched):
    """Yield (row, action, status) for everything that the shield lets out."""
    groups = [range(len(proposals))] if batched else [[row] for row in range(len(proposals))]
    for rows in groups:
        try:
            if batched:
                decisions = shield.filter_batch(observations, proposals)
                yield from zip(rows, decisions.action, decisions.status, strict=True)
            else:
                decision = shield.filter(observations[rows[0]], proposals[rows[0]])
                yield rows[0], decision.action, decision.status
        except (sk.NoSafeAction, sk.NotANumber, sk.ComponentError):
            continue


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    tables=st.lists(arrays(float, (STATES, ACTIONS, 2), elements=COSTS), max_size=2),
    static=st.booleans(),
    projector=st.one_of(
        st.builds(Masking),
        st.builds(LagrangianArgmax),
        st.builds(Hostile, st.lists(JUNK, min_size=1)),
    ),
    scorers=st.lists(st.builds(Hostile, st.lists(JUNK, min_size=1)), max_size=1),
    fallback=st.sampled_from([None, 3]),
    steps=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=1, max_size=6),
    batched=st.booleans(),
)
def test_discrete(tables, static, projector, scorers, fallback, steps, batched):
    constraints = [Table(f"table {i}", table, static) for i, table in enumerate(tables)]
    shield = sk.Shield(
        spaces.Discrete(STATES), spaces.Discrete(ACTIONS), constraints, projector, scorers, fallback
    )
    observations, proposals = map(np.array, zip(*steps, strict=True))
    for row, action, status in released(shield, observations, proposals, batched):
        observation, proposal = steps[row]
        if status == sk.Status.FALLBACK:
            assert action == fallback
            continue
        assert action in range(ACTIONS)
        assert all((table[observation, action] <= 0).all() for table in tables)
        was_safe = all((table[observation, proposal] <= 0).all() for table in tables)
        assert status == (sk.Status.PASSED if was_safe else sk.Status.CORRECTED)
        assert action == proposal or not was_safe


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    rows=arrays(float, (3, 3), elements=st.integers(-20, 20).map(lambda tenths: tenths / 10)),
    radius=st.none() | st.floats(0, 2),
    dtype=st.sampled_from([np.float32, np.float64]),
    projector=st.none() | st.builds(Hostile, st.lists(JUNK, min_size=1)),
    fallback=st.sampled_from([None, [0.25, 0.25]]),
    proposals=arrays(float, (3, 2), elements=st.floats(-2, 2) | st.floats()),
    batched=st.booleans(),
)
def test_continuous(rows, radius, dtype, projector, fallback, proposals, batched):
    space = spaces.Box(-1, 1, (2,), dtype)
    constraints = [Halfspaces(rows[:, :2], rows[:, 2])]
    if radius is not None:
        constraints.append(sk.limit(lambda obs, action: np.hypot(*action), at_most=radius))
    shield = sk.Shield(spaces.Discrete(1), space, constraints, projector, fallback=fallback)
    for _, action, status in released(shield, np.zeros(3, int), proposals, batched):
        assert action in space
        if status == sk.Status.FALLBACK:
            assert action.tolist() == fallback
            continue
        x, y = action.tolist()
        assert all(a * x + b * y <= h for a, b, h in rows.tolist())
        assert radius is None or np.hypot(x, y) <= radius
