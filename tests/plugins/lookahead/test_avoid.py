"""Avoid with no backup and no fallback. Failures are counted by the plants themselves."""

import copy
import pickle
import socket
import threading
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from benchmarks.avoid import plants
from benchmarks.avoid.driving import drive
from shieldkit import audit
from shieldkit.testing import check_constraint
from shieldkit_plugins import ActionRate, Avoid, Dynamics
from shieldkit_plugins.constraints.lookahead.avoid import learning, outlook

LINE = spaces.Box(-50.0, 50.0, (2,), np.float64)  # position and speed
PUSH, THRUST = spaces.Discrete(3, start=-1), spaces.Box(-1.0, 1.0, (1,))
AT_REST = [[-5.0, 0.0], [0.0, 0.0], [5.0, 0.0]]


@pytest.fixture(autouse=True)
def _brief_lessons(monkeypatch):
    """`train` is built before this, and so learns with the real defaults."""
    monkeypatch.setattr(learning, "_MOST_STATES", 12)
    monkeypatch.setattr(learning, "_GENERATIONS", 3)
    monkeypatch.setattr(learning, "_POPULATION", 16)
    monkeypatch.setattr(outlook, "_STATES", 48)


def move(seen, actions):
    speed = seen[:, 1] + actions.reshape(-1)
    return np.column_stack((seen[:, 0] + speed, speed))


def walls(seen):
    return np.abs(seen[:, 0]) - 20.5


TRAIN = Avoid(move, walls, starts=AT_REST, labels=["the track"])


def can_stop(position, speed):
    """The oracle: brake as hard as can be."""
    while abs(position) <= 20.5 and speed:
        speed -= np.sign(speed)
        position += speed
    return abs(position) <= 20.5


@pytest.fixture(scope="module")
def train():
    return sk.Shield(LINE, PUSH, [TRAIN])


@pytest.mark.parametrize(
    ("name", "steps"),
    [("cartpole", 1200), ("dubins", 800), ("point mass", 400), ("battery", 200), ("pendulum", 500)],
)
def test_hostile_policies_fail_only_without_it(name, steps):
    assert drive(plants.JOBS[name], False, steps, 0, rows=4)["failures"] > 3
    figures = drive(plants.JOBS[name], True, steps, 0, rows=4)
    assert (figures["failures"], figures["dead ends"], figures["model errors"]) == (0, 0, 0)
    assert figures["for ever"] and 0.1 < figures["changed"] < 1
    if name == "pendulum":
        assert max(plant.furthest for plant in figures["plants"]) > 0.25


def test_a_car_crosses_moving_traffic_and_says_that_it_cannot_promise_for_ever():
    assert drive(plants.JOBS["traffic"], False, 0, 0, rows=6, episodes=1)["failures"] > 2
    figures = drive(plants.JOBS["traffic"], True, 0, 0, rows=6, episodes=1)
    assert (figures["failures"], figures["dead ends"], figures["reward"]) == (0, 0, 6)
    assert not figures["for ever"]


def test_mixed_actions_keep_a_room_warm_within_the_timing_rules():
    class Cold(plants.Comfort):
        def reset(self, **options):
            self.env.reset(**options)
            self.unwrapped._begin(17.9, -3.0)
            return self.unwrapped._observe(), {}

    def shield():
        avoid = Avoid(plants.room_step, plants.room_cost, horizon=40, tolerance=[0, 0.02])
        rules = plants.example("heat_pump")
        return plants.beside(rules, avoid) | {"allow_wrappers": ["Cold"]}

    job = plants.Job(
        lambda: Cold(gym.make("shieldkit/HeatPump-v0")), shield, plants.hostile_heat_pump
    )
    assert drive(job, False, 240, 0, rows=4)["failures"] > 50
    figures = drive(job, True, 240, 0, rows=4)
    assert (figures["failures"], figures["dead ends"], figures["model errors"]) == (0, 0, 0)


