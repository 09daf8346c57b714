"""Which functions are traced, what stops the others, and that tracing disturbs none."""

import collections
import dataclasses
import functools
import math
import pickle
import random
import time
from math import hypot
from typing import NamedTuple

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit_plugins import Halfspaces

SEEN, PUSH = spaces.Box(-2, 2, (4,), np.float64), spaces.Box(-1, 1, (2,), np.float64)
MASSES = np.array([[2.0, 0.3], [0.3, 1.0]])


def bound(function, seen=SEEN, **options):
    rule = sk.limit(function, at_most=0.0, name="rule", **options)
    return rule.bind(sk.Context(sk.spaces.observation_set(seen), sk.spaces.action_set(PUSH)))


def filled(x, a):
    out = np.zeros((2, 2))
    out[0], out[1, 0] = a, math.sin(x[0]) * float(a[1])
    view = out[:, 1]
    view += x[2:]
    out[out > 1] = 1.0
    return out


def branching(x, a):
    if x[0] > 0 and a[0] < 0.5:
        return hypot(*a) - max(x[1], 0.1)
    return min(abs(v) for v in a) if x[1] < 0 else -1


def summing(x, a):
    total = first = x[0]
    total += a[0]
    import numpy

    return numpy.asarray([total, first], dtype=float)


@numba.njit
def jitted(x, a):
    return x[0] + a[0] * a[1]


class Point(NamedTuple):
    x: float
    y: float


@dataclasses.dataclass(frozen=True)
class Disc:
    centre: Point
    radius: float = 0.5

    @property
    def area(self):
        return math.pi * self.radius**2

    def __call__(self, x, a):
        assert isinstance(self, Disc) and isinstance(x, np.ndarray)
        return Disc(Point(*a), x[0]).area - np.linalg.norm([a[0] - self.centre.x, x[1]])


CARTPOLE = gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "function",
    [
        filled,
        branching,
        summing,
        jitted,
        Disc(Point(1.0, 0.0)),
        functools.partial(lambda x, a, gain: gain @ a, gain=MASSES),
        lambda x, a: a * CARTPOLE.unwrapped.tau,
        lambda x, a: np.linalg.solve(MASSES + np.diag(x[:2]), a),
        lambda x, a: np.einsum("i,ij,j", a, np.linalg.inv(x.reshape(2, 2)), a),
        lambda x, a: np.polyval([1, 2, 3], a) + np.std(x) + np.select([a > 0], [x[:2]], 3.0),
        lambda x, a: np.stack([np.ones_like(a), np.full_like(a, x[0])]).T @ np.tile(a, (2, 1)),
    ],
)
def test_a_graph_has_the_functions_values_and_gradients(function):
    rule = bound(function)
    assert [str(each) for each in rule.compilations()] == [
        "constraint 'rule': its function is compiled"
    ]
    generator = np.random.default_rng(1)
    x, a = generator.uniform(-2, 2, (20, 4)), generator.uniform(-1, 1, (20, 2))
    costs, gradients = pickle.loads(pickle.dumps(rule.graph())).linearize(x, NO_EXTRA, a)
    np.testing.assert_allclose(costs, rule.cost(x, a).reshape(20, -1), rtol=1e-11, atol=1e-14)
    for axis, move in enumerate(1e-6 * np.eye(2)):
        slopes = (rule.cost(x, a + move) - rule.cost(x, a - move)).reshape(20, -1) / 2e-6
        np.testing.assert_allclose(gradients[..., axis], slopes, rtol=1e-5, atol=1e-6)


def swallowing(x, a):
    try:
        return np.sort(a)
    except:  # noqa: E722
        return a


def endless(x, a):
    while a[0] > 1e-3:
        a = a / 2
    return a


@pytest.mark.parametrize(
    ("function", "reason", "offset"),
    [
        (swallowing, "NumPy's sort cannot be traced", 2),
        (endless, "more than 32 times in a row", 1),
        (lambda x, a: a.astype(np.float32), "computes in float32", 0),
        (lambda x, a: a[a > 0].sum(), "by a mask", 0),
        (lambda x, a: [1.0, 2.0][int(a[0] > 0)], "as an index", 0),
        (lambda x, a: a + time.time(), "uses time", 0),
        (lambda x, a: a + np.random.rand(), "cannot be copied", 0),
        (lambda x, a: a + random.random(), "cannot be copied", 0),
        (lambda x, a: a + CARTPOLE.unwrapped.np_random.normal(), "cannot be copied", 0),
        (lambda x, a: np.save("never", np.ones(1)) or a, "uses save", 0),
        (lambda x, a: sum(1 if v > 0 else 2 for v in np.outer(x, a).ravel()), "64 paths", 0),
        (lambda x, a: (a[0] * np.arange(70_000.0)).sum(), "60,000 operations", 0),
    ],
)
def test_it_says_which_line_stopped_a_trace(function, reason, offset):
    (report,) = bound(function).compilations()
    assert not report.compiled and reason in report.reason
    assert report.line == f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_a_function_that_mixes_rows_or_keeps_state_fails_the_check():
    count = iter(range(10**6))
    calls = []
    mixing = bound(lambda x, a: a - a.mean(), batched=True, static=True)
    counting = bound(lambda x, a: calls.append(0) or a + len(calls))
    for rule in (mixing, counting):
        assert "its trace gave" in rule.compilations()[0].reason
    assert bound(lambda x, a: a + next(count)).graph() is None
    assert not calls and next(count) == 0


