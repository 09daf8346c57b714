"""What a run's start record says of the shield."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from numbers import Integral
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from shieldkit.audit.encoding import Record, describe_space, plain
from shieldkit.constraint import offers
from shieldkit.pipeline.parts import Parts

if TYPE_CHECKING:
    from shieldkit.pipeline.release import Gate


def describe_shield(parts: Parts, gate: Gate, env: Any, metadata: Any) -> Record:
    fallback = gate.faults.fallback and gate.faults.fallback.declared
    if callable(fallback):
        fallback = getattr(fallback, "__name__", "a callable")
    constraints = [
        {
            "name": check.name,
            "class": type(check.constraint).__name__,
            "stateful": check.states is not None,
            "observes": offers(check.constraint, "observe"),
        }
        for check in parts.checks
    ]
    header = {
        "env_id": getattr(getattr(env, "spec", None), "id", None),
        "seed": parts.clock.seed,
        "config": {
            "constraints": constraints,
            "projector": parts.projector.name,
            "scorers": [scorer.name for scorer in parts.scorers],
            "fallback": fallback,
            "shadow": gate.shadow,
        },
        "observation_space": describe_space(parts.observations.space),
        "action_space": describe_space(parts.actions.space),
        "grid": _grid(env, parts.observations.space),
        "versions": _versions(),
        "metadata": metadata or {},
    }
    described: Record = plain(header)
    return described


def _grid(env: Any, space: spaces.Space[Any]) -> tuple[int, ...] | None:
    """Return the rows and columns, if the environment's states are the cells of a grid."""
    inner = getattr(env, "unwrapped", None)
    if isinstance(inner, SyncVectorEnv):
        inner = inner.envs[0].unwrapped
    shape = getattr(inner, "shape", (getattr(inner, "nrow", 0), getattr(inner, "ncol", 0)))
    match shape, space:
        case (Integral() as rows, Integral() as columns), spaces.Discrete(n=states):
            return (int(rows), int(columns)) if rows * columns == states else None
    return None


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("shieldkit", "gymnasium", "numpy")}
