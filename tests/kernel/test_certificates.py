"""What a search finds is verified, reported and committed, alone and in a batch."""

import numpy as np
import pytest

import shieldkit as sk
from tests.worlds import shield_of

PASSED, CORRECTED, FALLBACK = sk.Status.PASSED, sk.Status.CORRECTED, sk.Status.FALLBACK


class Locked(sk.Constraint):
    """Action 0 is free. Any other needs its own key, and the search finds only that of 1."""

    name, certificate_size = "locked", 1

    def __init__(self, denied=1.0):
        self.denied = denied

    def initial_state(self):
        return [0.0]

    def cost(self, observations, actions):
        costs = np.where((actions == 0) | (actions == self.state[:, 0]), 0.0, self.denied)
        costs.flags.writeable = False  # they are the constraint's own
        return costs

    def certificate(self, observations, proposals):
        return np.ones((len(proposals), 1))

    def commit(self, observations, actions):
        return self.state


@pytest.mark.parametrize("last", [0, np.nan])
def test_a_batch_passes_what_the_search_has_shown_safe_and_keeps_the_proof(last):
    shield = shield_of(Locked(), fallback=0)
    decisions = shield.filter_batch([0, 0, 0], [1, 2, last])
    assert decisions.status.tolist() == [PASSED, CORRECTED, PASSED if last == 0 else FALLBACK]
    assert decisions.costs["locked"][:2].tolist() == [0, 1]
    assert shield._gate.standing.arrays_of("locked")["state"][:3].tolist() == [[1], [1], [0]]


def test_a_single_decision_keeps_the_proof_only_if_it_commits():
    shield = shield_of(Locked())
    for commit in (False, True):
        assert shield.filter(0, 1, commit=commit).status == PASSED
        assert shield._gate.standing.arrays_of("locked")["state"].item() == commit


@pytest.mark.parametrize("denied", [1.0, 1e-12, np.nan])
def test_a_mask_allows_what_the_search_can_show_safe(denied):
    assert shield_of(Locked(denied)).mask([0, 0]).tolist() == [[True, True, False]] * 2
