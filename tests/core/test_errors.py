import functools

import gymnasium as gym
import pytest

import shieldkit as sk


def test_a_function_that_cannot_take_its_arguments_is_refused_at_once():
    def with_a_default(obs, action, limit=1):
        return True

    @functools.wraps(lambda obs: True)
    def adapted(obs, action):
        return True

    for fitting in (with_a_default, adapted, max, lambda *arguments: True):
        sk.allow(fitting)
    with pytest.raises(sk.ConfigError, match=r"takes \(obs\), but is called with \(observation, a"):
        sk.allow(lambda obs: True)


def test_a_misspelt_field_of_a_step_gets_the_nearest():
    env = sk.wrap(gym.make("CliffWalking-v1"), [], violation=lambda step: step.next_obs == 3)
    env.reset(seed=0)
    with pytest.raises(sk.ComponentError, match="did you mean 'next_observation'"):
        env.step(0)


def test_lazy_names_are_listed_and_a_built_in_is_pointed_to():
    assert set(sk.__all__) <= set(dir(sk))
    assert sk.testing.check_constraint
    with pytest.raises(AttributeError, match="are in shieldkit_plugins"):
        sk.BackupRollout  # noqa: B018
