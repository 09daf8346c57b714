"""Soft constraints may give way. Nothing else does, by however little."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import shieldkit as sk
from tests.kernel.test_boundaries import either_way, offering
from tests.worlds import forbid, shield_of

BOX = Box(-1, 1, (1,), np.float64)


def never_met():
    return sk.soft(sk.limit(lambda obs, action: 1.0, at_most=0, name="wish"))


@either_way
@pytest.mark.parametrize(
    ("hard", "soft"),
    [([0, 0, 1e-12], [1, 1, 1]), ([0, 0, np.nan], [1, 1, 1]), ([0] * 3, [1, 1, np.nan])],
)
def test_no_relaxer_can_break_a_hard_limit_or_hide_nan(decide, hard, soft, monkeypatch):
    def limit(costs, name):
        return sk.limit(lambda obs, action: costs[action], at_most=0, name=name)

    shield = shield_of(limit(hard, "hard"), sk.soft(limit(soft, "soft")), projector=offering(0))
    relaxer = shield._gate.blueprint.relaxer
    monkeypatch.setattr(relaxer, "offer_one", lambda *_: 2)
    monkeypatch.setattr(relaxer, "offer", lambda _, __, rows: [(rows, np.full(len(rows), 2))])
    with pytest.raises(sk.NoSafeAction, match="offered 2"):
        decide(shield, 0, 0)


@either_way
def test_a_proposal_just_beyond_a_bound_counts_as_replaced(decide):
    decision = decide(shield_of(never_met(), actions=BOX), 0, [1 + 1e-12])
    assert (decision.status, decision.action, decision.replaced) == (sk.Status.RELAXED, 1, True)


def test_a_proposal_that_stands_is_not_counted_as_replaced_beside_a_broken_row():
    decisions = shield_of(never_met(), fallback=0).filter_batch([0, 0], [np.nan, 1])
    assert decisions.status.tolist() == [sk.Status.FALLBACK, sk.Status.RELAXED]
    assert decisions.replaced.tolist() == [True, False]


@either_way
def test_a_refusal_names_the_last_attempt(decide):
    shield = shield_of(forbid(0, 1, 2), never_met(), projector=offering(1))
    with pytest.raises(sk.NoSafeAction, match="found no other"):
        decide(shield, 0, 0)
