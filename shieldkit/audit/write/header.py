"""What a run's start record says of the shield."""

from __future__ import annotations

from functools import cache
from importlib.metadata import version
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from shieldkit.audit.encoding import Record, describe_space, plain
from shieldkit.audit.redaction import redacted
from shieldkit.constraint import Constraint
from shieldkit.correction.corrector import Corrector
from shieldkit.correction.fallback import Fallback
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.layers import stacks

_MOST_NUMBERS = 16  # in one setting


def describe_shield(blueprint: Blueprint, seed: int, env: Any, metadata: Any) -> Record:
    header = {
        "env_id": getattr(getattr(env, "spec", None), "id", None),
        "seed": seed,
        "observation_space": describe_space(blueprint.spaces.observations.space),
        "action_space": describe_space(blueprint.spaces.actions.space),
        "grid": _grid(env, blueprint.spaces.observations.space),
        "versions": _versions(),
    }
    described: Record = plain(header) | describe_setup(blueprint, metadata)
    return described


def describe_names(blueprint: Blueprint) -> Record:
    names = blueprint.looking_back(blueprint.spaces.names.as_dict)
    return {"names": plain(names)} if names else {}


def describe_setup(blueprint: Blueprint, metadata: Any) -> Record:
    """Return the part that an update can change."""
    corrector = cast(Corrector, blueprint.corrector)
    fallback = blueprint.fallback and cast(Fallback, blueprint.fallback).declared
    if callable(fallback):
        fallback = getattr(fallback, "__name__", "a callable")
    elif not isinstance(fallback, str):
        fallback = blueprint.spaces.actions.value_one(fallback)
    constraints = [
        {
            "name": bound.name,
            "class": type(bound.source).__name__,
            "stateful": bound.initial is not None,
            "observes": bound.observe is not None,
            "settings": redacted(_settings(bound.source)),
            **({"soft": True} if bound.soft else {}),
        }
        for bound in blueprint.constraints
    ]
    config = {
        "constraints": constraints,
        "projector": corrector.name,
        "scorers": [scorer.name for scorer in corrector.scorers],
        "fallback": fallback,
        "shadow": blueprint.shadow,
    }
    setup = {"config": plain(config), "metadata": redacted(plain(metadata or {}))}
    return setup | describe_names(blueprint)


def _settings(constraint: Constraint) -> dict[str, Any]:
    """Return the public attributes that are a few numbers.

    Text might be anything, so only that which the class lists in `logged_text` is among them.
    """
    texts = getattr(constraint, "logged_text", ())
    return {
        key: value
        for key, value in vars(constraint).items()
        if not key.startswith("_") and (_is_few_numbers(value) or (key in texts and value))
    }


def _is_few_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiu" and 0 < value.size <= _MOST_NUMBERS
    items = value if isinstance(value, list | tuple) else [value]
    return 0 < len(items) <= _MOST_NUMBERS and all(
        isinstance(item, Real) and not isinstance(item, bool) for item in items
    )


def _grid(env: Any, space: spaces.Space[Any]) -> tuple[int, ...] | None:
    """Return the rows and columns, if the environment's states are the cells of a grid."""
    inner = None if env is None else stacks(env)[0][-1]
    shape = getattr(inner, "shape", (getattr(inner, "nrow", 0), getattr(inner, "ncol", 0)))
    match shape, space:
        case (Integral() as rows, Integral() as columns), spaces.Discrete(n=states):
            return (int(rows), int(columns)) if rows * columns == states else None
    return None


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("shieldkit", "gymnasium", "numpy")}
