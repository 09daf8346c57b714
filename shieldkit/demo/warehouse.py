"""A fleet that races through a warehouse, under `Clearance`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium as gym

from shieldkit.config.shield_config import ShieldConfig
from shieldkit.envs.warehouse.racer import Racer
from shieldkit.rollout import rollout
from shieldkit.wrappers import ShieldWrapper, wrap

STEPS, SIZE, TAXIS = 300, 21, 24


def warehouse_scene(folder: Path, seed: int) -> dict[str, Any]:
    """Run one reckless fleet bare and shielded. Crashes are counted by the environment."""
    log = folder / "warehouse.jsonl"
    bare, _ = _drive(_warehouse(), seed)
    config = ShieldConfig({"constraints": [{"type": "clearance"}]})
    shielded, explained = _drive(wrap(_warehouse(), config, audit=log), seed)
    return {"bare": bare, "shielded": shielded, "explained": explained, "audit": str(log)}


def _warehouse() -> gym.Env[Any, Any]:
    return gym.make("shieldkit/Warehouse-v0", size=SIZE, taxis=TAXIS, on_crash="continue")


def _drive(env: gym.Env[Any, Any], seed: int) -> tuple[dict[str, Any], str | None]:
    totals, changed, explained = {"crashes": 0, "deliveries": 0}, 0, None
    with env:
        for step in rollout(env, Racer(env, seed), STEPS, seed):
            totals = {key: total + step.info[key] for key, total in totals.items()}
            if isinstance(env, ShieldWrapper) and env.decision is not None:
                changed += int((env.decision.proposal != step.action).sum())
                if explained is None and (why := env.decision.details.get("clearance")):
                    explained = f"{why.partition(';')[0].capitalize()}."
    blocked = env.shield.stats.interventions if isinstance(env, ShieldWrapper) else None
    moves = {"moves": STEPS * TAXIS, "changed_moves": changed}
    return totals | {"interventions": blocked} | moves, explained
