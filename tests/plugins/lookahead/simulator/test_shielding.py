"""`Avoid.in_simulator` in closed loop. Harm is counted by the real environment."""

import gc
import pickle

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.audit import replay
from shieldkit_plugins import ActionRate, Avoid
from shieldkit_plugins.constraints.lookahead.avoid import notice, practice
from shieldkit_plugins.constraints.lookahead.simulator import constraint, rehearsal
from tests.plugins.lookahead.simulator.carts import WALL, Cart, avoid, charge

FORWARD = np.ones(1, np.float32)


@pytest.fixture(scope="module")
def walls():
    """It rehearses once, in full, and then follows whichever environment it is wrapped around."""
    sk.wrap(cart := Cart(), [shared := avoid(cart)])
    return shared


@pytest.fixture(autouse=True)
def brief_rehearsals(monkeypatch):
    monkeypatch.setattr(rehearsal, "_STATES", 6)
    monkeypatch.setattr(rehearsal, "_STEPS", 15)
    monkeypatch.setattr(rehearsal, "_ROUNDS", 1)
    for module in (rehearsal, notice):
        monkeypatch.setattr(module, "NOTICES", (5, 10))
    monkeypatch.setattr(practice, "LONGEST", 40)


def test_a_hostile_driver_gets_near_the_wall_and_never_hits_it(walls):
    charge(bare := Cart(), 60)
    assert bare.crashes
    env = sk.wrap(cart := Cart(), [walls])
    assert 0.95 * WALL < charge(env, 60) <= WALL
    assert (cart.crashes, cart.steps) == (0, 60)
    assert 0 < env.shield.stats.interventions < 60
    assert f"{env.shield.constraints[0].horizon} steps" in env.shield.constraints[0].guarantee


def test_asking_twice_gives_one_answer_for_no_more_steps_and_old_futures_are_freed(walls):
    env = sk.wrap(Cart(), [walls])
    charge(env, 40)
    shield, (bound,) = env.shield, env.shield.constraints
    first = shield.filter(env.current_observation, -FORWARD, commit=False)
    spent = bound.simulated_steps
    env.step(-FORWARD)
    assert (env.decision.action, bound.simulated_steps) == (first.action, spent)
    gc.collect()
    assert len(bound._model.futures._moments) < 20 * bound.horizon < spent


def test_only_the_present_can_be_judged(walls):
    env = sk.wrap(Cart(), [walls])
    past = env.reset(seed=0)[0]
    env.step(FORWARD)
    env.step(FORWARD)
    env.shield.filter(env.current_observation, FORWARD, commit=False)
    with pytest.raises(sk.ComponentError, match="only the present"):
        env.shield.filter(past, FORWARD)


def test_a_harm_that_reads_a_value_sees_its_new_one():
    fastest = [9.0]
    env = sk.wrap(cart := Cart(), [avoid(cart, lambda step: step.next_observation[1] > fastest[0])])
    seen = env.reset(seed=0)[0]
    assert env.shield.filter(seen, FORWARD, commit=False).status is sk.Status.PASSED
    fastest[0] = 0.2
    assert 0.1 < env.step(FORWARD)[0][1] <= 0.2


def test_time_running_out_is_no_way_out():
    def make():
        return Cart(truncates=True)

    env = sk.wrap(gym.wrappers.TimeLimit(cart := make(), 4), [avoid(cart, factory=make)])
    charge(env, 30)
    assert not cart.crashes


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_rows_that_look_alike_are_each_judged_by_their_own_hidden_state(walls, mode):
    carts = [Cart(wall=0.5), Cart(wall=1.5)]
    makers = [lambda cart=cart: gym.wrappers.TimeLimit(cart, 14) for cart in carts]
    env = sk.wrap(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode), [walls])
    env.reset(seed=[0, 0])
    farthest = np.max([env.step(np.ones((2, 1), np.float32))[0][:, 0] for _ in range(32)], axis=0)
    assert [cart.crashes for cart in carts] == [0, 0]
    assert farthest[0] > 0.45 and farthest[1] > 1.3


