import copy
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_plugins import ActionRate, Reachability
from tests.running import plant
from tests.running.plant import Margin, fates, inputs, load, rest, shield, starts
from tests.worlds import Fuel, shield_of

HOT = np.array([8.0])


def test_a_parameter_applies_from_the_next_decision_and_words_keep_the_old_value():
    guarded = shield(load(), sk.rule("speed + cap >= 3", name="floor"), fallback=2)
    guarded.update(parameters={"cap": 8.5})
    blocked, batch = guarded.filter(HOT, 2), guarded.filter_batch([HOT], [2])
    guarded.update(parameters={"cap": 2})
    fallen = guarded.filter(HOT, 2)
    guarded.update(parameters={"cap [kW]": 20})
    assert guarded.filter(HOT, 2).status == sk.Status.PASSED
    assert guarded.mask(HOT).all() and guarded.names.parameters["cap"] == 20
    assert "cap is 8.5 kW" in blocked.details["load"] and batch[0].details == blocked.details
    assert (fallen.broken, fallen.error.conflict) == ({"load": 2.0}, ("load", "floor"))
    assert guarded.stats.updates == 3


def test_what_was_built_on_a_parameter_is_built_again():
    class Baked(sk.Constraint):
        name, static = "baked", True

        def bind(self, context):
            bound = copy.copy(self)
            bound.cap = context.names.parameters["cap"]
            return bound

        def cost(self, observations, actions):
            return actions - self.cap

    cells = gym.spaces.Discrete(4)
    guarded = sk.Shield(cells, cells, [Baked(), sk.rule("action >= 0")], parameters={"cap": 2})
    kept = guarded.constraints[1]
    for cap in (0, 1):
        guarded.update(parameters={"cap": cap})
        assert guarded.mask(0).tolist() == [action <= cap for action in range(4)]
    assert guarded.constraints[1] is kept


def test_rules_that_stay_keep_their_state_and_what_they_have_learnt():
    steps = inputs(120)
    never, updated = (shield(rest(), starts(), Margin(), load()) for _ in range(2))
    for at, step in enumerate(steps):
        if at % 7 == 0:  # new objects, in another order, and spelt in another way
            spaced = sk.rule("held(speed==0,3)", when="rose(speed>0)", name="rest")
            updated.update(constraints=[load(), Margin(), starts(), spaced])
        elif at % 7 == 3:
            updated.update(updated.constraints)
        for each in (never, updated):
            each.observe(step[0], 0.0, False)
        assert fates(updated, [step]) == fates(never, [step])
    assert min(never.stats.by_constraint.values()) > 0


JOINING = [
    ("held(speed == 0, 4)", "rose(speed > 0)"),
    ("count(rose(speed > 0), 12) <= 2", None),
    ("total(speed * heat, 6) <= 12", None),
    ("speed <= prev(prev(speed)) + 1", None),
    ("not held(count(speed > 0, 3) >= 1, 2) or speed == 0", None),
]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from(JOINING), st.integers(0, 60), st.integers(0, 99), st.booleans())
def test_a_rule_that_joins_judges_as_if_it_had_been_there(texts, before, seed, batched):
    rule, random = sk.rule(texts[0], when=texts[1]), np.random.default_rng(seed)
    always, joined = shield(rule, shadow=True), shield(load(), shadow=True, history=14)
    for at in range(before + 15):
        if at == before:
            joined.update(constraints=[rule])
        heats, speeds = random.integers(0, 40, (3, 1)) / 4, random.choice([0, 0, 1, 2], 3)
        ending, found = random.random(3) < 0.05, []
        for each in (always, joined):
            if batched:
                found.append(each.filter_batch(heats, speeds).costs.get(rule.name, heats).tolist())
            else:
                found.append([each.filter(heats[r], speeds[r], row=r).costs for r in range(3)])
            each.reset(ending)
        assert at < before or found[0] == found[1]


