"""The operators over time, held to a reading of the whole history."""

import itertools
import math
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit.kernel.windows import Windows
from tests.rules.readings import INITIAL, applied, edge, held, name, previous, summed, truths

OBSERVED = spaces.Box(-9, 9, (2,), np.float64)
SWITCHES = spaces.MultiDiscrete([2, 3])
NAMES = {"observation_names": ["x", "y"], "action_names": ["a", "b"], "step_seconds": 900}
EVERY = list(itertools.product(range(2), range(3)))


def values(observation, action):
    return dict(zip("xyab", [*map(float, observation), *map(int, action)], strict=True))


def reading_of(holds, when):
    return holds if when is None else applied("{}{}", lambda h, w: h or not w, holds, when)


def shield_for(holds, when, actions=SWITCHES, **options):
    rule = sk.rule(holds.text, when=when and when.text, name="rule")
    try:
        return sk.Shield(OBSERVED, actions, [rule], initial=INITIAL, **NAMES, **options)
    except sk.ConfigError as error:
        assume("never a number" not in str(error))
        raise


@settings(max_examples=80, deadline=None, derandomize=True)
@given(truths(3, True), st.none() | truths(1, True), st.integers(0, 2**32), st.booleans())
def test_every_action_is_judged_as_the_whole_history_says(holds, when, seed, batched):
    shield, rng = shield_for(holds, when, fallback=[0, 0]), np.random.default_rng(seed)
    reading, histories = reading_of(holds, when), [[], [], []]
    for _ in range(14):
        observations = rng.choice(
            [0, 1, 2, 4.5, -1, np.nan], (3, 2), p=[0.3, 0.3, 0.2, 0.1, 0.08, 0.02]
        )
        proposals = rng.integers([2, 3], size=(3, 2))
        allowed = [
            [a for a in EVERY if reading.verdict([*history, values(seen, a)])]
            * (not np.isnan(seen).any())
            for history, seen in zip(histories, observations, strict=True)
        ]
        masks = shield.mask(observations)
        assert [[*zip(*mask.nonzero(), strict=True)] for mask in masks] == allowed
        if batched:
            decisions = list(shield.filter_batch(observations, proposals))
        else:
            decisions = [shield.filter(observations[n], proposals[n], row=n) for n in range(3)]
        for row, decision in enumerate(decisions):
            assert (decision.status == sk.Status.PASSED) == (tuple(proposals[row]) in allowed[row])
            assert decision.status == sk.Status.FALLBACK or tuple(decision.action) in allowed[row]
            histories[row].append(values(observations[row], decision.action))
            if rng.random() < 0.08:
                shield.reset([row])
                histories[row].clear()


class Idle(sk.Projector):
    name = "idle"

    def project(self, problem):
        return sk.Projection(problem.proposals, np.zeros(len(problem), bool))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(truths(3, True), st.none() | truths(2, True), st.integers(0, 2**32))
def test_the_costs_of_numbers_have_the_sign_that_the_history_says(holds, when, seed):
    """On a `Box` the costs are built otherwise, so that a solver can follow them."""
    actions = spaces.Box(0, 2, (2,), np.float64)
    shield = shield_for(holds, when, actions, shadow=True, projector=Idle())
    rng, history = np.random.default_rng(seed), []
    for _ in range(12):
        observation, action = rng.choice([0, 1, 2, 4.5, -1], 2), rng.integers(3, size=2)
        history.append(values(observation, action))
        decision = shield.filter(observation, action.astype(float))
        cost = decision.costs["rule"]
        assert (None if math.isnan(cost) else cost <= 0) == reading_of(holds, when).verdict(history)
        assert not cost > 0 or "no explanation" not in decision.details["rule"]


