import gzip
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit
from tests.running.plant import SPACES, Margin, fates, inputs, load, rest, shield, starts

FIXTURE = Path(__file__).parents[1] / "fixtures" / "shield-state-1.safetensors"
HOT = np.array([8.0])


def whole(**options):
    return shield(rest(), starts(), load(), Margin(), projector="masking", **options)


def take(guarded, steps, at):
    """One step of a long run, with a reset, an override or an update now and then."""
    guarded.observe(steps[at][0], 0.0, False)
    if at % 41 == 40:
        guarded.reset(seed=at if at % 2 else None)
    if at % 17 == 16:
        guarded.update(parameters={"cap": 5 + at % 6})
    return guarded.override(*steps[at]) if at % 13 == 12 else guarded.filter(*steps[at]).action


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_shield_that_is_killed_and_restored_decides_as_one_that_never_stopped(path, tmp_path):
    steps, log, never = inputs(150), tmp_path / "audit.jsonl", whole()
    expected = [take(never, steps, at) for at in range(len(steps))]
    stops = sorted(random.Random(0).sample(range(1, len(steps)), 12))
    for first, last in zip([0, *stops], [*stops, len(steps)], strict=True):
        if not (child := os.fork()):
            try:
                guarded = whole(audit=sk.Audit(log, every_step=True))
                if first:
                    guarded.load_state(path)
                if [take(guarded, steps, at) for at in range(first, last)] == expected[first:last]:
                    guarded.save_state(path)
                    os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert min(never.stats.by_constraint.values()) > 0
    summary = audit.summary(log)
    assert (summary.decisions, summary.overrides, summary.updates) == (139, 11, 8)
    assert summary.chain == "unfinished"
    replayed = audit.replay(log, [rest(), starts(), load(), Margin()], projector="masking")
    assert (replayed.replayed, replayed.changed, replayed.skipped) == (139, 0, {})


def test_a_batch_goes_on_with_its_awaited_outcomes_and_its_history(path):
    rows, never = np.random.default_rng(0), whole()
    for _ in range(30):
        never.observe(heats := rows.uniform(0, 10, (4, 1)), np.zeros(4), np.zeros(4))
        never.filter_batch(heats, rows.choice([0, 0, 1, 2], 4))
    never.reset([2])
    never.save_state(path)
    (restored := whole()).load_state(path)
    for at in range(30):
        heats, speeds, found = rows.uniform(0, 10, (4, 1)), rows.choice([0, 0, 1, 2], 4), []
        for each in (never, restored):
            each.observe(heats, np.zeros(4), np.zeros(4))
            if at == 1:
                each.update([*each.constraints[2:], rest(5), starts(3, 25)])
            decided = each.filter_batch(heats, speeds)
            found.append([a.tolist() for a in (decided.action, *decided.costs.values())])
        assert found[0] == found[1]
    with pytest.raises(sk.InvalidInput, match="keeps state for 4"):
        restored.filter(HOT, 0)


def test_text_that_awaits_its_outcome_is_saved_as_it_is(path):
    class Echo(sk.Constraint):
        name, heard = "echo", None

        def cost(self, observations, actions):
            return 0 * actions

        def observe(self, outcome):
            self.heard = outcome.observation["order"][0], outcome.observation["cell"][0]

    seen = gym.spaces.Dict(order=gym.spaces.Text(9), cell=gym.spaces.Discrete(3))
    first, second = (sk.Shield(seen, SPACES[1], Echo()) for _ in range(2))
    first.filter({"order": "NaN \udc80", "cell": 2}, 0)
    first.save_state(path)
    second.load_state(path)
    second.observe({"order": "", "cell": 0}, 0.0, False)
    assert second.constraints[0].heard == ("NaN \udc80", 2)


def test_downtime_never_satisfies_held(path, monkeypatch):
    def build():
        rule = sk.rule("held(speed == 0, '3 min')", when="rose(speed > 0)")
        return shield(rule, step_seconds=60)

    fates(first := build(), [(HOT, 0)])
    first.save_state(path)
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    with pytest.raises(sk.InvalidInput, match=r"outdated: it was saved 86,4\d\d s ago"):
        build().load_state(path, max_age=3600)
    (second := build()).load_state(path)
    assert [action for _, action in fates(second, [(HOT, 1)] * 3)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: shield(rest(4), Margin()), "constraint 'rest' is different"),
        (lambda: shield(rest(), Margin(3)), "constraint 'margin' is different"),
        (lambda: shield(rest()), "constraint 'margin' is missing"),
        (lambda: shield(rest(), Margin(), load()), "constraint 'load' is new"),
        (lambda: shield(rest(), Margin(), step_seconds=2), "its step_seconds differs"),
        (lambda: shield(rest(), Margin(), observation_names=["cold"]), "observation_names"),
        (lambda: shield(rest(), Margin(), parameters={"cap": 3}), "from 9.0 to 7.0.*has 3.0"),
    ],
)
def test_another_shields_state_is_refused(other, message, path):
    (first := shield(rest(), Margin())).update(parameters={"cap": 7})
    first.save_state(path)
    with pytest.raises(sk.InvalidInput, match=message):
        other().load_state(path)


