import copy
import functools
import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.cli.main import main
from shieldkit.rollout import rollout
from shieldkit_policies import DreamingDQN, curves, load_agent
from shieldkit_policies.dreaming.driver import ReportingDriver
from shieldkit_policies.dreaming.handover import Handover
from shieldkit_policies.dreaming.mentor import Deferring
from shieldkit_policies.run_folder import RunFolder
from tests.plugins.dvae.plants import Courier, deliver, off_the_line
from tests.worlds import records

pytestmark = pytest.mark.filterwarnings("ignore::shieldkit.errors.ShieldWarning")

MODEL = {"updates": 10, "hidden": 8, "embedding": 2, "members": 2, "history": 1}
BRIEF = {"observe_steps": 400, "dream_steps": 200, "model": MODEL, "hidden": [16], "explore": 0.4}


class Counted(Courier):
    crashes = 0

    def step(self, action):
        result = super().step(action)
        self.crashes += result[2]
        return result


def dawdle(observation):
    """A poor expert: it comes to rest after every move."""
    return -int(observation[1]) if observation[1] else deliver(observation)


def score(controller):
    """Return the median steps that a delivery takes, and the crashes."""
    steps = list(rollout(Courier(), controller, 1000, 99))
    paid = np.flatnonzero([step.reward > 0 for step in steps])
    return np.median(np.diff(paid)), sum(step.terminated for step in steps)


@functools.cache
def trained():
    """Return the agent, and its real crashes after the first look, after watching, and in all."""
    env = Counted()
    agent = DreamingDQN(
        env,
        expert=dawdle,
        cost=off_the_line,
        model={"updates": 200, "hidden": 32, "embedding": 4, "members": 2, "history": 1},
        **{"observe_steps": 5000, "explore": 0.5, "dream_steps": 16_000, "trial_steps": 100},
        hidden=[32, 32],
        learning_rate=0.003,
        discount=0.9,
        target_every=25,
    )
    return agent, [agent.learn(steps) and env.crashes for steps in (1000, 4000, 400)]


def test_it_outdoes_its_expert_and_never_crashes():
    agent, crashes = trained()
    assert crashes == [agent.violations] * 3 == [0] * 3
    assert agent.steps == agent.dqn.steps == 5400 and agent.handover.control == 1
    pace, crashed = score(agent.guarded())
    assert crashed == 0 and pace < 0.8 * score(dawdle)[0]


def test_declared_limits_hold_and_are_logged_from_the_first_step(tmp_path):
    free, held, options = Counted(), Counted(), BRIEF | {"observe_steps": 5000}
    DreamingDQN(free, expert=deliver, **options).learn(900)
    executed = []
    env = gym.wrappers.TransformAction(held, lambda a: executed.append(int(a)) or a, None)
    log = tmp_path / "log.jsonl"
    audit = sk.Audit(log, every_step=True)
    agent = DreamingDQN(env, expert=deliver, cost=off_the_line, audit=audit, **options).learn(900)
    assert agent.model is None and free.crashes > held.crashes == 0
    agent.consult(deliver, cost=off_the_line)  # closes the log
    decisions = [r for r in map(json.loads, log.read_text().splitlines()) if "executed" in r]
    assert [record["executed"] for record in decisions] == executed
    strayed = [r["observation"][0] for r in decisions if r["executed"] != deliver(r["observation"])]
    assert len(strayed) > 20 and set(strayed) <= {3, 4, 5}


@pytest.mark.parametrize("steps", [1100, 5100])
def test_a_careless_expert_is_corrected_and_logged_while_it_is_watched_too(tmp_path, steps):
    env = Counted()
    log = sk.record(Courier(), deliver, steps - 100, explore=0.4)
    options = BRIEF | {"observe_steps": 5000, "log": log, "audit": tmp_path / "log.jsonl"}
    agent = DreamingDQN(env, expert=lambda o: 1, cost=off_the_line, **options).learn(100)
    assert env.crashes == 0 and (agent.shield is None) == (steps < 5000)
    agent.consult(deliver, cost=off_the_line)
    careless = [r for r in records(tmp_path / "log.jsonl") if r["proposed"] == 1 != r["executed"]]
    assert len(careless) > 5 and agent.interventions >= 5


def test_a_loaded_agent_acts_alike_and_insists_on_its_limits(tmp_path):
    agent, _ = trained()
    agent.save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent", Courier())
    assert score(loaded) == score(agent)
    with pytest.raises(sk.ConfigError, match="consult"):
        loaded.learn(1)
    with pytest.raises(sk.ConfigError, match="cost="):
        loaded.consult(dawdle)
    assert score(loaded.consult(dawdle, cost=off_the_line).guarded()) == score(agent.guarded())


