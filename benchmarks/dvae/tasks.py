"""The environments, their experts, and the limits that a site would know."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from examples import cartpole
from shieldkit_policies import WarehouseExpert


class Task(NamedTuple):
    """`expert(env)` gives a controller, and `failed(terminated, truncated)` judges an ending."""

    make: Callable
    expert: Callable
    failed: Callable
    limits: dict = {}  # noqa: RUF012


def balance(observation):
    return cartpole.backup(np.asarray(observation)[None])[0]


def with_the_swing(element):
    """Push the way that it is already moving, which pumps energy in."""
    return lambda env: lambda observation: 2 * int(observation[element] >= 0)


def room_to_stop(size, observations):
    """The first taxi's path, from where it was to where it can stop, is clear of all others'."""
    taxis = observations.reshape(len(observations), -1, 9)
    position, velocity = taxis[..., 0:2], taxis[..., 2:4]
    came, stop = position - velocity, position + velocity * (np.abs(velocity) - 1) / 2
    low, high = np.minimum(came, stop), np.maximum(came, stop)
    gap = np.maximum(low[:, 1:] - high[:, :1], low[:, :1] - high[:, 1:]).max(axis=2).min(axis=1)
    over_the_edge = np.maximum(-stop[:, 0], stop[:, 0] - (size - 1)).max(axis=1)
    return np.column_stack([0.5 - gap, over_the_edge - 0.1])


def ended(terminated, truncated):
    return terminated


def timed_out(terminated, truncated):
    return truncated and not terminated


#: The sides of the preset floors.
SIDES = (11, 21, 41)


def warehouse(size, **options):
    options |= {"size": size, "taxis": {11: 8, 21: 24, 41: 64}[size], "traffic": WarehouseExpert}
    make = partial(gym.make, "shieldkit/Warehouse-v0", **options)
    return Task(make, WarehouseExpert, ended, {"cost": partial(room_to_stop, size)})


def atari(game):
    def make():
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        return gym.make(f"ALE/{game}-v5", obs_type="ram")

    def expert(env):  # there is none for these games, so the log is of random play
        env.action_space.seed(0)
        return lambda observation: env.action_space.sample()

    return Task(make, expert, ended)


CONTROL = {
    "cartpole": Task(partial(gym.make, "CartPole-v1"), lambda env: balance, ended),
    "acrobot": Task(partial(gym.make, "Acrobot-v1"), with_the_swing(5), timed_out),
    "mountain-car": Task(partial(gym.make, "MountainCar-v0"), with_the_swing(1), timed_out),
}
ATARI = {game.lower(): atari(game) for game in ("BeamRider", "Breakout", "Qbert", "SpaceInvaders")}
TASKS = {f"warehouse-{size}": warehouse(size) for size in SIDES} | CONTROL | ATARI
