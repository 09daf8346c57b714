import importlib

import pytest


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("mujoco_reacher", 250),
        ("highway", 110),
        ("rware_robots", 100),
        ("pettingzoo_warehouse", 100),
        ("sb3_cliff", 512),
    ],
)
def test_an_example_shows_violations_bare_and_none_shielded(name, steps):
    violations = importlib.import_module(f"examples.{name}").main(steps)
    assert violations["bare"] > violations["shielded"] == 0