def test_a_parameter_that_was_never_updated_keeps_its_new_value(path):
    first = shield(load(), parameters={"cap": 9, "other": 1})
    first.update(parameters={"other": np.inf})
    first.save_state(path)
    (second := shield(load(), parameters={"cap": 2, "other": 1})).load_state(path)
    assert dict(second.names.parameters) == {"cap": 2, "other": np.inf}


def below(most):
    return sk.allow(lambda heat, speed: speed <= most, name="below")


@pytest.mark.parametrize("first", [below(2), sk.soft(below(1))], ids=["function", "softness"])
def test_a_restart_cannot_undo_an_update_of_a_constraint(first, path):
    (running := shield(first)).update(constraints=[below(1)])
    running.save_state(path)
    with pytest.raises(sk.InvalidInput, match="an update had changed constraint 'below'"):
        shield(first).load_state(path)
    shield(below(1)).load_state(path)
    running.update(constraints=[first])
    running.save_state(path)
    shield(first).load_state(path)


def test_a_restart_cannot_undo_a_config_that_changed_a_parameter(path, tmp_path):
    def config(cap):
        rule = '[[constraints]]\ntype = "rule"\nholds = "action <= cap"\n'
        (file := tmp_path / f"{cap}.toml").write_text(
            f"format = 1\n[parameters]\ncap = {cap}\n{rule}"
        )
        return file

    def built(cap):
        return sk.Shield.from_config(config(cap), gym.make("FrozenLake-v1"))

    (running := built(3)).update(config(2))
    running.save_state(path)
    with pytest.raises(sk.InvalidInput, match="an update had changed parameter 'cap'"):
        built(3).load_state(path)
    for cap in 2, 1:
        (restored := built(cap)).load_state(path)
        assert restored.filter(0, cap + 1).action <= cap


LATER = {
    "a decision": lambda first, path: first.filter(HOT, 2),
    "an override": lambda first, path: first.override(HOT, 0),
    "an update": lambda first, path: first.update(parameters={"cap": 1}),
    "1 more decision": lambda first, path: (first.filter(HOT, 0), first.close()),
    "2 more": lambda first, path: (fates(first, [(HOT, 0)] * 2), first.save_state(f"{path}.2")),
}


@pytest.mark.parametrize("sign", LATER)
@pytest.mark.parametrize("by", ["the run", "its successor", "a run in a rotated file"])
def test_a_state_that_the_log_shows_to_be_outdated_is_refused(sign, by, path, tmp_path):
    log = tmp_path / "audit.jsonl"
    fates(first := shield(rest(), audit=log), [(HOT, 0)])
    first.save_state(path)
    with pytest.raises(sk.NotANumber):  # which executes nothing
        first.filter([np.nan], 0)
    first.close()
    (second := shield(rest(), audit=log)).load_state(path)
    LATER[sign](second if by == "its successor" else first, path)
    if by.endswith("file"):
        log.with_name("audit.jsonl.1.gz").write_bytes(gzip.compress(log.read_bytes()))
        log.unlink()
    third = shield(rest(), audit=log)
    with pytest.raises(sk.InvalidInput, match=f"outdated: the audit log shows {sign}"):
        third.load_state(path)
    third.load_state(path, accept_outdated=True)
    assert '"outdated":"the audit log' in log.read_text()


def test_a_wrappers_first_reset_cannot_erase_a_state_that_was_just_loaded(path):
    def build():
        once = sk.rule("count(action == 0, 9) <= 1")
        return sk.wrap(gym.make("CliffWalking-v1"), [once])

    (first := build()).reset(seed=0)
    first.step(0)
    first.shield.save_state(path)
    (early := build()).shield.load_state(path)
    with pytest.raises(sk.InvalidInput, match="call reset first, and load_state after it"):
        early.reset(seed=0)
    (second := build()).reset(seed=0)
    second.shield.load_state(path)
    assert not second.action_masks()[0]
    second.reset()
    assert second.action_masks()[0]


def test_a_shield_cannot_forget_its_own_steps(path):
    fates(guarded := shield(rest()), [(HOT, 0)] * 3)
    guarded.save_state(path)
    guarded.load_state(path)
    fates(guarded, [(HOT, 1), (HOT, 0)])
    with pytest.raises(sk.InvalidInput, match="has executed steps that it does not hold"):
        guarded.load_state(path)
    assert guarded.filter(HOT, 1).action == 0


def test_a_damaged_file_is_refused_and_a_failed_save_leaves_the_last(path, monkeypatch):
    fates(first := whole(), inputs(9))
    first.save_state(path)
    content, chance, second = path.read_bytes(), random.Random(0), whole()
    first.filter(HOT, 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: os.close(-1))
        with pytest.raises(sk.ShieldError, match="cannot write"):
            first.save_state(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [content]
    for at in chance.sample(range(len(content)), 60):
        flipped = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        path.write_bytes(content[:at] if at % 2 else flipped)
        with pytest.raises(sk.InvalidInput, match=path.name):
            second.load_state(path)
    assert fates(second, inputs(20)) == fates(whole(), inputs(20))


def test_a_state_of_format_1_still_loads():
    steps, never, restored = inputs(90), whole(), whole()
    expected = [take(never, steps, at) for at in range(90)]
    restored.load_state(FIXTURE)
    assert [take(restored, steps, at) for at in range(55, 90)] == expected[55:]
