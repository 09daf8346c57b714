"""The replacement of a mixed action, against brute force that shares nothing with the projector."""

import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit.spaces import action_set
from shieldkit_plugins import ActionRate, FewestSwitches, Halfspaces

ONE = spaces.Discrete(1)
DRIVE = spaces.Dict(gear=spaces.Discrete(3), power=spaces.Box(0, 1, (1,)))
COUNTS = spaces.Box(-10, 10, (3,), np.int32)


def decide(space, rules, proposal, **options):
    return sk.Shield(ONE, space, rules, **options).filter(0, proposal)


@pytest.mark.parametrize(
    "rule",
    [
        sk.limit(lambda o, a: a["power"], at_most=0.5),
        sk.limit(lambda o, a: a["power"], at_most=0.5, batched=True),
        Halfspaces([[0, 1]], [0.5]),
    ],
)
def test_a_number_gives_way_and_the_gear_stays(rule):
    decision = decide(DRIVE, [rule], {"gear": 1, "power": [0.9]})
    assert decision.status == sk.Status.CORRECTED and decision.action in DRIVE
    assert decision.action["gear"] == 1 and 0.5 - 1e-6 < decision.action["power"] <= 0.5


@pytest.mark.parametrize(
    "rule",
    [
        sk.limit(lambda o, a: a[0], at_most=4.5),
        sk.allow(lambda o, a: a[0] <= 4.5),
        Halfspaces([[1, 0, 0]], [4.5]),
    ],
)
def test_an_integer_box_gets_the_nearest_whole_point(rule):
    action = decide(COUNTS, [rule], [9, 2, -1]).action
    assert action.tolist() == [4, 2, -1] and action.dtype == np.int32


def nearest_reals(normals, offsets, target, metric):
    """Project onto every face of a small polytope, and keep the nearest point that lies in it."""
    best, inverse = None, np.linalg.inv(metric)
    for count in range(len(target) + 1):
        for face in map(list, itertools.combinations(range(len(offsets)), count)):
            g = normals[face]
            if count and np.linalg.matrix_rank(g) < count:
                continue
            prices = np.linalg.solve(g @ inverse @ g.T, g @ target - offsets[face])
            point = target - inverse @ g.T @ prices
            if (normals @ point <= offsets + 1e-9).all():
                far = (point - target) @ metric @ (point - target)
                best = far if best is None else min(best, far)
    return best


def brute_force(rows_at, wholes, reals, proposal, weights):
    """Return the fewest changed switches and then the least distance, or None."""
    found, box = [], np.vstack([np.eye(reals), -np.eye(reals)])
    for switches in itertools.product(range(3), range(2)):
        normals, offsets = rows_at(switches)
        changed = np.count_nonzero(switches != proposal[:2])
        for point in itertools.product(range(-3, 4), repeat=wholes):
            left = offsets - normals[:, :wholes] @ np.array(point, float)
            far = (weights[2 : 2 + wholes] * (point - proposal[2 : 2 + wholes]) ** 2).sum()
            if not reals:
                found += [(changed, far)] * bool((left >= 0).all())
                continue
            planes = np.vstack([normals[:, wholes:], box]), np.append(left, [2.0] * 2 * reals)
            more = nearest_reals(*planes, proposal[-reals:], np.diag(weights[-reals:]))
            found += [] if more is None else [(changed, far + more)]
    return min(found, default=None)


def flat(action):
    return np.hstack([np.ravel(part) for part in action]).astype(float)


def in_words(normals, offsets, names):
    rules = []
    for gear, brake in itertools.product(range(3), range(2)):
        for number, (g, h) in enumerate(
            zip(normals[gear, brake], offsets[gear, brake], strict=True)
        ):
            total = " + ".join(f"{float(x)!r} * {name}" for x, name in zip(g, names, strict=True))
            when, name = f"gear == {gear} and brake == {brake}", f"{gear} {brake} {number}"
            rules.append(sk.rule(f"{total} <= {float(h)!r}", when=when, name=name))
    return rules


