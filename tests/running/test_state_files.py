"""Each part of a saved state comes back, and is taken and put back whole or not at all."""

import gymnasium as gym
import numpy as np
import pytest

import shieldkit as sk
from shieldkit.model_files import load_model, save_model
from shieldkit.running import state_files
from tests.running.plant import Margin, shield
from tests.worlds import Fuel, forbid, shield_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def restored(first, second, path):
    first.save_state(path)
    second.load_state(path)
    return second


def test_a_batch_keeps_its_width_and_hears_of_its_outcome(path):
    (first := shield_of(Fuel(2), actions=9)).filter_batch([0, 0], [1, 2])
    second = restored(first, shield_of(Fuel(2), actions=9), path)
    with pytest.raises(sk.InvalidInput, match="keeps state for 2"):
        second.filter(0, 0)
    second.observe([0, 0], [1, 5], [False, False])
    assert second.mask([0, 0]).sum(axis=1).tolist() == [3, 6]


def test_an_environment_that_joins_later_draws_from_the_saved_seed(path):
    (first := shield_of(forbid(0), actions=999)).reset(seed=5)
    second = restored(first, shield_of(forbid(0), actions=999), path)
    assert second.filter(0, 0, row=7).action == first.filter(0, 0, row=7).action


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_a_doubt_still_names_its_constraint(path):
    class Surprised(Fuel):
        def observe(self, outcome):
            outcome.report("the tank leaks", 0)

    (first := shield_of(Surprised(), fallback=0)).filter(0, 0)
    first.observe(0, 0, False)
    decision = restored(first, shield_of(Surprised(), fallback=0), path).filter(0, 1)
    assert isinstance(decision.error, sk.WrongModel) and list(decision.costs) == ["fuel"]


def test_an_awaited_observation_that_cannot_be_saved_is_refused(path):
    guarded = shield_of(Fuel(), states=gym.spaces.Sequence(gym.spaces.Discrete(2)))
    guarded.filter((0, 1), 0)
    with pytest.raises(sk.InvalidInput, match="save after observe"):
        guarded.save_state(path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("arrays", "facts", "message"),
    [
        ({}, {"environments": 2}, "clock does not match"),
        ({"state.fuel": np.zeros(())}, {}, "state.fuel does not have shape"),
        ({}, {"time": "noon"}, ""),
    ],
)
def test_parts_that_do_not_fit_together_are_refused(arrays, facts, message, path):
    shield_of(Fuel()).save_state(path)
    file = load_model(path, state_files.KIND, state_files.FORMAT)
    save_model(
        path, state_files.KIND, state_files.FORMAT, file.arrays | arrays, file.metadata | facts
    )
    with pytest.raises(sk.InvalidInput, match=f"{path.name}.*{message}"):
        shield_of(Fuel()).load_state(path)


@pytest.mark.parametrize("max_age", [-1, float("nan"), "1 h"])
def test_an_age_is_a_number_of_seconds(max_age, path):
    (guarded := shield_of(Fuel())).save_state(path)
    with pytest.raises(sk.InvalidInput, match="max_age must be a number of seconds"):
        guarded.load_state(path, max_age=max_age)


def test_what_is_being_saved_does_not_follow_later_steps():
    guarded = shield_of(Fuel(3))
    arrays, _ = state_files.captured(
        guarded._gate.blueprint, guarded._gate.standing, guarded._setup
    )
    guarded.filter(0, 2)
    assert arrays["state.fuel"].tolist() == [3]


def test_a_load_that_cannot_be_logged_teaches_nothing(path, tmp_path, monkeypatch):
    def full_disk(*_):
        raise sk.AuditError("the disk is full")

    (first := shield(Margin())).filter([0.0], 0)
    first.observe([5.0], 0, False)
    second = shield(Margin(), audit=tmp_path / "log.jsonl")
    monkeypatch.setattr(second._gate.log, "restored", full_disk)
    with pytest.raises(sk.AuditError):
        restored(first, second, path)
    assert [each.constraints[0].rise for each in (first, second)] == [5, 0]


def test_no_decision_can_come_between_the_parts_of_a_change(path, tmp_path, monkeypatch):
    guarded, locked = shield(Margin(), audit=tmp_path / "log.jsonl"), []
    for name in ("counts", "note", "restored", "update"):
        method = getattr(guarded._gate.log, name)

        def noting(*arguments, name=name, method=method):
            locked.append((name, guarded._gate.is_busy_here()))
            return method(*arguments)

        monkeypatch.setattr(guarded._gate.log, name, noting)
    restored(guarded, guarded, path).update(parameters={"cap": 1})
    assert set(locked) == {(name, True) for name in ("counts", "note", "restored", "update")}
