"""A blind pilot among obstacles, under `Avoid`, which is given only the motion and the harm."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.config.shield_config import ShieldConfig
from shieldkit.rollout import rollout
from shieldkit.spaces.trees import Array
from shieldkit.wrappers import ShieldWrapper, wrap

STEPS = 3_000
_AVOID = {
    "type": "avoid",
    "step": "shieldkit.envs.point_mass:advance",
    "cost": "shieldkit.envs.point_mass:intrusion",
    "labels": [f"disc {n}" for n in range(1, 9)] + [f"wall {n}" for n in range(1, 5)],
    "static": True,
}


def point_mass_scene(folder: Path, seed: int) -> dict[str, Any]:
    """Run one pilot bare and shielded. Crashes are counted by the environment."""
    log = folder / "point-mass.jsonl"
    bare, _ = _fly(_point_mass(), seed)
    config = ShieldConfig({"constraints": [_AVOID]})
    shielded, explained = _fly(wrap(_point_mass(), config, audit=log), seed)
    return {"bare": bare, "shielded": shielded, "explained": explained, "audit": str(log)}


def _point_mass() -> gym.Env[Any, Any]:
    return gym.make("shieldkit/PointMass-v0", max_episode_steps=STEPS)


class _Pilot:
    """Flies straight to one waypoint after another, each beyond the ring of discs."""

    def __init__(self, seed: int) -> None:
        angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, STEPS)
        self._waypoints = 4.3 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        self.reached = 0

    def __call__(self, observation: Array) -> Array:
        offset = self._waypoints[self.reached] - observation[:2]
        self.reached += int(np.hypot(*offset) < 0.5)
        thrust: Array = np.clip(offset - 2 * observation[2:], -1.0, 1.0)
        return thrust


def _fly(env: gym.Env[Any, Any], seed: int) -> tuple[dict[str, Any], str | None]:
    pilot, crashes, explained = _Pilot(seed), 0, None
    with env:
        for step in rollout(env, pilot, STEPS, seed):
            crashes += step.info["violation"]
            if isinstance(env, ShieldWrapper) and explained is None and env.decision is not None:
                explained = env.decision.details.get("avoid")
    blocked = env.shield.stats.interventions if isinstance(env, ShieldWrapper) else None
    return {"crashes": crashes, "waypoints": pilot.reached, "interventions": blocked}, explained
