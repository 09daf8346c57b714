from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit import audit
from shieldkit.rollout import random_policy, rollout
from shieldkit_plugins import ActionRate

EDGE = sk.allow(lambda cell, action: (cell, action) != (36, 1), name="edge")
LEDGE = sk.allow(lambda cell, action: not (25 <= cell <= 34 and action == 2), name="ledge")


class Spaces(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space


class Budget(sk.Constraint):
    """Allows action 0 only so many times in an episode."""

    name = "budget"

    def __init__(self, times):
        self.times = times

    def initial_state(self):
        return [0.0]

    def cost(self, observations, actions):
        return np.where(actions == 0, self.state[:, 0] + 1 - self.times, 0.0)

    def commit(self, observations, actions):
        return self.state + (actions == 0)[:, None]


class Shaken(sk.Constraint):
    """Forbids going right in the step after a fall, which it learns of from the outcome."""

    name = "shaken"

    def __init__(self, fell):
        self.fell = fell

    def initial_state(self):
        return [0.0]

    def cost(self, observations, actions):
        return self.state[:, 0] * (actions == 1)

    def observe(self, outcome):
        return self.fell(outcome)[:, None] * 1.0


def cliff():
    return gym.make("CliffWalking-v1", max_episode_steps=25)


def drive(env, constraints, log, steps=300, every_step=True, **options):
    """Return the steps of a random policy, each with its proposal."""
    sample, proposals = random_policy(env.action_space, 0), []

    def policy(observation):
        proposals.append(sample(observation))
        return proposals[-1]

    with sk.wrap(env, constraints, audit=sk.Audit(log, every_step), **options) as wrapped:
        return list(zip(rollout(wrapped, policy, steps, 0), proposals, strict=True))


def assert_unchanged(log, constraints, env, **options):
    result, counts = audit.replay(log, constraints, env, **options), audit.summary(log)
    assert 0 < counts.interventions < counts.decisions
    assert (result.changes, result.complete) == ([], True)
    assert result.replayed == counts.decisions


@pytest.mark.parametrize("shadow", [False, True])
@pytest.mark.parametrize(
    ("env_id", "constraints"),
    [
        ("CliffWalking-v1", [EDGE, Budget(3), Shaken(lambda outcome: outcome.reward < -1)]),
        ("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", []),  # its own mask
        ("Pendulum-v1", [ActionRate(1.5), sk.limit(lambda o, a: o[0] * a[0], at_most=1, name="x")]),
    ],
)
def test_the_same_config_changes_nothing(log, env_id, constraints, shadow):
    options = {"fallback": "least_unsafe", "shadow": shadow}
    drive(gym.make(env_id, max_episode_steps=40), constraints, log, 150, seed=5, **options)
    assert_unchanged(log, constraints, None, **options)


@pytest.mark.parametrize("mode", [*gym.vector.AutoresetMode][:2])
def test_vector_runs_that_share_rotated_files_change_nothing(log, mode):
    constraints = [Budget(2), Shaken(lambda outcome: outcome.reward < -1)]
    to, random = sk.Audit(log, every_step=True, max_bytes=40_000), np.random.default_rng(0)
    fleets = [
        sk.wrap(gym.vector.SyncVectorEnv([cliff] * 3, autoreset_mode=mode), constraints, audit=to)
        for _ in range(2)
    ]
    for seed, envs in enumerate(fleets):
        envs.reset(seed=seed)
    for envs in fleets * 60:
        envs.step(random.integers(4, size=3))
    assert_unchanged(log, constraints, cliff())


def test_values_metrics_dtypes_images_and_refusals_come_back(tmp_path):
    random = np.random.default_rng(0)
    space = spaces.Dict(image=spaces.Box(0, 255, (40, 40), np.uint8), x=spaces.Box(0, 1, (1,)))

    def rule(observation, action):
        wide = observation["x"].dtype == np.float64
        return action.sum() + observation["image"][7, 9] / 255 - wide

    for number, actions in enumerate([spaces.MultiDiscrete([2, 2]), spaces.Box(-1, 1, (2,))]):
        log, limit = tmp_path / f"{number}.jsonl", [sk.limit(rule, at_most=1.0, name="sum")]
        actions.seed(0)
        with sk.Shield(space, actions, limit, audit=sk.Audit(log, every_step=True)) as shield:
            for at in range(30):
                image = random.integers(256, size=(40, 40), dtype=np.uint8)
                observation = {"image": image, "x": np.zeros(1, "fd"[at % 2])}
                extra = {"metric": [1, 9]} if number else {"values": random.random((2, 2))}
                shield.filter(observation, actions.sample(), **extra)
            with pytest.raises(sk.NotANumber):
                shield.filter(observation, [np.nan, 0])
        assert_unchanged(log, limit, None)


def test_a_changed_rule_shows_what_is_newly_blocked_and_allowed(log):
    steps = drive(cliff(), [EDGE], log, 600, violation=lambda step: step.reward == -100)
    falls = sum(step.reward == -100 for step, _ in steps)
    edges = sum((step.observation, proposal) == (36, 1) for step, proposal in steps)
    result = audit.replay(log, [LEDGE], cliff(), top=2)
    assert min(falls, edges) > 2
    assert (result.newly_blocked, result.blocked_by) == (falls, {"ledge": falls})
    assert (result.newly_allowed, result.allowed_by) == (edges, {"edge": edges})
    assert result.violations == result.violations_blocked == falls
    assert len(result.changes) == 4
    change = next(change for change in result.changes if change.kind == "newly_blocked")
    assert audit.explain(log, line=change.line).record["observation"] == change.observation
    assert (change.before["action"], change.after["status"]) == (2, "corrected")
    assert audit.replay(log, [EDGE, sk.allow(lambda o, a: o != 36 or a < 2)], cliff()).changed


def test_another_replacement_is_a_change(log):
    never = sk.allow(lambda cell, action: False, name="never")
    drive(cliff(), [never], log, 5, fallback=0)
    assert audit.replay(log, [never], cliff(), fallback=3).replaced_differently == 5
    assert audit.replay(log, [never], cliff()).changes[0].after["status"] == "refused"


def test_state_follows_the_actions_that_were_really_executed(log):
    line = spaces.Box(-1, 1, (1,), np.float64)
    with sk.Shield(line, line, [], audit=sk.Audit(log, every_step=True)) as shield:
        for action in (0.0, 1.0, 1.0, 0.25, None, -1.0):
            shield.reset() if action is None else shield.filter([0.0], [action])
    result = audit.replay(log, [ActionRate(0.25)], Spaces(line, line))
    # After its own 0.25 it would block the second 1.0 too, and allow the 0.25.
    changes = [(change.step, *change.after["action"]) for change in result.changes]
    assert changes == [(1, pytest.approx(0.25)), (3, pytest.approx(0.75))]
    assert "really executed" in result.notes[0]


def test_outcomes_that_were_not_logged_are_taken_from_the_next_observation(log):
    steps = [step for step, _ in drive(cliff(), [], log, 100)]
    home = Shaken(lambda outcome: outcome.next_observation == 36)
    result = audit.replay(log, [home], cliff())
    later = [step for at, step in enumerate(steps) if at % 25]  # none is an episode's first
    expected = sum((step.observation, step.action) == (36, 1) for step in later)
    assert result.newly_blocked == expected > 0
    assert not result.complete
    assert "reward of NaN" in " ".join(result.notes)


def test_a_log_of_interventions_only_says_so_and_guesses_no_state(log):
    drive(cliff(), [EDGE, Budget(1)], log, every_step=False)
    logged = audit.summary(log).interventions
    result = audit.replay(log, [EDGE, Budget(1)], cliff())
    assert (result.changed, result.complete) == (0, False)
    assert result.replayed + sum(result.skipped.values()) == logged > result.replayed
    assert "interventions only" in result.notes[0]
    assert audit.replay(log, [], cliff()).newly_allowed == logged


def test_a_looser_rule_beside_a_stateful_one_is_judged_without_the_passes(tmp_path):
    def shield(at_most):
        return [sk.limit(lambda o, a: o[2] * a[0], at_most=at_most, name="power"), ActionRate(2.5)]

    results = []
    for every_step in (True, False):
        log = tmp_path / f"{every_step}.jsonl"
        drive(gym.make("Pendulum-v1", max_episode_steps=50), shield(1), log, 150, every_step)
        results.append(audit.replay(log, shield(3)))
        assert audit.replay(log, shield(1)).allowed_if_unchanged == 0
    whole, partial = results
    assert whole.complete and whole.allowed_if_unchanged == 0
    assert partial.newly_allowed + partial.allowed_if_unchanged == whole.newly_allowed
    assert 5 < partial.allowed_if_unchanged < sum(partial.skipped.values())
    assert "logged costs of 'action_rate'" in partial.notes[-1]
    # The log says nothing of a constraint that the run did not have.
    assert audit.replay(log, [ActionRate(2.5, name="new")]).allowed_if_unchanged == 0


def test_the_environment_is_asked_for_where_the_log_cannot_stand_in(log):
    drive(cliff(), [EDGE], log, 5)
    reading = sk.ShieldConfig({"constraints": [{"type": "reachability", "unsafe_reward": -100}]})
    with pytest.raises(sk.ConfigError, match="no transition table.*with --env"):
        audit.replay(log, reading)
    assert audit.replay(log, reading, cliff()).replayed == 5

    start, *rest = log.read_text().splitlines(keepends=True)
    huge = '"shape":[99999,99999],"dtype":"float32","low":0,"high":1'
    for first, why in [
        ("", "does not begin with its spaces"),
        (start.replace('"n":48', '"repr":"Graph"'), "cannot be rebuilt"),
        (start.replace('"n":48', huge), "more than 67,108,864 elements"),
    ]:
        log.write_text("".join([first, *rest]))
        with pytest.raises(sk.AuditError, match=f"{why}.*with --env"):
            audit.replay(log, [EDGE])


def test_a_lost_line_skips_the_rest_of_its_episode(log):
    drive(cliff(), [Budget(2)], log, 50)
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([*lines[:6], b"torn\n", *lines[7:]]))
    result = audit.replay(log, [Budget(2)], cliff())
    assert (result.replayed, result.changed, [*result.skipped.values()]) == (30, 0, [1, 19])