def test_the_way_out_obeys_the_other_rules():
    env = sk.wrap(cart := Cart(), [ActionRate(0.5), avoid(cart)])
    assert charge(env, 20) > 0.8 * WALL
    assert not cart.crashes


def test_mixed_actions():
    class Clutched(Cart):
        def __init__(self):
            super().__init__()
            parts = {"on": gym.spaces.Discrete(2), "push": self.action_space}
            self.action_space = gym.spaces.Dict(parts)

        def force(self, action):
            return action["on"] * float(action["push"][0])

    env = sk.wrap(cart := Clutched(), [avoid(cart, factory=Clutched)])
    assert charge(env, 30, push=lambda sign: {"on": 1, "push": sign * FORWARD}) > 0.8 * WALL
    assert not cart.crashes


def test_an_outcome_that_differs_is_a_wrong_model_until_the_reset(walls):
    env = sk.wrap(cart := Cart(), [walls])
    env.reset(seed=0)
    cart.gusts = 1e-6
    with pytest.warns(sk.ShieldWarning, match="where the simulator gave"):
        env.step(FORWARD)
    with pytest.raises(sk.WrongModel):
        env.step(FORWARD)
    cart.gusts = 0.0
    charge(env, 4)
    assert env.shield.stats.model_errors == 1


def test_a_stochastic_plant_is_safe_within_its_disturbance_which_widens_when_it_breaks():
    class Ill(Cart):
        def gust(self):
            return self.gusts * np.sign(self.state[0])

    def gusty():
        return Cart(gusts=0.05)

    bounded = avoid(gusty(), factory=gusty, disturbance=[0.01, 0.05, 0.0], horizon=10)
    for cart in gusty(), Ill(gusts=0.05):
        env = sk.wrap(cart, [bounded])
        assert charge(env, 24) > 0.7 * WALL
        assert not cart.crashes
    env.reset(seed=0)
    cart.gusts = 0.09
    with pytest.warns(sk.ShieldWarning, match="has covered the error"):
        charge(env, 24)
    assert not cart.crashes
    assert env.shield.constraints[0].learnt()["disturbance"][1] > 0.09
    cart.gusts = 0.9
    env.reset(seed=0)
    env.step(FORWARD)
    with pytest.raises(sk.WrongModel, match="cannot cover"):
        env.step(FORWARD)


def test_it_says_when_its_way_out_is_to_end_the_episode():
    class Ledge(Cart):
        """It rolls toward the wall whatever is done, and reversing ends the episode."""

        def step(self, action):
            seen, reward, crashed, _, info = super().step(abs(action) * 0 + 1)
            return seen, reward, crashed or bool(action[0] < -0.5), False, info

    env = sk.wrap(cart := Ledge(), [avoid(cart, factory=Ledge)])
    env.reset(seed=0)
    while not env.step(FORWARD)[2]:
        pass
    assert not cart.crashes
    assert "the way out is to end the episode, in 1 step" in env.decision.details["avoid"]
    assert "its way out may be to end one" in env.shield.constraints[0].findings()[0]


def test_a_pickled_or_updated_shield_goes_on_with_its_own_environment(walls, tmp_path):
    env = sk.wrap(Cart(), [walls])
    charge(env, 6)
    twin = pickle.loads(pickle.dumps(env))
    wish = sk.soft(sk.limit(lambda seen, push: push[0], at_most=1.0, trace=False))
    twin.shield.update(constraints=[*twin.shield.constraints, wish])
    twin.shield.save_state(tmp_path / "state")
    twin.shield.load_state(tmp_path / "state")
    for _ in range(10):
        twin.step(FORWARD)
    assert (twin.unwrapped.crashes, twin.unwrapped.steps, env.unwrapped.steps) == (0, 16, 6)


