"""What plants export: each test knows the true steps, and expects those and no others."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.cli.main import main
from shieldkit.transitions.tables import sources

EXPORT = """Boiler house 2

Zeit;Room temp;Valve;Setpoint
;°C;;°C
06.10.2025 00:00;20,0;ON;35
06.10.2025 00:15;20,1;ON;36
06.10.2025 00:30;Bad;OFF;37
06.10.2025 00:45;20,3;OFF;38
06.10.2025 01:00;20,4;;39
06.10.2025 01:15;20,5;off;40
06.10.2025 01:22;20,55;OFF;40
06.10.2025 01:30;20,6;ON;41
06.10.2025 01:45;-9999;ON;42
06.10.2025 02:00;20,8;ON;43
06.10.2025 02:15;20,9;ON;44
"""
COLUMNS = {"observation": "Room temp", "action": ["Valve", "Setpoint"], "time": "Zeit"}
DAY_FIRST = "%d.%m.%Y %H:%M"


@pytest.fixture
def export(tmp_path):
    (tmp_path / "plant.csv").write_text(EXPORT, "utf-8")
    return tmp_path / "plant.csv"


def counted(times, **options):
    """Read a table whose observation is each row's position."""
    frame = {"t": times, "x": np.arange(len(times), dtype=float), "u": [0.5] * len(times)}
    return sk.Transitions.from_table(frame, "x", "u", time="t", **options)


def pairs(log):
    return np.column_stack([log.observations, log.next_observations]).tolist()


@pytest.mark.parametrize("form", ["csv", "frame", "two headers", "parquet"])
def test_an_export_gives_its_true_steps_and_says_what_it_left_out(export, form):
    table = export
    if form != "csv":
        header = [0, 1] if form == "two headers" else 0
        table = pd.read_csv(export, sep=";", skiprows=2, header=header)
    if form == "parquet":
        table.to_parquet(table := export.with_suffix(".parquet"))
    log = sk.Transitions.from_table(table, **COLUMNS, decimal=",", time_format=DAY_FIRST)
    assert pairs(log) == [[20.0, 20.1], [20.3, 20.4], [20.5, 20.6], [20.8, 20.9]]
    assert log.truncated.all() and log.episode_count == 4
    assert log.actions["Valve"].tolist() == [1, 0, 0, 1]
    assert log.actions["Setpoint"].tolist() == [35, 38, 40, 43]
    assert log.names == {
        "observation_names": ["Room_temp [°C]"],
        "action_names": {"Valve": "Valve", "Setpoint": "Setpoint [°C]"},
        "step_seconds": 900,
    }
    assert [(entry.column, entry.reason, entry.rows) for entry in log.left_out] == [
        ("Zeit", "is off the time grid", 1),
        ("Room temp", "is not a number or a known state", 1),
        ("Room temp", "is a code for a missing value", 1),
        ("Valve", "is blank", 1),
    ]
    if form == "csv":
        assert [entry.first for entry in log.left_out] == [f"line {n}" for n in (11, 7, 13, 9)]
        assert "line 7, column 'Room temp': 'Bad' is not a number" in repr(log)


def test_an_ambiguous_date_asks_for_the_format(export):
    message = f"line 5, .*06 October 2025 or 10 June 2025; set time_format to '{DAY_FIRST}'"
    with pytest.raises(sk.InvalidInput, match=message):
        sk.Transitions.from_table(export, **COLUMNS, decimal=",")


def test_another_encoding_is_named_and_never_guessed(export):
    export.write_text(EXPORT, "cp1252")
    options = COLUMNS | {"decimal": ",", "time_format": DAY_FIRST}
    with pytest.raises(sk.InvalidInput, match="not UTF-8.*set encoding"):
        sk.Transitions.from_table(export, **options)
    log = sk.Transitions.from_table(export, **options, encoding="cp1252")
    assert log.names["observation_names"] == ["Room_temp [°C]"]


def test_names_outlive_a_file_and_reach_a_rule():
    log = sk.Transitions.load(Path(__file__).parents[1] / "fixtures" / "transitions-named-1.npz")
    log = log[:2] + log[2:]
    rule = sk.rule("held(not Valve, '30 min') or Room_temp < 20", when="rose(Valve)")
    shield = sk.Shield(log.observation_space, log.action_space, [rule], **log.names)
    proposal = {"Valve": 1, "Setpoint": 35.0}
    assert [shield.filter([21.0], proposal).action["Valve"] for _ in range(3)] == [0, 0, 1]


