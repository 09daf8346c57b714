"""Whatever trains or simulates in torch works with an odd device or default, or says so at once."""

from contextlib import contextmanager

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import shieldkit as sk
from shieldkit_adapters.torch import Projection
from shieldkit_plugins import DVAE, LearnedLinear
from shieldkit_policies import DQN, ContinuousQLearning, DreamingDQN
from tests.plugins.dvae.plants import Courier, deliver
from tests.plugins.learned_linear.test_learned_linear import curved, drawn, top
from tests.policies.tasks import QUICK, Bowl, Cue, Levers, guarded
from tests.policies.test_dreaming import BRIEF, MODEL

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.errors.ShieldWarning")

FRAMES = gym.spaces.Box(0, 255, (4, 4), np.uint8)
CUES = [np.zeros((4, 4), np.uint8), np.full((4, 4), 255, np.uint8)]


def dvae(device):
    log = sk.record(Courier(), deliver, 400, explore=0.4)
    return DVAE.fit(log, device=device, **MODEL)(log.observations[:3], log.actions[:3])


def image_dvae(device):
    random = np.random.default_rng(0)
    frames = random.integers(256, size=(401, 4, 4), dtype=np.uint8)
    actions = random.integers(3, size=400)
    log = sk.Transitions(frames[:-1], actions, frames[1:], observation_space=FRAMES)
    return DVAE.fit(log, device=device, **MODEL)(log.observations[:3], log.actions[:3])


def learned_linear(device):
    return LearnedLinear.fit(drawn(curved, size=400), top, 0.1, device=device, updates=10).report


def dqn(device):
    options = QUICK | {"device": device, "prioritised": True}
    return DQN(guarded(Levers()), **options).learn(30).values([0])


def image_dqn(device):
    return DQN(Cue(FRAMES, CUES), **QUICK | {"device": device}).learn(30).values(np.stack(CUES))


def continuous(device):
    return ContinuousQLearning(Bowl(), **QUICK | {"device": device}).learn(30)([1.0])


def dreaming(device):
    agent = DreamingDQN(Courier(), 0, device, expert=deliver, **BRIEF)
    return agent.learn(410).values([[4, 0, 1]])


def warehouse(device):
    options = {"observation": "planes", "reward": lambda events: events.crashed}
    env = gym.make_vec("shieldkit/Warehouse-v0", 2, device=device, episode_steps=2, **options)
    env.reset(seed=0)
    env.action_space.seed(0)
    *arrays, infos = [env.step(env.action_space.sample()) for _ in range(4)][-1]
    return [array.numpy() for array in (*arrays, *infos.values())]


TRAINERS = [dvae, learned_linear, dqn, image_dqn, continuous, dreaming]
EVERYTHING = [*TRAINERS, image_dvae, warehouse]


@contextmanager
def odd_defaults():
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


class NoFloat64(TorchFunctionMode):
    """Makes torch refuse float64, as it does on Apple's GPUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


@pytest.mark.parametrize("job", EVERYTHING)
def test_torchs_default_device_and_dtype_change_no_result(job):
    expected = job("cpu")
    with odd_defaults():
        found = job("cpu")
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("job", TRAINERS)
def test_training_needs_no_float64(job):
    expected = job("cpu")
    with NoFloat64():
        found = job("cpu:0")  # by this name, it is probed as any other device is
    np.testing.assert_equal(found, expected)


def test_the_warehouse_refuses_a_device_with_no_float64():
    with NoFloat64(), pytest.raises(sk.ConfigError, match="needs float64"):
        gym.make_vec("shieldkit/Warehouse-v0", 2, device="cpu")


@pytest.mark.parametrize("job", EVERYTHING)
def test_a_device_that_holds_no_numbers_is_refused(job):
    with pytest.raises(sk.ConfigError, match="cannot use the device 'meta'"):
        job("meta")


def test_the_differentiable_projection_ignores_the_default_device():
    proposal = torch.tensor([1.0, -1.0], requires_grad=True)
    with odd_defaults():
        action = Projection(low=-1.0, high=1.0)(proposal, G=[[-1.0, -1.0]], h=[-0.5])
        action[1].backward()
    assert action.tolist() == pytest.approx([1, -0.5]) and proposal.grad.isfinite().all()