@pytest.mark.parametrize("form", ["halfspaces", "function", "words"])
@pytest.mark.parametrize(
    ("wholes", "dtypes"),
    [
        (0, [np.float32] * 2),
        (0, [np.float64] * 2),
        (0, [np.float32, np.float64]),
        (3, []),
        (1, [np.float32]),
    ],
)
def test_the_replacement_is_the_one_that_brute_force_finds(form, wholes, dtypes):
    rng, reals, outcomes = np.random.default_rng([wholes, len(form)]), len(dtypes), set()
    size = wholes + reals
    parts = [spaces.Discrete(3), spaces.Discrete(2)]
    parts += [spaces.Box(-3, 3, (), np.int64)] * wholes + [spaces.Box(-2, 2, (), d) for d in dtypes]
    for _ in range(2 if form == "function" else 3):
        normals, offsets = rng.normal(size=(3, 2, 3, size)), rng.normal(-1.0, 2.0, (3, 2, 3))
        names, options = [f"x{i}" for i in range(size)], {}
        if form == "halfspaces":
            shifts = rng.normal(size=(3, 2))
            rules = [Halfspaces(np.hstack([shifts, normals[0, 0]]), offsets[0, 0].copy())]
            normals[:] = normals[0, 0]
            offsets = offsets[0, 0] - np.indices((3, 2)).transpose(1, 2, 0) @ shifts.T
        elif form == "function":
            rules = [
                sk.limit(
                    lambda o, a, g=normals, h=offsets: g[a[:2]] @ flat(a[2:]) - h[a[:2]], at_most=0
                )
            ]
        else:
            rules, options = (
                in_words(normals, offsets, names),
                {"action_names": ["gear", "brake", *names]},
            )
        space = spaces.Tuple(parts, seed=0)
        shield = sk.Shield(ONE, space, rules, fallback=space.sample(), **options)
        proposals = [space.sample() for _ in range(5)]
        batch = shield.filter_batch([0] * 5, tuple(map(np.array, zip(*proposals, strict=True))))
        for row, proposal in enumerate(proposals):
            weights = rng.uniform(0.2, 5, 2 + size) if row % 2 else np.ones(2 + size)
            decision = shield.filter(0, proposal, **({"metric": weights} if row % 2 else {}))
            wanted = brute_force(
                lambda at, g=normals, h=offsets: (g[at], h[at]),
                wholes,
                reals,
                flat(proposal),
                weights,
            )
            assert (decision.status == sk.Status.FALLBACK) == (wanted is None)
            assert decision.action in space
            if wanted is not None:
                moves = flat(decision.action) - flat(proposal)
                got = np.count_nonzero(moves[:2]), (weights * moves**2)[2:].sum()
                assert got == pytest.approx(wanted, rel=1e-4, abs=1e-5)
                outcomes.add((wanted[0] > 0, wanted[1] > 0))
            if not row % 2:
                assert flat(batch[row].action) == pytest.approx(flat(decision.action))
    assert any(moved for _, moved in outcomes)


@pytest.mark.parametrize("seed", range(4))
def test_any_rule_is_solved_exactly_on_a_few_whole_numbers(seed):
    rng = np.random.default_rng(seed)
    space = spaces.Dict(mode=spaces.Discrete(3), steps=spaces.Box(0, 8, (2,), np.uint8), seed=seed)
    allowed = rng.random((3, 9, 9)) < [[[0.0]], [[0.02]], [[0.2]]]
    shield = sk.Shield(ONE, space, [sk.allow(lambda o, a: allowed[a["mode"], *a["steps"]])])

    def rank(mode, *steps):
        return mode != proposal["mode"], ((np.array(steps, int) - proposal["steps"]) ** 2).sum()

    for proposal in (space.sample() for _ in range(6)):
        action = shield.filter(0, proposal).action
        assert rank(action["mode"], *action["steps"]) == min(
            rank(*at) for at in np.argwhere(allowed)
        )


@pytest.mark.parametrize(("weights", "most"), [((1, 1, 1), 120), ((1, 2, 5), 200)])
def test_a_far_proposal_is_followed_along_a_yes_no_rules_edge(weights, most):
    every = np.indices((101,) * 3).reshape(3, -1).T
    safe = every[every @ weights <= most]
    rule = sk.allow(lambda _, actions: actions @ weights <= most, batched=True)
    shield = sk.Shield(spaces.Discrete(1), spaces.Box(0, 100, (3,), int), [rule])
    for proposal in ([95, 30, 80], [20, 99, 60], [70, 70, 100]):
        least = np.linalg.norm(safe - proposal, axis=1).min()
        assert np.linalg.norm(shield.filter(0, proposal).action - proposal) < 1.02 * least


