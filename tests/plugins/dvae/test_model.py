import json
import pickle
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import shieldkit as sk
from examples import cartpole
from shieldkit.cli.main import main
from shieldkit.model_files import load_model
from shieldkit_plugins import DVAE, Dream
from shieldkit_plugins.models.dvae.linear import fit_linear, least_squares
from shieldkit_plugins.models.dvae.predictor import Predictor
from shieldkit_plugins.models.dvae.weights import shape_of
from tests.plugins.dvae import plants
from tests.plugins.dvae.plants import TINY, cartpole_log, cartpole_model

FIXTURE = Path(__file__).parents[2] / "fixtures" / "dvae-1.safetensors"


def walk(space, observe, steps=600, action_space=None):
    """A log of a point that random actions move round a ring of five cells."""
    random = np.random.default_rng(0)
    moves = random.integers(2, size=steps)
    cells = np.cumsum([0, *moves]) % 5
    actions = moves if action_space is None else np.column_stack([moves, random.permuted(moves)])
    seen = [observe(cell) for cell in cells]
    return sk.Transitions(
        seen[:-1], actions, seen[1:], observation_space=space, action_space=action_space
    )


def test_it_follows_the_true_equations_on_new_steps():
    fresh = cartpole_log(seed=1)
    truth = cartpole.step(fresh.observations.astype(float), fresh.actions)
    errors = cartpole_model()(fresh.observations, fresh.actions) - truth
    assert np.abs(errors).mean() < 1e-3 * np.abs(truth - fresh.observations).mean() * 2


def test_its_dreams_beat_nothing_changing_and_the_report_says_so():
    report = cartpole_model().report
    errors = {error.steps: error for error in report.errors}
    assert all(errors[steps].model < errors[steps].unchanged / 10 for steps in (1, 10, 25))
    assert errors[1].model < errors[1].linear
    assert report.held_out_steps >= 1250 and "unchanged" in str(report)


def test_a_robust_fit_ignores_jumps_that_pull_least_squares():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(500, 3))
    targets = inputs @ [[1.0], [2], [3]] + 50 * (np.arange(500) % 10 == 0)[:, None]
    assert least_squares(inputs, targets, robust=True).ravel() == pytest.approx([1, 2, 3], abs=1e-3)
    assert least_squares(inputs, targets).ravel() != pytest.approx([1, 2, 3], abs=0.1)


def test_a_top_speed_is_learnt_and_a_crash_is_not_hidden_by_the_bounds():
    observations = np.zeros((3, 23))
    observations[:, :3] = [[3, 1, 4], [8, 1, -3], [0, -1, 5]]
    predicted = plants.courier_model()(observations, [1, 0, -1])
    assert predicted[:, :2].tolist() == [[4, 1], [9, 1], [-1, -1]]


def test_a_rare_reward_is_found_among_irrelevant_elements():
    model = plants.courier_model()
    fresh = sk.record(plants.Courier(noise=20), plants.deliver, 3000, 1, explore=0.3)
    expected = model.predict(fresh.observations, fresh.actions)
    assert np.mean(np.abs(expected.rewards - fresh.rewards) < 0.5) > 0.98
    # Over the seeds of a fit, 40% to 90% of some fifty crashes are foreseen.
    assert (expected.termination[fresh.terminated] > 0.5).mean() > 0.3
    assert (expected.termination[~fresh.terminated] < 0.5).mean() > 0.99
    assert expected.entropy[fresh.rewards > 0].mean() > expected.entropy[fresh.rewards == 0].mean()


def test_history_reveals_what_one_observation_does_not():
    """The plant obeys each action one step late."""
    actions = np.random.default_rng(0).normal(size=(1500, 1))
    seen = np.concatenate([np.zeros((2, 1)), actions[:-1]])
    model = DVAE.fit(sk.Transitions(seen[:-1], actions, seen[1:]), **TINY | {"updates": 300})
    errors = {error.steps: error for error in model.report.errors}
    assert errors[1].model > 0.8 and errors[10].model < 0.4 < errors[10].linear


def picture(cell):
    planes = np.zeros((6, 10, 2), np.uint8)
    planes[:, 2 * cell, 0] = 255
    return planes


