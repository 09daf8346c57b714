# shieldkit_tilt.py
"""A shieldkit plugin for CartPole: never push the way that tips a leaning pole further."""

import numpy as np
from pydantic import PositiveFloat

import shieldkit as sk


class Tilt(sk.Constraint):
    name = "tilt"

    def __init__(self, max_lean=0.05):
        self.max_lean = max_lean

    def cost(self, observations, actions):
        lean = observations[:, 2] + 0.3 * observations[:, 3]  # the angle, a little ahead
        tips = np.where(actions == 1, -1.0, 1.0)  # a push to the right tips the pole to the left
        return tips * lean - self.max_lean


class TiltConfig(sk.Config):
    """Forbids pushes that tip a leaning pole further."""

    max_lean: PositiveFloat = 0.05


@sk.hookimpl
def shieldkit_constraints():
    return [sk.Factory("tilt", Tilt, TiltConfig)]