@pytest.mark.parametrize(
    "other",
    [
        {"observation_names": ["a [°F]", "b"]},
        {"observation_names": ["b", "a"]},
        {"step_seconds": 30},
    ],
)
def test_logs_that_mean_different_things_are_not_joined(other, tmp_path):
    steps = [[0.0, 1]], [0.5], [[1.0, 2]]
    log = sk.Transitions(*steps, observation_names=["a [°C]", "b"], step_seconds=60)
    (sk.Transitions(*steps) + log).save(tmp_path / "log.npz")
    with pytest.raises(sk.InvalidInput, match="cannot join logs whose"):
        sk.Transitions.load(tmp_path / "log.npz") + sk.Transitions(*steps, **other)


def test_headers_become_names_that_rules_can_use():
    titles = ["T (inlet)", "T (outlet)", "flow [m³/h]", "q[0]", "2nd stage", "lambda", 7, "%"]
    frame = pd.DataFrame(np.ones((2, 8)), columns=titles).assign(u=0.5)
    log = sk.Transitions.from_table(frame, [*titles[:2], "FLOW", *titles[3:]], "u")
    assert log.names["observation_names"] == [
        *("T_inlet", "T_outlet", "FLOW [m³/h]", "q_0"),
        *("column_2nd_stage", "lambda_", "column_7", "column_"),
    ]
    with pytest.raises(sk.InvalidInput, match="more than one column is named 'T'"):
        sk.Transitions.from_table(frame, "T", "u")


def test_columns_fill_a_dict_by_its_keys_and_a_wrong_action_is_found():
    space = gym.make("shieldkit/HeatPump-v0").action_space
    frame = {"x": [0.0, 1, 2], "Setpoint (°C)": [30.1, 55, None], "pump": ["OFF", "ON", "ON"]}
    frame |= {"compressor": [0, 0, 1], "Valve": ["open", "closed", ""]}
    names = ["Setpoint", "compressor", "pump", "Valve"]
    log = sk.Transitions.from_table(frame, "x", names, action_space=space)
    expected = {"valve": [1, 0], "pump": [0, 1], "compressor": [0, 0], "setpoint": [30.1, 55]}
    assert {key: part.tolist() for key, part in log.actions.items()} == expected
    assert log.names["action_names"]["setpoint"] == "setpoint [°C]"
    frame["Setpoint (°C)"][1] = 56
    with pytest.raises(sk.InvalidInput, match="row 1, column 'Setpoint': 56 must be in"):
        sk.Transitions.from_table(frame, "x", names, action_space=space)


@pytest.mark.parametrize(
    ("cells", "states", "actions", "space"),
    [
        (["ON", "ON", "ON", "ON"], None, [1, 1, 1, 1], spaces.Discrete(2)),
        (["Running", 0, "stopped ", "AUTO"], None, [1, 0, 0], spaces.Discrete(2)),
        (["1.5", "Open", "2.5", "3.5"], None, [1.5, 2.5, 3.5], None),
        (["heat", "OFF", "5", "Off"], ["off", "heat", "cool"], [1, 0, 0], spaces.Discrete(3)),
        ([True, True, True, 3], [False, True], [1, 1, 1], spaces.Discrete(2)),
        ([10, 20, 20, 15], [10, 20], [0, 1, 1], spaces.Discrete(2)),
        (["OFF", "35.5", "FULL", "?"], {"OFF": 0, "FULL": 100}, [0, 35.5, 100], None),
    ],
)
def test_states(cells, states, actions, space):
    frame = {"x": np.arange(5.0), "u": np.array([*cells, None], object)}
    log = sk.Transitions.from_table(frame, "x", "u", states=states and {"u": states})
    assert log.actions.ravel().tolist() == actions
    assert log.action_space == (space or spaces.Box(-np.inf, np.inf, (1,), np.float64))


