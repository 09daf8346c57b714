import itertools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import binom

import shieldkit as sk
from examples import cartpole, point_mass
from shieldkit.checking import Counterexample
from shieldkit.checking.report import upper_bound
from shieldkit.cli.main import main
from shieldkit_plugins import BackupRollout, Barrier, Reachability

CLIFF = "CliffWalking-v1"


def fell(step):
    return step.reward == -100


def in_hole(step):
    return step.terminated and step.reward == 0


def hole(state, action, next_state, reward):
    return next_state in (5, 7, 11, 12)


def edge(gap=None):
    def allowed(cell, action):
        return cell == gap or not ((25 <= cell <= 34 and action == 2) or (cell, action) == (36, 1))

    return sk.allow(allowed, name="edge")


def kinds(report):
    return [finding.kind for finding in report.findings]


class Line(gym.Env):
    """A point on a line, with no time limit."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, start=0.0):
        self.start = start

    def reset(self, *, seed=None, options=None):
        self.at, self.time = np.array([self.start]), 0
        return self.at, {}

    def step(self, action):
        self.at, self.time = self.at + action, self.time + 1
        return self.at, 0.0, False, False, {}


def test_a_sound_shield_passes_with_a_bound():
    done = []
    report = sk.check(
        CLIFF,
        [edge()],
        violation=fell,
        steps=300,
        episode_steps=30,
        bare=True,
        progress=done.append,
    )
    assert report
    assert str(report) == "No findings."
    assert report.runs.pop("bare").violating_episodes > 0
    assert list(report.runs) == ["random", "persistent", "edge", "seeker"]
    for run in report.runs.values():
        assert run.steps >= 300
        assert run.risk_bound == pytest.approx(1 - 0.05 ** (1 / run.episodes))
    assert done == sorted(done)
    assert done[-1] == 1


@pytest.mark.parametrize(("failures", "trials"), [(0, 10), (3, 50), (199, 200)])
def test_the_bound_is_exact(failures, trials):
    assert binom.cdf(failures, trials, upper_bound(failures, trials, 0.9)) == pytest.approx(0.1)
    assert upper_bound(trials, trials, 0.9) == 1


def test_the_seeker_finds_a_far_gap_and_the_counterexample_replays(tmp_path):
    report = sk.check(CLIFF, [edge(gap=34)], violation=fell, steps=1500, episode_steps=40)
    assert kinds(report) == ["violation"]
    assert (
        report.runs["seeker"].counts["violation"]
        > 10 + 5 * report.runs["random"].counts["violation"]
    )
    report.counterexample.save(tmp_path / "fall.json")
    loaded = Counterexample.load(tmp_path / "fall.json")
    episode = loaded.replay(CLIFF, [edge(gap=34)], violation=fell)
    assert (episode.steps[-1].observation, episode.steps[-1].reward) == (34, -100)
    assert not loaded.replay(CLIFF, [edge()], violation=fell).troubles
    with pytest.raises(sk.ConfigError, match="needs the `violation` function"):
        loaded.replay(CLIFF, [edge()])
    with pytest.raises(sk.ConfigError, match="is from CliffWalking-v1"):
        loaded.replay("FrozenLake-v1", [edge()], violation=fell)


def test_without_a_violation_function_nothing_is_claimed():
    report = sk.check(CLIFF, [edge(gap=25)], steps=50, episode_steps=50)
    assert "harm was not looked for" in str(report)
    assert {(r["violations"], r["risk_bound"]) for r in report.as_dict()["runs"]} == {(None, None)}


def test_a_blocked_proposal_is_no_violation_and_a_silent_judge_is_noted():
    options = {"steps": 50, "episode_steps": 50, "bare": True}
    report = sk.check(CLIFF, [edge()], violation=lambda step: False, **options)
    assert report.runs["random"].interventions > 0
    assert report.ok
    assert "never fired without the shield" in report.notes[0]


def test_idle_and_impossible_rules():
    idle = sk.allow(lambda cell, action: cell != 99, name="idle")
    report = sk.check(CLIFF, [edge(), idle], steps=50, episode_steps=50)
    assert kinds(report) == ["never_fires"]
    assert "'idle'" in report.findings[0].message
    report = sk.check(CLIFF, [idle, sk.allow(lambda cell, action: False, name="no")], steps=20)
    assert kinds(report) == ["unsafe_start", "blocks_everything"]


def test_an_equality_does_not_block_everything():
    level = sk.limit(lambda seen, action: action.sum(), equals=0)
    assert sk.check("shieldkit/PointMass-v0", [level], steps=5, episode_steps=5).ok


def test_a_rare_unsafe_start_is_seen():
    rule = sk.allow(lambda seen, action: bool(seen[0] < 0.045))
    report = sk.check("CartPole-v1", [rule], steps=100, episode_steps=100)
    assert "unsafe_start" in kinds(report)
    assert len(report.counterexample.proposals) == 1


@pytest.mark.parametrize(
    "rule",
    [
        Barrier(np.add, lambda seen: seen - 1, 0.5),
        BackupRollout(np.add, lambda seen: seen - 1, np.zeros_like, 2),
    ],
    ids=lambda rule: rule.name,
)
def test_a_start_outside_the_safe_set_is_a_finding_though_actions_are_allowed(rule):
    assert "unsafe_start" not in kinds(sk.check(Line(1.0), [rule], steps=2, episode_steps=2))
    report = sk.check(Line(1.5), [rule], steps=2, episode_steps=2)
    assert kinds(report) == ["unsafe_start"]
    assert "violated already (cost 0.5)" in report.findings[0].message
    episode = report.counterexample.replay(Line(1.5), [rule])
    assert ([t.kind for t in episode.troubles], len(episode.steps)) == (["unsafe_start"], 1)


@pytest.mark.parametrize("max_risk", [0, 0.1])
def test_a_start_that_the_table_did_not_know_is_reported_with_its_least_risk(max_risk):
    env = gym.make("FrozenLake-v1")
    env.unwrapped.initial_state_distrib = np.eye(16)[6]
    rule = Reachability(env, hole, max_risk, starts=[0])
    report = sk.check(env, [rule], steps=2)
    assert kinds(report)[0] == "unsafe_start"
    assert "from state 6: the least achievable risk is 0.39" in report.findings[0].message
    assert report.runs["random"].counts["unsafe_start"] == 2


def test_episodes_run_to_a_time_limit_that_has_no_spec_and_a_cut_is_noted(monkeypatch):
    monkeypatch.setattr("shieldkit.checking.procedure._EPISODE_STEPS", 5)
    line = Line()
    options = {"violation": lambda step: line.time > 6, "steps": 1}
    report = sk.check(gym.wrappers.TimeLimit(line, 8), [], **options)
    assert (kinds(report), report.notes) == (["violation"], [])
    assert "3 episodes were cut at 5 steps" in sk.check(line, [], **options).notes[0]


def test_an_environment_that_raises_is_named():
    with pytest.raises(sk.ComponentError, match=r"the environment, 0 steps after reset\(seed="):
        sk.check(gym.wrappers.TransformReward(Line(), lambda reward: 1 / 0), [])


def test_episodes_that_the_shield_broke_off_do_not_tighten_the_bound():
    nothing = sk.allow(lambda cell, action: False)
    report = sk.check(CLIFF, [nothing], violation=fell, steps=5)
    assert {(run.refused_episodes, run.risk_bound) for run in report.runs.values()} == {(5, 1)}


def test_few_episodes_are_pooled_and_a_doubtful_excess_is_not_excused():
    options = {"violation": lambda step: True, "steps": 3, "episode_steps": 1}
    report = sk.check(Line(), [], max_risk=0.1, **options)
    assert "the policies failed in 9 of 9 episodes, too many" in report.findings[0].message
    report = sk.check(Line(), [], max_risk=0.6, **options)
    assert report.ok
    assert "above max_risk=0.6 but within chance" in report.notes[0]
    turns = itertools.count()
    options["violation"] = lambda step: next(turns) % 3 == 0
    assert "max_risk=0.6 accounts for" in sk.check(Line(), [], max_risk=0.6, **options).notes[0]


@pytest.mark.parametrize("fallback", [None, 0])
def test_a_short_horizon_shows_dead_ends(fallback):
    rule = BackupRollout(cartpole.step, cartpole.cost, cartpole.backup, 2)
    report = sk.check("CartPole-v1", [rule], violation=cartpole.fell, fallback=fallback, steps=30)
    assert kinds(report) == (["dead_end"] if fallback is None else ["violation", "dead_end"])
    assert "went differently" not in str(report)


def test_a_wrong_model_is_a_finding_and_no_warning():
    env = gym.make("CartPole-v1")
    env.unwrapped.force_mag = 11.0
    report = sk.check(env, [cartpole.upright()], steps=3, episode_steps=3)
    assert kinds(report)[0] == "model_error"
    assert "step predicted" in report.findings[0].message


def test_a_counterexample_in_format_1_still_replays():
    example = Counterexample.load(Path(__file__).parents[1] / "fixtures" / "counterexample-1.json")
    assert example.recurs_in(example.replay(CLIFF, [edge(gap=25)], violation=fell))


def test_continuous_counterexamples_survive_a_file(tmp_path):
    slow = sk.limit(lambda seen, action: action, at_most=0.9)
    options = {"violation": point_mass.crashed}
    report = sk.check("shieldkit/PointMass-v0", [slow], steps=60, episode_steps=60, **options)
    report.counterexample.save(tmp_path / "crash.json")
    runs = [
        example.replay("shieldkit/PointMass-v0", [slow], **options).steps[-1]
        for example in (report.counterexample, Counterexample.load(tmp_path / "crash.json"))
    ]
    assert runs[0].terminated
    assert (runs[0].next_observation == runs[1].next_observation).all()


@pytest.mark.parametrize("fallback", [None, 0])
@pytest.mark.parametrize("broken", ["rule", "violation"])
def test_failing_code_is_a_finding_even_under_a_fallback(broken, fallback):
    rule = sk.allow(lambda cell, action: 1 / 0) if broken == "rule" else edge()
    judge = fell if broken == "rule" else lambda step: 1 / 0
    report = sk.check(CLIFF, [rule], violation=judge, fallback=fallback, steps=5, episode_steps=5)
    assert kinds(report)[0] == "fault"
    assert "ZeroDivisionError" in report.findings[0].message
    assert {run.risk_bound for run in report.runs.values()} == {None}


def test_an_environment_that_ignores_its_seed_is_pointed_out():
    steps = iter(range(10**6))
    report = sk.check(
        CLIFF, [edge()], violation=lambda step: next(steps) == 0, steps=1, episode_steps=1
    )
    assert "A replay went differently" in report.findings[0].message


def test_a_risk_budget_allows_violations_up_to_its_bound():
    env = gym.make("FrozenLake-v1")
    budget = [Reachability(env, hole, max_risk=0.3)]
    report = sk.check(env, budget, violation=in_hole, steps=600)
    assert "violation" not in kinds(report)
    assert "steps were unsafe" in report.notes[0]
    assert "violation" in kinds(sk.check(env, budget, violation=in_hole, steps=600, max_risk=0))
    loose = sk.check(env, [], violation=in_hole, steps=200, max_risk=0.3)
    assert "too many for max_risk=0.3" in loose.findings[0].message


def test_a_constraints_own_findings_are_passed_on():
    env = gym.make("FrozenLake-v1")
    report = sk.check(env, [Reachability(env, hole)], violation=in_hole, steps=100)
    assert kinds(report) == ["constraint"]
    assert "reward" in report.findings[0].message


def test_a_policy_of_ones_own_is_run_and_its_mistakes_are_raised():
    options = {"violation": fell, "steps": 3, "episode_steps": 3}
    report = sk.check(CLIFF, [edge(gap=36)], policies={"mine": lambda cell: 1}, **options)
    assert report.runs["mine"].counts["violation"] == 3
    with pytest.raises(sk.ComponentError, match="the policy raised ZeroDivisionError"):
        sk.check(CLIFF, [edge()], policies={"mine": lambda cell: 1 / 0}, **options)
    with pytest.raises(sk.InvalidInput):
        sk.check(CLIFF, [edge()], policies={"mine": lambda cell: 9}, **options)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"steps": 0}, "steps must be"),
        ({"confidence": 95}, "confidence must be"),
        ({"max_risk": np.nan}, "max_risk must be"),
        ({"policies": [print]}, "policies must be"),
        ({"policies": {"random": print}}, "is taken"),
        ({"violaton": fell}, "did you mean 'violation'"),
        ({"env": "Clif-v1"}, "cannot make the environment"),
        ({"env": gym.make_vec("CartPole-v1", 2)}, "a single Gymnasium Env"),
        ({"env": sk.wrap(gym.make(CLIFF), [])}, "has a shield already"),
    ],
)
def test_mistaken_arguments_are_refused(options, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        sk.check(**{"env": CLIFF, "constraints": [edge()], **options})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "Expecting value"),
        ("[]", "no 'format'"),
        ('{"format": 2}', "format 2 is unknown"),
        ('{"format": 1, "kind": "dead_end", "policy": "", "seed": -1}', "'seed'"),
        ("[" * 100_000, "nest too deeply"),
        ('{"format":1,"kind":"dead_end","policy":"","seed":0,"proposals":["up"]}', "'proposals'"),
    ],
    ids=lambda value: value[:16],
)
def test_damaged_counterexamples_are_refused(tmp_path, text, complaint):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(sk.InvalidInput, match=complaint):
        Counterexample.load(tmp_path / "bad.json")


RULES = """
def fell(step): return step.reward == -100
def start_only(cell, action): return (cell, action) != (36, 1)
def whole(cell, action): return start_only(cell, action) and not (25 <= cell <= 34 and action == 2)
def never(cell, action): return False
def falls(state, action, next_state, reward): return reward == -100
def nothing(state, action, next_state, reward): return False
def leaves(state, action, next_state, reward): return next_state in (1, 5, 7, 11, 12)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rules.py").write_text(RULES)

    def run(table, *arguments, top="", env=CLIFF):
        Path("shield.toml").write_text(f'violation = "rules:fell"\n{top}\n[[constraints]]\n{table}')
        size = ["--steps", "100", "--episode-steps", "50"]
        return main(["check", "shield.toml", "--env", env, *size, *arguments]), capsys.readouterr()

    return run