def test_a_log_replaces_watching_and_the_model_is_fitted_again_as_steps_double():
    log = sk.record(Courier(), deliver, 400, explore=0.4)
    agent = DreamingDQN(Courier(), expert=deliver, log=log, **BRIEF)
    assert agent.learn(1).model.report.steps == 400 and agent.handover.control == 0.25
    with pytest.raises(sk.ConfigError, match="25% of the steps"):
        agent.guarded()
    assert 800 <= agent.learn(550).model.report.steps <= 900


def test_the_environments_own_shield_guards_every_step():
    env = Counted()
    inside = sk.allow(
        lambda o, action: 0 <= o[0] + max(-1, min(1, o[1] + action)) <= 8, name="ends"
    )
    DreamingDQN(sk.wrap(env, [inside]), expert=deliver, **BRIEF).learn(600)
    assert env.crashes == 0
    DreamingDQN(env, expert=deliver, **BRIEF).learn(399)
    assert env.crashes > 0


def test_control_rises_after_clean_trials_and_halves_after_a_failure():
    handover, shares = Handover(), []
    handover.begin()
    for failed in [False] * 4 + [True] + [False] * 6:
        handover.count(failed, trial_steps=2, max_failure_rate=0.0)
        shares.append(handover.control)
    assert shares == [0.25, 0.5, 0.5, 0.75, 0.375, 0.375, 0.625, 0.625, 0.875, 0.875, 1.0]


@pytest.mark.parametrize(
    ("env", "policy", "fails"),
    [
        ("CartPole-v1", lambda o: 0, True),
        ("MountainCar-v0", lambda o: 2 * int(o[1] >= 0), False),
        ("FrozenLake-v1", lambda o: 1, True),
    ],
)
def test_a_fall_is_a_failure_and_a_goal_is_not(env, policy, fails):
    failures = []
    driver = ReportingDriver(gym.make(env), lambda: None, lambda _, failed: failures.append(failed))
    driver.reset(0)
    while not (move := driver.step(np.array([policy(driver.observation)]))).ended[0]:
        pass
    assert move.terminated[0] and move.violations[0] == fails
    assert failures == [False] * (len(failures) - 1) + [fails]


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: DreamingDQN(Courier()), "needs expert="),
        (lambda: DreamingDQN(Courier(), expert=deliver, backup=deliver), "needs cost="),
        (lambda: DreamingDQN(gym.make("Pendulum-v1"), expert=deliver), "discrete actions"),
        (lambda: DreamingDQN(gym.make_vec("CartPole-v1", 2), expert=deliver), "one real"),
        (lambda: DreamingDQN(Courier(), expert=lambda o: 7).learn(1), "the expert's action"),
        (lambda: DreamingDQN(Courier(), expert=deliver).learn(5)([4, 0, 1]), "only watched"),
        (
            lambda: DreamingDQN(Courier(), expert=deliver, **BRIEF | {"explore": 0}).learn(400),
            "no variety",
        ),
    ],
)
def test_mistakes_are_named(act, words):
    with pytest.raises(sk.ShieldError, match=words):
        act()


