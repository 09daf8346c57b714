import pickle
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import shieldkit as sk
from benchmarks import learned_linear_quality as quality
from examples import learned_ball
from examples.learned_ball import walls
from shieldkit.constraint import is_linear
from shieldkit.spaces import trees
from shieldkit.testing import check_constraint
from shieldkit_plugins import LearnedLinear
from shieldkit_plugins.constraints.learned_linear import kernel
from tests.core.test_tensors import assert_alike, device, on  # noqa: F401

PLANE, STICK = spaces.Box(-1, 1, (2,), np.float64), spaces.Box(0, 4, (1,), np.float64)


def drawn(change, actions=STICK, size=2000, seed=0):
    """Independent steps in which x[0] moves by `change(x, u)`, and x[1] is a constant."""
    random = np.random.default_rng(seed)
    x = np.column_stack([random.uniform(-1, 1, size), np.full(size, 0.1)])
    batch = gym.vector.utils.batch_space(actions, size)
    batch.seed(seed + 1)
    u = batch.sample()
    after = x + np.outer(change(x[:, 0], u), [1, 0])
    return sk.Transitions(x, u, after, observation_space=PLANE, action_space=actions)


def straight(x, u):
    return 0.1 * (u[:, 0] - 2) + 0.02 * x


def curved(x, u):
    return 0.1 * (1 + x**2) * (u[:, 0] - 2)


def top(observations):
    return observations[:, 0] - 0.5


@pytest.fixture(scope="module")
def line():
    return LearnedLinear.fit(drawn(straight), top)


@pytest.fixture(scope="module")
def network():
    return LearnedLinear.fit(drawn(curved), top, updates=400)


@pytest.mark.parametrize("plant", ["ball", "tank"])
def test_ten_thousand_steps_stop_a_hostile_policy_and_spare_a_sensible_one(plant):
    results = quality.trial(plant, seed=0, hostile_steps=1500, sensible_steps=400)
    assert results["hostile bare"]["violations"] >= 100
    assert results["hostile shielded"]["violations"] <= results["hostile bare"]["violations"] / 100
    assert results["hostile shielded"]["fallbacks"] == 0
    assert results["sensible shielded"]["reward"] >= 0.9 * results["sensible bare"]["reward"]


def test_the_example(capsys):
    learned_ball.main(logged=2000, steps=100)
    printed = capsys.readouterr().out
    assert "shielded: 0 violations" in printed and "bare: 0 " not in printed


def test_a_linear_plant_gives_the_projection_worked_out_by_hand(line):
    calls = []
    counted = LearnedLinear(line.fitted, lambda x: calls.append(1) or top(x))
    shield = sk.Shield(PLANE, STICK, [counted])
    decision = shield.filter([0.45, 0.1], [4.0])
    # 0.45 + 0.1 (u - 2) + 0.009, with a reserve of 5% of the reach of 0.2, is at most 0.5.
    assert decision.action == pytest.approx([2.31], abs=1e-6)
    assert is_linear(shield.constraints[0]) and len(calls) == 1
    assert line.report.model == "linear"
    assert "may take it to 0.169" in shield.constraints[0].explain(np.array([0.45, 0.1]), [4.0])


def test_a_gain_that_depends_on_the_state_is_learned(network):
    x = np.column_stack([np.linspace(-0.9, 0.9, 7), np.full(7, 0.1)])
    gains = network.cost(x, np.full((7, 1), 3.0)) - network.cost(x, np.full((7, 1), 2.0))
    np.testing.assert_allclose(gains[:, 0], 0.1 * (1 + x[:, 0] ** 2), rtol=0.05)
    (signal,) = network.report.signals
    assert signal.error < signal.margin < 0.3 * signal.change
    check_constraint(network, PLANE, STICK, samples=32)


def test_a_column_that_was_constant_in_the_log_has_no_influence(network):
    costs = network.cost([[0.2, 0.1], [0.2, 1e6]], [[1.0], [1.0]])
    assert np.isfinite(costs).all() and costs[0] == costs[1]


