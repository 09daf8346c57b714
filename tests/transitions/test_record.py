import json

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.cli.main import main


def test_steps_are_the_environments_own_and_never_cross_a_reset():
    log = sk.record(gym.make("shieldkit/Ball-v0"), lambda _: [3.0, 0.0], steps=100)
    assert (log.actions == [1, 0]).all()  # as executed, and not as proposed
    moved = (log.next_observations - log.observations)[:, :2]
    np.testing.assert_allclose(moved, 0.1 * log.actions, atol=1e-6)
    assert log.terminated.tolist() == (log.next_observations[:, 0] > 1).tolist()
    assert log.episode_count == (log.terminated | log.truncated).sum() > 3


def test_explore_is_the_share_of_random_actions_and_a_seed_repeats():
    first, again, other = (
        sk.record(gym.make("shieldkit/Ball-v0"), lambda _: np.zeros(2), 1000, seed, explore=0.3)
        for seed in (1, 1, 2)
    )
    assert first.actions.any(axis=1).mean() == pytest.approx(0.3, abs=0.04)
    assert np.array_equal(first.next_observations, again.next_observations)
    assert not np.array_equal(first.actions, other.actions)


def test_exploration_goes_through_the_environments_shield():
    rule = sk.allow(lambda observation, action: not (observation == 36 and action == 1))
    bare = sk.record(gym.make("CliffWalking-v1"), lambda _: 2, 300, explore=0.5)
    safe = sk.record(sk.wrap(gym.make("CliffWalking-v1"), [rule]), lambda _: 2, 300, explore=0.5)
    assert ((bare.observations == 36) & (bare.actions == 1)).any()
    assert not ((safe.observations == 36) & (safe.actions == 1)).any()


def test_actions_are_never_logged_in_another_wrappers_units():
    rule, half = sk.limit(lambda observation, action: action[0], at_most=1.5), np.float32(2)
    ball = gym.make("shieldkit/Ball-v0")
    with pytest.raises(sk.InvalidInput, match="RescaleAction changes actions before the shield"):
        sk.record(gym.wrappers.RescaleAction(sk.wrap(ball, [rule]), -half, half), lambda _: [2, 0])
    env = sk.wrap(gym.wrappers.RescaleAction(ball, -half, half), [rule])
    log = sk.record(gym.wrappers.TimeLimit(env, 9), lambda _: [2.0, 0.0], 1)
    assert log.actions[0] == pytest.approx([1.5, 0], abs=1e-4)


def test_a_reused_buffer_and_an_editing_controller_do_not_reach_the_log():
    buffer = np.zeros(4, np.float32)

    def reuse(observation):
        buffer[:] = observation
        return buffer

    def edit(observation):
        observation[:] = 9
        return 0

    reusing = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), reuse, None)
    log, clean = sk.record(reusing, edit, 30), sk.record(gym.make("CartPole-v1"), lambda _: 0, 30)
    assert np.array_equal(log.observations, clean.observations)
    assert np.array_equal(log.next_observations, clean.next_observations)


def test_tuple_observations_are_logged_part_by_part():
    log = sk.record(gym.make("Blackjack-v1"), lambda _: 1, 10)
    assert [part.shape for part in log.observations] == [(10,)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"explore": 30}, "explore must be a share"),
        ({"steps": 0}, "steps must be"),
        ({"controller": lambda _: 5}, "the policy .*must be in Discrete"),
        ({"env": gym.make_vec("CartPole-v1", 2)}, "a single Gymnasium environment"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(sk.ShieldError, match=message):
        sk.record(**{"env": gym.make("CartPole-v1"), "controller": lambda _: 0} | options)


def test_the_command_writes_a_log_and_does_not_overwrite_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["record", "~/log.npz", "--env", "CartPole-v1", "--json", "--steps"]
    assert main([*command, "50"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert main([*command, "9"]) == 2
    assert "--force" in capsys.readouterr().err
    log = sk.Transitions.load(tmp_path / "log.npz")
    assert (figures["steps"], figures["episodes"]) == (len(log), log.episode_count)
    assert len(log) == 50
