"""Each recipe in the reference's cookbook does what its row says."""

import re
from pathlib import Path

import pytest
from gymnasium import spaces

import shieldkit as sk

PAGE = (Path(__file__).parents[2] / "docs/reference/rules.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## Cookbook")[2].partition("\n## ")[0].partition("---|\n")[2]
RECIPES = {
    aim: (holds, when or None)
    for aim, holds, when in re.findall(r"(?m)^\| ([^`|]+) \| `(.+?)` \|(?: `(.+?)`)? \|$", TABLE)
}
SWITCHES = {name: spaces.Discrete(2) for name in ("valve", "pump", "heater", "mode")}
ACTIONS = spaces.Dict(SWITCHES | {"power": spaces.Box(0, 2000, ())})
ON, FLOW = {"heater": 1}, {"valve": 1, "pump": 1}

#: Steps that the recipe allows, and one after them that it blocks.
STORIES = {
    "A ramp": ([{"power": 20}, {"power": 40}], {"power": 61}),
    "Slowing in time under that ramp": ([{"power": 180}], {"power": 182}),
    "A limit from a table": ([{"mode": 1, "power": 50}], {"power": 50}),
    "No power when off, and a least power when on": ([{}, ON | {"power": 10}], {"power": 10}),
    "An interlock": ([{"valve": 1}] * 2 + [FLOW, {}, {"valve": 1}], FLOW),
    "A minimum off-time": ([{}] * 15 + [ON] + [{}] * 14, ON),
    "A minimum on-time": ([ON] * 10 + [{}] + [ON] * 9, {}),
    "A maximum on-time": ([ON] * 120, ON),
    "A pump that runs on": ([{}, ON | FLOW, FLOW, FLOW], {}),
    "Three starts an hour": ([ON, {}] * 3, ON),
    "A day's energy": ([{"power": 1800}] * 50, {"power": 1}),
    "Hysteresis": ([ON | {"level": 59}, ON, {}], ON),
}


@pytest.mark.parametrize("aim", sorted({*RECIPES, *STORIES}))
def test_a_recipe_allows_and_blocks_what_it_says(aim):
    (holds, when), (allowed, blocked) = RECIPES[aim], STORIES[aim]
    options = {"parameters": {"mode_cap": [20, 50]}, "step_seconds": 60, "shadow": True}
    levels = spaces.Dict(level=spaces.Box(0, 100, ()))
    shield = sk.Shield(levels, ACTIONS, [sk.rule(holds, when=when)], **options)

    def passes(step):
        action = {key: step.get(key, 0) for key in ACTIONS}
        return shield.filter({"level": step.get("level", 70)}, action).status is sk.Status.PASSED

    assert all(map(passes, allowed)) and not passes(blocked)