@pytest.mark.parametrize(
    ("values", "sentinels", "dropped"),
    [
        ([20000, -20000, -9999, 5, 6], None, True),
        ([20, 21, 3.4e38, 22, 23], None, True),
        (np.array([20, 21, -999.9, 22, 23], np.float32), None, True),
        ([20, 21, 32767, 22, 23], None, True),
        ([9997, 9998, 9999, 10000, 10001], None, False),
        ([0, 0, 65535, 65535, 0], None, False),
        ([20, 21, -9999, 22, 23], [], False),
        ([20, 21, 85, 22, 23], [85], True),
    ],
)
def test_a_code_is_dropped_and_a_reading_that_looks_like_one_is_not(values, sentinels, dropped):
    log = sk.Transitions.from_table({"x": values, "u": [0.5] * 5}, "x", "u", sentinels=sentinels)
    assert (len(log), len(log.left_out)) == ((2, 1) if dropped else (4, 0))


@pytest.mark.parametrize(
    ("column", "spike", "options", "dropped"),
    [
        ("x", [3276.7], {}, True),
        ("x", [-40.0], {}, True),
        ("x", [3276.7], {"sentinels": []}, False),
        ("x", [9.0], {}, False),
        ("x", [60.0, 30.0], {}, False),  # a surge that dies away
        ("dose", [60.0], {}, False),
        ("u", [60.0], {}, False),
    ],
)
def test_a_sensors_lone_spike_is_left_out(column, spike, options, dropped):
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 1000))
    table = {"x": x, "dose": (np.arange(1000) % 50 == 0) * 0.5, "u": u}
    table[column][701 : 701 + len(spike)] = spike
    log = sk.Transitions.from_table(table, ["x", "dose"], "u", **options)
    assert len(log) == 999 - 2 * dropped
    assert [(each.column, each.rows) for each in log.left_out] == [("x", 1)] * dropped


def test_a_row_that_is_blank_or_unlabelled_is_still_a_moment(tmp_path):
    rows = ["n,run,x,u", "0,a,0,1", "1,a,1,1", "2,,,", "3,a,3,1", "", "4,a,4,1", "5,a,5,1"]
    (path := tmp_path / "log.csv").write_text("\n".join(rows))
    for episode in (None, "run"):
        log = sk.Transitions.from_table(path, "x", "u", episode)
        assert pairs(log) == [[0, 1], [3, 4], [4, 5]]


@pytest.mark.parametrize(
    ("title", "cells", "values", "name"),
    [
        ("x", ["0.0%", "12.5%", "100%", "Bad"], [0, 12.5], "x [%]"),
        ("x \uff08°F\uff09", ["-2.5 °F", "20 °F", "21.5 °F", ""], [-2.5, 20], "x [°F]"),
        ("x", ["0.5", "0.25", "0.75", "40%"], [0.5, 0.25], "x"),
        ("x [°C]", ["70 °F"] * 4, None, None),
        ("x", ["900 W", "950 W", "1.1 kW", "1.2 kW"], None, None),
    ],
)
def test_a_unit_in_the_cells_is_taken_only_if_all_agree(title, cells, values, name):
    frame = {title: cells, "u": [0.5] * 4}
    if values is None:
        with pytest.raises(sk.InvalidInput, match="is not a number"):
            sk.Transitions.from_table(frame, "x", "u")
        return
    log = sk.Transitions.from_table(frame, "x", "u")
    assert (log.observations.ravel().tolist(), log.names["observation_names"]) == (values, [name])


def test_a_first_row_of_failures_is_no_row_of_units():
    log = sk.Transitions.from_table({"x": ["I/O Timeout", "2.5", "3"], "u": ["", 1, 1]}, "x", "u")
    assert log.names["observation_names"] == ["x"] and len(log.left_out) == 2


