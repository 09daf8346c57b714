"""Time is a counter here, which the constraints move on, so that no test depends on the machine."""

import json

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit import audit, deadline
from shieldkit.monitoring import Metrics
from tests.running.plant import load, shield

PLANE = gym.spaces.Box(-1, 1, (2,), np.float64)
HERE, FAR = np.zeros(2), np.array([0.9, 0.8])
CALL = 1e-6


class Clock:
    now = 0.0

    def costing(self, function, seconds=CALL):
        def timed(*arguments):
            self.now += seconds
            return function(*arguments)

        return timed


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(deadline, "perf_counter", lambda: clock.now)
    return clock


def in_disc(observation, action):
    return bool(np.hypot(*(np.ravel(action) - 0.2)) <= 0.1)


def disc(clock, **options):
    return sk.allow(clock.costing(in_disc), name="disc", trace=False, **options)


@pytest.mark.parametrize("batched", [False, True])
def test_more_time_gives_a_nearer_action_and_every_one_is_verified(clock, batched):
    found = []
    for seconds in (2 * CALL, 50 * CALL, 100 * CALL, 200 * CALL, 1.0, None):
        guarded = sk.Shield(PLANE, PLANE, disc(clock, safe_action=[0.2, 0.12]), deadline=seconds)
        clock.now = 0.0
        decision = guarded.filter_batch([HERE], [FAR])[0] if batched else guarded.filter(HERE, FAR)
        assert decision.status == sk.Status.CORRECTED and in_disc(HERE, decision.action)
        assert decision.late == guarded.stats.late == (seconds is not None and seconds < 1)
        assert clock.now <= max(seconds or 1.0, 4 * CALL)
        found.append(np.hypot(*(decision.action - FAR)))
    assert found == sorted(found, reverse=True) and found[0] > found[3] and found[4] == found[5]


def test_with_nothing_verified_in_time_the_failure_table_applies(clock):
    with pytest.raises(sk.NoSafeAction, match="in time.*allow more time") as raised:
        sk.Shield(PLANE, PLANE, disc(clock), deadline=2 * CALL).filter(HERE, FAR)
    assert raised.value.decision.late and raised.value.conflict == ()
    guarded = sk.Shield(PLANE, PLANE, disc(clock), fallback=HERE, deadline=2 * CALL)
    decisions = guarded.filter_batch([HERE] * 2, [FAR, [0.2, 0.2]])
    assert decisions.status.tolist() == [sk.Status.FALLBACK, sk.Status.PASSED]
    assert "in time" in str(decisions[0].error) and guarded.stats.late == 2


@pytest.mark.parametrize("job", ["soft", "least_unsafe", "whole", "switches"])
def test_every_search_stops(clock, job):
    def size(observation, action):
        return np.hypot(*np.ravel(action["x"] if isinstance(action, dict) else action))

    space, proposal, fallback = PLANE, FAR, job if job == "least_unsafe" else None
    hard = sk.limit(clock.costing(size), at_most=0.5, trace=False, name="hard")
    far = sk.limit(
        clock.costing(lambda o, a: a[0] ** 3 + a[1]), at_least=3, trace=False, name="far"
    )
    rules = [hard, sk.soft(far) if job == "soft" else far]
    if job == "whole":
        space, proposal = gym.spaces.Box(-99, 99, (2,), np.int64), np.array([90, 80])
        rules = [sk.allow(clock.costing(lambda o, a: size(o, a) <= 9), trace=False)]
    if job == "switches":
        space = gym.spaces.Dict(on=gym.spaces.MultiBinary(4), x=PLANE)
        proposal = {"on": np.ones(4, np.int8), "x": FAR}
        rules = [hard, sk.allow(clock.costing(lambda o, a: not a["on"].any()), trace=False)]
    spent = []
    for seconds in (None, 30 * CALL):
        guarded = sk.Shield(PLANE, space, rules, fallback=fallback, deadline=seconds)
        clock.now = 0.0
        decision = guarded.filter(HERE, proposal)
        spent.append(clock.now)
        assert size(HERE, decision.action) <= (9 if job == "whole" else 0.5)
    assert decision.late and spent[1] <= 60 * CALL < spent[0] / 2