def test_a_column_that_varied_only_by_rounding_has_no_influence():
    log = drawn(curved, size=200)
    before = log.observations.copy()
    before[:, 1] = (before[:, 0] + 0.1) - before[:, 0]
    assert np.ptp(before[:, 1]) > 0
    log = sk.Transitions(before, log.actions, log.next_observations)
    learned = LearnedLinear.fit(log, top, 0.05, updates=60)
    costs = learned.cost([[0.2, 0.1], [0.2, np.float32(0.1)]], [[1.0], [1.0]])
    assert costs[0] == costs[1]


@pytest.mark.parametrize("bound", [1e4, np.finfo(np.float64).max])
def test_bounds_that_stand_in_for_infinity_do_not_swell_the_margin(bound):
    log, wide = drawn(straight, size=200), spaces.Box(-bound, bound, (1,), np.float64)
    log = sk.Transitions(log.observations, log.actions, log.next_observations, action_space=wide)
    assert LearnedLinear.fit(log, top, 0.05).report.signals[0].margin == pytest.approx(0.01, 0.05)


def test_an_infinite_observation_is_never_safe(network):
    with pytest.raises(sk.ShieldError):
        sk.Shield(PLANE, STICK, [network]).filter([-np.inf, 0.1], [0.0])


def test_the_margin_covers_noise_on_new_steps_and_not_a_changed_plant():
    noise = np.random.default_rng(5).standard_t

    def noisy(x, u):
        return straight(x, u) + 0.01 * noise(3, len(x))

    learned = LearnedLinear.fit(drawn(noisy), top, miss_rate=0.05, updates=100)
    assert 0.001 < learned.miss_share(drawn(noisy, size=20_000, seed=7)) <= 0.05
    assert learned.miss_share(drawn(lambda x, u: 2 * noisy(x, u), seed=7)) > 0.25


@pytest.mark.parametrize(
    ("actions", "change"),
    [
        (spaces.Discrete(3, start=-1), lambda x, u: np.array([0.3, -0.2, 0.0])[u + 1]),
        (spaces.MultiDiscrete([3, 1, 2]), lambda x, u: 0.1 * (u[:, 0] == 1) - 0.2 * u[:, 2]),
        (spaces.MultiBinary(2), lambda x, u: 0.2 * u[:, 0] - 0.1 * u[:, 1]),
    ],
)
def test_discrete_choices_each_have_their_own_effect(actions, change):
    learned = LearnedLinear.fit(drawn(change, actions, 400), top, miss_rate=0.01)
    check_constraint(learned, PLANE, actions, samples=32)
    every = sk.spaces.action_set(actions).every
    mask = sk.Shield(PLANE, actions, [learned]).mask([0.45, 0.1])
    assert mask.ravel().tolist() == (0.45 + change(None, every) <= 0.5).tolist()


def test_dict_observations_with_a_discrete_part():
    log = drawn(straight, size=400)
    mode = np.arange(400) % 2
    before = {"x": log.observations, "mode": mode}
    after = {"x": log.next_observations + 0.05 * mode[:, None], "mode": mode}
    log = sk.Transitions(before, log.actions, after, action_space=STICK)
    learned = LearnedLinear.fit(log, lambda o: top(o["x"]), miss_rate=0.01)
    shield = sk.Shield(spaces.Dict(x=PLANE, mode=spaces.Discrete(2)), STICK, [learned])
    actions = [shield.filter({"mode": m, "x": [0.45, 0.1]}, [4.0]).action[0] for m in (0, 1)]
    assert actions == pytest.approx([2.31, 1.81], abs=1e-6)


