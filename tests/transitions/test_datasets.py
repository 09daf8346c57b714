import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import shieldkit as sk
from shieldkit.rollout import random_policy
from shieldkit.spaces import trees
from shieldkit.transitions import layout
from shieldkit.transitions.log import FIELDS


def recorded(name, steps=40):
    env = gym.make(name, max_episode_steps=15)
    return sk.record(env, random_policy(env.action_space, 0), steps)


def assert_same(first, second, fields=FIELDS):
    for field in fields:
        np.testing.assert_equal(getattr(first, field), getattr(second, field))


@pytest.mark.parametrize("form", ["dict", "npz", "hdf5"])
@pytest.mark.parametrize("outcomes", [False, True])
def test_d4rl_arrays(tmp_path, form, outcomes):
    true = recorded("CartPole-v1", 100)
    assert true.terminated.any() and true.truncated[:-1].any()
    arrays = {key: getattr(true, key) for key in FIELDS[: 2 + outcomes]}
    arrays |= {"rewards": true.rewards[:, None], "terminals": true.terminated.astype(float)}
    arrays |= {"timeouts": true.truncated, "infos/qpos": np.zeros(100)}
    path = tmp_path / f"data.{form}"
    if form == "npz":
        np.savez(path, **arrays)
    elif form == "hdf5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(arrays)
    log = sk.Transitions.from_dataset(arrays) if form == "dict" else sk.Transitions.load(path)
    if outcomes:
        assert_same(log, true)
    else:
        assert_same(log, true[~true.terminated & ~true.truncated], FIELDS[:5])
        assert [entry.rows for entry in log.left_out] == [true.episode_count]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no array 'next_observations', nor 'terminals'"),
        ({"terminals": [0, 1]}, "a row for each step"),
        ({"terminals": [1, 1, 1]}, "holds no step"),
        ({"terminals": [0, 0.5, 1]}, "True or False"),
    ],
)
def test_arrays_with_no_known_outcomes_are_refused(arrays, message):
    with pytest.raises(sk.InvalidInput, match=message):
        sk.Transitions.from_dataset({"observations": [0.0, 1, 2], "actions": [0, 1, 0]} | arrays)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and the like
@pytest.mark.parametrize(
    ("name", "storage"),
    [("CartPole-v1", "arrow"), ("shieldkit/HeatPump-v0", "hdf5"), ("Blackjack-v1", "hdf5")],
)
def test_a_minari_dataset(name, storage, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    true, buffers = recorded(name), []
    for episode in (true[true.episodes == number] for number in range(true.episode_count)):
        seen = layout.concatenate([episode.observations, episode[-1].next_observations])
        rest = (episode.rewards, episode.terminated, episode.truncated)
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                None, None, None, seen, episode.actions, *map(list, rest)
            )
        )
    both = {"observation_space": true.observation_space, "action_space": true.action_space}
    minari.create_dataset_from_buffers("plant-v0", buffers, data_format=storage, **both)
    dataset = minari.load_dataset("plant-v0")
    for log in (sk.Transitions.from_dataset(dataset), sk.Transitions.load(tmp_path / "plant-v0")):
        assert_same(log, true)
        assert log.action_space == true.action_space
    second = sk.Transitions.from_dataset(dataset.filter_episodes(lambda episode: episode.id == 1))
    assert trees.size(second.observations) == (true.episodes == 1).sum()

    metadata = tmp_path / "plant-v0" / "data" / "metadata.json"
    metadata.write_text(metadata.read_text().replace('"action_space"', '"other"'))
    with pytest.raises(sk.InvalidInput, match="does not store its spaces"):
        sk.Transitions.load(tmp_path / "plant-v0")


@pytest.fixture
def robot():
    """Twelve episodes of four frames, in which the arm goes where it is sent."""
    sent = np.random.default_rng(0).normal(size=(48, 2)).astype(np.float32)
    frames = np.arange(48) % 4
    state = np.where(frames[:, None] == 0, np.float32(9), np.roll(sent, 1, axis=0))
    columns = {"observation.state": list(state), "action": list(sent), "frame_index": frames}
    more = {"episode_index": np.arange(48) // 4, "timestamp": (frames / 30).astype(np.float32)}
    return pd.DataFrame(columns | more | {"next.reward": 1.0})


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_a_vector_in_each_cell(robot, form, tmp_path):
    robot.at[1, "action"], robot.at[5, "action"] = None, np.ones(3, np.float32)
    table = tmp_path / f"robot.{form}"
    if form != "frame":
        getattr(robot, f"to_{form}")(table)
    log = sk.Transitions.from_table(
        robot if form == "frame" else table,
        "observation.state",
        "action",
        "episode_index",
        time="timestamp",
    )
    assert log.actions.shape == (34, 2) and log.left_out[0].rows == 2
    np.testing.assert_allclose(log.next_observations, log.actions, atol=1e-7)


def test_a_lerobot_folder(robot, tmp_path):
    (tmp_path / "data" / "chunk-000").mkdir(parents=True)
    (tmp_path / "meta").mkdir()
    for number, episode in robot.groupby("episode_index"):
        episode.to_parquet(tmp_path / "data" / "chunk-000" / f"episode_{number:06}.parquet")
    features = {
        "observation.state": {"dtype": "float32", "shape": [2], "names": ["pan.pos", "lift.pos"]},
        "observation.images.top": {"dtype": "video", "shape": [480, 640, 3], "names": None},
        "action": {"dtype": "float32", "shape": [2], "names": {"motors": ["pan", "lift"]}},
        "next.reward": {"dtype": "float32", "shape": [1], "names": None},
    }
    (tmp_path / "meta" / "info.json").write_text(json.dumps({"fps": 30, "features": features}))
    log = sk.Transitions.load(tmp_path)
    assert (len(log), log.episode_count, log.rewards.sum()) == (36, 12, 36)
    np.testing.assert_equal(log.next_observations, log.actions)
    assert log.names == {
        "observation_names": ["pan_pos", "lift_pos"],
        "action_names": ["pan", "lift"],
        "step_seconds": 1 / 30,
    }
    with pytest.raises(sk.InvalidInput, match="neither Minari's .* nor LeRobot's"):
        sk.Transitions.load(tmp_path / "meta")