def test_a_long_file_is_read_exactly_whichever_part_holds_words(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_CHUNK_CELLS", 20)
    values = np.random.default_rng(0).normal(size=50) * 1000
    rows = [f"{x!r};{at % 2}".replace(".", ",") for at, x in enumerate(values.tolist())]
    rows[25], rows[45] = "Bad;1", rows[45][:-1]
    (path := tmp_path / "log.csv").write_text("\n".join(["x;u", *rows]))
    log = sk.Transitions.from_table(path, "x", "u", decimal=",")
    assert log.observations.ravel().tolist() == np.delete(values, [24, 25, 45, 49]).tolist()
    assert log.action_space == spaces.Discrete(2)


@pytest.mark.parametrize(
    ("options", "cell"),
    [({"thousands": ","}, "1,020.5"), ({"thousands": ".", "decimal": ","}, "1.020,5")],
)
def test_thousands_marks(options, cell):
    log = sk.Transitions.from_table({"x": ["999", cell], "u": [0.5] * 2}, "x", "u", **options)
    assert pairs(log) == [[999, 1020.5]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timezone": "Mars"}, "unknown timezone"),
        ({"encoding": "ansi-ish"}, "unknown encoding"),
        ({"resample": "often"}, "resample must be seconds"),
        ({"resample": 2, "terminated": "x"}, "leave out terminated"),
        ({"states": {"v": ["a"]}}, "not a column in use"),
        ({"states": {"u": "ab"}}, "states must be given"),
        ({"sentinels": ["Bad"]}, "must be numbers"),
        ({"jitter": 2}, "share from 0 to 0.5"),
        ({"time_format": "%H:%M"}, "is not a time like the others"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(sk.InvalidInput, match=message):
        counted([0, 1, 2], **options)


def test_the_command_reports_what_it_read(export, capsys):
    command = ["fit", str(export), "--observation", "Room temp", "--action", "Valve,Setpoint"]
    command += ["--time", "Zeit", "--time-format", DAY_FIRST, "--decimal", ",", "--dry-run"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "Valve, Setpoint [°C]" in printed and "line 13, column 'Room temp'" in printed
    assert main([*command, "--sentinels=", "--states", "Valve=OFF:0,ON:1", "--json"]) == 0
    read = json.loads(capsys.readouterr().out)["log"]
    assert (read["steps"], read["step_seconds"], len(read["left_out"])) == (6, 900, 3)


def test_the_command_says_when_times_do_not_give_the_step(tmp_path, capsys):
    (path := tmp_path / "log.csv").write_text("t,x,u\n45955.25,1,0\n45955.5,2,1\n")
    command = ["fit", str(path), "--observation", "x", "--action", "u", "--time", "t", "--dry-run"]
    assert main(command) == 0 and "give --step-seconds" in capsys.readouterr().err
    assert main([*command, "--step-seconds", "6h"]) == 0
    printed = capsys.readouterr()
    assert "21600 s" in printed.out and not printed.err


def test_one_command_takes_an_export_to_a_model(tmp_path):
    from shieldkit_plugins import DVAE

    rng, room, rows = np.random.default_rng(0), 20.0, []
    for time in pd.date_range("2025-10-24", periods=600, freq="15min", tz="Europe/Berlin"):
        valve, setpoint = rng.integers(2), round(rng.uniform(30, 50), 1)
        rows.append([f"{time:%d.%m.%Y %H:%M}", f"{room:.4f}", ["OFF", "ON"][valve], str(setpoint)])
        room += 0.05 * valve * (setpoint - room) - 0.03 * (room - 5)
    rows[100][1], rows[300][1], rows[400][3] = "Bad", "-9999", ""
    lines = ["Zeit;Room;Valve;Setpoint", ";°C;;°C", *map(";".join, rows)]
    (tmp_path / "plant.csv").write_text("\n".join(lines), "utf-8")
    command = ["fit", str(tmp_path / "plant.csv"), "--observation", "Room", "--time", "Zeit"]
    command += ["--action", "Valve,Setpoint", "--out", str(tmp_path / "model")]
    assert main([*command, "--set", "updates=20"]) == 0
    model = DVAE.load(tmp_path / "model")
    assert model.names["observation_names"] == ["Room [°C]"] and model.names["step_seconds"] == 900
    actions = {"Valve": np.array([0, 1]), "Setpoint": np.array([40.0, 40.0])}
    predicted = model.dynamics.step(np.full((2, 1), 20.0), actions)
    np.testing.assert_allclose(predicted.ravel(), [19.55, 20.55], atol=0.02)


def test_only_a_table_loads_pandas():
    code = (
        "import sys, shieldkit as sk, shieldkit_plugins.commands; sk.Transitions([0.], [0], [1.])"
    )
    code += "; assert not {'pandas', 'pyarrow', 'h5py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_dates_that_were_found_and_cannot_be_read_name_both_remedies(export, capsys):
    fit = ["fit", str(export), "--observation=Room temp", "--action=Valve", "--decimal=,"]
    assert main([*fit, "--dry-run"])
    printed = " ".join(capsys.readouterr().err.split())
    assert "set time_format" in printed and "--time ''" in printed
    for remedy, has_step in (("--time=", False), (f"--time-format={DAY_FIRST}", True)):
        assert not main([*fit, "--dry-run", "--json", remedy])
        assert ("step_seconds" in json.loads(capsys.readouterr().out)["log"]) == has_step