@pytest.mark.parametrize(
    ("space", "observe", "actions"),
    [
        (spaces.Discrete(5, start=3), lambda cell: cell + 3, None),
        (spaces.Box(0, 255, (6, 10, 2), np.uint8), picture, None),
        (
            spaces.Dict(cell=spaces.Discrete(5), fixed=spaces.Box(0, 1e7, (1,))),
            lambda cell: {"cell": cell, "fixed": np.array([1e6 + 0.5], np.float32)},
            spaces.MultiBinary(2),
        ),
    ],
    ids=["discrete", "picture", "dict with a constant"],
)
def test_kinds_of_observation(space, observe, actions, tmp_path):
    log = walk(space, observe, action_space=actions)
    DVAE.fit(log, updates=150, hidden=32, history=1, members=2).save(tmp_path / "model")
    predicted = DVAE.load(tmp_path / "model")(log.observations, log.actions)
    if isinstance(space, spaces.Dict):
        assert (predicted["fixed"] == 1e6 + 0.5).all()
        assert (predicted["cell"] == log.next_observations["cell"]).all()
    else:
        assert predicted.dtype == np.int64
        assert np.abs(predicted - log.next_observations).max() <= (60 if space.shape else 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_computes_what_numpy_does(device, monkeypatch):
    monkeypatch.setattr("shieldkit_plugins.models.dvae.predictor._WORTH_A_DEVICE", 0)
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    model = DVAE.fit(plants.ball_log(), device=device, **TINY)
    coding, held, results = model.coding, model.held_out, []
    for place in (None, torch.device(device)):
        predictor = Predictor(coding, model.predictor.weights, shape_of(coding, "auto"), place)
        history = predictor.history(len(held), 2)
        predictor.forecast(held.states, held.controls, history)
        results.append(predictor.forecast(held.following, held.controls, history))
    for ours, theirs in zip(*results, strict=True):
        assert ours == pytest.approx(theirs)


def test_a_seed_repeats_and_torch_is_left_alone():
    state, log = torch.get_rng_state(), plants.ball_log()
    same, other = (DVAE.fit(log, seed, **TINY) for seed in (0, 1))
    first, second, third = (
        model(log.observations, log.actions) for model in (plants.ball_model(), same, other)
    )
    assert (first == second).all() and (first != third).any()
    assert (torch.get_rng_state() == state).all()


def test_training_stops_early_where_there_is_nothing_to_learn():
    noise = np.random.default_rng(0).normal(size=(501, 6))
    log = sk.Transitions(noise[:-1, :5], noise[:-1, 5:], noise[1:, :5])
    assert DVAE.fit(log, **TINY | {"updates": 200}).report.curve[-1][0] < 200


def test_a_saved_or_pickled_model_is_the_same(tmp_path):
    model, log = cartpole_model(), cartpole_log()[:50]
    model.save(tmp_path / "model.safetensors")
    for copy in (DVAE.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        assert copy.report == model.report and copy.threshold(0.01) == model.threshold(0.01)
        for ours, theirs in zip(
            *(m.predict(log.observations, log.actions) for m in (model, copy)), strict=True
        ):
            assert (ours == theirs).all()


def test_a_saved_model_holds_no_row_of_its_log_unless_asked(tmp_path):
    model, log = cartpole_model(), cartpole_log()

    def logged_numbers(path):
        arrays = load_model(path, "dvae", 2).arrays.values()
        return sum(np.isin(array[array != 0], log.observations).sum() for array in arrays)

    model.save(bare := tmp_path / "bare")
    model.save(whole := tmp_path / "whole", held_out=True)
    assert logged_numbers(bare) < 30 and logged_numbers(whole) > 5000  # each element's extremes
    with pytest.raises(sk.ConfigError, match="starts=log"):
        Dream(DVAE.load(bare))
    for dream in (Dream(DVAE.load(bare), 2, starts=log), Dream(DVAE.load(whole), 2)):
        dream.reset(seed=0)
        assert dream.step(np.ones(2, int))[1].tolist() == [1, 1]


def test_a_file_of_format_1_opens_and_steps_without_torch():
    code = (
        f"import sys; from shieldkit_plugins import DVAE; model = DVAE.load({str(FIXTURE)!r})\n"
        "print(model([[0, 0, 0, 0]], [1]).round(2).tolist(), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.replace("-0.0,", "0.0,").strip() == "[[0.0, 0.2, 0.0, -0.29]] False"


@pytest.mark.parametrize(
    ("log", "options", "words"),
    [
        (lambda: sk.record(gym.make("CartPole-v1"), plants.balance, 1000), {}, "explore=0.3"),
        (lambda: cartpole_log()[:100], {}, "400 steps or more"),
        (lambda: "log.npz", {}, "needs sk.Transitions"),
        (cartpole_log, {"member": 3}, "did you mean 'members'"),
        (cartpole_log, {"encoder": "image"}, "two or three axes"),
        (cartpole_log, {"seed": -1}, "seed"),
        (cartpole_log, {"device": "abacus"}, "cannot use the device"),
    ],
)
def test_a_fit_that_cannot_work_is_refused(log, options, words):
    with pytest.raises(sk.ShieldError, match=words):
        DVAE.fit(log(), **options)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [(np.zeros(4), 0), (np.zeros((2, 3)), [0, 1]), (np.zeros((2, 4)), [0]), ([[0] * 4], [-1])],
)
def test_a_wrong_batch_is_refused(observations, actions):
    with pytest.raises(sk.InvalidInput):
        cartpole_model()(observations, actions)


def test_the_fit_command_and_a_config_of_every_plugin(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cartpole_log()[:2000].save("log.npz")
    fit = ["fit", "log.npz", "--kind", "dvae", "--out", "model.safetensors"]
    assert main([*fit, "--set", "update=5"]) and "'updates'" in capsys.readouterr().err
    assert main([*fit, "--set", "updates=20", "--set", "hidden=8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 2000
    tables = [("constraints", kind) for kind in ("uncertainty", "unseen_actions", "backup_rollout")]
    tables = [("scorers", "risk_directed"), ("scorers", "curiosity"), *tables]
    Path("shield.toml").write_text(
        'fallback = "tests.plugins.dvae.plants:balance"\n'
        + "".join(f'[[{t}]]\ntype = "{k}"\nmodel = "model.safetensors"\n' for t, k in tables)
        + 'cost = "examples.cartpole:cost"\nbackup = "examples.cartpole:backup"\nhorizon = 20\n'
    )
    env = sk.wrap(gym.make("CartPole-v1"), "shield.toml")
    env.reset(seed=0)
    assert not any(env.step(1)[2] for _ in range(50))


def test_a_glitch_is_refused_with_its_place():
    log = cartpole_log()
    seen = log.observations.copy()
    seen[77, 2] = -9999
    with pytest.raises(sk.InvalidInput, match="element 2 of the observation is -9999 at step 77"):
        DVAE.fit(sk.Transitions(seen, log.actions, log.next_observations))


def test_a_rare_flag_in_a_byte_is_no_glitch():
    seen = np.random.default_rng(0).integers(4, size=(601, 1), dtype=np.uint8)
    seen[7], space = 128, spaces.Box(0, 255, (1,), np.uint8)
    log = sk.Transitions(seen[:-1], seen[1:, 0] % 2, seen[1:], observation_space=space)
    assert DVAE.fit(log, **TINY | {"updates": 10}).report.steps == 600


def test_episodes_are_held_out_whole():
    assert cartpole_model().held_out.run.max() == 500


def test_a_bound_that_is_seldom_passed_has_no_effect_on_noise():
    """Element 0 saturates, and moves element 1 by what it is after that. The rest is noise."""
    random = np.random.default_rng(0)
    states, pushes = random.uniform(-1, 1, (2000, 40)), random.uniform(-0.2, 0.2, (2000, 1))
    following = random.uniform(-1, 1, states.shape)
    following[:, 0] = np.clip(states[:, 0] + pushes[:, 0], -1, 1)
    following[:, 1] = states[:, 1] + 0.5 * following[:, 0]
    limit = np.where(np.arange(40) == 0, 1, np.inf)
    effects = fit_linear(states, pushes, following, -limit, limit)["saturation.weight"]
    assert effects[0, :2] == pytest.approx([-1, -0.5], abs=0.01) and np.count_nonzero(effects) == 2
