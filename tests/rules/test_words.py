"""What rules in words mean, how they are corrected, and what they say."""

import itertools
import math

import numpy as np
import pytest
from gymnasium import spaces
from scipy.optimize import LinearConstraint, minimize

import shieldkit as sk
from shieldkit_plugins import ActionRate

PLANT = {"observation_names": ["soc [%]", "load [kW]"], "action_names": ["power [kW]"]}


def box(size, bound=100, dtype=np.float32):
    return spaces.Box(-bound, bound, (size,), dtype)


def battery(*rules, **options):
    return sk.Shield(box(2), box(1), rules, **PLANT, **options)


def corrected(text, proposal, dtype=np.float32, when=None):
    names = {"observation_names": ["o"], "action_names": [*"xyz"][: len(proposal)]}
    shield = sk.Shield(box(1), box(len(proposal), dtype=dtype), [sk.rule(text, when=when)], **names)
    return shield.filter(np.array([3.5]), np.array(proposal, dtype)).action


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sqrt(u) + exp(v) + log(u)", lambda u, v, w: math.sqrt(u) + math.exp(v) + math.log(u)),
        (
            "sin(u) + 2 * cos(v) + tan(u)",
            lambda u, v, w: math.sin(u) + 2 * math.cos(v) + math.tan(u),
        ),
        ("asin(u) + 2 * acos(u) + atan(v)", lambda u, v, w: math.pi - math.asin(u) + math.atan(v)),
        (
            "sinh(v) + 2 * cosh(v) + tanh(u)",
            lambda u, v, w: math.exp(v) + math.cosh(v) + math.tanh(u),
        ),
        ("atan2(u, v) + hypot(u, v)", lambda u, v, w: math.atan2(u, v) + math.hypot(u, v)),
        ("floor(v) + 9 * ceil(v) + sign(v)", lambda u, v, w: -3 - 18 - 1),
        ("clip(v, -1, 1) + v ** 3 + u ** 2 + 2 ** u", lambda u, v, w: -1 + v**3 + u**2 + 2**u),
        ("v % u + 100 * (v // u) + u % v", lambda u, v, w: v % u + 100 * (v // u) + u % v),
        ("mean(w) + norm(w[1]) + max(w) + min(w[:, 1])", lambda u, v, w: 3.5 + 77**0.5 + 6 + 2),
        ("(w @ [u, v, 1]) @ [1, -2]", lambda u, v, w: (w @ [u, v, 1]) @ [1, -2]),
        ("sum(max(w[0, ::-1], [1, 4, 0]) * w[-1])", lambda u, v, w: 3 * 4 + 4 * 5 + 6),
        ("w[floor(u) + 1][2] + [7, 8, 9][-floor(v) - 1]", lambda u, v, w: 6 + 9),
        ("pi * step_seconds + obs[0] + observation.v", lambda u, v, w: 5 * math.pi + u + v),
    ],
)
def test_functions_compute_what_python_does(text, expected):
    u, v, w = 0.3, -2.2, np.arange(1.0, 7.0).reshape(2, 3)
    options = {"observation_names": ["u", "v"], "parameters": {"w": w}, "step_seconds": 5}
    rule = sk.rule(f"{text} <= 0", name="r")
    shield = sk.Shield(box(2), spaces.Discrete(1), [rule], shadow=True, **options)
    assert shield.filter(np.array([u, v]), 0).costs["r"] == pytest.approx(expected(u, v, w), 1e-14)


