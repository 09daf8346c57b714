"""Updates, restarts and deadlines, for constraints that look ahead."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import deadline
from shieldkit_plugins import Avoid, BackupRollout, Reachability
from shieldkit_plugins.constraints.lookahead.avoid import storage
from shieldkit_plugins.constraints.lookahead.avoid.plans import Policy

pytestmark = pytest.mark.filterwarnings("ignore:.*has covered the error:shieldkit.ShieldWarning")
LINE = gym.spaces.Box(-9, 9, (1,), np.float64), gym.spaces.Box(-1, 1, (1,), np.float64)


def wall(horizon=6, at=1, gain=0.1, name="wall"):
    """The plant acts two steps late, and is pushed harder than this was told."""

    def retreat(places):
        return np.full_like(places, -1.0)

    options = {"horizon": horizon, "delay": 2, "trace": False, "name": name}
    options |= {"disturbance": 0.001, "max_disturbance": 0.02}
    return BackupRollout(lambda x, a: x + gain * a, lambda x: x[:, 0] - at, retreat, **options)


def drive(changes, steps=36):
    """Push at the wall. `changes` give, at some steps, the shield to go on with."""
    shield = sk.Shield(*LINE, [wall()], action_names=["push"])
    place, pending, actions = np.zeros(1), [np.zeros(1)] * 2, []
    for step in range(steps):
        shield = changes.get(step, lambda same: same)(shield)
        pending.append(shield.filter(place, [1.0]).action)
        place = place + 0.1 * pending.pop(0) + 0.004
        shield.observe(place, 0.0, False)
        actions.append(pending[-1].item())
        assert place <= 1
    return actions, shield


def test_pending_actions_and_a_widened_bound_outlive_updates_and_restarts(tmp_path):
    def updated(constraints):
        return lambda shield: shield.update(constraints(shield)) or shield

    def restarted(shield):
        shield.save_state(tmp_path / "state")
        (new := sk.Shield(*LINE, [wall()], action_names=["push"])).load_state(tmp_path / "state")
        return new

    expected, never = drive({})
    changes = {
        9: updated(lambda shield: [*shield.constraints, sk.rule("push >= -1")]),
        12: updated(lambda shield: [wall()]),
        15: restarted,
    }
    actions, last = drive(changes)
    assert actions == pytest.approx(expected, abs=1e-5) and min(expected) < 0
    assert (never.stats.model_errors, last.stats.model_errors) == (1, 0)


@pytest.mark.parametrize(
    ("changed", "errors"),
    [({"horizon": 7}, 1), ({"at": 0.9}, 1), ({"name": "fence"}, 1), ({"gain": 0.1001}, 2)],
)
def test_a_changed_look_ahead_learns_again_only_if_its_model_is_another(changed, errors):
    _, shield = drive({5: lambda shield: shield.update([wall(**changed)]) or shield})
    assert shield.stats.model_errors == errors


def gust(shield, place):
    """Return what is allowed far from the wall, after an error that widens the bound at `place`."""
    shield.override([place], [0.0])
    shield.observe([place + 0.01], 0.0, False)
    return shield.filter([0.0], [1.0], commit=False).status


def test_a_restored_shield_judges_a_new_error_from_the_same_first_state(tmp_path):
    never, restored = (sk.Shield(*LINE, [wall()]) for _ in range(2))
    never.filter([0.0], [0.0])
    never.observe([0.0], 0.0, False)
    never.save_state(tmp_path / "state")
    restored.load_state(tmp_path / "state")
    assert gust(restored, 0.98) == gust(never, 0.98) == sk.Status.PASSED


def test_a_shield_cannot_forget_a_model_error(tmp_path):
    (shield := sk.Shield(*LINE, [wall()])).filter([0.0], [0.0])
    shield.save_state(tmp_path / "state")
    shield.observe([0.01], 0.0, False)
    with pytest.raises(sk.InvalidInput, match=r"outdated.*model error"):
        shield.load_state(tmp_path / "state")


def gambler(top=1, odds=0.9):
    """In state 1, a greater action pays more and is riskier. State 3 is the harm."""

    def bet(risk):
        return [(1 - risk, 2, 1000 * risk, True), (risk, 3, 0.0, True)]

    over = [[(1.0, 2, 0.0, True)]] * 3
    table = [[[(1.0, 1, 0.0, False)]] * 3, [bet(0.01), bet(0.05), bet(odds)], over, over]
    budget = Reachability(table, lambda s, a, t, r: t == 3, 0.1, starts=[0])
    spaces = gym.spaces.Discrete(4), gym.spaces.Discrete(3)
    return sk.Shield(*spaces, [budget, sk.rule("action <= top")], parameters={"top": top})


def test_a_budget_of_risk_is_not_carried_into_another_game(tmp_path):
    """Its account says what share of the plan's risk it holds, and a riskier plan would get it."""
    (shield := gambler()).filter(0, 0)
    shield.save_state(tmp_path / "state")
    with pytest.raises(sk.ConfigError, match="could not keep its promise"):
        shield.update(parameters={"top": 2})
    shield.update(parameters={"top": 1.5})  # which allows the same actions
    gambler().load_state(tmp_path / "state")
    for other in gambler(top=2), gambler(odds=0.8):
        with pytest.raises(sk.InvalidInput, match="has another model, or plans around other"):
            other.load_state(tmp_path / "state")
    shield.reset()
    shield.update(parameters={"top": 2})
    shield.filter(0, 0)
    assert shield.filter(1, 2).action < 2


def test_a_search_that_is_stopped_keeps_the_stored_plan(tmp_path, monkeypatch):
    """A train's policy only coasts, so it is the stored plan that brakes it."""

    def move(seen, push):
        speed = seen[:, 1] + push.reshape(-1)
        return np.column_stack((seen[:, 0] + speed, speed))

    def harms(seen):
        return np.column_stack((seen[:, 0] - 20.5, -0.5 - seen[:, 1]))  # the buffer, and reversing

    coasting = storage.Lesson(Policy(np.zeros(0, np.int64), np.zeros((1, 1))), np.zeros((1, 2)))
    storage.save(path := tmp_path / "recovery", coasting)
    avoid = Avoid(move, harms, horizon=12, recovery=path, trace=False)
    spaces = gym.spaces.Box(-50, 50, (2,), np.float64), gym.spaces.Discrete(3, start=-1)
    shield, seen = sk.Shield(*spaces, [avoid], deadline=1.0), np.zeros((1, 2))
    for step in range(9):
        times = iter([0.0] * (2 if step == 6 else 10**4))  # time for one round of plans, or all
        monkeypatch.setattr(deadline, "perf_counter", lambda times=times: next(times, 9.0))
        seen = move(seen, np.array(shield.filter(seen[0], 1).action))
        assert (harms(seen) <= 0).all()
    assert shield.stats.late == 1
