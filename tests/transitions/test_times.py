"""The times of an export: dates as people write them, the grid of steps, and resampling."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from tests.transitions.test_exports import counted, pairs


def unbroken(size):
    return [[at, at + 1] for at in range(size - 1)]


@pytest.mark.parametrize(
    "form",
    [
        *("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d-%b-%y %H:%M:%S", "%d.%m.%y %H:%M"),
        *("%Y/%m/%d %H:%M:%S.%f", "%b %d, %Y %I:%M %p", "%Y-%m-%d %H:%M:%S,%f"),
        *("%Y%m%dT%H%M%SZ", "%d/%m/%Y %H:%M:%S+02:00"),
    ],
)
def test_dates_as_people_write_them(form):
    times = pd.date_range("2025-10-12 10:00", periods=20, freq="1h").strftime(form)
    log = counted([text.removesuffix(" 00:00") for text in times])
    assert (pairs(log), log.names["step_seconds"]) == (unbroken(20), 3600)


def test_time_may_be_an_index_two_columns_or_a_number_with_a_unit():
    times = pd.date_range("2025-10-13 23:58", periods=4, freq="1min", name="at")
    frame = pd.DataFrame({"x": np.arange(4.0), "u": 0.5, "t [min]": range(4)}, times)
    frame = frame.assign(day=times.strftime("%d.%m.%Y"), clock=times.time, since=times - times[0])
    for time in ("at", ["day", "clock"], "t", "since"):
        log = sk.Transitions.from_table(frame, "x", "u", time=time)
        assert (pairs(log), log.names["step_seconds"]) == (unbroken(4), 60)
    assert "step_seconds" not in counted([0, 1, 2]).names


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("minutes", [7, 15, 60])
@pytest.mark.parametrize(
    ("zone", "start"),
    [("Europe/Berlin", "2025-10-25 22:00"), ("America/Chicago", "2025-11-01 22:00")],
)
def test_the_hour_that_repeats_in_autumn(zone, start, minutes, named):
    times = pd.date_range(start, periods=60, freq=f"{minutes}min", tz=zone)
    local = times.strftime("%Y-%m-%d %H:%M").tolist()
    assert local != sorted(set(local))
    options = {"timezone": zone} if named else {}
    assert pairs(counted(local, **options)) == pairs(counted(times)) == unbroken(60)
    assert pairs(counted(local[::-1], **options)) == [[59 - a, 59 - b] for a, b in unbroken(60)]


def test_an_hour_that_was_sorted_together_is_left_out_and_spring_needs_the_zone():
    def local(start):
        times = pd.date_range(start, periods=24, freq="15min", tz="Europe/Berlin")
        return times.strftime("%Y-%m-%d %H:%M").tolist()

    log = counted(sorted(local("2025-10-26")))
    assert pairs(log) == unbroken(8) + unbroken(24)[16:]
    assert "repeats in autumn" in log.left_out[0].reason and log.left_out[0].rows == 8
    assert counted(local("2025-03-30")).episode_count == 2
    assert pairs(counted(local("2025-03-30"), timezone="Europe/Berlin")) == unbroken(24)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sets(st.integers(0, 39), max_size=4),
    st.dictionaries(st.tuples(st.integers(0, 38), st.integers(2, 8)), st.booleans(), max_size=6),
    st.sets(st.integers(0, 39), max_size=3),
    st.randoms(use_true_random=False),
)
def test_only_steps_of_the_grid_are_learnt_from(lost, events, doubled, random):
    ticks = [tick for tick in range(40) if tick not in lost]
    rows = [(10.0 * tick + 0.01 * (tick % 3), tick, 0.5) for tick in ticks]
    rows += [row for row in rows if row[1] in doubled]
    events = {at: acted for at, acted in events.items() if not {at[0], at[0] + 1} & lost}
    rows += [(10.0 * tick + late, -1, 0.5 + acted) for (tick, late), acted in events.items()]
    random.shuffle(rows)
    frame = pd.DataFrame(rows, columns=["t [s]", "x", "u"])
    log = sk.Transitions.from_table(frame, "x", "u", time="t")
    spoilt = {tick for (tick, _), acted in events.items() if acted}
    assert pairs(log) == [[t, t + 1] for t in ticks if t + 1 in ticks and t not in spoilt]
    assert log.names["step_seconds"] == pytest.approx(10, abs=0.01)


def test_a_clock_may_restart_at_another_phase_or_be_loose_throughout():
    assert pairs(counted([0, 10, 20, 24, 34, 44])) == [[0, 1], [1, 2], [3, 4], [4, 5]]
    assert pairs(counted([0, 10, 20, 33, 40, 50, 60])) == [[0, 1], [1, 2], [4, 5], [5, 6]]
    rng = np.random.default_rng(0)
    log = counted(pd.to_timedelta(np.cumsum(rng.uniform(0.08, 0.12, 300)), "s"))
    assert (len(log), log.names["step_seconds"]) == (299, 0.1)
    with pytest.raises(sk.InvalidInput, match="set resample.*raise max_left_out"):
        counted(np.cumsum(rng.exponential(size=300)))


def test_resampling_an_export_that_logs_changes():
    rows = [
        (-4, 0.6, "ON", 10, 0),
        (4, 1.4, None, 20, 1),
        (10, None, None, None, 2),
        (14, 2.4, "OFF", None, 3),  # a switch within a step
        (20, 3.0, None, None, 4),
        (30, 4.0, None, "Bad", 5),
        (40, 5.0, None, 30, 6),
        (50, 6.0, None, None, 7),
        (90, 10.0, None, None, 8),  # nobody knows the action after a gap
        (100, 11.0, "ON", 5, 9),
        (110, 12.0, None, None, 0),
    ]
    frame = pd.DataFrame(rows, columns=["t", "x", "valve", "set", "r"])
    options = {"time": "t", "reward": "r", "resample": "10 s"}
    log = sk.Transitions.from_table(frame, "x", ["valve", "set"], **options)
    np.testing.assert_allclose(pairs(log), [[1, 2], [3, 4], [5, 6], [11, 12]])
    assert log.actions["valve"].tolist() == [1, 0, 0, 1]
    np.testing.assert_allclose(log.actions["set"], [16, 20, 30, 5])
    assert (log.rewards.tolist(), log.names["step_seconds"]) == ([1, 4, 6, 9], 10)
    assert len(sk.Transitions.from_table(frame, "x", ["valve", "set"], **options, max_gap=40)) == 9


def test_resampling_keeps_an_integrator_true_and_runs_apart():
    rng, runs = np.random.default_rng(0), []
    for run in range(3):
        times, flows = 50 * run + np.cumsum(rng.uniform(0.1, 2, 200)), rng.normal(size=200)
        level = 100 * run + np.append(0, np.cumsum(flows[:-1] * np.diff(times)))
        runs.append(pd.DataFrame({"run": run, "t": times, "level": level, "flow": flows}))
    frame = pd.concat(runs).sort_values("t")
    log = sk.Transitions.from_table(frame, "level", "flow", "run", time="t", resample=5)
    assert log.episode_count == 3 and len(log) > 110
    np.testing.assert_allclose(log.next_observations - log.observations, 5 * log.actions, atol=1e-9)


def test_resampling_invents_neither_gears_nor_readings():
    frame = {"t": range(9), "x": np.arange(9.0), "gear": [1, 1, 1, 2, 2, 2, 3, 3, 3]}
    log = sk.Transitions.from_table(frame, "x", "gear", time="t", resample=2)
    assert log.actions.tolist() == [1, 2, 3]
    with pytest.raises(sk.InvalidInput, match="no step.*max_gap"):
        sk.Transitions.from_table(frame, "x", "gear", time="t", resample=0.25)
    with pytest.raises(sk.InvalidInput, match="over the limit"):
        sk.Transitions.from_table(frame, "x", "gear", time="t", resample=1e-9, max_gap=5)


@pytest.mark.parametrize("form", ["frame", "index", "csv", "two columns", "parquet"])
def test_dates_that_are_not_named_still_order_the_rows_and_show_a_gap(tmp_path, form):
    times = pd.Timestamp("2025-10-13") + pd.to_timedelta([9, 8, 7, 2, 1, 0], "min")
    frame = pd.DataFrame({"began": times[-1], "at": times, "x": [9.0, 8, 7, 2, 1, 0], "u": 0.5})
    if form == "index":
        frame = frame.drop(columns="at").set_index(times)
    elif form == "two columns":
        frame.insert(2, "clock", times.strftime("%H:%M"))
        frame = frame.assign(at=times.strftime("%d.%m.%Y"))
    elif form != "frame":
        getattr(frame, f"to_{form}")(path := tmp_path / f"plant.{form}")
        frame = path
    log = sk.Transitions.from_table(frame, "x", "u")
    assert pairs(log) == [[0, 1], [1, 2], [7, 8], [8, 9]] and log.names["step_seconds"] == 60
    assert len(sk.Transitions.from_table(frame, "x", "u", time=[])) == 5


def test_serial_dates_are_found_by_their_title_and_a_counter_is_not():
    serial = [45974.75, 45974.5, 45974.25, 45973.25, 45973.0]
    frame = {"Run time": np.arange(5) + 20_000, "x": [7.0, 6, 5, 1, 0], "u": [0.5] * 5}
    assert len(sk.Transitions.from_table(frame, "x", "u")) == 4
    log = sk.Transitions.from_table(frame | {"Timestamp": serial}, "x", "u")
    assert pairs(log) == [[0, 1], [5, 6], [6, 7]]
