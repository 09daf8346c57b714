import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shieldkit_policies.deep.priorities import Priorities
from shieldkit_policies.deep.replay import Replay

GOES_ON, TRUNCATED, TERMINATED = range(3)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    ends=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=25),
    capacity=st.integers(8, 30),
    n_step=st.integers(1, 4),
    exponent=st.sampled_from([None, 0.6]),
)
def test_n_step_returns_match_the_episodes_as_played(ends, capacity, n_step, exponent):
    replay, generator = Replay(capacity, 0.5, exponent), np.random.default_rng(0)
    names, played = iter(range(1000)), {}

    def add(count):
        fresh = np.array([next(names) for _ in range(count)], int)
        return fresh, replay.add({"name": fresh})

    here, slots = add(2)
    for end in map(np.array, ends):
        rewards, (after, reached) = generator.random(2), add(2)
        replay.link(slots, np.zeros(2), rewards, end == TERMINATED, reached)
        played |= {here[row]: (rewards[row], after[row], end[row]) for row in range(2)}
        here, slots = after, reached
        here[end > 0], slots[end > 0] = add(np.count_nonzero(end))

    stored = replay.columns["name"]
    assert replay.transitions == len(played.keys() & set(stored[: replay.size]))
    for slot, reached, total, discount in zip(
        *replay.sample(40, n_step, generator)[:4], strict=True
    ):
        name, expected, factor = stored[slot], 0.0, 1.0
        assert name in played
        for _ in range(n_step):
            if name in played:
                reward, name, end = played[name]
                expected, factor = expected + factor * reward, factor * 0.5 * (end != TERMINATED)
        assert (stored[reached], total, discount) == pytest.approx((name, expected, factor), 1e-5)


@pytest.mark.parametrize("capacity", [8, 27, 1000, 1001])
def test_slots_are_drawn_and_weighted_by_priority(capacity):
    priorities, slots = Priorities(capacity, 0.5), np.array([0, 3, capacity - 1])
    priorities.insert(np.array([*slots, 4]))
    priorities.update(slots, np.array([1.0, -4.0, 25.0]))
    priorities.remove(np.array([4]))
    drawn, weights = priorities.draw(20_000, np.random.default_rng(0), 1.0)
    assert set(drawn) == set(slots)
    assert np.bincount(drawn)[slots] / 20_000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert [weights[drawn == slot][0] for slot in slots] == pytest.approx([1, 0.5, 0.2], 1e-2)
    priorities.insert(np.array([5]))
    assert priorities.array(capacity)[5] == priorities.array(capacity)[capacity - 1]
