import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate

import shieldkit as sk
from shieldkit.spaces.layout import Layout, from_numbered, numbered

# The keys are not sorted, so only the space's own order gives Gymnasium's answer.
NESTED = spaces.Dict(
    [
        ("speed", spaces.Box(-2, 3, (2, 2), np.float64)),
        ("gear", spaces.Discrete(3, start=-1)),
        ("cargo", spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 9, (), np.uint8)])),
    ]
)


def sampled(space, size=5):
    batch = batch_space(space, size)
    batch.seed(0)
    return batch, batch.sample()


@pytest.mark.parametrize("space", [NESTED, *NESTED.values(), spaces.Box(0, 1, (3,))])
def test_one_hot_rows_and_their_bounds_are_gymnasiums(space):
    layout, (batched, batch) = Layout(space, one_hot=True), sampled(space)
    rows = layout.flatten(batch)
    np.testing.assert_array_equal(rows, [spaces.flatten(space, v) for v in iterate(batched, batch)])
    flat = spaces.flatten_space(space)
    np.testing.assert_array_equal(layout.bounds, [flat.low, flat.high])
    np.testing.assert_equal(layout.unflatten(rows), batch)


def test_each_leaf_has_a_path_and_columns_whatever_the_order_of_a_values_keys():
    layout = Layout(NESTED)
    places = {path: (columns.start, columns.stop) for path, columns in layout.columns.items()}
    assert places == {
        ("speed",): (0, 4),
        ("gear",): (4, 5),
        ("cargo", 0): (5, 7),
        ("cargo", 1): (7, 8),
    }
    value = {"cargo": ([[1, 0]], [7]), "gear": [-1], "speed": [[[0.5, 1], [2, 3]]]}
    assert layout.flatten(value).tolist() == [[0.5, 1, 2, 3, -1, 1, 0, 7]]
    assert layout.real.tolist() == [True] * 4 + [False] * 4
    assert layout.bounds[:, 4].tolist() == [-1, 1]
    assert layout.unflatten(np.full((1, 8), 0.6))["gear"].tolist() == [1]


def test_rows_share_no_memory_with_their_batch():
    for space in (spaces.Box(0, 1, (3,), np.float64), NESTED["speed"]):
        layout, batch = Layout(space), sampled(space)[1]
        rows = layout.flatten(batch)
        assert not np.shares_memory(rows, batch)
        assert not np.shares_memory(rows, layout.unflatten(rows))


@pytest.mark.parametrize("wrong", [np.zeros((1, 3)), np.zeros(3), np.full((2, 3), "a"), None])
def test_a_batch_of_unknown_origin_is_checked(wrong):
    layout = Layout(spaces.Box(0, 1, (3,)))
    assert layout.flatten([[0, 1, 0]] * 2, size=2).dtype == np.float64
    with pytest.raises(ValueError, match=r"numbers of shape \(2, 3\)"):
        layout.flatten(wrong, size=2)


def test_numbered_leaves_make_the_batch_again():
    batch = Layout(NESTED).unflatten(np.arange(16.0).reshape(2, 8))
    arrays = numbered("seen", batch)
    assert arrays["seen.1"].tolist() == [4, 12]
    np.testing.assert_equal(from_numbered(NESTED, "seen", arrays), batch)


def test_a_part_that_is_not_numbers_is_named():
    with pytest.raises(sk.ConfigError, match=r"a table .* observation\['note'\]\[0\] is Text"):
        Layout(spaces.Dict(note=spaces.Tuple([spaces.Text(3)])), "a table")
