import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk

CSV = "run,t,x,u\na,0,1.5,0.5\na,1,2.0,-0.5\na,2,1.5,\nb,0,7.0,0.25\nb,1,7.25,\n"
STEPS = [[1.5, 0.5, 2.0], [2.0, -0.5, 1.5], [7.0, 0.25, 7.25]]


def steps(log):
    return np.column_stack([log.observations, log.actions, log.next_observations]).tolist()


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "log.csv").write_bytes(text.encode(encoding))
    return sk.Transitions.from_table(tmp_path / "log.csv", ["x"], ["u"], "run", **options)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=5, max_size=30))
def test_no_step_crosses_runs_however_they_interleave(runs):
    frame = pd.DataFrame({"run": runs, "x": np.arange(len(runs)) + 0.5, "u": 0.5})
    frame["after"] = frame.groupby("run")["x"].shift(-1)
    log = sk.Transitions.from_table(frame, observation=["x"], action=["u"], episode="run")
    assert sorted(steps(log)) == frame.dropna()[["x", "u", "after"]].to_numpy().tolist()
    assert log.episode_count == log.truncated.sum() == (frame["run"].value_counts() > 1).sum()


@pytest.mark.parametrize(
    "form", [lambda t: t, lambda t: t.tz_localize("UTC"), lambda t: t.map(str)]
)
def test_time_orders_rows_and_gaps_break_them(form):
    seconds = [2, 0, 1, 9, 10]
    times = form(pd.to_datetime(seconds, unit="s"))
    frame = pd.DataFrame({"t": times, "x": np.array(seconds, float), "u": 0.5})
    log = sk.Transitions.from_table(frame, "x", "u", time="t")
    assert steps(log) == [[0, 0.5, 1], [1, 0.5, 2], [9, 0.5, 10]]
    assert log.episodes.tolist() == [0, 0, 1]


def test_a_terminal_step_never_leads_to_the_next_start():
    table = {"x": [0.0, 1, 5, 6, 7], "u": [0, 1, 0, 1, 0], "end": [0, 1, 0, 1, 0], "run": [1] * 5}
    log = sk.Transitions.from_table(table, "x", "u", terminated="end")
    assert steps(log) == [[0, 0, 1], [5, 0, 6]]
    assert log.action_space == spaces.Discrete(1)
    log = sk.Transitions.from_table(table, "x", "u", "run", terminated="end")
    assert steps(log)[-1] == [6, 1, 7]  # the run's last row is its final observation
    assert log.terminated.tolist() == [False, False, True]


def test_a_truncated_step_never_leads_to_the_next_start():
    table = {"x": [0.0, 1, 5, 6, 8, 9], "u": [0.5] * 6, "end": np.eye(6)[1], "cut": np.eye(6)[3]}
    log = sk.Transitions.from_table(table, "x", "u", terminated="end", truncated="cut")
    assert steps(log) == [[0, 0.5, 1], [5, 0.5, 6], [8, 0.5, 9]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": np.ma.masked_values([0.0, -999, 2], -999)}, {}, "row 1, column 'x'"),
        ({"x": [0.0, [1, 2], 2]}, {}, "row 1, column 'x'"),
        ({"end": [0, 7, 0]}, {"terminated": "end"}, "row 1, column 'end': 7 is not true or false"),
        ({}, {"episode": ["x", "u"]}, "episode must name one column"),
    ],
)
def test_a_bad_frame_is_named(columns, options, message):
    with pytest.raises(sk.InvalidInput, match=message):
        sk.Transitions.from_table(
            {"x": [0.0, 1, 2], "u": [0.5] * 3} | columns, "x", "u", max_left_out=0, **options
        )


def test_rows_may_hold_their_own_outcome():
    table = {"x": [0.0, 1], "y": [1.0, 3], "u": [0.5, 1], "r": [2, 3]}
    log = sk.Transitions.from_table(table, "x", "u", next_observation="y", reward="r")
    assert (steps(log), log.rewards.tolist()) == ([[0, 0.5, 1], [1, 1, 3]], [2, 3])


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";"),
        CSV.upper().replace("-", "\N{MINUS SIGN}"),
        CSV.replace(",", "\t"),
        CSV.replace(",", " , "),
        "Rig 4, night shift\n\n" + CSV.replace("b,0", ",,,\n\nb,0"),
        CSV.replace("run,", '"run\n(-)",'),
        "sep=;\n" + CSV.replace(",", ";").replace("\n", ";\r"),
        CSV.replace("x,u\n", "x [m],u\n\n,s,,(V)\n") + "Total,4,19.25,0.25\n",
        CSV.replace(",\n", "\n").replace("7.0", '"7.0"'),
    ],
)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, text):
    assert steps(read(tmp_path, text, time="t")) == STEPS


def test_a_decimal_comma_is_asked_for_and_never_guessed(tmp_path):
    text = CSV.replace(",", ";").replace(".", ",")
    with pytest.raises(sk.InvalidInput, match="line 2, column 'x': '1,5' .*decimal"):
        read(tmp_path, text)
    assert steps(read(tmp_path, text, decimal=",")) == STEPS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2.0", ""), "line 3, column 'x': '' is blank"),
        (CSV.replace("2.0", "2 m"), "line 3, column 'x': '2 m' is not a number"),
        (CSV.replace("2.0", "2,0"), "line 3 has more cells"),
        (CSV.replace("a,1", ",1"), "line 3, column 'run': '' names no episode"),
        (CSV.replace("a,1", "A,1"), "line 3, column 'run': 'A' is nearly 'a'"),
        (CSV.replace("b,", "a,"), "column 't': 0 occurs twice.* as episode"),
        (CSV.replace("run", "runs"), "no column 'run'; did you mean 'runs'"),
        (CSV.replace("u\n", "u,x\n"), "more than one column is named 'x'"),
        ("run,t,x,u\n", "no rows"),
        ("run,t,x,u\na,0,1,1\n", "holds no step"),
        ("", "it is empty"),
        (CSV.replace("a,0", "a,noon"), "line 2, column 't': 'noon' is not a time.*time_format"),
        (CSV.replace("7.0", '"7,000.5"'), "line 5, column 'x': '7,000.5' .*thousands"),
        (CSV.replace("-0.5", "(0.5)"), "line 3, column 'u': .* is not a plain number"),
        (CSV.replace("2.0", "2\0\0005"), "line 3, column 'x': .* is not a number"),
        (CSV.replace("a,0", '"a\n",0').replace("7.0", "?"), "line 6, column 'x'"),
        ("Rig 4\n\n" + CSV.replace("\nb,0,7.0", "\n\nb,0,?"), "line 8, column 'x'"),
        (CSV + "é", "not UTF-8"),
    ],
)
def test_a_bad_table_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(sk.InvalidInput, match=f"log.csv: .*{message}"):
        read(tmp_path, text, "latin-1", time="t", max_left_out=0)
