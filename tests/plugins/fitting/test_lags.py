"""Delay, hidden lag, and telling an action's effect from the controller's habits."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from benchmarks.from_logs.plants import LateHeater
from benchmarks.from_logs.policies import Held, noisy
from shieldkit.model_files import save_model
from shieldkit_plugins import DVAE, Avoid, LearnedLinear
from shieldkit_plugins.models.fitting.lags import Series, find_timing, history_needed
from shieldkit_plugins.models.fitting.terms import fit_terms
from shieldkit_plugins.models.fitting.variety import habit_fault, require_variety


def band(rooms):
    return np.hstack([rooms - 23, 19 - rooms])


def held_log(plant, steps=2000):
    thermostat = noisy(lambda room: 0.44 + 0.03 * (21 - room), 0.1, np.random.default_rng(0))
    return sk.record(plant, Held(thermostat, 10), steps)


class Integrating:
    """A PI controller, whose action is no function of the present observation."""

    total = 0.44

    def __call__(self, room):
        self.total += 0.004 * (21 - room)
        return self.total + 0.02 * (21 - room)


@pytest.mark.parametrize("delay", [0, 1, 2, 12])
def test_a_delay_is_found_though_each_action_is_held(delay):
    series = Series.of(held_log(LateHeater(delay)))
    assert find_timing(series).delay == delay
    assert history_needed(series, 0 * series.changes, delay) == 0


def test_a_hidden_lag_needs_history():
    series = Series.of(held_log(LateHeater(1, lag=0.8, noise=0)))
    assert find_timing(series).delay == 1
    assert history_needed(series, 0 * series.changes, 1) == 1


@pytest.mark.parametrize(
    ("plant", "words"),
    [(LateHeater(2), "after a delay of 2 step"), (LateHeater(0, lag=0.8), "signal 0 lags")],
)
def test_a_one_step_model_is_refused_with_the_lag(plant, words):
    with pytest.raises(sk.InvalidInput, match=f"{words}.*Avoid"):
        LearnedLinear.fit(held_log(plant), band, updates=10)


def test_a_noisy_sensor_is_no_lag_and_hides_none():
    def log(plant):
        random = np.random.default_rng(0)
        misread = gym.wrappers.TransformObservation(
            plant, lambda room: room + random.normal(0, 0.1, 1), plant.observation_space
        )
        return sk.record(misread, lambda room: np.clip(11 - room / 2, 0, 1), 3000, explore=0.3)

    LearnedLinear.fit(log(LateHeater(0)), band, updates=10)
    with pytest.raises(sk.InvalidInput, match="signal 0 lags"):
        LearnedLinear.fit(log(LateHeater(0, lag=0.6)), band, updates=10)


@pytest.mark.filterwarnings("ignore:no action keeps signal")
def test_a_nonlinear_plant_is_no_lag():
    log = sk.record(gym.make("Acrobot-v1"), lambda seen: 2 * int(seen[5] > 0), 3000, 0, 0.3)
    assert (
        LearnedLinear.fit(log, lambda seen: seen[:, 5] - 9, updates=300).report.model == "network"
    )


def test_a_closed_loop_with_little_variety_shows_its_delay():
    dithered = noisy(Integrating(), 0.02, np.random.default_rng(0))
    with pytest.raises(sk.InvalidInput, match="after a delay of 1 step"):
        LearnedLinear.fit(sk.record(LateHeater(1), dithered, 2000), band, updates=10)


def test_a_controller_with_a_memory_is_no_variety():
    with pytest.raises(sk.InvalidInput, match="from the controller's habits.*explore=0.3"):
        require_variety(sk.record(LateHeater(1), Integrating(), 1500))
    require_variety(sk.record(LateHeater(1), Integrating(), 1500, explore=0.05))


def saturating_log(seed, steps=4000):
    """A PI controller, clipped now and then, holds a room against a slow, unlogged load."""
    random, rooms, heats = np.random.default_rng(seed), [21.0], []
    load, total = 0.0, 0.44
    for _ in range(steps):
        total += 0.05 * (21 - rooms[-1])
        heats.append(min(max(total + 0.3 * (21 - rooms[-1]), 0), 1))
        load = 0.98 * load + random.normal(0, 0.02)
        change = 0.02 * (10 - rooms[-1]) + 0.5 * heats[-1] + load + random.normal(0, 0.01)
        rooms.append(rooms[-1] + change)
    return sk.Transitions(rooms[:-1], heats, rooms[1:])


@pytest.mark.parametrize("seed", [0, 1])
def test_variety_so_slight_that_it_shows_a_false_delay_is_refused(seed):
    log = saturating_log(seed)
    assert find_timing(Series.of(log)).delay == 1  # the heater acts at once
    with pytest.raises(sk.InvalidInput, match="from the controller's habits"):
        require_variety(log)


@pytest.mark.parametrize("others", [100, 250])
def test_a_controller_with_a_memory_is_found_among_many_readings(others):
    def fault(explore):
        log = sk.record(LateHeater(1), Integrating(), 1000, explore=explore)
        noise = np.random.default_rng(0).normal(size=(1001, others))
        before, after = [noise[:-1], log.observations], [noise[1:], log.next_observations]
        return habit_fault(
            Series.of(sk.Transitions(np.hstack(before), log.actions, np.hstack(after)))
        )

    assert "habits" in fault(0) and not fault(0.3)


def test_an_old_file_that_holds_only_habits_loads_but_serves_no_shield(tmp_path):
    model = DVAE.fit(saturating_log(2, 1200), updates=10, hidden=4, randomised=True)
    arrays, metadata = model.contents(held_out=True)
    added = ("calibration.", "step.", "held_out.regular")
    old = {name: array for name, array in arrays.items() if not name.startswith(added)}
    save_model(tmp_path / "old", "dvae", 1, old, metadata)
    DVAE.load(tmp_path / "old").save(tmp_path / "new")
    for loaded in (DVAE.load(tmp_path / name) for name in ("old", "new")):
        assert loaded([[21.0]], [[0.5]]) == model([[21.0]], [[0.5]])
        assert "not for a shield" in str(loaded.report)
        with pytest.raises(sk.ConfigError, match="fitted again.*controller's habits"):
            sk.wrap(LateHeater(0), [Avoid(loaded, band)])


def test_the_loggers_rounding_is_no_variety():
    log = sk.record(LateHeater(1), Integrating(), 1500)
    rounded = sk.Transitions(log.observations, log.actions.round(2), log.next_observations)
    with pytest.raises(sk.InvalidInput, match="explore=0.3"):
        require_variety(rounded)


def test_the_terms_of_a_polynomial_are_found_and_noise_adds_none():
    random = np.random.default_rng(0)
    variables = np.column_stack([random.normal(size=(2000, 3)), random.integers(2, size=2000)])
    x, y, z, on = variables.T
    targets = np.column_stack([2 * x - x**3, on * y * z, 0 * x]) + random.normal(0, 0.01, (2000, 3))
    switches = np.array([False, False, False, True])
    terms = fit_terms(variables, targets, np.arange(2000) >= 1600, switches, np.zeros(3))
    assert np.count_nonzero(terms.weights) == 3
    assert terms(np.array([[10.0, 20, 30, 1]]))[0] == pytest.approx([-980, 600, 0], rel=1e-3)
