"""Where taxis are sent, and what they are paid. Users may replace both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.envs.warehouse.floors import DELIVERY, LEGEND, PICKUP, Floor
from shieldkit.errors import ComponentError, blame
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array


class Requests(NamedTuple):
    """The K taxis that need a target, as NumPy arrays.

    Attributes:
        env: Which environment each is in, [K].
        taxi: Its number there, [K].
        cell: Where it stands, [K, 2].
        loaded: Bools [K]. A loaded taxi needs a delivery point, and an empty one a pickup point.
    """

    env: Array
    taxi: Array
    cell: Array
    loaded: Array


class Events(NamedTuple):
    """What happened to each taxi in a step, as arrays on the environment's device.

    Attributes:
        picked_up, delivered, crashed: Bools [B, taxis].
        before, after: Its position, [2, B, taxis].
        target: Where it was heading, [2, B, taxis].
    """

    picked_up: Any
    delivered: Any
    crashed: Any
    before: Any
    after: Any
    target: Any


#: Returns a target cell for each request, [K, 2]. The generator is the environment's own.
Scheduler = Callable[[Floor, Requests, np.random.Generator], ArrayLike]
#: Returns each taxi's reward, [B, taxis].
Reward = Callable[[Events], Any]


def random_orders(floor: Floor, requests: Requests, generator: np.random.Generator) -> Array:
    """The default scheduler: every point of the right kind is equally likely."""
    draws = generator.random(len(requests.loaded))
    pickups, deliveries = (
        points.take((draws * len(points)).astype(np.int64), axis=0)
        for points in (floor.pickups, floor.deliveries)
    )
    return np.where(requests.loaded[:, None], deliveries, pickups)


@dataclass(frozen=True)
class Scoring:
    """The default reward: a fixed amount for each event, and for each step.

    Attributes:
        pickup, delivery, crash, step: Paid to a taxi for each of these.
        progress: Paid for each cell by which a taxi comes nearer its target, counted along rows and
            columns, and charged for each that it moves away. So no round trip gains from it.
    """

    pickup: float = 1.0
    delivery: float = 10.0
    crash: float = -10.0
    step: float = -0.01
    progress: float = 0.0

    def __call__(self, events: Events) -> Any:
        earned = events.picked_up * self.pickup + events.delivered * self.delivery
        if self.progress:
            gained = abs(events.target - events.before) - abs(events.target - events.after)
            earned = earned + (gained[0] + gained[1]) * self.progress
        return earned + events.crashed * self.crash + self.step


#: The rewards that `reward=` takes by name.
REWARDS = {"events": Scoring(), "progress": Scoring(progress=1.0)}


def schedule(
    scheduler: Scheduler, floor: Floor, requests: Requests, generator: np.random.Generator
) -> Array:
    """Return the scheduler's targets, having checked that each is a point of the right kind."""
    if scheduler is random_orders:
        return random_orders(floor, requests, generator)
    try:
        answer = scheduler(floor, Requests(*(part.copy() for part in requests)), generator)
        targets = np.asarray(answer)
    except Exception as error:
        raise blame("the scheduler", error)  # noqa: B904 (`blame` sets the cause)
    if targets.shape != requests.cell.shape or targets.dtype.kind not in "iu":
        raise ComponentError(
            f"the scheduler returned {show(answer)}; it must give integer cells (row, column) of "
            f"shape {requests.cell.shape}"
        )
    needed = np.where(requests.loaded, DELIVERY, PICKUP)
    inside = targets.astype(np.int64).clip(0, np.array(floor.shape) - 1)
    wrong = (inside != targets).any(axis=1) | (floor.cells[tuple(inside.T)] != needed)
    if wrong.any():
        at = wrong.argmax()
        raise ComponentError(
            f"the scheduler sent taxi {requests.taxi[at]} to {tuple(targets[at].tolist())}, but it "
            f"needs a {LEGEND[needed[at]]}"
        )
    return targets
