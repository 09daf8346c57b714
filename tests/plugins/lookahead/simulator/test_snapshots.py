"""A private copy steps exactly as the real environment does, and leaves it alone."""

import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils.env_checker import data_equivalence

import shieldkit as sk
from shieldkit_plugins import Avoid
from shieldkit_plugins.constraints.lookahead.simulator.real import copies_of
from tests.plugins.lookahead.simulator.carts import Cart, avoid, get_state, set_state

MUJOCO = """Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum
    Pusher Reacher Swimmer Walker2d""".split()  # noqa: SIM905
KNOWN = [
    *(f"{name}-v5" for name in MUJOCO),
    "Reacher-v4",
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "shieldkit/HeatPump-v0",
    "shieldkit/PointMass-v0",
]


def assert_same_steps(env, steps=12):
    """Each real step must equal the copy's, though the copy has been elsewhere in between."""
    (copy,) = copies_of(env, None, env.observation_space)
    env.action_space.seed(0)
    seen = env.reset(seed=0)[0]
    for _ in range(steps):
        if (shown := copy.observation()) is not None:
            np.testing.assert_allclose(shown, seen, rtol=1e-6)
        copy.refresh()
        snapshot, action = copy.take(env.unwrapped), env.action_space.sample()
        for tried in env.action_space.sample(), action:
            copy.restore(snapshot)
            simulated = copy.private.step(tried)
        assert copy.take(env.unwrapped) == snapshot
        real = seen, _, ended, _, _ = env.step(action)
        assert data_equivalence(simulated, real, exact=True)
        if ended:
            seen = env.reset()[0]
    return copy


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", KNOWN)
def test_a_step_from_a_snapshot_is_the_real_one_to_the_last_bit(name):
    assert_same_steps(gym.make(name))


def test_the_copy_has_the_real_settings_and_does_not_render():
    cartpole = gym.make("CartPole-v1", render_mode="rgb_array")
    hopper = gym.make("Hopper-v5", render_mode="rgb_array", frame_skip=2)
    cartpole.unwrapped.gravity = 3.0
    hopper.unwrapped.model.body_mass[1] *= 2
    for env in cartpole, hopper:
        assert assert_same_steps(env).private.render_mode is None


def test_a_subclass_keeps_its_own_attributes_in_the_snapshot_and_its_model_to_itself():
    from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

    class Tiring:
        def reset(self, **options):
            self.used = [0]
            if hasattr(self, "model"):
                self.model.body_mass[1] *= 1.1
            return super().reset(**options)

        def step(self, action):
            self.used[0] += 1
            seen, reward, *rest = super().step(action)
            return seen, reward / self.used[0], *rest

    assert_same_steps(type("TiringPole", (Tiring, CartPoleEnv), {})())
    hopper = type("TiringHopper", (Tiring, HopperEnv), {})()
    copy, mass = assert_same_steps(hopper, 4), hopper.model.body_mass[1]
    copy.private.reset()
    assert hopper.model.body_mass[1] == mass


class Global(Cart):
    def gust(self):
        return 0.01 * np.random.uniform() + 0.01 * random.random()


class Hidden(Cart):
    def gust(self):
        return 0.001 * self.steps


class BadSensor(Cart):
    def step(self, action):
        seen, *rest = super().step(action)
        return seen + self.np_random.uniform(-0.3, 0.3, 2), *rest


def gusty():
    return Cart(gusts=0.05)


def fell(step):
    return step.terminated


def with_generator(env):
    return get_state(env), env.np_random.bit_generator.state


def noisy_acrobot():
    env = gym.make("Acrobot-v1")
    env.unwrapped.torque_noise_max = 0.1
    return env


def rescaled():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def doubled():
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: 2 * x, None)


def known(env):
    return Avoid.in_simulator(env, fell)


@pytest.mark.parametrize(
    ("make", "constraint", "complaint"),
    [
        (Cart, known, "Cart is neither MuJoCo nor classic control; give factory"),
        (noisy_acrobot, known, "draws random numbers.*give disturbance="),
        (rescaled, known, "RescaleAction changes actions"),
        (doubled, known, "TransformObservation changes observations"),
        (gusty, lambda env: avoid(env, factory=gusty), "draws random numbers"),
        (gusty, lambda env: avoid(env, factory=gusty, disturbance=0.01), "up to .* beyond the"),
        (BadSensor, lambda env: avoid(env, factory=BadSensor, disturbance=0.01), "noisy sensor"),
        (Hidden, lambda env: avoid(env, factory=Hidden), "must hold all that a step depends on"),
        (Cart, lambda env: avoid(env, get=with_generator), "would foresee the real draws"),
        (Cart, lambda env: avoid(env, factory=lambda: env), "returned the real environment"),
        (Cart, lambda env: avoid(env, factory=CartPoleEnv), "made one with the spaces"),
        (Cart, lambda env: avoid(env, get=lambda env: lambda: 0), "cannot be pickled"),
        (Cart, lambda env: avoid(env, lambda step: None), "harm returned None"),
        (Cart, lambda env: avoid(env, lambda step: step.info["cost"]), "KeyError.*'crashed'"),
        (Cart, lambda env: avoid(env, disturbance=[0, 0]), "3 of them like the simulator's state"),
        (Cart, lambda env: avoid(env, put=None), "set_state must be a function"),
        (Cart, lambda env: avoid(env, lambda seen, action: False), "is called with \\(step\\)"),
        (Cart, lambda env: avoid("CartPole-v1"), "env must be an environment"),
    ],
)
def test_what_cannot_be_simulated_is_refused_with_the_remedy(make, constraint, complaint):
    env = make()
    with pytest.raises(sk.ConfigError, match=f"'avoid'.*{complaint}"):
        sk.wrap(env, [constraint(env)])
    assert not getattr(env, "steps", 0)


def test_a_step_that_draws_from_the_process_is_refused_and_leaves_those_draws_alone():
    np.random.seed(0)
    random.seed(0)
    with pytest.raises(sk.UnsafeSetup, match="process's own generator"):
        sk.wrap(env := Global(), [avoid(env, factory=Global, disturbance=0.1)])
    assert np.random.uniform() == np.random.RandomState(0).uniform()
    assert random.random() == random.Random(0).random()


def test_a_generator_in_the_state_does_not_tell_the_copy_what_will_be_drawn():
    from shieldkit_plugins.constraints.lookahead.simulator.real import Functions

    def restore(env, state):
        set_state(env, state[0])
        env.np_random = state[1]

    env, rest = gusty(), np.zeros(1, np.float32)
    functions = Functions(gusty, lambda env: (get_state(env), env.np_random), restore)
    (copy,) = copies_of(env, functions, env.observation_space)
    env.reset(seed=3)
    copy.restore(copy.take(env))
    assert copy.private.step(rest)[0][1] == 0
    undisturbed = gusty()
    undisturbed.reset(seed=3)
    assert env.step(rest)[0][1] == undisturbed.step(rest)[0][1] != 0
