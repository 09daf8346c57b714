"""How a config spells `Reachability`."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, FiniteFloat, StrictInt

import shieldkit as sk
from shieldkit.config.options import Config, Function, import_option


class ReachabilityConfig(Config):
    """Avoids unsafe transitions and dead ends, surely or within a risk for each episode."""

    unsafe: Function | None = None
    unsafe_states: list[StrictInt] | None = None
    unsafe_reward: FiniteFloat | None = None
    max_risk: float = Field(0.0, ge=0, lt=1)
    table: Function | None = None
    starts: list[StrictInt] | None = None
    plan: Annotated[list[StrictInt] | Function | None, BeforeValidator(import_option)] = None
    batched: bool = False
    name: str = "reachability"


def reachability(
    env: Any,
    unsafe: Any,
    unsafe_states: list[int] | None,
    unsafe_reward: float | None,
    table: Any,
    **options: Any,
) -> sk.Constraint:
    from shieldkit_plugins.constraints.reachability.constraint import Reachability  # loads numba

    if (unsafe is None) == (unsafe_states is None and unsafe_reward is None):
        raise sk.ConfigError("give either unsafe, or unsafe_states, unsafe_reward or both")
    if unsafe is None:
        states = np.array(unsafe_states or [], np.int64)
        worst = -np.inf if unsafe_reward is None else unsafe_reward

        def listed(state: Any, action: Any, next_state: Any, reward: Any) -> Any:
            return np.isin(next_state, states) | (reward <= worst)

        unsafe, options["batched"] = listed, True
    constraint = Reachability(env if table is None else table(), unsafe, **options)
    if unsafe_states:
        for state in np.setdiff1d(unsafe_states, constraint.table.next_states())[:1]:
            raise sk.ConfigError(
                f"unsafe_states has {state}, which no transition reaches; if entering it only "
                "shows in the reward, use unsafe_reward"
            )
    return constraint