def test_a_built_shield_sees_a_refit_and_survives_a_refused_one(line):
    learned = LearnedLinear(line.fitted, top)
    shield = sk.Shield(PLANE, STICK, [learned])
    with pytest.raises(sk.InvalidInput, match="held-out"):
        learned.refit(drawn(straight, size=100))
    assert shield.filter([0.45, 0.1], [4.0]).action == pytest.approx([2.31], abs=1e-6)
    learned.refit(drawn(lambda x, u: 0.2 * (u[:, 0] - 2), size=200), miss_rate=0.01)
    for each in (shield, pickle.loads(pickle.dumps(shield))):
        assert each.filter([0.45, 0.1], [4.0]).action == pytest.approx([2.15], abs=1e-6)


def test_one_compiled_kernel_serves_every_fit_and_every_decision(line, network):
    for learned in (line, pickle.loads(pickle.dumps(network))):
        shield = sk.Shield(PLANE, STICK, [learned])
        shield.filter(np.float32([0.45, 0.1]), [4])
        shield.filter_batch(np.asfortranarray([[0, 0], [0, 1]]), [[4], [0]])
    assert len(kernel.evaluate.signatures) == 1


@pytest.mark.parametrize(
    ("actions", "change"),
    [
        (STICK, straight),
        (STICK, curved),
        (spaces.Discrete(3, start=-1), lambda x, u: 0.2 * u * (1 + x**2)),
        (spaces.MultiDiscrete([3, 1, 2]), lambda x, u: 0.1 * (u[:, 0] == 1) - 0.2 * u[:, 2]),
    ],
)
def test_the_cost_receives_tensors_and_they_decide_as_arrays_do(device, actions, change):  # noqa: F811
    log, received = drawn(change, actions, 300), []
    mode = np.arange(300) % 2 + 1
    before, after = ({"mode": mode, "x": x} for x in (log.observations, log.next_observations))
    log = sk.Transitions(before, log.actions, after, action_space=actions)

    def cost(observations):
        received.append(trees.device_of(observations))
        return observations["x"][:, [0, 0]] - 0.5

    learned = LearnedLinear.fit(log, cost, 0.05, updates=60)
    made = partial(sk.Shield, log.observation_space, actions, [learned], fallback=log.actions[0])
    assert_alike(made, device, before, log.actions)
    shield = made()
    received.clear()
    shield.filter_batch(on(device, before), on(device, log.actions))
    assert {place.type for place in received} == {device}


def test_a_cost_that_is_written_in_torch_alone_serves_tensors(line, device):  # noqa: F811
    learned = LearnedLinear(line.fitted, lambda x: top(x.clone()))
    seen, proposals = on(device, [[0.45, 0.1], [0.99, 0.1]]), on(device, [[4.0], [4.0]])
    shield = sk.Shield(PLANE, STICK, [learned], fallback="least_unsafe")
    assert shield.filter_batch(seen, proposals).action.tolist() == [
        pytest.approx([2.31], abs=1e-6),
        pytest.approx([0.0], abs=1e-6),
    ]


def test_a_cost_may_answer_arrays_with_tensors(line):
    learned = LearnedLinear(line.fitted, lambda x: top(torch.as_tensor(x)))
    decision = sk.Shield(PLANE, STICK, [learned]).filter([0.45, 0.1], [4.0])
    assert decision.action == pytest.approx([2.31], abs=1e-6)


def test_a_seed_repeats_and_torch_is_left_alone():
    state, log = torch.get_rng_state(), drawn(curved, size=200)
    with torch.no_grad():
        first, second = (LearnedLinear.fit(log, top, 0.05, updates=20) for _ in range(2))
    assert first.report == second.report
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_fitting_on_a_gpu():
    (signal,) = LearnedLinear.fit(drawn(curved), top, device="cuda").report.signals
    assert signal.error < 0.02 * signal.change


def test_cartpoles_position_points_to_the_look_ahead_constraints():
    log = sk.record(gym.make("CartPole-v1"), lambda _: 0, 2000, explore=1.0)
    with pytest.raises(sk.InvalidInput, match="no measurable effect on signal 1.*BackupRollout"):
        LearnedLinear.fit(log, lambda x: x[:, [1, 0]] - 2.4, updates=100)