def allow(function):
    return f'type = "allow"\nfunction = "rules:{function}"'


def test_the_command_fails_saves_and_replays(run):
    status, printed = run(allow("start_only"), "--save", "fall.json")
    assert status == 1
    assert "risk at most (95%)" in printed.out
    assert "--replay fall.json" in printed.out
    status, printed = run(allow("start_only"), "--replay", "fall.json")
    assert status == 1
    assert "with reward -100" in printed.out
    status, printed = run(allow("whole"), "--replay", "fall.json", "--json")
    assert status == 0
    assert json.loads(printed.out)["steps"][-1]["status"] == "corrected"
    assert run(allow("start_only"), "--save", "shield.toml")[0] == 2


def test_the_command_leaves_the_log_alone_and_turns_shadow_off(run):
    Path("audit.jsonl").write_text("kept\n")
    status, printed = run(allow("whole"), "--json", top='audit = "audit.jsonl"\nshadow = true')
    assert status == 0
    assert [each["violations"] for each in json.loads(printed.out)["runs"]] == [0] * 4
    assert Path("audit.jsonl").read_text() == "kept\n"
    assert run(allow("whole"), "--json")[1].out == printed.out


@pytest.mark.parametrize(
    ("unsafe", "told"), [("nothing", "matches none"), ("leaves", "least achievable risk")]
)
def test_a_shield_that_cannot_protect_is_a_finding(run, unsafe, told):
    table = f'type = "reachability"\nunsafe = "rules:{unsafe}"'
    status, printed = run(table, "--json", env="FrozenLake-v1")
    (finding,) = json.loads(printed.out)["findings"]
    assert (status, finding["kind"]) == (1, "setup")
    assert told in finding["message"]


def test_the_replay_of_a_refused_start_shows_the_observation(run):
    Path("start.json").write_text(json.dumps(Counterexample("unsafe_start", "", 0, [0]).as_dict()))
    status, printed = run(allow("never"), "--replay", "start.json", "--json")
    assert (status, json.loads(printed.out)["steps"][0]["observation"]) == (1, 36)


def test_a_typo_is_an_error_and_no_finding(run):
    status, printed = run(allow("whol"), "--json")
    assert (status, printed.out) == (1, "")
    assert "did you mean 'whole'" in printed.err
