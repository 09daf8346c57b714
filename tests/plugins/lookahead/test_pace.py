"""How much faster than the tested speed a rollout may go."""

import numpy as np
import pytest

from shieldkit_plugins.constraints.lookahead.avoid.outlook import Outlook
from shieldkit_plugins.constraints.lookahead.pace import Pace, too_fast


@pytest.mark.parametrize("horizon", [2, 3, 5, 10, 100])
@pytest.mark.parametrize(("speed", "blocked"), [(1.0, False), (1.3, True)])
def test_the_pace_holds_at_any_horizon(horizon, speed, blocked):
    pace = Outlook(horizon, horizon, pace=Pace(np.array([0]), np.array([1.0]))).pace_limit
    haste = horizon * pace.haste(np.zeros((1, 1)), np.full((1, 1), speed))
    assert (too_fast(haste) > 0).item() == blocked
