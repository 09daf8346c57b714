"""What the per-agent and the joint wrapper share."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from pettingzoo.utils.conversions import (
    aec_to_parallel_wrapper,
    parallel_to_aec_wrapper,
    turn_based_aec_to_parallel_wrapper,
)
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

import shieldkit as sk
from shieldkit.layers import layers, wrapped_by
from shieldkit.pickling import CloudPickled
from shieldkit.wrappers.step_watch import step_methods
from shieldkit_adapters.pettingzoo.agents import ByAgent, Results

wrapped_by.register(BaseParallelWrapper | BaseWrapper | parallel_to_aec_wrapper, attrgetter("env"))
wrapped_by.register(
    aec_to_parallel_wrapper | turn_based_aec_to_parallel_wrapper, attrgetter("aec_env")
)
step_methods.register(BaseParallelWrapper, lambda layer: ("step",))


class ParallelShield(CloudPickled, BaseParallelWrapper[Any, Any, Any]):
    """A wrapper that has the last word on what its environment executes."""

    _enforces: bool

    def _require_last_word(self, shields: Iterable[sk.Shield]) -> None:
        """Raise if another wrapper could replace what these shields have verified."""
        self._enforces = not all(shield.shadow for shield in shields)
        for inner in layers(self.env) if self._enforces else ():
            if isinstance(inner, ParallelShield) and inner._enforces:
                raise sk.UnsafeSetup(
                    f"the inner {type(inner).__name__} could replace an action after this "
                    f"{type(self).__name__} has verified it; give all the constraints to one of "
                    "them, or give one shadow=True"
                )


def naming(agents: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `sk.wrap`'s options, with the agents listed in the log's start record."""
    return {**options, "metadata": {"agents": agents, **(options.get("metadata") or {})}}


def reported(results: Results, reports: ByAgent, penalty: float) -> Results:
    """Return a step's results with each report in its agent's info, and the penalties charged."""
    observations, rewards, terminated, truncated, infos = results
    rewards, infos = dict(rewards), dict(infos)
    for agent, report in reports.items():
        info = infos.get(agent, {})
        if "shield" in info and info["shield"]["status"]:  # an inner shield has the last word
            report = {**report, "action": info["shield"]["action"]}
        infos[agent] = {**info, "shield": report}
        if penalty and report.get("replaced", report["status"]):
            rewards[agent] = rewards.get(agent, 0.0) - penalty
    return observations, rewards, terminated, truncated, infos
