"""The worked battery example. benchmarks/battery.py runs the same for 100,000 steps each."""

import pytest

from benchmarks import battery


@pytest.mark.parametrize("controller", battery.CONTROLLERS)
def test_no_hard_limit_is_breached_and_the_cap_only_as_far_as_it_must_be(controller):
    assert battery.run(controller, False, plants=4, steps=100)["breaches"] > 50
    figures = battery.run(controller, True, plants=12, steps=150)
    assert figures["breaches"] == figures["unverified"] == 0
    assert figures["relaxed"] >= figures["over the cap"] > 20
    assert figures["needless excess"] <= battery.TOLERANCE