def test_the_mask_is_never_wrong_and_nearly_whole(train):
    states = np.array([(x, v) for x in range(-20, 21, 2) for v in range(-6, 7)], float)
    expected = np.array([[can_stop(x + v + a, v + a) for a in (-1, 0, 1)] for x, v in states])
    train.reset()
    allowed = train.mask(states)
    assert not (allowed & ~expected).any()
    assert allowed[expected].mean() > 0.97


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([-1, 0, 1]), st.integers(1, 12)), max_size=6))
def test_single_calls_batches_and_masks_agree_and_never_meet_a_dead_end(train, pushes):
    train.reset()
    seen = np.zeros(2)
    for proposal in (push for push, steps in pushes for _ in range(steps)):
        allowed = train.mask(seen, rows=0)[proposal + 1]
        trial = train.filter(seen, proposal, values=[0, 2, 1], row=0, commit=False)
        single = train.filter(seen, proposal, values=[0, 2, 1], row=0)
        batch = train.filter_batch(seen[None], [proposal], values=[[0, 2, 1]], rows=[1])
        assert single.action == trial.action == batch.action[0]
        assert (single.status == sk.Status.PASSED) == allowed
        seen = move(seen[None], np.array([single.action]))[0]
        assert can_stop(*seen)


@pytest.mark.parametrize(("space", "static"), [(PUSH, False), (THRUST, True)])
def test_a_search_that_lies_releases_nothing_unsafe(space, static):
    draw, lies = np.random.default_rng(0), [np.nan, np.inf, -np.inf, -9, -1, -1, 0, 1, 2.5, 3, 9]

    class Liar(Avoid):
        def certificate(self, observations, proposals):
            return draw.choice(lies, (len(proposals), self.certificate_size))

    liar, rest = Liar(move, walls, starts=AT_REST, horizon=30, static=static), np.zeros(space.shape)
    shield = sk.Shield(LINE, space, [liar], fallback=rest.astype(space.dtype))
    states = np.array([(x, v) for x in range(0, 21, 2) for v in range(7)], float)
    decisions = shield.filter_batch(states, np.ones((len(states), *space.shape), space.dtype))
    released = decisions.status != sk.Status.FALLBACK
    assert 10 < released.sum() < len(states)
    for position, speed in move(states, decisions.action)[released]:
        assert position + np.arange(speed - 1, 0, -1).sum() <= 20.5


def test_a_plan_whose_end_is_no_number_still_has_to_end(train):
    plans = np.array([[0, 0, 0, np.nan, 50, np.nan]])
    assert train.constraints[0]._recovery.busy(plans) == 50


def test_from_an_unsafe_start_the_least_unsafe_action_heads_straight_back():
    shield, seen = sk.Shield(LINE, THRUST, [TRAIN], fallback="least_unsafe"), np.array([[25.0, 2]])
    for position in 26, 26, 25, 23:
        seen = move(seen, shield.filter(seen[0], [1.0]).action)
        assert seen[0, 0] == pytest.approx(position, abs=0.05)


def test_under_errors_and_a_rule_the_least_unsafe_action_heads_back_too(train, tmp_path):
    train.constraints[0].save(tmp_path / "recovery")
    avoid = Avoid(move, walls, recovery=tmp_path / "recovery", horizon=20, disturbance=0.01)
    shield = sk.Shield(LINE, THRUST, [ActionRate(0.5, initial=0), avoid], fallback="least_unsafe")
    seen = np.array([[25.0, 0]])
    for position in 24.5, 23:
        seen = move(seen, shield.filter(seen[0], [1.0]).action)
        assert seen[0, 0] == pytest.approx(position, abs=0.05)


@pytest.mark.filterwarnings("ignore:.*has a wrong model")
def test_a_replay_goes_on_with_the_plans_that_the_run_had(tmp_path):
    log = sk.Audit(path := tmp_path / "audit.jsonl", every_step=True)
    shield = sk.Shield(LINE, THRUST, [TRAIN], audit=log)
    for start in -4.0, 3.0:
        seen = np.array([[start, 0.0]])
        for _ in range(20):
            seen = move(seen, 0.9 * shield.filter(seen[0], [1.0]).action)
            shield.observe(seen[0], 0.0, False)
        shield.reset()
    shield.close()
    again = audit.replay(path, [TRAIN])
    assert (again.replayed, again.changed) == (40, 0)