def test_a_config_takes_a_saved_recovery_and_replay_skips_its_decisions(walls, tmp_path):
    sk.wrap(Cart(), [walls]).shield.constraints[0].save(tmp_path / "way.safetensors")
    module = "tests.plugins.lookahead.simulator.carts"
    names = {
        "harm": "crashed",
        "factory": "Cart",
        "get_state": "get_state",
        "set_state": "set_state",
    }
    (config := tmp_path / "shield.toml").write_text(
        '[[constraints]]\ntype = "avoid_in_simulator"\nrecovery = "way.safetensors"\n'
        + "".join(f'{key} = "{module}:{name}"\n' for key, name in names.items())
    )
    with sk.wrap(cart := Cart(), config, audit=sk.Audit(tmp_path / "log", every_step=True)) as env:
        charge(env, 20)
    assert not cart.crashes
    ((why, count),) = replay(tmp_path / "log", [walls], Cart()).skipped.items()
    assert "not replayable" in why and count == 20


def test_the_pole_stays_up_in_gymnasiums_own_vector_of_cartpoles():
    falls = []
    for shielded in False, True:
        env = gym.make_vec("CartPole-v1", 2)
        if shielded:
            env = sk.wrap(env, [Avoid.in_simulator(env, lambda step: step.terminated, horizon=40)])
        env.reset(seed=0)
        falls.append(sum(env.step(np.array([0, 1]))[2].sum() for _ in range(25)))
    assert falls[0] > 0 == falls[1]
    assert env.action_masks().any(axis=1).all()


def test_a_plant_that_must_be_balanced_gets_the_longest_horizon():
    pole = gym.make("CartPole-v1")
    (bound,) = sk.wrap(pole, [Avoid.in_simulator(pole, lambda s: s.terminated)]).shield.constraints
    assert bound.horizon == 2 * rehearsal.NOTICES[-1]


def test_a_guard_follows_the_environment_that_the_constraint_was_given():
    cart = Cart()
    shield = sk.Shield(cart.observation_space, cart.action_space, [avoid(cart)])
    drive, seen = shield.guard(lambda seen: FORWARD), cart.reset(seed=0)[0]
    for _ in range(12):
        seen = cart.step(drive(seen))[0]
    assert (cart.crashes, shield.stats.model_errors) == (0, 0) and seen[0] > 0.8 * WALL


def test_the_cheetah_keeps_under_a_speed_limit():
    def gallop(env):
        env.reset(seed=0)
        actions = np.random.default_rng(0).choice([-1, 1], (15, 6)).astype(np.float32).repeat(4, 0)
        return max(env.step(action)[4]["x_velocity"] for action in actions)

    env = gym.make("HalfCheetah-v5")
    assert gallop(env) > 1.0
    speed = Avoid.in_simulator(env, lambda step: step.info["x_velocity"] - 1.0)
    assert 0.8 < gallop(sk.wrap(env, [speed])) <= 1.0


def test_a_correction_prefers_a_way_out_that_goes_on(monkeypatch):
    class Fused(Cart):
        """Reversing blows a fuse, which ends the episode."""

        def step(self, action):
            seen, reward, crashed, _, info = super().step(action)
            return seen, reward, crashed or bool(action[0] < -0.1), False, info

    monkeypatch.setattr(constraint, "linear_fits", lambda *given: [])  # so its policy is to coast
    env = sk.wrap(cart := Fused(), [avoid(cart, lambda s: s.next_observation[1] > 0.1, Fused)])
    env.reset(seed=0)
    # The plan that is left from an earlier decision reverses for five steps.
    state = env.shield._gate.standing.arrays_of("avoid")["state"]
    state[:, env.shield.constraints[0]._plan] = -1, -1, -1, 5, 5, 5
    assert not env.step(FORWARD)[2] and env.decision.status is sk.Status.CORRECTED
    assert "end the episode" not in env.decision.details["avoid"]


def test_the_double_pendulum_has_a_way_out_from_its_hard_starts(monkeypatch):
    monkeypatch.undo()  # it rehearses in full
    pole = gym.make("InvertedDoublePendulum-v5")
    env = sk.wrap(pole, [Avoid.in_simulator(pole, lambda step: step.terminated, horizon=40)])
    for seed in 0, 170, 593:
        env.reset(seed=seed)
        assert not env.step(FORWARD)[2]