@pytest.mark.parametrize(
    ("text", "when"),
    [
        ("not sqrt(soc) > 5", None),
        ("max(sqrt(soc), -1) < 5 or power < 9", None),
        ("0 * log(soc) <= 1", None),
        ("load - load <= 1", None),
        ("sqrt(soc) ** 0 == 1", None),
        ("hypot(load, sqrt(soc)) > 1", None),
        ("(power if soc < 0 else sqrt(soc)) < 9", None),
        ("[1, 2][soc] > 0", None),
        ("power < 9", "sqrt(soc) > 5"),
        ("sqrt(soc) < 9", "power > 50"),
    ],
)
def test_nan_in_any_operand_blocks(text, when):
    with pytest.raises(
        sk.NotANumber, match=r"\(power=0 kW\) at observation \(soc=-1 %, load=inf kW"
    ):
        battery(sk.rule(text, when=when)).filter(np.array([-1, np.inf]), np.zeros(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_strict_comparisons_and_equalities_hold_in_the_released_action(dtype):
    assert 30 - 1e-4 < corrected("x < 30", [30], dtype)[0] < 30
    assert 0 < corrected("x > 0", [-5], dtype)[0] < 1e-4
    assert 0 < abs(corrected("x != 3", [3], dtype)[0] - 3) < 1e-3
    assert corrected("not x > 30", [50], dtype) == pytest.approx([30])
    assert corrected("x == 0", [1e-30], dtype) == 0
    assert corrected("0.1 == x", [5], dtype) == dtype(0.1)
    assert corrected("x == o / 3", [5], dtype) == dtype(3.5 / 3)
    assert corrected("x + 0.3 * y == o", [5, 70], dtype) == pytest.approx(
        np.array([5, 70]) - 22.5 / 1.09 * np.array([1, 0.3]), abs=1e-4
    )
    assert corrected("norm(action) == 1", [3, 4], dtype) == pytest.approx([0.6, 0.8], abs=1e-4)


def test_an_endless_slope_or_range_does_not_make_everything_equal():
    wide = spaces.Box(0, 1e30, (2,))
    for text in ("sqrt(action[0]) == 2", "action[0] + action[1] == 1"):
        shield = sk.Shield(box(1), wide, [sk.rule(text)], shadow=True)
        assert shield.filter(np.zeros(1), np.zeros(2)).status != sk.Status.PASSED


@pytest.mark.parametrize(
    ("text", "when", "proposal", "expected"),
    [
        ("x == 0 or x >= 10", None, [3], [0]),
        ("x == 0 or x >= 10", None, [7], [10]),
        ("abs(x) + abs(y) <= 1", None, [3, 2.5], [0.75, 0.25]),
        ("abs(action) <= [1, 2]", None, [3, -2.5], [1, -2]),
        ("o > 9", "x > 0", [3, 5], [0, 5]),
        ("y <= 1", "o > 3", [3, 5], [3, 1]),
        ("count(rose(x > 2), 5) <= 0", None, [30], [2]),
        ("(x > 0) + (y > 0) <= 1", None, [3, 5], [0, 5]),
        ("(x == 0 or x >= 10) and x <= 8", None, [9], [0]),
        ("x in (0, 2, 5) and abs(x - o) < 1.6", None, [0.2], [2]),
        ("abs(x) >= 3 and x <= 2", None, [1], [-3]),
        ("100 * x <= 0 or y <= 0", None, [1, 5], [0, 5]),
        ("norm(action) <= 5", None, [30, 40], [3, 4]),
    ],
)
def test_the_nearest_action_replaces_a_blocked_one(text, when, proposal, expected):
    assert corrected(text, proposal, when=when) == pytest.approx(expected, abs=1e-5)


def nearest(target, normals, offsets, bound):
    found = minimize(
        lambda a: (a - target) @ (a - target) / 2,
        np.zeros(len(target)),
        jac=lambda a: a - target,
        bounds=[(-bound, bound)] * len(target),
        constraints=LinearConstraint(normals, ub=offsets),
        method="SLSQP",
        tol=1e-12,
    )
    return found.x if (normals @ found.x <= offsets + 1e-8).all() else None


def test_rules_that_are_linear_once_the_switches_are_fixed_project_exactly():
    actions = spaces.Dict(fan=spaces.Discrete(2), u=box(2, 10, np.float64))
    rules = [
        sk.rule("abs(u[0] - o * u[1]) <= 1 + 2 * fan"),
        sk.rule("u[0] + u[1] >= 3", when="fan"),
        sk.rule("u[1] <= (1 if o > 0 else 4)"),
    ]
    shield, rng = (
        sk.Shield(box(1), actions, rules, observation_names=["o"]),
        np.random.default_rng(0),
    )
    for o, fan, u in zip(
        rng.uniform(-2, 2, 40), itertools.cycle([0, 1]), rng.normal(0, 5, (40, 2))
    ):
        answers = []
        for on in (fan, 1 - fan):
            normals = np.array([[1, -o], [-1, o], [-on, -on], [0, 1]])
            offsets = np.array([1 + 2 * on, 1 + 2 * on, -3 * on, 1 if o > 0 else 4])
            answers.append((on, nearest(u, normals, offsets, 10)))
        on, best = next(answer for answer in answers if answer[1] is not None)
        action = shield.filter(np.array([o]), {"fan": fan, "u": u}).action
        assert (action["fan"], action["u"]) == (on, pytest.approx(best, abs=1e-6))


def test_a_dead_band_under_a_ramp_is_corrected_exactly_in_batches_and_beside_a_soft_rule():
    rules = sk.rule("power == 0 or abs(power) >= 10"), sk.rule("abs(power - prev(power)) <= load")
    shield, rng = battery(*rules, sk.soft(sk.rule("power <= 500"))), np.random.default_rng(0)
    grid, last = np.arange(-100.0, 101), np.zeros((8, 1))
    for _ in range(12):
        seen, proposals = rng.integers(1, 25, (8, 2)), rng.integers(-20, 20, (8, 1))
        safe = ((grid == 0) | (abs(grid) >= 10)) & (abs(grid - last) <= seen[:, 1:])
        last = shield.filter_batch(seen, proposals).action
        least = np.where(safe, abs(grid - proposals), np.inf).min(axis=1)
        assert abs(last - proposals)[:, 0] == pytest.approx(least, abs=1e-5)


def test_whole_numbers_are_corrected_to_whole_numbers():
    rules = [sk.rule("pumps", when="obs > 0"), sk.rule("2 * fans + pumps < 8")]
    counts = spaces.Box(0, 50, (2,), np.int64)
    shield = sk.Shield(box(1), counts, rules, action_names=["pumps", "fans"])
    assert shield.filter(np.ones(1), np.array([0, 9])).action.tolist() == [1, 3]


def test_an_empty_batch_is_no_step():
    shield = battery(sk.rule("total(power, 3) <= cap"), parameters={"cap": 1})
    assert len(shield.filter_batch(np.zeros((0, 2)), np.zeros((0, 1)))) == 0


def test_costs_say_how_far_wherever_they_can():
    def cost(text, action, when=None):
        rule = sk.rule(text, when=when, name="r")
        shield = sk.Shield(box(1), spaces.Discrete(9), [rule], shadow=True)
        return shield.filter(np.array([2.5]), action).costs["r"]

    assert cost("1 <= action <= obs", 7) == 4.5
    assert cost("1 <= action <= obs", 2) == -0.5
    assert cost("action < 4", 4) == 1
    assert cost("action <= 1 or action >= 8", 6) == 2
    assert cost("action <= 1", 7, when="obs > 2.4") == 6
    assert [cost("action and obs", action) for action in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    ("text", "when", "said"),
    [
        ("load + power <= cap", None, "load + power would be 90.5 kW, and cap is 80"),
        ("10 <= soc + power <= 90", None, "soc + power would be 139, which is above 90"),
        (
            "20 > abs(power - prev(power))",
            None,
            "abs(power - prev(power)) would be 20 kW, which is not below 20",
        ),
        ("power <= 49.9999999", None, "power would be 50 kW, which is above 49.9999999"),
        ("power in (0, 10)", None, "power would be 50 kW"),
        ("power < tiers", None, "power would be 50 kW, and tiers[1] is 45 kW"),
        (
            "held(soc > 5, 3)",
            "power > 0",
            "held(soc > 5, 3) is false (0 of 3 steps so far), "
            "and power would be 50 kW, which is above 0",
        ),
    ],
)
def test_a_block_is_explained_in_the_rules_own_words(text, when, said):
    options = {"parameters": {"cap": 80, "tiers [kW]": [60, 45]}, "initial": {"power": 30}}
    shield = battery(sk.rule(text, when=when, name="r"), **options)
    assert shield.filter(np.array([89, 40.5]), np.array([50.0])).details == {"r": said}


def test_parameters_are_read_at_run_time_and_a_bad_change_changes_nothing():
    rule = sk.rule("action + prev(action) * ramps <= cap")
    for ramps, rules in enumerate([[sk.rule("action <= cap")], [rule]]):
        options = {"parameters": {"cap": 3, "ramps": ramps}}
        shield = sk.Shield(spaces.Discrete(2), spaces.Discrete(6), rules, **options)
        assert shield.mask(0).sum() == 4
        shield.update(parameters={"cap": 1})
        with pytest.raises(sk.ConfigError, match="did you mean 'ramps'"):
            shield.update(parameters={"cap": 5, "ramp": 1})
        assert shield.mask(np.zeros(2, int)).sum() == 4


def test_one_rule_serves_shields_with_different_names():
    rule = sk.rule("x <= 1")
    for names, expected in ((["x", "y"], [1, 5]), (["y", "x"], [5, 1])):
        shield = sk.Shield(box(1), box(2), [rule], action_names=names)
        assert shield.filter(np.zeros(1), np.full(2, 5.0)).action.tolist() == expected
        (rule,) = shield.constraints


@pytest.mark.parametrize("ramp", [sk.rule("abs(power - prev(power)) <= 20"), ActionRate(20)])
def test_an_episode_starts_from_the_initial_action(ramp):
    shield = battery(ramp, initial={"power": 30})
    for _ in range(2):
        powers = [shield.filter(np.zeros(2), np.array([-99.0])).action[0] for _ in range(2)]
        assert powers == pytest.approx([10, -10])
        shield.reset()


def test_with_no_initial_action_it_is_the_nearest_to_zero():
    shield = sk.Shield(box(1), spaces.Discrete(4, start=2), [sk.rule("action == prev(action)")])
    assert shield.filter(np.zeros(1), 5).action == 2


def test_a_rule_that_no_action_can_affect_is_a_finding():
    rules = battery(sk.rule("soc <= 90"), sk.rule("soc + power <= 90")).constraints
    assert [len(rule.findings()) for rule in rules] == [1, 0]


NESTED = spaces.Dict(b=box(2), a=spaces.Tuple([spaces.Discrete(3), box(2)]))


@pytest.mark.parametrize(
    ("space", "names", "value", "said"),
    [
        (box(3), ["p [m]", "_", "r"], np.array([1, 2, 3.0]), "(p=1 m, r=3)"),
        (box(3), "p [m]", np.array([1, 2, 3.0]), "(p=[1, 2, 3] m)"),
        (spaces.Discrete(3), ["mode"], 2, "(mode=2)"),
        (NESTED["a"], ["n", "p [m]"], (1, np.ones(2)), "(n=1, p=[1, 1] m)"),
        (NESTED["a"], ["n", "p", "q"], (1, np.array([2, 3.0])), "(n=1, p=2, q=3)"),
        (spaces.Dict(b=box(1), a=box(1)), ["b [K]"], {"b": [2.0], "a": [1.0]}, "(a=1, b=2 K)"),
        (NESTED, {"a": ["n", "_"], "b": ["p", "q"]}, {"a": (0, 0), "b": [1, 2]}, "(n=0, p=1, q=2)"),
    ],
)
def test_names_follow_the_shape_of_the_space(space, names, value, said):
    shield = sk.Shield(space, box(1), [], observation_names=names)
    assert sorted(shield.names.observed(value)[1:-1].split(", ")) == sorted(said[1:-1].split(", "))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_names": ["p"]}, r"1 name\(s\), but .* has 2"),
        ({"action_names": ["p", "p"]}, "'p' 2 times"),
        ({"action_names": ["p (kW)", "q"]}, "not a name"),
        ({"action_names": ["in", "q"]}, "not a name"),
        ({"action_names": ["p [\x1b]", "q"]}, "not a name"),
        ({"action_names": 3}, "list of names"),
        ({"observation_names": ["first", "second"]}, "no key 'first'"),
        ({"parameters": {"a": 1}}, "both a parameter and"),
        ({"parameters": {"cap": "80"}}, "parameter 'cap' must be a number"),
        ({"parameters": {"cap": math.nan}}, "parameter 'cap' must be a number"),
        ({"parameters": [80]}, "must map names"),
        ({"step_seconds": 0}, "above 0"),
        ({"step_seconds": "15 min"}, "above 0"),
        ({"action_names": ["power", "q"], "initial": {"powr": 1}}, "did you mean 'power'"),
        ({"initial": [0, 101]}, "must be in Box"),
        ({"initial": [0, 1, 2]}, "2 number"),
    ],
)
def test_bad_names_and_values_are_refused(options, message):
    with pytest.raises(sk.ConfigError, match=message):
        sk.Shield(NESTED, box(2), [], **options)