class Wanderer(gym.Env):
    """Ends its episodes at random, and keeps what really happened in each."""

    observation_space, action_space = OBSERVED, SWITCHES

    def __init__(self):
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes.append([])
        return self._next(), {}

    def step(self, action):
        self.episodes[-1].append(values(self.seen, action))
        return self._next(), 0.0, self.np_random.random() < 0.1, False, {}

    def _next(self):
        self.seen = self.np_random.integers(3, size=2).astype(float)
        return self.seen


A, B, X = name("a"), name("b"), name("x")
OFF = applied("not {}", lambda a: not a, A)
USUAL = {
    "rest": (held(OFF, 3), edge("rose", A)),
    "starts": (applied("{} <= 2", lambda n: n <= 2, summed("count", edge("rose", A), 12)), None),
    "energy": (
        applied(
            "{} <= 5", lambda n: n <= 5, summed("total", applied("{} * {}", np.multiply, B, X), 5)
        ),
        None,
    ),
    "ramp": (applied("{} - {} <= 1", lambda b, last: b - last <= 1, B, previous(B)), None),
}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_vector_environments_keep_each_history_apart_through_resets(mode):
    def breaches(rules):
        plants = SyncVectorEnv([Wanderer] * 4, autoreset_mode=mode)
        harms = [sk.rule("prev(x) * b < 4", name="surge"), sk.rule("total(a, 4) < 3", name="wear")]
        env = sk.wrap(plants, rules, initial=INITIAL, violation=harms, **NAMES)
        env.reset(seed=0)
        rng, wrongly_blocked = np.random.default_rng(0), 0
        for _ in range(150):
            proposals = rng.integers([2, 3], size=(4, 2))
            fine = [
                all(
                    reading_of(*r).verdict([*p.episodes[-1], values(p.seen, a)])
                    for r in USUAL.values()
                )
                for p, a in zip(plants.envs, proposals, strict=True)
            ]
            _, _, ended, _, info = env.step(proposals)
            wrongly_blocked += np.count_nonzero(fine & (info["shield"]["status"] != 0))
            if mode == AutoresetMode.DISABLED and ended.any():
                env.reset(options={"reset_mask": ended})
        assert not wrongly_blocked
        pasts = [e[: n + 1] for p in plants.envs for e in p.episodes for n in range(len(e))]
        assert env.shield.stats.by_harm == {
            "surge": sum(past[-1]["x"] * past[-1]["b"] >= 4 for past in pasts),
            "wear": sum(sum(step["a"] for step in past[-4:]) >= 3 for past in pasts),
        }
        return [
            sum(not reading_of(*rule).verdict(past) for past in pasts) for rule in USUAL.values()
        ]

    rules = [sk.rule(h.text, when=w and w.text, name=key) for key, (h, w) in USUAL.items()]
    assert breaches(rules) == [0, 0, 0, 0]
    assert min(breaches([])) > 0


@pytest.mark.parametrize(
    ("text", "later"),
    [
        ("not held(x > 5, 3)", 3),
        ("count(x > 5, 3) < 9", 2),
        ("total(max(x, 0), 4) < 9", 3),
        ("not prev(x > 5)", 1),
        ("not fell(x > 5)", 1),
        ("prev(count(x > 5, 3)) < 9", 3),
    ],
)
def test_a_nan_blocks_until_it_has_left_the_window(text, later):
    shield = sk.Shield(OBSERVED, SWITCHES, [sk.rule(text)], fallback=[0, 0], **NAMES)
    readings = [0, np.nan] + [0] * 5
    blocked = [bool(shield.filter(np.array([x, 0.0]), [1, 1]).status) for x in readings]
    assert blocked == [False, True] + [True] * later + [False] * (5 - later)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 50])