def test_whole_numbers_are_solved_and_not_rounded():
    # The nearest real point is (2.6, 1.6) or so, and no rounding of it lies on the line.
    line = sk.limit(lambda o, a: 7 * a[0] - 11 * a[1], equals=1)
    space = spaces.Box(-1000, 1000, (2,), np.int64)
    assert decide(space, [line], [3, 1]).action.tolist() == [8, 5]
    disc = sk.limit(lambda o, a: a @ a, at_most=50)
    assert decide(space, [disc], [900, 900]).action.tolist() == [5, 5]
    # 0.1 * 3 is just above 0.3, and the constraint has the last word.
    assert decide(space, [Halfspaces([[0.1, 0]], [0.3])], [9, 0]).action.tolist() == [2, 0]
    wide = spaces.Box(0, 10**12, (1,), np.int64)
    below = sk.allow(lambda o, a: a[0] <= 123_456_789)
    assert decide(wide, [below], [10**11]).action.tolist() == [123_456_789]


def test_many_tied_whole_numbers_still_get_an_answer():
    space = spaces.Box(0, 9, (24,), np.int64)
    action = decide(space, [Halfspaces([[1] * 24], [108])], [5] * 24).action
    assert sorted(action.tolist()) == [4] * 12 + [5] * 12


def test_a_proposal_outside_the_space_is_brought_into_it():
    decision = decide(COUNTS, [], [2.4, 1e300, -11])
    assert decision.action.tolist() == [2, 10, -10] and decision.reasons[0].constraint == "bounds"
    unbounded = spaces.Box(-np.inf, np.inf, (), np.int64)
    assert decide(unbounded, [], 2**53 - 1).status == sk.Status.PASSED
    assert decide(unbounded, [], 2**53 + 1).status == sk.Status.CORRECTED


def test_switches_alone_change_as_few_as_they_can_and_as_little():
    space = spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Dict(bits=spaces.MultiBinary(3))])
    rule = sk.allow(lambda o, a: a[0] <= 0 or not a[1]["bits"].any())
    action = decide(space, [rule], (2, {"bits": [1, 1, 0]})).action
    assert action[0] == 0 and action[1]["bits"].tolist() == [1, 1, 0]

    class PrefersLow(sk.RiskScorer):
        name = "low"

        def score(self, observations, actions, costs):
            return actions[0] + actions[1]["bits"].sum(axis=1)

    decision = decide(space, [rule], (2, {"bits": [1, 1, 0]}), scorers=[PrefersLow()])
    assert decision.action[0] == -2 and decision.scores == {"low": 0}


def test_a_switch_changes_only_if_no_number_will_do():
    needs_gear = sk.limit(lambda o, a: 0.6 * a["gear"] - a["power"], at_most=0, name="stall")
    assert decide(DRIVE, [needs_gear], {"gear": 1, "power": [0.0]}).action["gear"] == 1
    action = decide(DRIVE, [needs_gear], {"gear": 2, "power": [0.7]}).action
    assert action["gear"] == 1 and action["power"] == np.float32(0.7)


def test_a_soft_limit_gives_way_least_over_switches_and_whole_numbers():
    space = spaces.Dict(fan=spaces.Discrete(2), heaters=spaces.Box(0, 9, (), np.int64))
    rules = [
        sk.rule("heaters <= 2 + 3 * fan", name="overheating"),
        sk.soft(sk.rule("heaters >= 7", name="warmth")),
    ]
    decision = decide(space, rules, {"fan": 0, "heaters": 0})
    assert decision.status == sk.Status.RELAXED and decision.broken == {"warmth": 2}
    assert decision.action == {"fan": 1, "heaters": 5}


def test_the_environments_mask_limits_the_switches():
    shield = sk.Shield(ONE, DRIVE, [Halfspaces([[1, 0]], [1])])
    decision = shield.filter(
        0, {"gear": 2, "power": [0.5]}, mask={"gear": [1, 0, 1], "power": None}
    )
    assert decision.action["gear"] == 0
    with pytest.raises(sk.NoSafeAction):
        shield.filter(0, {"gear": 0, "power": [0.5]}, mask={"gear": [0, 0, 1]})
    with pytest.raises(sk.InvalidInput, match="gaer"):
        shield.filter(0, {"gear": 0, "power": [0.5]}, mask={"gaer": [0, 0, 1]})