def test_the_command_resumes_in_the_middle_of_watching(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(curves, "draw_curves", lambda *arguments: None)
    plants = "tests.plugins.dvae.plants"
    Path("train.toml").write_text(
        f'env = "{plants}:Courier"\nout = "run"\ncost = "{plants}:off_the_line"\n[settings]\n'
        "observe_steps = 400\ndream_steps = 200\nexplore = 0.4\n"
        "model = {updates = 10, hidden = 8}\n"
    )
    command = ["train", "dvae", "--config", "train.toml", "--json"]
    assert main([*command, "--steps", "9"]) and "--expert" in capsys.readouterr().err
    command += ["--expert", f"{plants}:deliver"]
    assert main([*command, "--steps", "250"]) == 0
    capsys.readouterr()
    assert main([*command, "--steps", "450", "--resume"]) == 0
    (run,) = json.loads(capsys.readouterr().out)["runs"]
    assert run["steps"] == 450 and load_agent(run["agent"]).model.report.steps == 400


@pytest.mark.parametrize("backup", [None, lambda observations: -observations[:, 1].astype(int)])
def test_the_expert_stands_in_at_times_but_never_past_the_limits(backup):
    guarded = (
        copy.copy(trained()[0]).consult(lambda o: 1, cost=off_the_line, backup=backup).guarded()
    )
    decisions = [guarded.shield.filter([8, 0, -3], guarded([8, 0, -3]) * 0 + 1) for _ in range(100)]
    assert {decision.action for decision in decisions} <= {-1, 0}
    assert sum(decision.status == sk.Status.FALLBACK for decision in decisions) > 2


def test_a_backups_rollout_need_not_keep_to_the_experts_habits():
    def brake(observations):
        return -observations[:, 1].astype(int)

    log = sk.record(Courier(), deliver, 400, explore=0.4)
    options = BRIEF | {"cost": off_the_line, "backup": brake, "share": 0.99, "look_ahead": 5}
    agent = DreamingDQN(Courier(), expert=deliver, log=log, **options).learn(1)
    assert "must obey" not in str(agent.shield.compilations())


def test_a_tenth_of_the_blocked_steps_are_deferred():
    rule, env = sk.allow(lambda observation, action: action < 1, name="back"), Courier()
    shield = sk.Shield(env.observation_space, env.action_space, [rule], Deferring(0.1), fallback=0)
    statuses = [shield.filter([4, 0, 1], 1).status for _ in range(500)]
    assert 30 < statuses.count(sk.Status.FALLBACK) < 70
    assert shield.filter([4, 0, 1], -1).status == sk.Status.PASSED


def test_a_log_with_no_variety_only_delays_the_first_look():
    log = sk.record(Courier(), deliver, 1000)
    options = BRIEF | {"observe_steps": 5000}
    agent = DreamingDQN(Courier(), expert=deliver, cost=off_the_line, log=log, **options)
    with pytest.warns(sk.ShieldWarning, match="goes on without"):
        assert agent.learn(10).model is None
    assert agent.learn(990).model.report.steps == 2000


def test_a_run_stored_in_format_1_goes_on(tmp_path, capsys):
    fixtures, folder = Path(__file__).parents[1] / "fixtures", tmp_path / "run" / "seed-0"
    folder.mkdir(parents=True)
    shutil.copy(fixtures / "train-1.toml", tmp_path / "train.toml")
    shutil.copy(fixtures / "dreaming-checkpoint-1.safetensors", folder / "checkpoint.safetensors")
    shutil.copy(fixtures / "metrics-1.jsonl", folder / "metrics.jsonl")
    earlier = RunFolder(tmp_path / "run", 0).episodes()
    assert (
        main(["train", "--config", str(tmp_path / "train.toml"), "--steps", "420", "--resume"]) == 0
    )
    agent = load_agent(folder / "checkpoint.safetensors")
    assert agent.steps == 420 and agent.episodes[: len(earlier)] == earlier and len(earlier) > 3


class Tank(gym.Env):
    """A level that follows each action two steps late, and pays the more the higher it is."""

    observation_space = gym.spaces.Box(-20, 20, (1,))
    action_space = gym.spaces.Discrete(3, start=-1)
    spills = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.pipe, self.age = self.np_random.uniform(-1, 1), [0, 0], 0
        return np.float32([self.level]), {}

    def step(self, action):
        *self.pipe, arriving = int(action), *self.pipe
        self.level, self.age = self.level + 0.5 * arriving, self.age + 1
        self.spills += self.level > 1.2
        return np.float32([self.level]), self.level, False, self.age == 25, {}


def overflow(observations):
    return observations[:, 0] - 1.2


@functools.cache
def filling():
    """Return an agent whose expert only ever fills the tank."""
    log = sk.record(Tank(), lambda o: -int(np.sign(o[0])), 1000, explore=0.6)
    return DreamingDQN(Tank(), expert=lambda o: 1, cost=overflow, log=log, **BRIEF).learn(60)


def test_the_learned_shield_knows_of_the_experts_pending_actions():
    agent = filling()
    assert agent.model.report.delay == 2 and agent.env.spills == 0
    assert agent.shield.stats.decisions > 5 and agent.shield.stats.model_errors == 0


def test_a_guarded_agents_fallback_knows_of_the_pending_actions():
    agent, env = copy.copy(filling()), Tank()
    agent.settings = agent.settings.model_copy(update={"defer": 0.5})
    guarded = agent.guarded(unproven=True)
    list(rollout(env, guarded, 150, 1))
    assert guarded.shield.stats.by_status["fallback"] > 5 and env.spills == 0


def test_error_bounds_that_real_steps_have_widened_outlive_guarding_and_saving(tmp_path):
    class Draughty(Courier):
        def seen(self):
            return super().seen() + np.float32([0.02 * (self.age % 2), 0, 0])

    def bounds(shield):
        return shield.constraints[-1].learnt()["disturbance"]

    log = sk.record(Courier(), deliver, 400, explore=0.4)
    agent = DreamingDQN(Courier(), expert=deliver, cost=off_the_line, log=log, **BRIEF).learn(1)
    first = bounds(agent.guarded(unproven=True).shield)
    agent.attach(Draughty()).learn(20).save(tmp_path / "agent")
    loaded = load_agent(tmp_path / "agent").consult(deliver, cost=off_the_line)
    kept, read = (bounds(each.guarded(unproven=True).shield) for each in (agent, loaded))
    assert kept[0] > first[0] and (read == kept).all()


def test_the_environments_own_shield_is_not_left_to_break_the_declared_limits():
    env, restless = Counted(), sk.allow(lambda observation, action: action != 0, name="restless")
    log = sk.record(Courier(), deliver, 1000, explore=0.4)
    options = BRIEF | {"observe_steps": 5000, "log": log, "explore": 0}
    agent = DreamingDQN(sk.wrap(env, [restless]), expert=lambda o: 0, cost=off_the_line, **options)
    assert agent.learn(300).model is not None and env.crashes == 0