PEAK = 0.0


def test_tracing_disturbs_nothing(capsys):
    class Meter:
        made = 0

        def __init__(self):
            self.history, self.buffer = collections.deque(maxlen=5), np.zeros(2)

        def read(self, a):
            Meter.made += 1
            self.last, self.buffer[:] = a, a
            self.history.append(a)
            return self.buffer

    meter, total, notes = Meter(), 0, {}

    def rule(x, a):
        global PEAK
        nonlocal total
        PEAK, total, notes["a"] = np.maximum(PEAK, a[0]), total + 1, a
        print("called")
        return meter.read(a)

    assert bound(rule).graph() is not None
    assert (PEAK, total, notes, Meter.made, len(meter.history)) == (0, 0, {}, 0, 0)
    assert not meter.buffer.any() and not hasattr(meter, "last") and not capsys.readouterr().out


def test_static_makes_the_graph_the_definition_and_trace_false_turns_it_off():
    for options, changes in (({"static": True}, False), ({"static": True, "trace": False}, True)):
        cap = [0.5]
        rule = sk.limit(lambda x, a, cap=cap: a - cap[0] - x[0], at_most=0, **options)
        shield = sk.Shield(SEEN, spaces.Discrete(3), [rule])
        cap[0] = 1.5
        assert shield.mask(np.zeros(4)).tolist() == [True, changes, False]
        assert shield.compilations()[0].defines is not changes


def catching(x, a):
    try:
        return a[0] - 1 / float(x[0] - 2) ** 2
    except ZeroDivisionError:
        return a[0] + 0.5


def catching_all(x, a):
    def root(value):
        try:
            return math.sqrt(value)
        except:  # noqa: E722
            return 0.5

    return a[0] + root(1.999 - x[0])


def identifying(x, a):
    return a[0] + (0.5 if bool(x[0] > 1.999) is True else 0.0)


def counting(x, a):
    return a[0] + 0.25 * ((float(x[0]) > 1.999) + (float(x[1]) > 1.999))


def exiting(x, a):
    if x[0] > 1e6:
        raise SystemExit("overheated")
    return a[0] + 0.5


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("function", [catching, catching_all, identifying, counting, exiting])
def test_a_path_that_no_sample_reaches_is_still_enforced(function, static):
    shield = sk.Shield(SEEN, PUSH, [sk.limit(function, at_most=0, static=static)])
    assert not shield.compilations()[0].defines
    assert shield.filter([2, 2, 0, 0], [-0.3, 0]).action == pytest.approx([-0.5, 0], abs=1e-6)


def test_a_ufunc_made_of_a_python_function_is_not_called():
    calls = []
    noting = np.frompyfunc(calls.append, 1, 1)
    assert not bound(lambda x, a: noting(a)).compilations()[0].compiled
    assert not calls


def test_a_static_graph_hides_no_nan():
    rule = sk.limit(
        lambda x, a: [np.maximum(0 * np.sqrt(x[0]), -1), a[0]], at_most=[np.inf, 1], static=True
    )
    shield = sk.Shield(SEEN, PUSH, [rule])
    assert shield.compilations()[0].defines
    assert shield.filter([1, 0, 0, 0], [0, 0]).status == sk.Status.PASSED
    with pytest.raises(sk.NotANumber):
        shield.filter([-1, 0, 0, 0], [0, 0])


def test_nested_observations_are_traced_and_text_is_not():
    seen = spaces.Dict(at=spaces.Box(-1, 1, (2, 2)), gear=spaces.Discrete(3))
    ratios = np.array([1.0, 2.0, 4.0])
    graph = bound(lambda x, a: ratios[x["gear"]] * a - x["at"][1], seen).graph()
    assert graph.linear.all()
    normals, offsets = graph.halfspaces(np.array([[0, 0, 0.25, 0.5, 2]]), NO_EXTRA)
    assert normals.tolist() == [[[4, 0], [0, 4]]] and offsets.tolist() == [[0.25, 0.5]]
    assert "not all numbers" in bound(lambda x, a: a, spaces.Text(3)).compilations()[0].reason


