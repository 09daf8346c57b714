"""The constraint that keeps every taxi of a warehouse able to stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Constraint, Context, Projector
from shieldkit.envs.warehouse import ACTIONS, Site
from shieldkit.envs.warehouse.features import POSITION
from shieldkit.envs.warehouse.site import sites_of
from shieldkit.read_only import ReadOnly
from shieldkit.spaces.trees import Array
from shieldkit_plugins.warehouse.claims import CLEAR, EDGE, RACK, UNKNOWN
from shieldkit_plugins.warehouse.projector import RightOfWay
from shieldkit_plugins.warehouse.referee import Referee


class Clearance(Constraint, ReadOnly):
    """No driven taxi hits a taxi, a rack or the edge, now or later.

    Each taxi's path, through this step and through braking after it, must be clear. Braking then
    always is, so there are no dead ends. The cost is the number of taxis whose path is not clear.
    In a config it is `type = "clearance"`.

    Args:
        env: A `shieldkit/Warehouse-v0` environment, single or vector, or its `Site`.
        priority: The driven taxis' numbers, from the one with right of way down. With None, the
            taxi nearest its target has it, and then the lowest number.
        name: The constraint's name in decisions and logs.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import Clearance
        >>> bare = gym.make("shieldkit/Warehouse-v0", taxis=2)
        >>> env = sk.wrap(bare, [Clearance(bare, priority=[0, 1])])
        >>> _ = env.reset(seed=0, options={"cells": [(4, 0), (4, 2)]})
        >>> *_, info = env.step([3, 7])  # both make for the cell between them
        >>> info["crashes"], env.decision.details["clearance"]
        (0, "taxi 1 at (4, 2), with thrust 'left', could not keep clear of taxi 0 at (4, 0)")
    """

    graded = False
    looks_ahead = True
    static = True

    def __init__(
        self, env: Any, priority: Sequence[int] | None = None, *, name: str = "clearance"
    ) -> None:
        self.name = name
        self.site = Site.of(env)
        self._referee = Referee(self.site, priority)

    def bind(self, context: Context) -> Clearance:
        site, label = self.site, f"constraint {self.name!r}"
        if (context.observations.space, context.actions.space) != (
            site.observation_space(),
            site.action_space(),
        ):
            raise ConfigError(
                f"{label} needs its warehouse's own observations {site.observation_shape} and "
                f"actions {site.action_shape}; build it from this environment, and put wrappers "
                "that change either outside the shield"
            )
        if any(own != site for own in sites_of(context.env)):
            raise ConfigError(f"{label} was built for another warehouse; build it from this one")
        self._referee.warm()
        return self

    def projector(self) -> Projector:
        return RightOfWay(self._referee, exact=type(self).cost is Clearance.cost)

    def cost(self, observations: Any, actions: Array) -> Array:
        return self._referee.costs(self.site.fleet(observations), self.site.thrusts(actions))

    def safe_action(self, observations: Any) -> Array:
        return self.site.brakes(observations)

    def brake(self, observation: ArrayLike) -> Any:
        """Return the action that stops every driven taxi soonest. It suits `fallback=`."""
        batch, single = self.site.batch(observation)
        actions = self.site.brakes(np.nan_to_num(batch))
        return actions[0] if single else actions

    def explain(self, observation: Any, action: Any) -> str | None:
        site = self.site
        fleet, asked = site.fleet(observation[None]), site.thrusts(np.asarray(action))
        found = self._referee.refusals(fleet, asked)[0].tolist()
        if found[0] == UNKNOWN:
            return "the observation shows no possible fleet: a taxi is missing, or is too fast"
        places = [_written(place) for place in fleet[0, :, POSITION].tolist()]
        if site.control == "discrete":
            thrusts = [repr(ACTIONS[index]) for index in np.ravel(action)]
        else:
            thrusts = [_written(thrust) for thrust in asked[0].tolist()]
        fixed = {EDGE: "the edge", RACK: "a rack"}

        def named(other: int) -> str:
            sensed = site.senses_traffic and other not in site.driven
            return f"{'the traffic' if sensed else f'taxi {other}'} at {places[other]}"

        lines = [
            f"taxi {taxi} at {places[taxi]}, with thrust {thrust}, could not keep clear of "
            + (fixed[other] if other in fixed else named(other))
            for taxi, thrust, other in zip(site.driven, thrusts, found, strict=True)
            if other != CLEAR
        ]
        return "; ".join(lines) or None

    def findings(self) -> list[str]:
        if not self.site.has_traffic:
            return []
        return ["the guarantee assumes that the traffic leaves the driven taxis room to brake"]


def _written(pair: Sequence[float]) -> str:
    return f"({pair[0]:.5g}, {pair[1]:.5g})"
