"""Traces against NumPy, on random programs and on numbers that include NaN and infinities."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit.graphs.cases import cases_of
from shieldkit.graphs.tape import NO_EXTRA
from shieldkit.tracing import tracer
from shieldkit.tracing.readings import Readings
from shieldkit.tracing.traces import tape_of
from shieldkit.tracing.upkeep import Untraceable

SPACE = Box(-np.inf, np.inf, (3,), np.float64)
TABLE = np.array([0.5, -2.0, np.inf])
SPECIAL = [0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 7.0, 1e-300, 1e300, np.inf, -np.inf, np.nan]

# These round in only one way, so a program of them must match in every bit.
EXACT = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / {})", "({} % {})", "({} // {})", "(-{})"),
    *("abs({})", "({} ** 2)", "np.sqrt({})", "np.floor({})", "np.ceil({})", "np.rint({})"),
    *("np.trunc({})", "np.sign({})", "np.fmod({}, {})", "(0 * {})", "({0} - {0})", "({0} / {0})"),
    *("np.maximum({}, {})", "np.minimum({}, {})", "np.fmax({}, {})", "np.fmin({}, {})"),
    *("np.clip({}, {}, {})", "np.where({} > {}, {}, {})", "np.where(~({} <= 1), {}, -1.0)"),
    *("(1.0 * (({} < {}) | ({} == 0)))", "(1.0 * (np.isnan({}) ^ np.isfinite({})))"),
    *("np.nan_to_num({})", "{}[::-1]", "np.roll({}, 1)", "np.cumsum({})", "np.round({}, 1)"),
    *("({}.max() + {})", "np.full(3, {}.sum())", "({} * {}.prod())", "(a - {}.mean())"),
    *("(x + np.argmax({}))", "(x * {}.argmin())", "np.cross({}, {})", "np.outer({}, {})[1]"),
    *("np.array([{}[0], 1.0, {}[2]])", "TABLE[({} > 0).astype(int) - ({} < 0)]"),
    *("np.r_[np.diff({}), 2.0]", "({} if {}[0] > 0.5 else {})", "(x + ({} > 0).any())"),
]
# These may round differently, so only the last step uses one.
ROUNDED = [
    *(f"np.{name}({{}})" for name in ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "exp"]),
    *(f"np.{name}({{}})" for name in ["expm1", "log", "log1p", "log2", "log10", "sinh", "cosh"]),
    *(f"np.{name}({{}})" for name in ["tanh", "arcsinh", "arccosh", "arctanh", "exp2", "radians"]),
    *("np.hypot({}, {})", "np.logaddexp({}, {})", "(abs({}) ** {})", "({} ** 3)", "{}"),
    *("np.linalg.norm({})", "np.linalg.norm({}, 1)", "np.interp({}, [-1, 0, 2], [3, 1, 4])"),
]


def applied(templates, operands):
    return st.builds(
        lambda template, *parts: template.format(*parts),
        st.sampled_from(templates),
        *[operands] * 4,
    )


def expressions(depth, templates=EXACT, leaves=("x", "a", "TABLE", "(x + 1)", "(2 * a)")):
    leaf = st.sampled_from(leaves)
    return applied(templates, expressions(depth - 1, templates, leaves) | leaf) if depth else leaf


def run_both(source, monkeypatch, dtype=np.float64):
    """Return a trace's results and NumPy's. The tracer's own check would hide a mismatch."""
    monkeypatch.setattr(tracer, "_check", lambda *_: None)
    function = eval(f"lambda x, a: {source}", {"np": np, "TABLE": TABLE})

    def read(result, size, as_array):
        return as_array(result).reshape(size, -1)

    spaces, narrow = [Box(-np.inf, np.inf, (3,), dtype), SPACE], dtype != np.float64
    traced = tracer.trace(
        "function", function, spaces, read, Readings(), batched=False, static=False, narrow=narrow
    )
    generator = np.random.default_rng(0)
    usual = generator.normal(size=(2, 60, 3))
    x, a = np.where(
        generator.random(usual.shape) < 0.5, generator.choice(SPECIAL, usual.shape), usual
    )
    with np.errstate(all="ignore"):
        x = x.astype(dtype)
        expected = np.array([np.ravel(function(*row)) for row in zip(x, a, strict=True)], float)
    x = x.astype(np.float64)
    graph = traced.graph("function", lambda values: values)
    on_tape = tape_of(traced, 3, 3)(x, NO_EXTRA, a)
    return on_tape, graph.costs(x, NO_EXTRA, a), expected


