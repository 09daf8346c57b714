"""An automated warehouse, after the ASRS-Lab of Andersen, Goodwin and Granmo (2020)."""

from shieldkit.envs.warehouse.env import WarehouseEnv
from shieldkit.envs.warehouse.floors import Floor
from shieldkit.envs.warehouse.motion import ACTIONS
from shieldkit.envs.warehouse.orders import Events, Requests, Scoring
from shieldkit.envs.warehouse.racer import Racer
from shieldkit.envs.warehouse.site import Site
from shieldkit.envs.warehouse.vector import WarehouseVectorEnv

__all__ = [
    "ACTIONS",
    "Events",
    "Floor",
    "Racer",
    "Requests",
    "Scoring",
    "Site",
    "WarehouseEnv",
    "WarehouseVectorEnv",
]