def test_a_batch_that_is_out_of_time_still_keeps_its_hard_limits(clock):
    never = sk.soft(sk.allow(lambda observation, action: False, trace=False))
    guarded = sk.Shield(PLANE, PLANE, [disc(clock, safe_action=[0.2, 0.15]), never], deadline=CALL)
    decisions = guarded.filter_batch([HERE] * 2, [FAR, [0.2, 0.2]])
    assert decisions.action.tolist() == [[0.2, 0.15], [0.2, 0.2]]
    assert decisions.status.tolist() == [sk.Status.RELAXED] * 2


def test_a_plugins_search_can_ask(clock):
    class Creep(sk.Projector):
        name = "creep"

        def project(self, problem):
            best = np.zeros((len(problem), 2))
            while problem.is_safe(best + 0.001).all() and not sk.time_is_up():
                best += 0.001
            return sk.Projection(best)

    rule = sk.allow(clock.costing(lambda observation, action: action[0] <= 0.5), trace=False)
    quick, free = (sk.Shield(PLANE, PLANE, rule, Creep(), deadline=d) for d in (50 * CALL, None))
    assert 0.02 < quick.filter(HERE, FAR).action[0] < 0.05 and not sk.time_is_up()
    assert free.filter(HERE, FAR).action[0] > 0.49


def test_no_explanation_makes_a_decision_late(clock, tmp_path):
    class Wordy(sk.Constraint):
        name = "wordy"
        explain = staticmethod(clock.costing(lambda *_: "at length", 1.0))

        def cost(self, observations, actions):
            return np.where(observations[:, 0] > 9, 1, actions)

    log = tmp_path / "a.jsonl"
    guarded = shield(Wordy(), load(), deadline=0.001, audit=log)
    asked = guarded._gate.blueprint.relaxer
    asked.conflict = clock.costing(asked.conflict, 1.0)
    decision = guarded.filter([8.0], 2)
    with pytest.raises(sk.NoSafeAction) as raised:
        guarded.filter([9.5], 2)
    assert (clock.now, guarded.stats.late) == (0.0, 0)
    assert list(json.loads(log.read_text().splitlines()[1])["details"]) == ["load"]
    assert decision.details["wordy"] == "at length"
    assert str(raised.value).count("'wordy' alone allows nothing") == 1


def test_late_decisions_are_counted_logged_and_not_replayed(clock, tmp_path):
    log, rule = tmp_path / "a.jsonl", disc(clock, safe_action=[0.2, 0.2])
    with sk.Shield(PLANE, PLANE, rule, deadline=CALL / 2, audit=log) as guarded:
        metrics = Metrics(guarded)
        assert guarded.filter(HERE, [0.2, 0.2]).late  # a pass, which has no record of its own
        guarded.filter(HERE, FAR, commit=False)
        guarded.reset()
        guarded.filter_batch([HERE] * 3, [[0.2, 0.2], FAR, FAR])
    late = next(m for m in metrics.collect() if m.name == "shieldkit_late_decisions")
    assert late.samples[0].value == guarded.stats.late == audit.summary(log).late == 4
    assert "The decision was late" in str(audit.explain(log))
    replayed = audit.replay(log, [rule])
    assert (replayed.changed, [*replayed.skipped.values()], replayed.complete) == (0, [2], False)


@pytest.mark.parametrize("seconds", [0, -1, np.nan, np.inf, "1 ms", True])
def test_a_deadline_is_a_number_of_seconds(seconds):
    with pytest.raises(sk.ConfigError, match="deadline must be"):
        shield(deadline=seconds)


@pytest.mark.parametrize("trace", [True, False])
def test_a_descent_is_stopped_between_slices_which_change_no_answer(monkeypatch, trace):
    centre = np.array([0.4, -0.3])
    rule = sk.limit(lambda x, a: (((a - centre) * [1, 30]) ** 4).sum(), at_most=1e-3, trace=trace)
    whole = sk.Shield(PLANE, PLANE, rule).filter(HERE, FAR)
    ticks = iter(range(10**6))  # each look at the time takes a second
    monkeypatch.setattr(deadline, "perf_counter", lambda: next(ticks))
    sliced = sk.Shield(PLANE, PLANE, rule, deadline=1000).filter(HERE, FAR)
    assert not sliced.late and sliced.action.tolist() == whole.action.tolist()
    assert sk.Shield(PLANE, PLANE, rule, deadline=4, fallback=centre).filter(HERE, FAR).late
