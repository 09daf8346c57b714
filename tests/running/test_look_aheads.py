"""A plant that acts two steps late, and is pushed harder than its constraint was told."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit_plugins import BackupRollout

pytestmark = pytest.mark.filterwarnings("ignore:.*has covered the error:shieldkit.ShieldWarning")
LINE = gym.spaces.Box(-9, 9, (1,), np.float64), gym.spaces.Box(-1, 1, (1,), np.float64)


def wall(horizon=6):
    def retreat(places):
        return np.full_like(places, -1.0)

    options = {"horizon": horizon, "delay": 2, "trace": False, "name": "wall"}
    options |= {"disturbance": 0.001, "max_disturbance": 0.02}
    return BackupRollout(lambda x, a: x + 0.1 * a, lambda x: x[:, 0] - 1, retreat, **options)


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


def test_a_changed_look_ahead_takes_the_pending_actions_from_the_history():
    _, changed = drive({5: lambda shield: shield.update([wall(7)]) or shield})
    assert changed.stats.model_errors == 2  # it has to learn the push again, and only that
