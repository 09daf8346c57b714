"""The heat pump counts its own breaches, and under its rules in words there are none."""

import tomllib
from collections import Counter

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

import shieldkit as sk
from examples import heat_pump
from shieldkit.envs.heat_pump import BREACHES


def test_the_plant_follows_gymnasiums_api_and_refuses_nonsense():
    env = gym.make(heat_pump.PLANT).unwrapped
    check_env(env, skip_render_check=True)
    for action in (
        [1, 1, 1, 30],
        {"valve": 1, "pump": 1, "compressor": 1, "setpoint": float("nan")},
    ):
        with pytest.raises(sk.InvalidInput, match="the action must be in"):
            env.step(action)


def test_no_controller_breaches_a_limit_under_the_shield_and_each_does_without():
    bare = Counter()
    for controller in heat_pump.CONTROLLERS:
        result = heat_pump.run(controller, True, 640, plants=8)
        assert not result["breaches"] and not result["stats"].violations
        assert result["running"] > 0.2  # it was not made safe by keeping it off
        assert result["stats"].interventions == result["stats"].by_status[sk.Status.CORRECTED] > 0
        breaches = heat_pump.run(controller, False, 640, plants=8)["breaches"]
        assert breaches
        bare += breaches
    assert bare.keys() == set(BREACHES)


@pytest.mark.parametrize(
    ("rule", "breach", "controller"),
    [
        ("valve open", "closed_valve", heat_pump.erratic),
        ("flow", "no_flow", heat_pump.erratic),
        ("minimum on", "short_run", heat_pump.cycler),
        ("minimum off", "short_rest", heat_pump.cycler),
        ("starts", "starts", heat_pump.cycler),
        ("energy", "energy", heat_pump.glutton),
        ("lift", "lift", heat_pump.glutton),
    ],
)
def test_each_rule_is_needed_for_its_own_breach(rule, breach, controller, monkeypatch):
    config = tomllib.loads(heat_pump.RULES.read_text("utf-8"))
    config["constraints"] = [table for table in config["constraints"] if table["name"] != rule]
    monkeypatch.setattr(heat_pump, "RULES", sk.ShieldConfig(config))
    result = heat_pump.run(controller, True, 280, plants=4)
    assert result["breaches"].keys() == {breach}
    assert result["stats"].violations == result["breaches"][breach]
