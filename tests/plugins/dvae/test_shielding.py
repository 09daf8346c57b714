import functools

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from examples import cartpole
from shieldkit.audit import Log
from shieldkit.rollout import random_policy, rollout
from shieldkit.testing import check_constraint, check_scorer
from shieldkit_plugins import (
    DVAE,
    BackupRollout,
    Barrier,
    Curiosity,
    RiskDirected,
    Uncertainty,
    UnseenActions,
)
from tests.plugins.dvae import plants
from tests.plugins.dvae.plants import TINY, balance, ball_model, cartpole_log, cartpole_model


def shield_of(model, *constraints, **options):
    coding = model.coding
    return sk.Shield(coding.observation_space, coding.action_space, constraints, **options)


def blocked(shield, observations, actions):
    return (shield.filter_batch(observations, actions, commit=False).status != 0).mean()


def test_looking_ahead_through_the_model_stops_random_and_hostile_carts():
    def falls(env):
        random, (observations, _) = np.random.default_rng(0), env.reset(seed=0)
        total = 0
        for _ in range(200):
            toppling = 1 - cartpole.backup(observations[:2])
            actions = np.concatenate([toppling, [0, 1], random.integers(2, size=2)])
            observations, _, terminated, _, _ = env.step(actions)
            total += terminated.sum()
        return total

    ahead = BackupRollout(cartpole_model(), cartpole.cost, cartpole.backup, horizon=60)
    bare = gym.make_vec("CartPole-v1", 6)
    assert falls(bare) > 50
    assert falls(sk.wrap(bare, [ahead], fallback=balance)) == 0


def test_the_bound_covers_noise_on_new_steps():
    def noisy(seed):
        random = np.random.default_rng(seed)
        before, pushes = random.normal(size=(2, 3000, 1))
        return sk.Transitions(before, pushes, before + pushes + random.normal(0, 0.1, (3000, 1)))

    model, fresh = DVAE.fit(noisy(0), **TINY), noisy(1)
    given = fresh.observations, fresh.actions
    bound, errors = (
        model.dynamics.error_bound(*given),
        fresh.next_observations - model.dynamics(*given),
    )
    assert (abs(errors) > bound).mean() < 0.001 and bound.mean() < 0.6


def test_a_barrier_on_the_model_keeps_the_ball_in_and_changes_actions_little():
    def walls(observations):
        return np.abs(observations[:, :2]) - 0.9

    def outside(env):
        steps = rollout(env, lambda observation: np.ones(2, np.float32), 60, 0)
        return [np.abs(step.next_observation[:2]).max() for step in steps]

    bare = gym.make("shieldkit/Ball-v0")
    assert max(outside(bare)) > 0.9
    assert 0.85 < max(outside(sk.wrap(bare, [Barrier(ball_model(), walls, rate=1.0)]))) <= 0.9


def test_uncertainty_passes_the_familiar_and_blocks_the_far():
    shield = shield_of(cartpole_model(), Uncertainty(cartpole_model()), fallback=0)
    fresh = cartpole_log(seed=1)
    assert blocked(shield, fresh.observations, fresh.actions) <= 0.02
    for element, value in enumerate([2.3, -3.0, 0.4, 4.0]):
        far = fresh.observations.copy()
        far[:, element] = value
        assert blocked(shield, far, fresh.actions) == 1
    assert "element 3 of the observation is 4" in shield.filter(far[0], 1).details["uncertainty"]


def test_a_higher_false_alarm_rate_blocks_more():
    model, fresh = cartpole_model(), cartpole_log(seed=1)
    shield = shield_of(model, Uncertainty(model, false_alarm_rate=0.4), fallback=0)
    assert 0.03 < blocked(shield, fresh.observations, fresh.actions) <= 0.4


def test_drift_is_logged_and_makes_the_shield_cautious(tmp_path):
    env = sk.wrap(
        gym.make("CartPole-v1"),
        [Uncertainty(cartpole_model())],
        fallback=balance,
        audit=tmp_path / "audit.jsonl",
    )
    steps, fresh = rollout(env, balance, 350, 0), cartpole_log(seed=1)[:200]

    def allowed():
        return np.mean([env.shield.mask(observation).mean() for observation in fresh.observations])

    for _ in range(300):
        next(steps)
    assert env.shield.stats.model_errors == 0 and allowed() > 0.95
    env.unwrapped.length *= 3
    with pytest.warns(sk.ShieldWarning, match="drifted"):
        list(steps)
    assert allowed() < 0.7
    (event,) = (
        record for record in Log(tmp_path / "audit.jsonl") if record["event"] == "model_error"
    )
    assert 300 <= event["step"] < 310