def test_it_says_what_it_promises_and_why_it_blocks(train):
    train.reset()
    assert "holds for ever" in train.constraints[0].guarantee
    why = train.filter([8.0, 4.0], 1, commit=False).details["avoid"]
    assert why.startswith("the limit on the track is violated in") and "way out" in why
    brief = sk.Shield(LINE, PUSH, [Avoid(move, walls, starts=AT_REST, horizon=2)])
    assert "safe continuation of 2 steps" in brief.constraints[0].guarantee


def test_untraced_functions_work_and_give_the_nearest_action(monkeypatch):
    monkeypatch.setattr(learning, "_GENERATIONS", 1)
    plain = sk.Shield(LINE, THRUST, [Avoid(move, walls, starts=AT_REST, trace=False)])
    assert not plain.compilations()[0].compiled
    # From a speed of 2.5 it goes 2.5 + 1.5 + 0.5 more.
    assert plain.filter([16.0, 2.0], [1.0]).action == pytest.approx(0.5, abs=0.13)


def test_what_it_learned_is_saved_and_an_outdated_file_is_still_safe(train, tmp_path, monkeypatch):
    with pytest.raises(sk.ConfigError, match="shield.constraints"):
        TRAIN.save(tmp_path / "never")
    train.constraints[0].save(path := tmp_path / "train.safetensors")
    monkeypatch.delattr(learning, "fit")
    states = np.array([(x, v) for x in range(-20, 21, 4) for v in range(-5, 6)], float)
    train.reset()
    again = sk.Shield(LINE, PUSH, [Avoid(move, walls, recovery=path)])
    assert (again.mask(states) == train.mask(states)).all()

    backward = Avoid(lambda seen, actions: move(seen, -actions), walls, recovery=path)
    for row, at in np.argwhere(sk.Shield(LINE, PUSH, [backward]).mask(states)):
        speed = states[row, 1] - (at - 1)
        assert can_stop(states[row, 0] + speed, speed)
    with pytest.raises(sk.ConfigError, match="recovery for 2 observed numbers"):
        sk.Shield(spaces.Box(-1, 1, (3,)), PUSH, [Avoid(np.add, walls, recovery=path)])


def test_a_recovery_in_format_1_opens_from_a_config(tmp_path):
    stored = Path(__file__).parents[2] / "fixtures" / "recovery-format-1.safetensors"
    (path := tmp_path / "shield.toml").write_text(f"""
[[constraints]]
type = "avoid"
step = "shieldkit.envs.point_mass:advance"
cost = "shieldkit.envs.point_mass:intrusion"
recovery = '{stored}'
""")
    shield = sk.Shield.from_config(path, gym.make("shieldkit/PointMass-v0"))
    decision = shield.filter([4.0, 1.5, 1.38, 0.0], [1.0, 0.5])
    assert decision.action == pytest.approx([-0.31, 0.5], abs=0.02)


class Oven(plants.Plant):
    """It lives far from zero, in a space with no bounds."""

    observation_space, action_space, resets = plants.unbounded(1), THRUST, 0

    def start(self):
        self.resets += 1
        return self.np_random.uniform(690, 710, 1)


def test_it_learns_from_resets_of_a_copy_and_asks_for_starts_where_there_can_be_none():
    def avoid(**options):
        return [Avoid(np.add, lambda seen: np.abs(seen - 700) - 20, **options)]

    oven = Oven()
    oven.reset(seed=0)
    before = copy.deepcopy((oven.state, oven.np_random.bit_generator.state))
    assert sk.wrap(oven, avoid()).shield.filter([719.5], [1.0]).action == pytest.approx(0.5, 0.1)
    assert (oven.resets, oven.state, oven.np_random.bit_generator.state) == (1, *before)
    oven.connection = threading.Lock()
    with pytest.raises(sk.ConfigError, match="no safe state to learn from.*starts="):
        sk.wrap(oven, avoid())
    for starts in [[700.0, 1.0]], []:
        with pytest.raises(sk.ConfigError, match="starts must be a batch"):
            sk.wrap(oven, avoid(starts=starts))
    assert sk.wrap(oven, avoid(starts=Oven())).shield.constraints[0].horizon
    assert oven.resets == 1


