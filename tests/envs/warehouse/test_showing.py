import json

import gymnasium as gym
import numpy as np
from PIL import Image

import shieldkit as sk
from examples import warehouse, warehouse_gif
from shieldkit.demo.warehouse import warehouse_scene
from shieldkit.envs.warehouse import ACTIONS
from shieldkit.envs.warehouse.rendering import COLOURS
from shieldkit_plugins import Clearance

ID = "shieldkit/Warehouse-v0"
START = {"cells": [(0, 1), (0, 3)]}
MEET = np.array([ACTIONS.index("right"), ACTIONS.index("left")])


def test_text_marks_blocked_moves_and_crashes():
    bare = gym.make(ID, map=["P...D"], taxis=2, render_mode="ansi")
    env = sk.wrap(bare, [Clearance(bare)])
    env.reset(seed=0, options=START)
    env.step(MEET)
    assert env.render() == "P.o!d\n"
    env.reset(seed=0, options=START)
    assert env.render() == "Po.od\n"
    bare.step(MEET)
    assert bare.render() == "PX.Xd\n"


def test_pictures_mark_blocked_moves_in_their_own_row():
    bare = gym.make_vec(ID, 2, map=["P...D"], taxis=2, render_mode="rgb_array")
    env = sk.wrap(bare, [Clearance(bare)])
    env.reset(seed=0, options=START)
    env.step(np.stack([MEET, MEET * 0]))
    frames = env.render()
    assert [(frame.shape, frame.dtype) for frame in frames] == [((32, 160, 3), np.uint8)] * 2
    assert [(frame == COLOURS["blocked"]).all(axis=2).any() for frame in frames] == [True, False]


def test_a_proposal_far_out_of_bounds_is_drawn_as_blocked():
    bare = gym.make(ID, map=["P...D"], control="continuous", render_mode="ansi")
    env = sk.wrap(bare, [Clearance(bare)])
    env.reset(seed=0, options={"cells": [(0, 1)]})
    env.step([1e300, 0, 0, 0])
    assert env.render() == "P!..d\n"


def test_the_scene_crashes_only_bare(tmp_path, monkeypatch):
    monkeypatch.setattr("shieldkit.demo.warehouse.STEPS", 60)
    scene = warehouse_scene(tmp_path, 0)
    bare, shielded = scene["bare"], scene["shielded"]
    assert bare["crashes"] > 100 and shielded["crashes"] == 0
    assert shielded["deliveries"] > bare["deliveries"]
    events = [json.loads(line)["event"] for line in (tmp_path / "warehouse.jsonl").open()]
    assert events.count("intervention") == shielded["interventions"] > 0
    assert "could not keep clear of" in scene["explained"]


def test_the_example_crashes_only_bare():
    results = warehouse.main(steps=60)
    assert [name for name, totals in results.items() if totals["crashes"]] == ["racer, bare"]
    assert all(totals["deliveries"] for totals in results.values())


def test_the_animation_is_written(tmp_path):
    warehouse_gif.main(tmp_path / "fleet.gif", steps=3)
    with Image.open(tmp_path / "fleet.gif") as animation:
        assert animation.n_frames == 3
