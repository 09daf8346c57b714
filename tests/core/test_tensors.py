"""Tensors in, tensors out, with the same decisions as in NumPy."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shieldkit as sk
from shieldkit_plugins import ActionRate, Halfspaces, LagrangianArgmax, Margin
from tests.worlds import Counter, Fuel, cliff_hazard, forbid, records, shield_of

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request, monkeypatch):
    def refuse(*arguments, **options):
        raise TypeError("a tensor reached NumPy, which would fail on a GPU")

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    return request.param


@pytest.fixture
def transfers(monkeypatch):
    """The shapes of the tensors that were copied to the host."""
    shapes, to_host = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: shapes.append(tuple(t.shape)) or to_host(t))
    return shapes


def on(device, tree):
    if isinstance(tree, dict):
        return {key: on(device, part) for key, part in tree.items()}
    return torch.tensor(np.asarray(tree), device=device)


def assert_alike(make, device, observations, actions, **options):
    """Two steps on tensors must equal two steps in NumPy."""
    plain, shield = make(), make()
    for _ in range(2):
        expected = plain.filter_batch(observations, actions, **options)
        given = shield.filter_batch(
            on(device, observations), on(device, actions), **on(device, options)
        )
        assert expected.status.any()
        for name in ("action", "status", "proposal", "costs", "scores", "multipliers"):
            torch.testing.assert_close(
                getattr(given, name), on(device, getattr(expected, name)), equal_nan=True
            )
        assert [d.details for d in given] == [d.details for d in expected]
    assert shield.stats.as_dict() == plain.stats.as_dict()


GENERATOR = np.random.default_rng(0)
CELLS, MOVES = GENERATOR.integers(37, size=200), GENERATOR.integers(4, size=200)
VALUES, MASKS = GENERATOR.normal(size=(200, 4)), GENERATOR.random((200, 4)) < [1, 1, 0.8, 0.8]
ODD = sk.limit(lambda obs, action: action * (obs % 2), at_most=2, at_least=0, batched=True)


@pytest.mark.parametrize(
    ("constraints", "settings", "options"),
    [
        ([cliff_hazard(), ODD], {}, {}),
        ([cliff_hazard(static=False), forbid(3)], {}, {"values": VALUES, "mask": MASKS}),
        ([cliff_hazard(), ODD], {"scorers": [Margin()]}, {}),
        ([cliff_hazard(), ODD], {"projector": LagrangianArgmax()}, {"values": VALUES}),
        ([Fuel(4), ODD], {"shadow": True}, {}),
        ([sk.allow(lambda obs, action: obs != 5, batched=True)], {"fallback": "least_unsafe"}, {}),
        ([sk.limit(lambda obs, action: action % 2, equals=0, batched=True)], {}, {}),
    ],
)
def test_discrete(device, constraints, settings, options):
    def make():
        return shield_of(*constraints, states=48, actions=4, **settings)

    assert_alike(make, device, CELLS, MOVES, **options)
    torch.testing.assert_close(make().mask(on(device, CELLS)), on(device, make().mask(CELLS)))
    torch.testing.assert_close(make().mask(on(device, 35)), on(device, make().mask(35)))


def test_joint_actions_and_dict_observations(device):
    rule = sk.allow(lambda obs, action: action.sum(1) <= 3 * obs["load"][:, 0] + 2, batched=True)
    states = spaces.Dict({"load": spaces.Box(0, 1, (1,))})
    actions = spaces.MultiDiscrete([3, 4], start=[1, 0])
    inputs = {"load": GENERATOR.random((50, 1))}, GENERATOR.integers([1, 0], 4, size=(50, 2))
    for options in ({}, {"values": GENERATOR.normal(size=(50, 7))}):
        assert_alike(
            lambda: shield_of(rule, states=states, actions=actions), device, *inputs, **options
        )


@pytest.mark.parametrize(
    "constraint",
    [
        Halfspaces(lambda obs: (obs[:, None, :], obs[:, :1] * 0 + 0.1)),
        ActionRate(0.3, initial=0),
        sk.limit(lambda obs, action: (action * action).sum(1), at_most=0.5, batched=True),
        sk.limit(lambda obs, action: action.sum(1) - obs[:, 0], equals=0, batched=True),
    ],
    ids=["halfspaces", "rate", "disc", "equality"],
)
def test_continuous(device, constraint):
    box = spaces.Box(-1, 1, (2,))
    inputs = GENERATOR.uniform(-1, 1, (2, 20, 2)).astype(np.float32)
    assert_alike(lambda: sk.Shield(box, box, [constraint]), device, *inputs)


def test_faults_are_met_as_in_numpy(device):
    observations = np.array([[0.0], [np.nan], [1.0]])

    def make():
        return shield_of(forbid(1), states=spaces.Box(0, 1, (1,)), fallback=2)

    assert_alike(make, device, observations, np.array([1, 0, 0]))
    assert_alike(make, device, observations, np.array([1, 0, np.nan]))
    for wrong, message in (([0, 3, 0], "received 3 in row 1"), ([0.0, 1.0, 2.0], "integer type")):
        with pytest.raises(sk.InvalidInput, match=message):
            make().filter_batch(on(device, observations), on(device, wrong))


def test_observations_stay_on_the_device_for_a_batched_rule(device, transfers):
    def rule(obs, action):
        return torch.gather(obs, 1, action[:, None])[:, 0] > 0.2  # torch only

    shield = shield_of(sk.allow(rule, batched=True), states=spaces.Box(0, 1, (9,)), actions=7)
    observations = on(device, GENERATOR.random((64, 9))).requires_grad_()
    values = observations[:, :7] * 2
    decisions = shield.filter_batch(observations, values.argmin(1), values=values)
    assert shield.mask(observations).equal(observations[:, :7] > 0.2)
    assert rule(observations, decisions.action).all() and decisions.status.any()
    assert transfers and not any(shape[1:] == (9,) for shape in transfers)


def test_a_torch_only_rule_that_fails_on_one_row_spares_the_others(device):
    def rule(obs, action):
        return torch.tensor([1, 0, 1], device=obs.device).index_select(0, obs) > action % 2

    shield = shield_of(sk.allow(lambda o, a: rule(o.cpu(), a.cpu()), batched=True), fallback=1)
    with pytest.warns(sk.ShieldWarning):
        decisions = shield.filter_batch(on(device, [0, 4, 2]), on(device, [0, 0, 1]))
    assert decisions.status.tolist() == [0, 2, 1]


def test_the_log_holds_plain_numbers(device, tmp_path):
    shield = shield_of(forbid(0, 1), audit=tmp_path / "log.jsonl")
    shield.filter_batch(
        on(device, [3, 4]), on(device, [2, 0]), values=on(device, [[0, 0, 1.5]] * 2)
    )
    assert shield.filter(on(device, 1), on(device, 0)).action == 2
    first, _ = records(tmp_path / "log.jsonl")
    assert (first["observation"], first["executed"], first["values"]) == (4, 2, [0, 0, 1.5])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vector_env_of_tensors(device, mode):
    class OnDevice(gym.vector.VectorWrapper):
        def reset(self, **options):
            observations, info = self.env.reset(**options)
            return on(device, observations), info

        def step(self, actions):
            assert actions.device.type == device
            *arrays, info = self.env.step(actions.cpu().numpy())
            return *(on(device, array) for array in arrays), info

    makers = [lambda n=n: gym.wrappers.TimeLimit(Counter(9), n) for n in (2, 3)]
    inner = SyncVectorEnv(makers, autoreset_mode=mode)
    env = sk.wrap(OnDevice(inner), [Fuel(3)], penalty=1, violation=lambda step: step.action == 0)
    env.reset(seed=0)
    for _ in range(12):
        masks = env.action_masks()
        _, rewards, _, ended, info = env.step(
            on(device, [2, 2]), values=on(device, [[0, 1, 2]] * 2)
        )
        assert rewards.equal(-(~masks[:, 2]).double())
        assert info["shield"]["status"].bool().equal(~masks[:, 2])
        if mode is AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended.cpu().numpy()})
    assert inner.envs[1].unwrapped.episodes[:3] == [[2, 1, 0]] * 3
    assert env.shield.stats.violations >= 3
