"""Fits and learners on CUDA learn what they do on the CPU, and their files open on either."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import shieldkit as sk
from shieldkit.rollout import rollout
from shieldkit_plugins import DVAE, Clearance, Dream, Uncertainty
from shieldkit_policies import DQN, ContinuousQLearning, DreamingDQN, WarehouseExpert, load_agent
from tests.core.test_tensors import NO_GPU, assert_alike
from tests.plugins.dvae import plants
from tests.policies import test_devices
from tests.policies.tasks import QUICK, Cue
from tests.policies.test_dreaming import BRIEF, Counted

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.errors.ShieldWarning")


def on_cuda(test):
    return pytest.mark.gpu(NO_GPU(test))


@on_cuda
@pytest.mark.parametrize("name", ["dvae", "image_dvae", "dqn", "image_dqn", "continuous"])
def test_a_short_training_gives_what_it_does_on_the_cpu(name):
    job = getattr(test_devices, name)
    np.testing.assert_allclose(
        job("cuda"), job("cpu"), rtol=0.02, atol=2 if "dvae" in name else 0.05
    )


@on_cuda
@pytest.mark.parametrize("job", test_devices.TRAINERS)
def test_cuda_as_torchs_default_device_changes_nothing_on_the_cpu(job):
    expected = job("cpu")
    with torch.device("cuda"):
        found = job("cpu")
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("learner", [DQN, ContinuousQLearning])
def test_a_learner_takes_a_shielded_environment_of_tensors(device, learner):
    options = {"taxis": 8, "traffic": WarehouseExpert, "observation": "local", "episode_steps": 9}
    options["control"] = "discrete" if learner is DQN else "continuous"
    replays = []
    for place in (None, device):
        bare = gym.make_vec("shieldkit/Warehouse-v0", 4, device=place, **options)
        agent = learner(sk.wrap(bare, [Clearance(bare)]), **QUICK | {"device": device}).learn(80)
        assert agent.updates and not any(episode.terminated for episode in agent.episodes)
        replays.append(agent.replay.columns["features"])
    np.testing.assert_array_equal(*replays)


@on_cuda
def test_convolutions_learn_and_a_checkpoint_moves_between_devices(tmp_path):
    env = Cue(test_devices.FRAMES, test_devices.CUES)
    agent = DQN(env, **QUICK | {"device": "cuda", "learning_rate": 0.003}).learn(300)
    for place in ("cpu", "cuda"):
        agent.save(tmp_path / "agent", checkpoint=True)
        agent = load_agent(tmp_path / "agent", env, place).learn(20)
        assert agent.optimiser.weights.device.type == place
        assert [agent(cue) for cue in test_devices.CUES] == [0, 1]


@on_cuda
def test_a_fitted_model_predicts_dreams_and_guards(tmp_path):
    log = plants.cartpole_log()
    model = DVAE.fit(log, device="cuda", updates=200, hidden=32, embedding=8)
    model.save(tmp_path / "model")
    inputs = (np.concatenate([each] * 8) for each in (log.observations, log.actions))
    predicted = model(*(inputs := tuple(inputs)))
    np.testing.assert_allclose(predicted, DVAE.load(tmp_path / "model")(*inputs), atol=1e-9)
    assert np.abs(predicted[: len(log)] - log.next_observations).mean() < 1e-3
    assert DQN(Dream(model, 32), device="cuda").learn(1100).updates

    def make():
        return sk.Shield(log.observation_space, log.action_space, [Uncertainty(model)], fallback=0)

    assert_alike(make, "cuda", 5 * log.observations[:50], log.actions[:50])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def test_the_dreaming_agent_holds_its_limits(device):
    env, options = Counted(), BRIEF | {"observe_steps": 2500, "explore": 0.5}
    agent = DreamingDQN(env, 0, device, expert=plants.deliver, cost=plants.off_the_line, **options)
    assert agent.learn(2600).dqn.optimiser.weights.device.type == device and env.crashes == 0
    assert not any(s.terminated for s in rollout(env, agent.guarded(unproven=True), 200, 0))
