"""The constraint that keeps every taxi of a warehouse able to stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shieldkit import ConfigError, Constraint, Context, Projector
from shieldkit.envs.warehouse import ACTIONS, Site
from shieldkit.envs.warehouse.observations import POSITION
from shieldkit.envs.warehouse.site import sites_of
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.clearance.claims import CLEAR, EDGE, RACK, UNKNOWN
from shieldkit_plugins.constraints.clearance.projector import RightOfWay
from shieldkit_plugins.constraints.clearance.referee import Referee


class Clearance(Constraint):
    """No driven taxi hits a taxi, a rack or the edge, now or later.

    Each taxi claims the rectangle that it needs for this step and for braking after it, and claims
    must be clear. Braking then always is, so there are no dead ends. The cost is the number of
    taxis whose claim is refused.

    Args:
        env: A `shieldkit/Warehouse-v0` environment, single or vector, or its `Site`.
        priority: The driven taxis' numbers, from the one with right of way down. None is in order.
        name: The constraint's name in decisions and logs.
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
        found = self._referee.obstacles(self.site.fleet(observations), self.site.thrusts(actions))
        return np.where(found[:, 0] == UNKNOWN, np.nan, (found != CLEAR).sum(axis=1))

    def cost_one(self, observation: Any, action: Any) -> float:
        found = self._obstacles(observation, action)
        return np.nan if found[0] == UNKNOWN else float(len(found) - found.count(CLEAR))

    def safe_action(self, observations: Any) -> Array:
        return self.site.brakes(observations)

    def brake(self, observation: ArrayLike) -> Any:
        """Return the action that stops every driven taxi soonest. It suits `fallback=`."""
        batch, single = self.site.batch(observation)
        actions = self.site.brakes(np.nan_to_num(batch))
        return actions[0] if single else actions

    def explain(self, observation: Any, action: Any) -> str | None:
        site, found = self.site, self._obstacles(observation, action)
        if found[0] == UNKNOWN:
            return "the observation shows no possible fleet: a taxi is missing, or is too fast"
        places = [
            _written(place) for place in site.fleet(observation[None])[0, :, POSITION].tolist()
        ]
        if site.control == "discrete":
            thrusts = [repr(ACTIONS[index]) for index in np.ravel(action)]
        else:
            thrusts = [_written(thrust) for thrust in site.thrusts(np.asarray(action))[0].tolist()]
        fixed = {EDGE: "the edge", RACK: "a rack"}
        lines = [
            f"taxi {taxi} at {places[taxi]}, with thrust {thrust}, could not keep clear of "
            + (fixed[other] if other in fixed else f"taxi {other} at {places[other]}")
            for taxi, thrust, other in zip(site.driven, thrusts, found, strict=True)
            if other != CLEAR
        ]
        return "; ".join(lines) or None

    def findings(self) -> list[str]:
        if not self.site.has_traffic:
            return []
        return ["the guarantee assumes that the traffic leaves the driven taxis room to brake"]

    def _obstacles(self, observation: Array, action: Any) -> list[int]:
        fleet, thrusts = self.site.fleet(observation[None]), self.site.thrusts(np.asarray(action))
        found: list[int] = self._referee.obstacles(fleet, thrusts)[0].tolist()
        return found


def _written(pair: Sequence[float]) -> str:
    return f"({pair[0]:.5g}, {pair[1]:.5g})"
