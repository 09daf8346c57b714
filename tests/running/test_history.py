"""The latest steps, and a constraint that catches up on them while the shield goes on."""

import pickle

import numpy as np
import pytest

import shieldkit as sk
from shieldkit.running.recall import Recall
from tests.running.plant import load, rest, shield
from tests.worlds import shield_of


def test_batches_that_wrap_around_the_ring_are_kept_in_order():
    guarded, heats = shield(history=2), np.arange(21.0).reshape(7, 3, 1) / 4
    guarded.reset([3])  # four environments share a ring of eight
    for count, heat in enumerate(heats, 1):
        guarded.filter_batch(heat, [0, 0, 0])
        kept = guarded._gate.standing.history.entries()[:, 1]
        assert kept.tolist() == heats[:count].ravel()[-8:].tolist()


def test_entries_stay_as_they_were_taken():
    guarded = shield(history=2)
    guarded.filter([1.0], 0)
    entries = guarded._gate.standing.history.entries()
    for _ in range(2):
        guarded.filter([2.0], 1)
    assert entries.tolist() == [[0, 1, 0]]


def test_a_history_goes_on_from_a_pickle_in_read_only_memory():
    buffers, history = [], shield(history=2)._gate.standing.history
    pickled = pickle.dumps(history, protocol=5, buffer_callback=buffers.append)
    history = pickle.loads(pickled, buffers=[bytes(buffer) for buffer in buffers])
    history.add(shield()._executed([1.0], 2, 0), 2)
    assert history.entries().tolist() == [[0, 1, 2]]


def test_a_rule_catches_up_on_resets_and_new_environments_during_its_update(monkeypatch):
    always, joined = shield(rest(), shadow=True), shield(load(), shadow=True, history=20)

    def idle(row, steps):
        for each in (always, joined):
            for _ in range(steps):
                each.filter([0.0], 0, row=row)

    def catch_up_and_go_on(recall):
        monkeypatch.undo()
        recall.catch_up()
        idle(2, 1)
        for each in (always, joined):
            each.reset([0, 2])
        for row, steps in enumerate([1, 1, 3, 2]):
            idle(row, steps)

    idle(0, 3)
    idle(1, 2)
    joined.reset([2])  # an environment that has taken no step yet
    monkeypatch.setattr(Recall, "catch_up", catch_up_and_go_on)
    joined.update(constraints=[rest()])
    for each in (always, joined):
        assert each.mask(np.zeros((4, 1)), rows=range(4))[:, 1].tolist() == [
            False,
            True,
            True,
            False,
        ]


class Toll(sk.Constraint):
    """The last step's entry in a table of two rows is the highest action that may follow."""

    name, looks_back = "toll", 1

    def initial_state(self):
        return 0.0

    def cost(self, observations, actions):
        return actions - self.state

    def commit(self, observations, actions):
        return np.array([[0, 0, 0], [0, 0, 1]])[observations, actions]


def test_a_plugin_that_joins_is_given_integers_as_integers():
    guarded = shield_of(history=4)
    guarded.filter(1, 2)
    guarded.update(constraints=[Toll()])
    assert guarded.mask(0).tolist() == [True, True, False]


def test_a_plugin_that_cannot_follow_a_past_step_does_not_join():
    guarded = shield_of(history=4)
    guarded.filter(4, 2)
    with pytest.raises(sk.ConfigError, match="a past step cannot be followed"):
        guarded.update(constraints=[Toll()])
    assert guarded.constraints == ()
