"""Memory stays in proportion to the job, and users' text stays text."""

import platform
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from tests.worlds import Fuel, forbid, shield_of


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Even(sk.RiskScorer):
    name = "even"

    def score(self, observations, actions, costs):
        return actions % 2


@pytest.mark.parametrize("actions", [spaces.Box(-1, 1, (2,)), spaces.Discrete(64)])
def test_a_search_does_not_copy_images_for_every_action_that_it_tries(actions):
    images = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    rule = sk.allow(lambda obs, a: np.abs(a.reshape(len(a), -1) - 0.5).max(1) != 0.5, batched=True)
    if isinstance(actions, spaces.Box):
        rule = sk.allow(lambda obs, a: np.abs(a).max(1) < 0.3, batched=True)
    shield = sk.Shield(images, actions, [rule], scorers=[Even()] * (not actions.shape))
    batch = np.zeros((256, *images.shape), np.uint8), np.ones((256, *actions.shape), actions.dtype)
    shield.filter(batch[0][0], batch[1][0])
    assert peak_bytes(lambda: shield.filter_batch(*batch)) < 60e6
    assert shield.stats.by_status["corrected"] == 257


def test_one_row_among_many_costs_what_it_does_alone():
    shield = shield_of(Fuel(5))
    shield.filter(0, 1, row=99_999)

    def step():
        for row in (5, 100_000, 100_001):
            shield.filter(0, 1, row=row)
            shield.observe(0, 1.0, False, row=row)
            shield.reset([row])

    step()
    assert peak_bytes(lambda: (step(), shield.filter(0, 1, row=100_002))) < 50_000


def test_an_action_of_millions_of_axes_is_refused():
    with pytest.raises(sk.ConfigError, match="2,000,000 axes, and the limit is 65,536"):
        shield_of(actions=spaces.MultiBinary(2_000_000))


def test_counts_answer_to_the_names_that_they_print_with():
    shield = shield_of(forbid(1))
    shield.filter_batch([0, 0, 0], [0, 0, 1])
    counts = shield.stats.by_status
    for name, count in shield.stats.as_dict()["by_status"].items():
        assert name in counts and counts[name] == counts.get(name) == count
    assert counts["passed"] == counts[sk.Status.PASSED] == 2 and "safe" not in counts


def test_escape_codes_in_a_users_message_are_spelt_out():
    def rule(obs, action):
        raise ValueError("\x1b[2J\rgone\nsecond line")

    with pytest.warns(sk.ShieldWarning) as caught:
        error = shield_of(sk.allow(rule), fallback=0).filter(0, 1).error
    for text in str(caught[0].message), str(error):
        assert "\\x1b[2J\\rgone\nsecond line" in text


PAGE_FAULTS = """
import resource, sys
import numpy as np
import shieldkit as sk
from gymnasium import spaces

shield = sk.Shield(spaces.Box(0, 1, (1000,)), spaces.Discrete(2), [])
shield.filter_batch(np.zeros((int(sys.argv[1]), 1000), np.uint8), np.zeros(int(sys.argv[1]), int))
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    arrays = [np.ones(2**17) for _ in range(16)]
    del arrays
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it counts on glibc")
def test_after_a_large_batch_freed_memory_is_kept_for_the_next():
    small, large = (
        int(subprocess.check_output([sys.executable, "-c", PAGE_FAULTS, rows]))
        for rows in ("1", "512")
    )
    assert large < 100 < small
