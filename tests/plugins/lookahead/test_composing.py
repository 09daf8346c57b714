"""Rollouts obey the shield's other hard constraints."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_plugins import ActionRate, Avoid, BackupRollout, Barrier

LINE = spaces.Box(-50.0, 50.0, (2,), np.float64)
THRUST = spaces.Box(-1.0, 1.0, (1,))
LEVEL, PUMP = spaces.Box(-50.0, 50.0, (1,), np.float64), spaces.Discrete(2)


def move(seen, actions):
    speed = seen[:, 1] + 0.1 * actions[:, 0]
    return np.column_stack((seen[:, 0] + 0.1 * speed, speed))


def can_stop(**options):
    return BackupRollout(move, lambda s: s[:, 0] - 3, lambda s: -2 * s[:, 1:] - 0.2, 60, **options)


def drain(seen, pumping):
    return seen + np.where(pumping[:, None] == 1, 2.0, -1.0)


def stays_full(**options):
    return BackupRollout(drain, lambda s: 0.5 - s, lambda s: np.ones(len(s), int), 12, **options)


def run(constraints, sides, step, start, proposals, **options):
    """Return the plant's states and the executed actions."""
    shield, states, actions = sk.Shield(*sides, constraints, **options), [np.array(start)], []
    for proposal in proposals:
        actions.append(shield.filter(states[-1], proposal).action)
        states.append(step(states[-1][None], np.array([actions[-1]]))[0])
    return np.array(states), np.array(actions)


def blind_to_others(constraint):
    class Alone(type(constraint)):
        def bind(self, context):
            return super().bind(sk.Context(context.observations, context.actions))

    constraint.__class__ = Alone
    return constraint


@pytest.mark.parametrize("options", [{}, {"static": True}, {"trace": False}])
def test_a_backup_brakes_as_fast_as_a_rate_limit_allows(options):
    job = (LINE, THRUST), move, [0.0, 0.0], [[1.0]] * (22 if "trace" in options else 50)
    states, actions = run([can_stop(**options), ActionRate(0.2, 0.0)], *job)
    assert (2.9 if "trace" not in options else 1) < states[:, 0].max() <= 3
    assert np.abs(np.diff(actions[:, 0].astype(float))).max() <= 0.2
    with pytest.raises(sk.NoSafeAction):
        run([blind_to_others(can_stop()), ActionRate(0.2, 0.0)], *job[:3], [[1.0]] * 50)


@pytest.mark.parametrize("options", [{}, {"trace": False}])
def test_a_pump_is_not_stopped_when_its_rest_would_empty_the_tank(options):
    rest = sk.rule("held(not action, 5)", when="rose(action)", name="rest")
    job = (LEVEL, PUMP), drain, [9.0], [0] * 40
    states, actions = run([stays_full(**options), rest], *job)
    assert states.min() == 1
    gaps = np.diff(np.flatnonzero(actions))
    assert ((gaps == 1) | (gaps > 5)).all() and (gaps > 5).any()
    with pytest.raises(sk.NoSafeAction):
        run([blind_to_others(stays_full()), rest], *job)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 1), max_size=14), st.integers(4, 20), st.booleans())
def test_windows_slide_along_a_rollout_as_they_will_in_the_shield(past, window, trace):
    most = window // 2
    duty = sk.rule(f"count(action, {window}) <= most")
    tank = stays_full(trace=trace)
    shield = sk.Shield(LEVEL, PUMP, [duty, tank], parameters={"most": most})
    for action in past:
        shield.override([40.0], action)
    if any(sum(past[max(0, end - window) : end]) > most for end in range(len(past) + 1)):
        return

    def by_hand(level, action):
        taken = list(past)
        for step in range(12):
            allowed = sum(taken[max(0, len(taken) - window + 1) :]) < most
            if step == 0 and action and not allowed:
                return False
            taken.append(action if step == 0 else int(allowed))
            if (level := level + 3 * taken[-1] - 1) < 0.5:
                return False
        return True

    for level in range(1, 9):
        assert shield.mask([float(level)]).tolist() == [by_hand(level, 0), by_hand(level, 1)]


def test_a_changed_parameter_reaches_the_rollouts():
    cap = sk.rule("abs(action[0]) <= cap")
    shield = sk.Shield(LINE, THRUST, [cap, can_stop(static=True)], parameters={"cap": 1.0})
    assert shield.filter([1.5, 1.0], [0.2], commit=False).status == sk.Status.PASSED
    shield.update(parameters={"cap": 0.35})
    assert list(shield.filter([1.5, 1.0], [0.2]).details) == ["backup_rollout"]


def test_a_rule_that_cannot_be_traced_is_obeyed_and_named():
    dry = sk.allow(lambda seen, pumping: not pumping or np.sort(seen)[0] > 3, name="dry")
    shield = sk.Shield(LEVEL, PUMP, [dry, stays_full()])
    assert any("it must obey 'dry'" in (each.reason or "") for each in shield.compilations())
    assert shield.mask([[5.0], [4.0]]).tolist() == [[True, True], [False, True]]


def test_a_rule_that_the_recovery_would_break_is_named():
    busy = sk.rule("observation[0] < 20", name="full")
    shield = sk.Shield(LEVEL, PUMP, [busy, stays_full()], fallback=0)
    assert "would have to break 'full'" in shield.filter([15.0], 1).details["backup_rollout"]


def test_soft_rules_are_no_part_of_a_rollout():
    never = sk.soft(sk.rule("not action"))
    assert sk.Shield(LEVEL, PUMP, [never, stays_full()]).mask([2.0]).all()


class Earned(sk.Constraint):
    name = "earned"

    def initial_state(self):
        return 0.0

    def cost(self, observations, actions):
        return actions - self.state

    def observe(self, outcome):
        return self.state + outcome.reward


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (Earned(), "cannot plan around 'earned'"),
        (Avoid(drain, lambda s: s - 40), "one `cost`"),
        (Barrier(drain, lambda s: s - 40, 1, delay=1), "a plant has one delay"),
    ],
)
def test_what_cannot_be_composed_is_refused_when_the_shield_is_built(other, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        sk.Shield(LEVEL, PUMP, [stays_full(), other])


def test_a_plugin_that_passes_on_only_the_cost_works_beside_a_rule_with_state():
    class Holder(sk.Constraint):
        name, looks_ahead = "holder", True

        def bind(self, context):
            self.held = can_stop().bind(context)
            return self

        def cost(self, observations, actions):
            return self.held.cost(observations, actions)

    alone = sk.Shield(LINE, THRUST, [can_stop()]).filter([2.4, 1.0], [1.0]).action
    shield = sk.Shield(LINE, THRUST, [Holder(), ActionRate(2.0, initial=0)])
    assert shield.filter([2.4, 1.0], [1.0]).action == pytest.approx(alone, abs=1e-4)
    assert alone < 1


def test_a_subclass_may_keep_state_but_not_in_place_of_the_pending_actions():
    class Counting(BackupRollout):
        def initial_state(self):
            return np.zeros(1)

        def commit(self, observations, actions):
            return self.state + 1

    def shield(**options):
        counting = can_stop(**options)
        counting.__class__ = Counting
        return sk.Shield(LINE, THRUST, [counting])

    assert shield().filter([2.4, 1.0], [1.0]).status == sk.Status.CORRECTED
    with pytest.raises(sk.ConfigError, match="after the parent's `initial_state`"):
        shield(delay=1)