@pytest.mark.parametrize("text", ["µ + p <= 5", "obs.µ + p <= 5", "obs['µ'] + p <= 5"])
def test_a_key_is_a_name_even_where_python_respells_it(text):
    shield = sk.Shield(spaces.Dict({"µ": box(1)}), box(1), [sk.rule(text)], action_names=["p"])
    assert shield.filter({"µ": [2.0]}, [9.0]).action == 3


LIMITS = {"cap [W]": 8e4, "least [kW]": 5, "band [K]": 2, "room [°C]": 20, "hot [°F]": 90}


@pytest.mark.parametrize(
    ("text", "units"),
    [
        ("load + power <= cap", "kW and W"),
        ("abs(power - prev(power)) > cap", "kW and W"),
        ("max(cap, power) <= 80", "W and kW"),
        ("cap - power >= 0", "W and kW"),
        ("room < hot", "°C and °F"),
    ],
)
def test_two_units_of_one_quantity_cannot_be_mixed(text, units):
    with pytest.raises(sk.ConfigError, match=f"mixes {units}, at column"):
        battery(sk.rule(text), parameters=LIMITS)


def test_units_may_be_converted_in_the_rule_and_other_quantities_are_not_judged():
    text = "least <= load + power <= cap / 1000 and soc + power <= 200 and room - band > 0"
    assert battery(sk.rule(text), parameters=LIMITS).filter([50, 70], [30.0]).action == 10
