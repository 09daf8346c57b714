import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit_plugins.models.fitting.conformal import conformal_bound, held_out_size
from shieldkit_plugins.models.fitting.split import split_episodes


def test_the_bound_is_the_rank_worked_out_by_hand():
    scores = np.arange(19.0, 0, -1)
    assert [conformal_bound(scores, rate) for rate in (0.05, 0.09, 0.1, 0.5)] == [19, 19, 18, 10]
    with pytest.raises(sk.InvalidInput, match="needs 24 held-out steps"):
        conformal_bound(scores, 0.04)


def test_a_new_score_exceeds_the_bound_at_the_rate():
    draws = np.random.default_rng(0).standard_cauchy((4000, 20))
    misses = [row[0] > conformal_bound(row[1:], 0.1) for row in draws]
    assert np.mean(misses) == pytest.approx(0.1, abs=0.015)


def test_a_small_rate_holds_out_more_up_to_half():
    assert [held_out_size(steps, 0.001) for steps in (10_000, 1998)] == [2500, 999]
    with pytest.raises(sk.InvalidInput, match="a log of 1,998, and this one has 1,997"):
        held_out_size(1997, 0.001)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=60), st.integers(0, 9))
def test_a_split_keeps_short_episodes_whole_and_cuts_long_ones(lengths, seed):
    episodes = np.repeat(np.arange(len(lengths) + 1), [*lengths, 40])
    size = len(episodes)
    train, held = split_episodes(episodes, size // 4, seed)
    assert sorted([*train, *held]) == list(range(size))
    assert size // 4 <= len(held) <= 0.3 * size
    for shared in set(episodes[train]) & set(episodes[held]):
        assert (episodes == shared).sum() > size // 20
