"""Shields on CUDA tensors decide as in NumPy. tests/core/test_tensors.py has the plainer cases."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import shieldkit as sk
from benchmarks.warehouse_safety import random_driver, shielded, warehouses
from examples import cartpole
from shieldkit_adapters.torch import Projection, mask_logits
from shieldkit_plugins import ActionRate, BackupRollout, Halfspaces
from shieldkit_policies import WarehouseExpert
from tests.core.test_tensors import NO_GPU, assert_alike, on
from tests.plugins.dvae import plants

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.errors.ShieldWarning")
BOX = spaces.Box(-1, 1, (2,))


def drawn(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize(
    "rules",
    [
        lambda: [sk.rule("abs(x + u) <= 0.5", name="band"), sk.rule("v <= prev(v) + 0.2")],
        lambda: [ActionRate(0.3, initial=0), sk.soft(sk.rule("u >= x", name="follow"))],
        lambda: [sk.limit(lambda obs, action: float(action @ action), at_most=0.3)],
    ],
    ids=["words", "soft", "row by row"],
)
def test_other_kinds_of_rule(device, rules):
    names = {"observation_names": ["x", "y"], "action_names": ["u", "v"]}
    assert_alike(lambda: sk.Shield(BOX, BOX, rules(), **names), device, *drawn(2, 20, 2))


def test_mixed_actions(device):
    space = spaces.Dict(gear=spaces.Discrete(3), power=spaces.Box(0, 1, (1,)))
    rule = sk.limit(lambda o, a: a["power"][:, 0] * (1 + a["gear"]), at_most=0.9, batched=True)
    actions = {"gear": np.arange(20) % 3, "power": np.abs(drawn(20, 1))}
    assert_alike(lambda: sk.Shield(BOX, space, [rule]), device, drawn(20, 2), actions)


def test_a_look_ahead_in_numpy_takes_tensors(device):
    env, log = gym.make("CartPole-v1"), plants.cartpole_log()

    def make():
        rollout = BackupRollout(cartpole.step, cartpole.cost, cartpole.backup, 50)
        return sk.Shield(env.observation_space, env.action_space, [rollout], fallback=0)

    assert_alike(make, device, 4 * log.observations[:40], np.arange(40) % 2)


def test_a_torch_network_as_an_on_device_constraint(device):
    class Critic(sk.Constraint):
        name, on_device = "critic", True
        weights = on(device, drawn(2, 2))

        def cost(self, observations, actions):
            assert observations.device.type == actions.device.type == device
            return ((observations @ self.weights).tanh() * actions).sum(1) - 0.1

    states, proposals = on(device, drawn(2, 50, 2))
    planes = Halfspaces(lambda obs: (obs.tanh()[:, None], torch.full_like(obs[:, :1], 0.2)))
    decisions = sk.Shield(BOX, BOX, [Critic(), planes]).filter_batch(states, proposals)
    assert decisions.action.device.type == device and decisions.status.any()
    assert (Critic().cost(states, decisions.action.double()) <= 0).all()
    assert ((states.tanh().double() * decisions.action).sum(1) <= 0.2 + 1e-7).all()


@pytest.mark.parametrize(
    "options",
    [
        {"taxis": 8, "layout": "aisle", "episode_steps": 9},
        {"taxis": 4, "control": "continuous", "ticks": 4, "observation": "planes"},
        {"taxis": 8, "traffic": WarehouseExpert, "observation": "local", "reward": "progress"},
    ],
)
def test_a_shielded_warehouse_runs_as_in_numpy(device, options, monkeypatch):
    monkeypatch.setattr("shieldkit.envs.warehouse.vector._WORTH_A_DEVICE", 0)
    arrays, tensors = (shielded(warehouses(16, device=d, **options)) for d in (None, device))
    driver, (batch, _) = random_driver(arrays), arrays.reset(seed=5)
    tensors.reset(seed=5)
    for _ in range(20):
        batch, rewards, *_, info = arrays.step(actions := driver(batch))
        theirs, their_rewards, *_, their_info = tensors.step(on(device, actions))
        torch.testing.assert_close(theirs, on(device, batch), rtol=0, atol=0)
        torch.testing.assert_close(their_rewards, on(device, rewards))
        assert their_info["shield"]["status"].equal(on(device, info["shield"]["status"]))
        assert not their_info["crashed"].any()
    assert tensors.shield.stats.interventions > 0
    copied = pickle.loads(pickle.dumps(tensors.unwrapped))
    assert copied.step(on(device, actions))[0].device.type == device


def test_a_policy_trains_through_masked_logits_and_the_projection(device):
    shield = sk.Shield(BOX, spaces.Discrete(3), [sk.allow(lambda o, a: a < 2, batched=True)])
    states = on(device, drawn(32, 2))
    weights = torch.zeros(2, 3, device=device, requires_grad=True)
    masked = mask_logits(states @ weights, shield.mask(states)).log_softmax(1)
    action = Projection(-1, 1)(states @ weights[:, :2] + 1, states[:, None], [0.1])
    (action.sum() + masked[:, 0].sum()).backward()
    assert masked[:, 2].isneginf().all() and ((states * action).sum(1) <= 0.1 + 1e-6).all()
    assert weights.grad[:, :2].all() and not weights.grad[:, 2].any()


def high_precision(on):
    torch.set_float32_matmul_precision("high" if on else "highest")


def old_flag(on):
    torch.backends.cuda.matmul.allow_tf32 = on


def new_flag(on):
    torch.backends.cuda.matmul.fp32_precision = "tf32" if on else "ieee"


def sloppy_rule():
    """Return a shield, and states whose product is 1.0004, or 1 with ten bits of mantissa."""
    identity = torch.eye(64, device="cuda")
    rule = sk.limit(lambda obs, action: (obs @ identity)[:, 0] * action, at_most=1, batched=True)
    shield = sk.Shield(spaces.Box(0, 2, (64,)), spaces.Discrete(2), [rule])
    return shield, torch.full((256, 64), 1.0004, device="cuda"), identity


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("switch", [high_precision, old_flag, new_flag])
def test_a_rule_is_judged_without_tf32(switch):
    def allowed(_):
        shield, states, _ = sloppy_rule()
        return any(shield.mask(states)[:, 1].any() for _ in range(20))

    _, states, identity = sloppy_rule()
    switch(True)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert not any(pool.map(allowed, range(4)))
        assert (states @ identity == 1).all()  # the caller's own products still use it
    finally:
        switch(False)


@pytest.mark.gpu
@NO_GPU
def test_a_convolution_is_judged_without_the_tf32_that_is_its_default():
    identity = torch.eye(64, device="cuda")[:, :, None, None]
    images = torch.full((64, 64, 32, 32), 1.0004, device="cuda")

    def brightest(images, actions=1):
        return torch.nn.functional.conv2d(images, identity).amax((1, 2, 3)) * actions

    rule = sk.limit(brightest, at_most=1, batched=True)
    shield = sk.Shield(spaces.Box(0, 2, (64, 32, 32)), spaces.Discrete(2), [rule])
    assert not shield.mask(images)[:, 1].any()
    assert (brightest(images) == 1).all()  # the caller's own convolutions still use it


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_rule_is_judged_without_autocast(dtype):
    shield, states, identity = sloppy_rule()
    with torch.autocast("cuda", dtype):
        assert (states @ identity == 1).all() and not shield.mask(states)[:, 1].any()