def test_a_digest_cannot_be_replayed(log):
    env = Spaces(spaces.Box(0, 1, (5,)), spaces.Discrete(2))
    to = sk.Audit(log, every_step=True, large="digest", max_elements=4)
    sk.Shield(env.observation_space, env.action_space, [], audit=to).filter(np.zeros(5), 0)
    result = audit.replay(log, [], env)
    assert (result.replayed, result.skipped) == (0, {"the observation was not logged whole": 1})


def test_replay_never_writes_to_the_log_that_the_config_names(log, tmp_path):
    drive(cliff(), [EDGE], log, 20)
    before = log.read_bytes()
    for name in (log.name, "other.jsonl"):
        config = sk.ShieldConfig({"constraints": [], "audit": name}, tmp_path / "shield.toml")
        assert audit.replay(log, config, cliff()).replayed == 20
    assert (log.read_bytes(), [*tmp_path.iterdir()]) == (before, [log])


def test_the_wrong_environment_is_refused(log):
    drive(cliff(), [], log, 1)
    with pytest.raises(sk.AuditError, match="CliffWalking-v1 with another observation space"):
        audit.replay(log, [], gym.make("FrozenLake-v1"))


def test_environments_that_await_outcomes_together_each_get_their_own(log):
    constraints = [Shaken(lambda outcome: outcome.reward < -1)]
    env, to = cliff(), sk.Audit(log, every_step=True)
    with sk.Shield(env.observation_space, env.action_space, constraints, audit=to) as shield:
        for _ in range(3):
            for row in (0, 1, 2):  # the outcomes of the last never come
                shield.filter(36, 1, row=row)
            for row in (0, 1):
                shield.observe(36, -100 * row, False, row=row)
    assert_unchanged(log, constraints, env)