def test_bytes_that_could_wrap_round_stop_a_trace():
    memory = spaces.Box(0, 255, (2,), np.uint8)
    assert "uint8" in bound(lambda x, a: a * (x[0] - x[1]), memory).compilations()[0].reason
    assert bound(lambda x, a: a * (int(x[0]) - int(x[1])), memory).graph() is not None


def test_static_halfspaces_decide_as_their_function_without_calling_it():
    calls = []

    def rows(x):
        calls.append(0)
        return np.array([[1.0, 1.0], [-1.0, 0.5]]), np.cos(x[:, :2]) + 0.5

    generator = np.random.default_rng(0)
    x, a = generator.uniform(-1, 1, (30, 4)), generator.uniform(-2, 2, (30, 2))
    plain, traced = (sk.Shield(SEEN, PUSH, [Halfspaces(rows, static=s)]) for s in (False, True))
    expected = plain.filter_batch(x, a).action
    calls.clear()
    np.testing.assert_allclose(traced.filter_batch(x, a).action, expected, atol=1e-12)
    np.testing.assert_allclose(traced.filter(x[0], a[0]).action, expected[0], atol=1e-12)
    assert not calls


@pytest.mark.parametrize("static", [False, True])
def test_a_stale_or_lying_trace_releases_nothing_unsafe(static):
    radius = [1.0]

    def changing(x, a):
        return a @ a - radius[0] ** 2

    def lying(x, a):
        """It differs from its trace only in a corner, where no sample falls."""
        symbolic = hasattr(a, "registers")
        return a @ a - (1.0 if symbolic or x[0] != 0.125 else 0.25)

    for function in [changing] if static else [changing, lying]:
        # A static function is held to its promise only if it could not be traced.
        rule = sk.limit(function, at_most=0, static=static, trace=not static)
        shield = sk.Shield(SEEN, PUSH, [rule])
        assert shield.compilations()[0].compiled is not static
        for radius[0] in (1.0, 0.3, 0.9, 0.2, 0.7, 0.4, 0.5):
            x = np.array([0.125, 0, 0, 0])
            action = shield.filter(x, [0.9, 0.9]).action
            assert -1e-5 < function(x, action) <= 0
        if not static:
            assert "kept parting" in shield.compilations()[0].reason


CAP = 0.5


@pytest.mark.parametrize("place", ["global", "cell", "list", "array", "attribute", "class", "slot"])
def test_a_graph_follows_a_value_wherever_it_is_kept(place, monkeypatch):
    class Plant:
        __slots__ = ("__dict__", "slot")
        shared = 0.5

    cell, listed, array, plant = 0.5, [0.5], np.array([0.5]), Plant()
    plant.own = plant.slot = 0.5

    def function(x, a):
        return a - (CAP + cell + listed[0] + array[0] + plant.own + plant.shared + plant.slot)

    rule = bound(function)
    first = rule.graph()
    assert rule.graph() is first
    cell += place == "cell"
    listed[0] += place == "list"
    array += place == "array"
    plant.own += place == "attribute"
    plant.slot += place == "slot"
    Plant.shared += place == "class"
    monkeypatch.setitem(globals(), "CAP", CAP + (place == "global"))
    assert rule.graph().halfspaces(np.zeros((1, 4)), NO_EXTRA)[1].tolist() == [[4.5, 4.5]]


def test_a_change_that_the_worst_cost_hides_still_moves_the_correction():
    caps, calls = np.array([0.5, 0.5]), [0]

    def function(x, a):
        calls[0] += 1  # this changes all the time, to no effect
        return np.max(a - caps)

    shield = sk.Shield(SEEN, PUSH, [sk.limit(function, at_most=0)])
    for caps[1] in [0.5] * 6 + [0.9] * 2:
        np.testing.assert_allclose(shield.filter(np.zeros(4), [1, 1]).action, caps, atol=1e-6)
    assert shield.compilations()[0].compiled


def test_check_tells_what_was_compiled():
    rules = [sk.limit(lambda x, a: abs(x[:2] + 0.1 * a), at_most=1, name="walls")]
    rules += [sk.limit(lambda x, a: np.sort(a), at_most=2, name="sorted")]
    notes = "\n".join(sk.check(gym.make("shieldkit/Ball-v0"), rules, steps=3).notes)
    assert "'walls': its function is compiled" in notes
    assert f"sort cannot be traced ({__file__}:" in notes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("static", [False, True])
def test_a_linear_limit_that_divides_by_zero_is_still_searched(static):
    shield = sk.Shield(SEEN, PUSH, [sk.limit(lambda x, a: a[0] / x[0], at_most=2, static=static)])
    action = shield.filter(np.zeros(4), [0.5, 0.25]).action
    assert action[0] < 0 and action == pytest.approx([0, 0.25], abs=1e-3)