def test_a_tighter_rate_limit_starts_from_the_last_action():
    box = gym.spaces.Box(-9, 9, (1,), np.float64)
    guarded = sk.Shield(box, box, ActionRate(5.0))
    guarded.filter([0], [8.0])
    guarded.update(constraints=ActionRate(1.0))
    assert guarded.filter([0], [0.0]).action == pytest.approx(7.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parameters": {"cap": 1, "cpa": 1}}, "unknown parameter 'cpa'"),
        ({"parameters": {"cap": np.nan}}, "must be a number"),
        ({"parameters": {"cap": [1, 2]}}, "must have shape"),
        ({"parameters": {"cap [W]": 1}}, "has the unit 'kW'"),
        ({"parameters": {"capp": 1}, "constraints": [load()]}, "did you mean 'cap'"),
        ({"parameters": {"heat": 1}, "constraints": [load()]}, "names both"),
        ({"parameters": {"cap": 1}, "constraints": [sk.rule("sped < 1")]}, "unknown name 'sped'"),
        ({"parameters": {"cap": 1}, "constraints": [rest(), rest()]}, "is taken"),
        ({"constraints": [rest(30)]}, r"last 20 steps of environment 0.*kept 8 \(history="),
        ({"constraints": [Margin(3)]}, "follows outcomes"),
        ({"config": {"cap": 1}}, "a config's path"),
        ({}, "needs parameters="),
    ],
)
def test_a_bad_update_changes_nothing(change, message, tmp_path):
    steps, log = inputs(60), tmp_path / "a.jsonl"
    never, tried = (shield(rest(), load(), Margin(), history=8, audit=to) for to in (None, log))
    assert fates(never, steps[:20]) == fates(tried, steps[:20])
    before = log.read_bytes()
    with pytest.raises(sk.ConfigError, match=message):
        tried.update(**change)
    assert (log.read_bytes(), dict(tried.names.parameters)) == (before, {"cap": 9})
    assert fates(never, steps[20:]) == fates(tried, steps[20:])
    tried.reset()
    tried.update(constraints=[rest(30), Margin(3)])


def test_no_decision_sees_half_an_update_from_another_thread():
    def pair():
        return [sk.rule("speed <= high"), sk.rule("speed >= low"), starts(99, 5)]

    guarded, stop = shield(*pair(), parameters={"low": 0, "high": 0}), threading.Event()

    def change():
        for turn in range(1, 40):
            constraints = None if turn % 4 else [*pair()[:2], starts(99, 5 + turn)]
            guarded.update(
                parameters=dict.fromkeys(("low", "high"), turn % 3), constraints=constraints
            )
            seen.clear()
            seen.wait(5)
        stop.set()

    seen, actions = threading.Event(), set()
    (thread := threading.Thread(target=change)).start()
    while thread.is_alive():  # half an update would leave no action, and raise
        actions.add(guarded.filter(HOT, 1).action)
        seen.set()
    assert stop.is_set() and actions == {0, 1, 2}


def test_a_rule_cannot_update_the_shield_that_is_asking_it():
    guarded = shield(sk.allow(lambda heat, speed: guarded.update(parameters={"cap": 1})))
    with pytest.raises(sk.ComponentError, match="between two steps"):
        guarded.filter(HOT, 0)


def test_a_config_replaces_what_may_change_and_is_refused_for_what_may_not(tmp_path):
    def write(top="", cap=80, more=""):
        path.write_text(
            f'action_names = ["power [kW]"]\n{top}\n[parameters]\ncap = {cap}\n{more}\n'
            '[[constraints]]\ntype = "rule"\nname = "cap"\nholds = "power <= cap"\n'
        )
        return path

    path = tmp_path / "shield.toml"
    env = sk.wrap(gym.make("shieldkit/Battery-v0"), write(), fallback=[-3.0])
    env.reset(seed=0)
    assert env.step([40.0])[-1]["shield"]["action"] == 40
    ramp = 'ramp = 5\n[[constraints]]\ntype = "rule"\nholds = "abs(power - prev(power)) <= ramp"'
    env.shield.update(write(cap=37, more=ramp))
    assert env.step([0.0])[-1]["shield"]["action"] == pytest.approx(35)
    assert env.step([50.0])[-1]["shield"]["action"] == pytest.approx(37)
    assert env.step([np.nan])[-1]["shield"]["action"] == -3  # the keyword still wins
    for fixed in ("shadow = true", "step_seconds = 2", "penalty = 1.0", 'audit = "a.jsonl"'):
        with pytest.raises(sk.ConfigError, match=f"changes '{fixed.split()[0]}'"):
            env.shield.update(write(fixed, cap=1))
    env.shield.update(write("shadow = false\nfallback = [2.0]", cap=9))
    assert env.step([np.nan])[-1]["shield"]["action"] == 2
    assert env.shield.names.parameters["cap"] == 9