@pytest.mark.parametrize("every_step", [False, True])
def test_a_missing_outcome_skips_the_rest_of_its_episode(log, every_step):
    constraints = [EDGE, Shaken(lambda outcome: outcome.reward < -1)]
    env, to = cliff(), sk.Audit(log, every_step)
    with sk.Shield(env.observation_space, env.action_space, constraints, audit=to) as shield:
        for cell in (36, 24):
            assert shield.filter(cell, 1).status == sk.Status.CORRECTED
            shield.observe(24, -100, False)
    log.write_bytes(log.read_bytes().replace(b'{"event":"outcome"', b"torn"))
    result = audit.replay(log, constraints, env)
    assert (result.replayed, result.changed, [*result.skipped.values()]) == (1, 0, [1])


def test_a_violation_that_is_reported_after_the_outcome_counts(log):
    shaken = Shaken(lambda outcome: outcome.reward < -1)
    env, to = cliff(), sk.Audit(log, every_step=True)
    with sk.Shield(env.observation_space, env.action_space, [shaken], audit=to) as shield:
        shield.filter(25, 2)
        shield.observe(36, -100, False)
        shield.report_violation({})
    assert audit.replay(log, [shaken, LEDGE], env).violations_blocked == 1


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
@pytest.mark.parametrize("options", [{}, {"fallback": 3}, {"fallback": 3, "shadow": True}])
def test_a_commit_that_raised_raises_again(log, options):
    class Brittle(Budget):
        def commit(self, observations, actions):
            assert (actions != 2).all()
            return super().commit(observations, actions)

    env, to = cliff(), sk.Audit(log, every_step=True)
    spaces = env.observation_space, env.action_space
    with sk.Shield(*spaces, [Brittle(9)], audit=to, **options) as shield:
        for action in (0, 2, 0, None, 0):
            with suppress(sk.ComponentError):
                shield.reset() if action is None else shield.filter(36, action)
    assert_unchanged(log, [Brittle(9)], env, **options)
    assert audit.replay(log, [Budget(9)], env, **options).newly_allowed == 1 + bool(options)


