"""A proved upper bound on the least probability of ever being unsafe."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.game import Game
from shieldkit_plugins.constraints.reachability.values import Equations


class LeastRisk(NamedTuple):
    """V over states and Q over pairs. Wherever a pair is usable, some usable Q is at most V.

    That inequality is the proof: a policy that keeps to such pairs has a risk of at most V.

    Attributes:
        tight: Whether V is the least risk itself, and not only a bound on it.
    """

    of_state: Array
    of_pair: Array
    tight: bool


def least_risk(game: Game, equations: Equations) -> LeastRisk:
    bound = np.where(game.winning, 0.0, 1.0)
    open_pairs = game.usable & np.repeat(~game.winning, game.table.action_count)
    tight = equations.settle(bound, open_pairs, 1e-15)
    bound = np.minimum(bound, 1.0)
    return LeastRisk(bound, np.minimum(equations.backup(bound), 1.0), tight)