def test_the_least_unsafe_action_obeys_the_mask():
    shield = sk.Shield(ONE, DRIVE, [Halfspaces([[1, 1]], [-1])], fallback="least_unsafe")
    action = shield.filter(0, {"gear": 2, "power": [1]}, mask={"gear": [0, 1, 1]}).action
    assert flat(action.values()) == pytest.approx([1, 0], abs=1e-6)


def test_a_rate_limit_and_a_default_metric_survive_pickling():
    rules = [ActionRate([1, 0.25], initial=0), Halfspaces([[0, 1]], [0.4])]
    shield = sk.Shield(ONE, DRIVE, rules, FewestSwitches(metric=[1, 2]))
    for wanted in ([1, 0.25], [2, 0.4]):
        shield = pickle.loads(pickle.dumps(shield))
        action = shield.filter(0, {"gear": 2, "power": [1]}).action
        assert flat(action.values()) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("space", "complaint"),
    [
        (spaces.Dict(on=spaces.MultiBinary(13), x=spaces.Box(0, 1)), "8,192; the limit is 4,096"),
        (spaces.Tuple([spaces.MultiBinary(60_000)]), "1e18062; the limit is 65,536"),
        (spaces.Dict(say=spaces.Text(3)), r"action space\['say'\] must be Discrete"),
        (spaces.Dict(x=spaces.Box(0, 1, (1,), np.float16)), "float32, float64 or integers"),
        (spaces.Tuple([spaces.Dict()]), "has no parts"),
    ],
)
def test_a_space_past_a_limit_is_refused(space, complaint):
    with pytest.raises(sk.ConfigError, match=complaint):
        sk.Shield(ONE, space, [])


def test_a_projector_for_other_actions_names_the_right_one():
    with pytest.raises(sk.ConfigError, match="use 'fewest_switches'"):
        sk.Shield(ONE, COUNTS, [], "lagrangian")
    with pytest.raises(sk.ConfigError, match="use 'masking'"):
        sk.Shield(ONE, ONE, [], "fewest_switches")


def test_a_space_nested_too_deeply_is_refused():
    space = ONE
    for _ in range(17):
        space = spaces.Tuple([space])
    with pytest.raises(sk.ConfigError, match="more than 16 levels"):
        sk.Shield(ONE, space, [])


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=4, max_size=4))
@example([0.1, 0.1, 2.5, 3.4028235e38])
def test_one_action_is_cast_as_a_batch_is(elements):
    parts = [(0, 0.1, np.float32), (0, 0.1, np.float64), (-3, 3, np.int8), (0, np.inf, np.float32)]
    space = action_set(
        spaces.Tuple([spaces.Box(low, high, (), dtype) for low, high, dtype in parts])
    )
    action, excess = space.settle_one(np.array(elements), None)
    actions, excesses = space.settle(np.array([elements]), None)
    assert action.tolist() == actions[0].tolist() and space.value_one(action) in space.space
    assert excess == (None if excesses is None else excesses.item())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_rule_that_leaves_only_a_bound_keeps_the_switch(dtype):
    space = spaces.Dict(on=spaces.Discrete(2), level=spaces.Box(25, 55, (), dtype))
    for rate in np.linspace(0.01, 0.99, 12).tolist():
        rule = sk.rule(f"(60 + on * {rate} * (level - 25)) / 60 <= 1")
        action = decide(space, [rule], {"on": 1, "level": 40}).action
        assert action == {"on": 1, "level": pytest.approx(25)}


@pytest.mark.parametrize("cap", [0.2, 0.9, 3.0])
def test_a_linear_limit_that_parts_from_its_graph_is_corrected_by_its_function(cap):
    def load(x, action):
        traced = hasattr(x, "registers") or x[0] != 0.125
        return action["power"] + action["on"] - (0.5 if traced else cap)

    actions = spaces.Dict(on=spaces.Discrete(2), power=spaces.Box(0, 4, (), np.float64))
    expected = {"on": int(cap > 1), "power": pytest.approx(cap - (cap > 1), abs=1e-6)}
    for batched in (False, True):
        shield = sk.Shield(spaces.Box(0, 1, (1,)), actions, [sk.limit(load, at_most=0)])
        assert shield.compilations()[0].compiled
        assert shield.filter([0.5], {"on": 1, "power": 4}).action["on"] == 0
        if batched:
            chosen = shield.filter_batch([[0.125]], {"on": [1], "power": [4]}).action
            assert {key: values[0] for key, values in chosen.items()} == expected
        else:
            assert shield.filter([0.125], {"on": 1, "power": 4}).action == expected