def test_a_sum_forgets_huge_values_and_nan_as_they_leave_the_window(length):
    rng, windows, past = np.random.default_rng(length), Windows({0: length}, np.zeros(2), ""), []
    for _ in range(3000):
        rare = rng.choice([1e20, -1e20, np.nan, np.inf])
        past.append(rare if rng.random() < 0.1 / length else rng.normal() * (rng.random() < 0.7))
        state = np.array([[past[-1], np.nan]])
        windows.slide(0, state)
        window = np.array(past[-length:])
        if np.isfinite(window).all():
            assert abs(state[0, 1] - math.fsum(window)) <= 4e-16 * length * abs(window).max()
        else:
            np.testing.assert_equal(state[0, 1], window.sum())


def test_a_total_that_is_at_its_limit_always_leaves_zero_allowed():
    """Adding the same values in another order may round a total up, past the limit."""
    rule = sk.rule("total(a, 9) <= 1.7")
    shield = sk.Shield(OBSERVED, spaces.Box(0, 1, (1,), np.float64), [rule], action_names=["a"])
    rng, past = np.random.default_rng(0), []
    for _ in range(800):
        past.append(shield.filter(np.zeros(2), rng.random(1) * (rng.random() < 0.6)).action[0])
        assert math.fsum(past[-9:]) <= 1.7 + 1e-15
    assert shield.stats.interventions > 150


@pytest.mark.parametrize("text", ["held(a, {})", "count(a, {}) <= 3", "total(b, {}) <= 9"])
def test_the_state_that_is_copied_does_not_grow_with_the_window(text):
    shields = (sk.Shield(OBSERVED, SWITCHES, sk.rule(text.format(n)), **NAMES) for n in (2, 10**6))
    assert [shield.constraints[0].initial_state().size for shield in shields] == [2, 2]


def test_trials_change_nothing_and_a_pickled_shield_remembers_its_windows():
    shield = sk.Shield(OBSERVED, SWITCHES, [sk.rule("total(b, 5) <= 4")], **NAMES)
    seen = np.zeros(2)
    for _ in range(2):
        shield.filter(seen, [0, 2], commit=False)
        assert shield.filter(seen, [0, 2]).status == sk.Status.PASSED
    for each in (pickle.loads(pickle.dumps(shield)), shield):
        assert [each.filter(seen, [0, 2]).action[1] for _ in range(5)] == [0, 0, 0, 2, 2]


class Holder(sk.Constraint):
    """Passes a rule's state on, as a plugin that adds to another constraint would."""

    name = "holder"

    def __init__(self, inner):
        self.inner = inner

    def bind(self, context):
        return Holder(self.inner.bind(context))

    def cost(self, observations, actions):
        return self.inner.cost(observations, actions)

    def initial_state(self):
        return self.inner.initial_state()

    def commit(self, observations, actions):
        return self.inner.commit(observations, actions)


def test_a_rule_keeps_its_windows_and_parameters_inside_another_constraint():
    rules = [Holder(sk.rule("total(b, 3) <= cap")), sk.rule("held(not a, 2)", when="a")]
    shield = sk.Shield(OBSERVED, SWITCHES, rules, parameters={"cap": 4}, **NAMES)
    passed = [shield.filter(np.zeros(2), [0, 2]).status == sk.Status.PASSED for _ in range(5)]
    assert passed == [True, True, False, True, True]


def test_a_rule_with_a_window_passes_the_checks_for_plugins():
    rule = sk.rule("total(action[1], 4) <= 4")
    sk.testing.check_constraint(rule, OBSERVED, SWITCHES)


@pytest.mark.parametrize(
    ("window", "seconds", "steps"),
    [("1 h 30 min", 900, 6), ("0.3s", 0.1, 3), ("50 ms", 1 / 60, 3), ("2 days", 3600, 48)],
)
def test_a_duration_is_so_many_steps(window, seconds, steps):
    rule = sk.rule(f"held(not action, '{window}')", when="action")
    shield = sk.Shield(OBSERVED, spaces.Discrete(2), [rule], step_seconds=seconds)
    assert [shield.filter(np.zeros(2), 1).action for _ in range(steps + 1)] == [0] * steps + [1]
