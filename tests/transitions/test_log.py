from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shieldkit as sk
from shieldkit.spaces import trees
from shieldkit.transitions.log import FIELDS

LINE = {
    "observations": [0.0, 1, 2, 3],
    "actions": [0, 1, 0, 1],
    "next_observations": [1.0, 2, 3, 4],
}


@pytest.mark.parametrize(
    "boundary",
    [
        {"terminated": [0, 1, 0, 0]},
        {"truncated": [False, True, False, False]},
        {"episodes": ["b", "b", "a", "a"]},
        {"next_observations": [1.0, 9, 3, 4]},
    ],
)
def test_each_kind_of_boundary_ends_an_episode(boundary):
    assert sk.Transitions(**LINE).episode_count == 1
    assert sk.Transitions(**LINE | boundary).episodes.tolist() == [0, 0, 1, 1]


def test_joining_and_selecting_keep_episodes_apart():
    log = sk.Transitions(**LINE)
    assert (log[:2] + log[2:]).episodes.tolist() == [0, 0, 1, 1]
    assert log[[0, 2, 3]].episodes.tolist() == [0, 1, 1]
    with pytest.raises(sk.InvalidInput, match="same action_space="):
        log + sk.Transitions(**LINE, action_space=spaces.Discrete(5))


def test_dict_observations_are_joined_by_key_and_not_by_order():
    parts = {"a": [1.0], "b": [2.0]}
    first, second = (sk.Transitions(o, [0], o) for o in (parts, dict(reversed(parts.items()))))
    assert (first + second).observations["a"].tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "form", [lambda x: np.array([x, -x]), lambda x: {"at": [x, -x], "more": {"side": x}}]
)
def test_steps_may_be_gathered_one_by_one(form):
    steps = [(form(x), 0.5, form(x + 1)) for x in (0.0, 1.0, 2.0)]
    log = sk.Transitions(*zip(*steps, strict=True))
    assert trees.leaves(log.next_observations)[0].tolist() == [[1, -1], [2, -2], [3, -3]]


def test_a_subclass_of_a_space_survives_a_file(tmp_path):
    class Levels(spaces.Box):
        pass

    sk.Transitions(**LINE, observation_space=Levels(0, 9, (1,))).save(tmp_path / "log.npz")
    assert sk.Transitions.load(tmp_path / "log.npz").observation_space == spaces.Box(0, 9, (1,))


def test_a_log_owns_its_arrays():
    actions = np.array([0.5, 1, 0, 1])
    log = sk.Transitions(**LINE | {"actions": actions})
    actions[0] = 7
    assert log.actions[0, 0] == 0.5
    with pytest.raises(ValueError, match="read-only"):
        log.actions[0] = 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": [0.0, 1, 2]}, r"observations must have shape \(4, 1\)"),
        ({"observations": [0, 1, np.nan, 3]}, "must be finite.* row 2"),
        ({"observation_space": spaces.Dict(x=spaces.Discrete(9))}, "a dict with keys"),
        ({"observations": np.ma.masked_values([0, -999, 2, 3], -999)}, "must be finite.* row 1"),
        ({"actions": []}, "one row for each step"),
        ({"actions": list("abab")}, "must be numbers"),
        ({"action_space": spaces.Discrete(2, start=1)}, "must be in Discrete.* row 0"),
        ({"action_space": spaces.Box(0, 0.5, (1,))}, "clip them.* row 1"),
        ({"terminated": [0, 2, 0, 0]}, "True or False.* row 1"),
        ({"observation_space": spaces.Dict(mission=spaces.Text(4))}, "'mission'.*Filter"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(sk.InvalidInput, match=message):
        sk.Transitions(**LINE | change)


def test_nested_observations_survive_a_file(tmp_path):
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
    space = spaces.Dict([("z", spaces.Box(-np.inf, np.array([1, 2], np.float32))), ("a", pair)])
    batch = gym.vector.utils.batch_space(space, 5)
    batch.seed(0)
    log = sk.Transitions(
        batch.sample(), np.eye(5, 2, dtype=int), batch.sample(), observation_space=space
    )
    log.save(tmp_path / "log")
    loaded = sk.Transitions.load(tmp_path / "log")
    assert (loaded.observation_space, loaded.action_space) == (space, spaces.MultiDiscrete([2, 2]))
    for field in FIELDS:
        np.testing.assert_equal(*(trees.leaves(getattr(x, field)) for x in (log, loaded)))


def test_the_first_format_still_opens():
    log = sk.Transitions.load(Path(__file__).parents[1] / "fixtures" / "transitions-1.npz")
    assert log.action_space == spaces.Box(-1, 1, (2,))
    assert len(log) == 20
    moved = (log.next_observations - log.observations)[:, :2]
    np.testing.assert_allclose(moved, 0.1 * log.actions, atol=1e-6)


def test_a_plain_npz_file_opens(tmp_path):
    np.savez(tmp_path / "own.npz", **LINE)
    assert sk.Transitions.load(tmp_path / "own.npz").action_space == spaces.Discrete(2)
    wider = spaces.Discrete(3)
    assert sk.Transitions.load(tmp_path / "own.npz", action_space=wider).action_space == wider


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (LINE | {"format": 2}, "format 2 is unknown"),
        ({"obs": [1]}, "no array 'observations'; it has obs"),
        (LINE | {"dones": [0, 1, 0, 0]}, "rename its array 'dones'"),
        (LINE | {"rewards": np.array([{}] * 4)}, "plain numbers.*allow_pickle"),
    ],
)
def test_bad_files_are_named_and_never_unpickled(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(sk.InvalidInput, match=f"bad.npz: .*{message}"):
        sk.Transitions.load(tmp_path / "bad.npz")


def test_a_file_that_is_cut_short_is_named(tmp_path):
    sk.Transitions(**LINE).save(path := tmp_path / "log.npz")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(sk.InvalidInput, match="is damaged"):
        sk.Transitions.load(path)
