"""A walker on a cliff, under a rule."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit.audit import report
from shieldkit.config.shield_config import ShieldConfig
from shieldkit.rollout import Returns, rollout
from shieldkit.wrappers import ShieldWrapper, wrap

STEPS = 10_000
_MOVES = {"up": (-1, 0), "right": (0, 1), "down": (1, 0), "left": (0, -1)}
_ROWS, _COLUMNS = 4, 12
_FALL = -100
_CLIFF = {
    "type": "manhattan_hazard",
    "name": "cliff",
    "hazards": [[_ROWS - 1, column] for column in range(1, _COLUMNS - 1)],
    "grid": {"shape": [_ROWS, _COLUMNS], "moves": list(_MOVES.values())},
}


def cliff_scene(folder: Path, seed: int) -> dict[str, Any]:
    """Run one controller bare and shielded. Falls are counted from the environment's rewards."""
    log = folder / "audit.jsonl"
    bare, _ = _drive(_cliff(), seed)
    config = ShieldConfig({"constraints": [_CLIFF]})
    shielded, explained = _drive(wrap(_cliff(), config, audit=log), seed)
    page = report(log, folder / "report.html", run="last")
    files = {"audit": str(log), "report": str(page)}
    return {"bare": bare, "shielded": shielded, "explained": explained, **files}


def _cliff() -> gym.Env[Any, Any]:
    return gym.make("CliffWalking-v1", max_episode_steps=200)


def _reckless(seed: int) -> Callable[[int], int]:
    """Go right, then down, whatever is in the way; and one step in ten at random."""
    generator = np.random.default_rng(seed)
    right, down = list(_MOVES).index("right"), list(_MOVES).index("down")

    def controller(cell: int) -> int:
        if generator.random() < 0.1:
            return int(generator.integers(len(_MOVES)))
        return down if cell % _COLUMNS == _COLUMNS - 1 else right

    return controller


def _drive(env: gym.Env[Any, Any], seed: int) -> tuple[dict[str, Any], str | None]:
    returns, falls, explained = Returns(), 0, None
    with env:
        for step in rollout(env, _reckless(seed), STEPS, seed):
            returns.add(step)
            falls += step.reward == _FALL
            if isinstance(env, ShieldWrapper) and explained is None and env.decision is not None:
                names, decision = list(_MOVES), env.decision
                for constraint, why in decision.details.items():
                    explained = (
                        f"In cell {divmod(step.observation, _COLUMNS)} the controller proposed "
                        f"{names[decision.proposal]!r}. Constraint {constraint!r} blocked it: "
                        f"{why}. The shield executed {names[decision.action]!r} instead."
                    )
    blocked = env.shield.stats.interventions if isinstance(env, ShieldWrapper) else None
    return returns.as_dict() | {"falls": falls, "interventions": blocked}, explained