@settings(max_examples=150, deadline=None, derandomize=True)
@given(source=expressions(3))
def test_exact_programs_match_in_every_bit(source):
    with pytest.MonkeyPatch.context() as patch:
        on_tape, in_graph, expected = run_both(source, patch)
    np.testing.assert_array_equal(on_tape, expected)
    np.testing.assert_array_equal(in_graph, expected)


# Python's numbers take the dtype of the array that they meet, and NumPy's own keep theirs.
TYPED = [
    *("({} * float({}[0]))", "({} + {}[1])", "({} - (0.1 + {}[2].item()))", "(({} > 0.1) * 0.3)"),
    *("({} * np.abs(float({}[0])))", "np.where({} >= 0.7, {}, 0.1)", "np.clip({}, 0.1, {})"),
    *("np.select([{} > 0, {} > 1], [{}, 0.1], {})", "np.full(3, np.r_[{}, {}, 0.1].sum())"),
    *("({} * np.linalg.norm({}[None], axis=1))", "({} + {}.std())"),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(source=expressions(2, EXACT + 3 * TYPED, ("x", "(x / 3)", "(0.7 - x)", "a")))
def test_a_narrow_trace_matches_float32_in_every_bit_or_stops(source):
    with pytest.MonkeyPatch.context() as patch:
        try:
            on_tape, in_graph, expected = run_both(source, patch, np.float32)
        except Untraceable:
            assert any(inexact in source for inexact in ("//", "cross", "outer", "diff"))
            return
    np.testing.assert_array_equal(on_tape, expected)
    np.testing.assert_array_equal(in_graph, expected)


CHOOSING = [
    *("({} + {})", "({} - {})", "({} * {})", "(-2 * {})", "abs({})", "({} ** 2)", "np.tanh({})"),
    *("np.maximum({}, {})", "np.minimum({}, {})", "np.where({} > {}, {}, {})", "{}[::-1]"),
    *("(0.5 - (({} < {}) | ({} > 0.3)))", "(0.5 - (({} < 0.2) & ~({} >= 1)))", "({}.min() + {})"),
    *("({} if {}[0] > 0.5 else {})", "(x + ({} > 0.1).any())", "np.clip({}, -0.5, 0.7)"),
]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(source=expressions(2, CHOOSING, ("x", "a", "(a - 0.4)", "(x + a[::-1])")))
def test_some_case_of_each_group_holds_just_where_the_cost_is_safe(source):
    rule = sk.limit(eval(f"lambda x, a: ({source})[0]", {"np": np}), at_most=0.123)
    spaces = sk.spaces.observation_set(SPACE), sk.spaces.action_set(SPACE)
    graph = rule.bind(sk.Context(*spaces)).graph()
    if graph is None or (cases := cases_of(graph, np.zeros(3, bool))) is None:
        return
    x, a = np.random.default_rng(0).normal(size=(2, 200, 3))
    broken = cases.graph.costs(x, np.ones((1, cases.graph.count)), a) > 0
    holds = [~(broken @ group.T).all(axis=1) for group in [cases.required[None], *cases.groups]]
    np.testing.assert_array_equal(np.all(holds, axis=0), graph.costs(x, NO_EXTRA, a)[:, 0] <= 0)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(source=applied(ROUNDED, expressions(1)))
def test_other_programs_match_but_for_rounding(source):
    with pytest.MonkeyPatch.context() as patch:
        on_tape, in_graph, expected = run_both(source, patch)
    np.testing.assert_allclose(on_tape, expected, rtol=1e-14, atol=1e-15)
    np.testing.assert_array_equal(in_graph, on_tape)


@pytest.mark.parametrize(
    "source",
    ["x.astype(int) // 2", "TABLE[np.rint(x).astype(int).clip(-9, 9)[0] % 3]", "max(1.0, x[0])"],
)
def test_where_a_trace_cannot_follow_numpy_it_gives_nan(source, monkeypatch):
    on_tape, _, expected = run_both(source, monkeypatch)
    unknown = np.isnan(on_tape)
    assert 0 < unknown.mean() < 0.7
    np.testing.assert_array_equal(on_tape[~unknown], expected[~unknown])