@pytest.mark.parametrize("lost", [slice(3, 5), slice(9, 11)])
def test_steps_that_were_cut_out_make_a_replay_incomplete(log, lost):
    drive(cliff(), [EDGE], log, 10)
    lines = log.read_bytes().splitlines(keepends=True)
    del lines[lost]
    log.write_bytes(b"".join(lines))
    result = audit.replay(log, [EDGE], cliff())
    assert (result.replayed, result.complete, [*result.skipped.values()]) == (8, False, [2])


@pytest.mark.parametrize("pinned", [{}, {"cap": 1}], ids=["logged", "pinned"])
def test_each_run_is_judged_by_its_own_parameters(log, pinned):
    rule, levels = sk.rule("power <= cap", name="cap"), spaces.Discrete(4)
    for cap in (1, 3, 1, 0):
        options = {"action_names": ["power"], "parameters": {"cap": cap}}
        with sk.Shield(levels, levels, [rule], audit=sk.Audit(log, True), **options) as shield:
            for power in range(4):
                shield.filter(0, power)
    result = audit.replay(log, [rule], **({"parameters": pinned} if pinned else {}))
    assert (result.replayed, result.complete, result.updates) == (16, True, 0)
    assert (result.newly_blocked, result.newly_allowed) == ((2, 1) if pinned else (0, 0))
    assert pinned or not result.changed


def test_an_updated_fallback_is_not_blamed_on_the_config(log):
    def config(fallback):
        never = {"type": "rule", "holds": "power > level", "name": "above"}
        names = {"observation_names": ["level"], "action_names": ["power"]}
        return sk.ShieldConfig({"constraints": [never], "fallback": fallback, **names})

    env = Spaces(spaces.Discrete(3), spaces.Discrete(3))
    with sk.Shield.from_config(config(0), env, audit=sk.Audit(log, True)) as shield:
        shield.filter(2, 2)
        shield.update(config(1))
        assert [shield.filter(level, 1).action for level in range(3)] == [1, 2, 1]
    result = audit.replay(log, config(0))
    assert (result.replayed, result.changed, result.complete) == (3, 0, False)
    assert audit.replay(log, config(0), updates=False).replaced_differently == 1