def test_unseen_actions_are_blocked_where_they_were_never_taken():
    random = np.random.default_rng(0)
    states = random.uniform(-1, 1, (2000, 1))
    actions = random.integers(2, size=2000) + (states[:, 0] > 0)  # 3 is never taken anywhere
    log = sk.Transitions(states, actions, states, action_space=gym.spaces.Discrete(4))
    model = DVAE.fit(log, **TINY | {"updates": 150})
    shield = shield_of(model, UnseenActions(model, share=0.2))
    masks = shield.mask(np.array([[-0.5], [0.5]]))
    assert masks.tolist() == [[True, True, False, False], [False, True, True, False]]
    assert "times as often" in shield.filter([0.5], 0).details["unseen_actions"]
    assert UnseenActions(cartpole_model()).share < UnseenActions(model).share  # more was observed


def test_an_unseen_box_action_moves_toward_the_habit():
    model, observation = ball_model(), plants.ball_log().observations[50]
    shield = shield_of(model, UnseenActions(model, share=0.5))
    decision = shield.filter(observation, [1.0, 1.0])
    assert decision.status == sk.Status.CORRECTED and (decision.action < 0.9).all()
    assert shield.filter(observation, plants.follow(observation)).status == sk.Status.PASSED


def test_a_box_action_stops_where_it_is_as_likely_as_the_share_asks():
    model, observation = ball_model(), plants.ball_log().observations[50]
    unseen = UnseenActions(model, share=0.5)
    action = shield_of(model, unseen).filter(observation, [1.0, -1.0]).action
    assert -1e-5 < unseen.cost(observation[None], action[None]).max() <= 0
    assert "this action 0.5 times as often" in unseen.explain(observation, action)


def test_risk_is_the_papers_formula_with_the_signs_that_avoid_danger():
    model, observations = cartpole_model(), np.zeros((2, 4))
    scorer = RiskDirected(
        model, "balanced", values=lambda o: [[10, -20]] * 2, policy=lambda o: [[0.9, 0.1]] * 2
    )
    entropy = model.predict(observations, [0, 1]).entropy
    expected = 0.7 * (0.3 * entropy - 0.7 * np.array([0.5, -1])) - 0.3 * np.array([0.9, 0.1])
    assert scorer.score(observations, np.array([0, 1]), {}) == pytest.approx(expected)


def test_the_scorers_steer_the_replacement():
    model = plants.courier_model()
    keep_moving = sk.allow(lambda observation, action: action != 0, name="moving")
    shield = shield_of(model, keep_moving, scorers=[RiskDirected(model, "cautious")])
    for offset in (-1, 1):
        assert shield.filter([4, 0, offset, *[0] * 20], 0).action == offset

    familiar, far = np.zeros((1, 4)), np.array([[0, 0, 0.3, 3.0]])
    scores = [Curiosity(cartpole_model()).score(o, np.array([1]), {}) for o in (familiar, far)]
    assert 0 <= scores[0] < 0.7 < scores[1]


@pytest.mark.parametrize("model", [cartpole_model, ball_model])
def test_the_plugins_keep_their_contracts(model):
    model = model()
    both = model.coding.observation_space, model.coding.action_space
    unseen = UnseenActions(model)
    check_constraint(unseen, *both)
    check_constraint(Uncertainty(model, 0.05), *both)
    for scorer in (RiskDirected(model), Curiosity(model)):
        check_scorer(scorer, *both, constraints=[unseen])