def test_a_config_cannot_pretend_to_bring_in_a_function_that_was_edited(tmp_path):
    module, path = tmp_path / "speeds.py", tmp_path / "shield.toml"
    module.write_text("slow = lambda obs, action: action <= 2")
    path.write_text('[[constraints]]\ntype = "allow"\nfunction = "speeds:slow"')
    running = sk.Shield.from_config(path, gym.make("FrozenLake-v1"))
    module.write_text("slow = lambda obs, action: action <= 1")
    with pytest.raises(sk.ConfigError, match=r"speeds\.py has changed since it was imported"):
        running.update(path)
    module.write_text("slow = lambda obs, action: action <= 2")
    running.update(path)
    assert running.stats.updates == 1


@pytest.mark.parametrize("copies", [None, 2])
def test_a_wrapper_follows_and_a_look_ahead_obeys_the_new_rules(copies):
    lake = {"id": "FrozenLake-v1", "is_slippery": False}
    plain = gym.make(**lake) if copies is None else gym.make_vec(**lake, num_envs=2)
    holes = Reachability(gym.make(**lake), unsafe=lambda s, a, to, r: to in (5, 7, 11, 12))
    env = pickle.loads(pickle.dumps(sk.wrap(plain, [])))
    env.reset(seed=0)
    env.shield.update([holes])
    assert env.shield.observes and np.all(env.action_masks())
    # From cell 4, only right into a hole is left, so the way down is closed.
    trap = sk.allow(lambda cell, action: cell != 4 or action == 2, name="trap", static=True)
    env.shield.update([*env.shield.constraints, trap, sk.soft(sk.rule("action != 3"))])
    assert np.atleast_2d(env.action_masks())[0].tolist() == [True, False, True, True]
    report = env.step(1 if copies is None else np.array([1, 1]))[-1]["shield"]
    assert np.all(report["replaced"]) and np.all(report["action"] != 1)
    assert env.shield.stats.by_constraint["trap"] == 0


def test_outcomes_that_were_harmless_are_shown_to_a_new_constraint():
    class Witness(sk.Constraint):
        learns = False

        def __init__(self, name):
            self.name, self.heard = name, 0

        def cost(self, observations, actions):
            return 0 * actions

        def observe(self, outcome):
            self.heard += 1

    env, late = sk.wrap(gym.make("CliffWalking-v1"), Witness("first")), Witness("late")
    env.reset()
    for _ in range(3):
        env.step(3)
        env.shield.update([late])
        env.step(3)
    assert late.heard == 3


def test_an_inner_shield_cannot_be_updated_to_overrule_an_outer_one():
    inner = sk.wrap(gym.make("CliffWalking-v1"), [])
    outer = sk.wrap(inner, sk.rule("action == 0"))
    outer.reset()
    inner.shield.update([sk.soft(sk.rule("action == 1"))])
    with pytest.raises(sk.UnsafeSetup, match="soft constraints"):
        outer.step(0)
    assert inner.shield.stats.decisions == 0


def test_an_override_counts_as_the_steps_action():
    guarded = shield(rest(2), starts(9))
    fates(guarded, [(HOT, 0)] * 2)
    guarded.override(HOT, 2)
    guarded.override(HOT, 0)
    assert fates(guarded, [(HOT, 1)] * 2) == [(sk.Status.CORRECTED, 0), (sk.Status.PASSED, 1)]
    assert (guarded.stats.decisions, guarded.stats.overrides) == (4, 2)
    with pytest.raises(sk.InvalidInput, match="the action"):
        guarded.override(HOT, 7)
    with pytest.raises(sk.ComponentError, match="not finite"):
        guarded.override(HOT, np.nan)
    with pytest.raises(sk.ComponentError):
        guarded.filter(HOT, 0)


@pytest.mark.parametrize("history", [-1, 1.5, True])
def test_history_is_a_number_of_steps(history):
    with pytest.raises(sk.ConfigError, match="history must be"):
        sk.Shield(*plant.SPACES, [], history=history)


def test_a_longer_window_lengthens_the_history_and_a_shorter_one_does_not():
    guarded = shield(rest())
    for window, kept in (2000, 4000), (3, 4000):
        guarded.update(constraints=[rest(window)])
        assert guarded.history >= kept


def test_a_constraint_that_only_borrows_joins_every_environment():
    members = {
        "name": "borrowing",
        "initial_state": lambda self: (),
        "borrows": lambda self: {"fuel": 0},
        "cost": lambda self, observations, actions: actions + 1 - self.state[:, 0],
        "commit": lambda self, observations, actions: self.state,
    }
    guarded = shield_of(fuel := Fuel(3))
    guarded.filter_batch([0, 0, 0], [0, 1, 2])
    guarded.update(constraints=[fuel, type("Borrowing", (sk.Constraint,), members)()])
    assert guarded.mask([0, 0, 0]).sum(axis=1).tolist() == [3, 2, 1]