def test_it_finds_the_environment_beneath_stable_baselines():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    from shieldkit_adapters.sb3 import ShieldVecEnv

    ovens = vec_env.VecMonitor(vec_env.DummyVecEnv([Oven]))
    shielded = ShieldVecEnv(ovens, [Avoid(np.add, lambda seen: np.abs(seen - 700) - 20)])
    assert shielded.shield.filter([719.5], [1.0]).action == pytest.approx(0.5, 0.1)


@pytest.mark.parametrize("line", ["a socket", "a file"])
def test_a_copy_that_would_drive_the_real_plant_is_stopped(line, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as plant:
        plant.setblocking(False)
        address, relay = plant.getsockname(), tmp_path / "relay"

        class Remote(Oven):
            def start(self):
                if line == "a file":
                    relay.write_text("home")
                else:
                    socket.create_connection(address).close()
                return super().start()

        with pytest.raises(sk.ConfigError, match="starts="):
            sk.wrap(Remote(), [Avoid(np.add, lambda seen: np.abs(seen - 700) - 20)])
        with pytest.raises(BlockingIOError):
            plant.accept()
        assert not (relay.exists() and relay.read_text())


def test_it_keeps_the_plugin_contract_and_pickles(train):
    observations = [[x, v] for x in range(0, 21, 4) for v in range(5)]
    check_constraint(TRAIN, LINE, PUSH, observations=observations, samples=12)
    train.reset()
    twin = pickle.loads(cloudpickle.dumps(train))
    assert twin.mask([8.0, 4.0]).tolist() == [True, True, False]


def glide(seen, actions):
    return move(seen, 0.05 * actions)


@pytest.mark.parametrize("fitted", [False, True])
def test_a_plant_is_kept_to_the_speeds_at_which_its_horizon_was_tested(
    fitted, monkeypatch, tmp_path
):
    """Learning sees speeds of about 0.5, and a horizon for those is too short for a long run-up."""
    monkeypatch.setattr(outlook, "_sets", lambda *_: ())
    reach = np.array([np.inf, np.inf if fitted else 0.5])
    model = Dynamics(glide, coverage=(lambda seen, _: seen / [400, 0.35]) if fitted else None)
    avoid = Avoid(model, lambda seen: seen[:, 0] - 200, starts=AT_REST)
    made = spaces.Box(-reach, reach, dtype=np.float64), PUSH, [avoid]
    log = sk.Audit(path := tmp_path / "audit.jsonl", every_step=True)
    shield, seen, speeds = sk.Shield(*made, audit=log), np.zeros((1, 2)), []
    for step in range(330):
        if step == 30:
            assert "faster than" in shield.filter(seen[0], 1, commit=False).details["avoid"]
            shield.save_state(tmp_path / "state")
            shield.close()
            (shield := sk.Shield(*made)).load_state(tmp_path / "state")
        seen = glide(seen, np.array([shield.filter(seen[0], 1).action]))
        shield.observe(seen[0], 0.0, False)
        speeds.append(seen[0, 1])
    assert 199 < seen[0, 0] <= 200 and 0.5 < max(speeds) < 1.5
    again = audit.replay(path, [avoid])
    assert (again.replayed, again.changed) == (30, 0)
    if not fitted:  # a plant that is too fast already is slowed down, and not refused
        shield.reset()
        assert shield.filter([0.0, 2.0], 1).action == -1


def test_a_rough_model_judges_one_step_only_if_no_rule_can_hold_the_action(monkeypatch):
    monkeypatch.setattr(learning, "fit", lambda practice, _: np.zeros((1, 2)))
    rough = Dynamics(np.add, error_bound=lambda seen, _: 0 * seen + 0.4)
    avoid = Avoid(rough, lambda seen: np.abs(seen) - 1, starts=np.linspace([-0.3], [0.3]))
    alone, slowed = (
        sk.Shield(spaces.Box(-9, 9, (1,)), THRUST, [avoid, *rules]).constraints[0].horizon
        for rules in ([], [ActionRate(0.1, initial=0)])
    )
    assert alone == 1 < slowed
