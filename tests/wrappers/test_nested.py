"""A shield that is wrapped around another shield."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shieldkit as sk
from tests.worlds import TAXI, Counter, forbid
from tests.wrappers.vectors import vector_of

SQUARE = spaces.Box(-1, 1, (2,))


class Tells(gym.Wrapper):
    """Puts the action that reached the plant into the info."""

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, {**info, "ran": int(action)}


def taxi():
    return Tells(gym.make(TAXI))


@pytest.mark.parametrize("place", ["single", "vector", "sync", "async"])
def test_the_masks_of_nested_shields_and_of_the_environment_all_hold(place):
    def inner():
        return sk.wrap(taxi(), [forbid(0)])

    if place in ("sync", "async"):
        env = vector_of(place, inner)
    else:
        env = inner() if place == "single" else sk.wrap(vector_of("sync", taxi), [forbid(0)])
    with closing(sk.wrap(env, [forbid(1)])) as env:
        _, info = env.reset(seed=1)
        for step in range(60):
            legal = np.atleast_2d(info["action_mask"])
            *_, info = env.step(np.full(env.action_space.shape, step % 6))
            ran = np.ravel(info["ran"])
            assert (ran == info["shield"]["action"]).all() and (ran > 1).all()
            assert legal[np.arange(len(ran)), ran].all()


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_what_an_inner_shield_replaces_is_never_reported_as_executed(mode):
    def stacked(**options):
        def inner():
            return sk.wrap(Counter(1), [forbid(0, 1)])

        env = inner() if mode is None else SyncVectorEnv([inner], autoreset_mode=mode)
        env = sk.wrap(env, [forbid(2)], **options)
        env.reset()
        return env.step(np.zeros(env.action_space.shape, int))[4]["shield"]["action"]

    assert stacked(shadow=True) == 2
    with pytest.raises(sk.UnsafeSetup, match="replaced this one's action 0 with 2"):
        stacked(fallback=0)


def test_a_mask_is_not_read_through_a_translator_or_assumed_in_a_worker():
    rotated = wrappers.TransformAction(sk.wrap(Counter(), []), lambda a: (a + 1) % 3, None)
    for env in rotated, vector_of("async", lambda: sk.wrap(Counter(actions=SQUARE), [])):
        with closing(env), pytest.raises(sk.UnsafeSetup, match="already has a shield"):
            sk.wrap(env, [])