def test_gains_that_the_networks_find_in_noise_are_no_effect():
    noise = np.random.default_rng(0).normal
    log = drawn(lambda x, u: noise(0, 0.01, len(x)), size=200)
    with pytest.raises(sk.InvalidInput, match="no measurable effect on signal 0"):
        LearnedLinear.fit(log, top, 0.05, updates=100)


def test_a_drift_that_overpowers_the_action_is_warned_of():
    with pytest.warns(sk.ShieldWarning, match="no action keeps signal 0 from rising in 100%"):
        LearnedLinear.fit(drawn(lambda x, u: 0.1 + 0.1 * u[:, 0], size=200), top, 0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log": "log.npz"}, "must be an sk.Transitions"),
        ({"miss_rate": 0.001}, "needs 999 held-out steps"),
        ({"miss_rate": 5}, "between 0 and 1"),
        ({"untried": "best"}, "untried"),
        ({"device": "abacus"}, "the device 'abacus'"),
        ({"cost": lambda x: x[:, 0] > 0}, "where numbers are needed"),
        ({"cost": lambda x: x[0] - 1}, "takes a batch.* returned shape"),
        ({"cost": lambda x: x[:, 0] - x[:, 0].max()}, "depend on that row only"),
        ({"cost": lambda x: np.where(x[:, 0] > 0, np.nan, 0)}, "needs finite signals"),
        ({"cost": lambda x: x[:, 1] - 1}, "signal 0 never changes"),
        ({"log": sk.Transitions([1.0] * 99, [0.5] * 99, [2.0] * 99)}, "always 0.5.*explore="),
    ],
)
def test_a_fit_that_would_mislead_is_refused(options, message):
    usual = {"log": drawn(straight, size=200), "cost": top, "miss_rate": 0.05}
    with pytest.raises(sk.ShieldError, match=message):
        LearnedLinear.fit(**usual | options)


def test_an_action_that_the_log_lacks_is_refused():
    log = drawn(lambda x, u: 0.1 * u - 0.1, spaces.Discrete(3), 300)
    with pytest.raises(sk.InvalidInput, match="action 2 is never taken"):
        LearnedLinear.fit(log[log.actions < 2], top, 0.05)


def test_other_spaces_are_refused(line):
    with pytest.raises(sk.ConfigError, match="fitted to actions in Box.* has Discrete"):
        sk.Shield(PLANE, spaces.Discrete(2), [line])


def test_a_saved_model_decides_the_same_and_knows_its_cost(network, tmp_path):
    network.save(path := tmp_path / "model.safetensors")
    loaded, log = LearnedLinear.load(path, top), drawn(curved, size=50)
    costs = network.cost(log.observations, log.actions)
    assert np.array_equal(loaded.cost(log.observations, log.actions), costs)
    assert loaded.report == network.report
    tighter = LearnedLinear.load(path, lambda x: top(x) + 0.1)
    np.testing.assert_allclose(tighter.cost(log.observations, log.actions), costs + 0.1)
    for other in (lambda x: -top(x), lambda x: x):
        with pytest.raises(sk.InvalidInput, match="another cost function"):
            LearnedLinear.load(path, other)


@pytest.mark.parametrize("name", ["learned-linear-1.safetensors", "learned-linear-2.safetensors"])
def test_every_format_still_opens(name):
    path = Path(__file__).parents[2] / "fixtures" / name
    env = gym.make("shieldkit/Ball-v0")
    shield = sk.Shield(env.observation_space, env.action_space, [LearnedLinear.load(path, walls)])
    # 0.45 leaves the reserve alone, and the margin grows a little beyond the log.
    assert shield.filter([0.95, 0, 0, 0], [1, 1]).action == pytest.approx([0.42, 1], abs=0.03)