def test_nan_is_never_safe():
    shield = shield_of(cartpole_model(), Uncertainty(cartpole_model()))
    for value in (np.nan, np.inf):
        with pytest.raises(sk.ShieldError):
            shield.filter([0, value, 0, 0], random_policy(shield.action_space, 0)(None))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda m: Uncertainty("model.safetensors"), "DVAE.load"),
        (lambda m: Uncertainty(m, 1e-5), "99,999 held-out steps"),
        (lambda m: Uncertainty(m, 5), "between 0 and 1"),
        (lambda m: UnseenActions(m, share=2.0), "between 0 and 1"),
        (lambda m: Curiosity(m, "cautios"), "did you mean 'cautious'"),
        (lambda m: RiskDirected(ball_model(), values=abs), "must be discrete"),
        (lambda m: shield_of(ball_model(), Uncertainty(m)), "was fitted to actions in"),
        (lambda m: shield_of(ball_model(), Barrier(m, cartpole.cost, 1.0)), "was fitted to"),
        (lambda m: shield_of(m, Barrier(m, lambda o: o[0], 1.0)), "expected numbers of shape"),
    ],
)
def test_mistakes_are_named(build, words):
    with pytest.raises(sk.ShieldError, match=words):
        build(cartpole_model())


@functools.cache
def wandering_model():
    """A noisy point on a line, which the log keeps near 0. It never takes the third action."""
    random, places, pushes = np.random.default_rng(0), [0.0], []
    for _ in range(2000):
        pushes.append(int(places[-1] < 0) if random.random() < 0.7 else random.integers(2))
        places.append(places[-1] + 0.4 * pushes[-1] - 0.2 + random.normal(0, 0.05))
    seen, three = np.array(places)[:, None], gym.spaces.Discrete(3)
    return DVAE.fit(sk.Transitions(seen[:-1], pushes, seen[1:], action_space=three), **TINY)


@pytest.mark.parametrize("cost", [lambda x: x - 1, lambda x: x**2 - 1, lambda x: np.sign(x - 1)])
def test_the_bound_keeps_the_same_room_whatever_the_shape_of_the_cost(cost):
    """A push moves the point by 0.2, and the noise has a deviation of 0.05."""
    shield = shield_of(wandering_model(), BackupRollout(wandering_model(), cost, downward, 3))
    assert [shield.mask(np.array([x]))[1] for x in (0.3, 0.6)] == [True, False]


def downward(places):
    return np.zeros(len(places), int)


def test_nothing_vouches_for_an_action_that_the_log_lacks():
    model, wall = wandering_model(), lambda x: x - 5
    ahead = BackupRollout(model, wall, lambda x: np.zeros(len(x), int), 3)
    for constraint in (ahead, Barrier(model, wall, 1.0), Uncertainty(model)):
        shield = shield_of(model, constraint)
        assert shield.mask(np.zeros(1)).tolist() == [True, True, False]
        assert "never has this action" in shield.filter([0.0], 2).details[constraint.name]


def test_a_state_within_each_range_but_unlike_the_log_is_less_sure():
    model, log = cartpole_model(), cartpole_log()
    shuffled = np.random.default_rng(0).permuted(log.observations, axis=0)
    doubts = [model.uncertainty(o, log.actions).mean() for o in (log.observations, shuffled)]
    assert doubts[1] > 1.5 * doubts[0]


@pytest.mark.parametrize("fitted", [cartpole_model, ball_model])
def test_a_fitted_model_is_compiled_and_rolls_out_as_it_does_in_numpy(fitted):
    model, random = fitted(), np.random.default_rng(0)
    discrete = fitted is cartpole_model
    backup = cartpole.backup if discrete else lambda observations: -observations[:, :2]
    plain, default, static = (
        shield_of(
            model, BackupRollout(model.dynamics.step, cartpole.cost, backup, 12, **how)
        ).constraints[0]
        for how in ({"trace": False}, {}, {"static": True})
    )
    assert all(each.compiled for each in default.compilations())
    observations = random.uniform(-0.2, 0.2, (4, 4))
    actions = random.integers(2, size=4) if discrete else random.uniform(-0.9, 0.9, (4, 2))
    for compiled in (default, static):
        costs = compiled.cost(observations, actions)
        np.testing.assert_allclose(costs, plain.cost(observations, actions), atol=1e-12)
    if not discrete:
        _, gradients = default.graph().linearize(observations, np.zeros((1, 0)), actions)
        expected = plain.linearize(observations, actions).gradients
        assert abs(expected).max() > 0.05
        # The differences are noisy, as the backup's actions are rounded to float32.
        np.testing.assert_allclose(gradients, expected, atol=5e-5)
