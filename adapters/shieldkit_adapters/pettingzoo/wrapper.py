"""What the per-agent and the joint wrapper share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

import shieldkit as sk
from shieldkit.pickling import CloudPickled
from shieldkit_adapters.pettingzoo.agents import ByAgent, Results


class ParallelShield(CloudPickled, BaseParallelWrapper[Any, Any, Any]):
    """A wrapper that has the last word on what its environment executes."""

    _enforces: bool

    def _require_last_word(self, shields: Iterable[sk.Shield]) -> None:
        """Raise if another wrapper could replace what these shields have verified."""
        self._enforces = not all(shield.shadow for shield in shields)
        inner: Any = self.env
        while self._enforces and inner is not None:
            if isinstance(inner, ParallelShield) and inner._enforces:
                raise sk.UnsafeSetup(
                    f"the inner {type(inner).__name__} could replace an action after this "
                    f"{type(self).__name__} has verified it; give all the constraints to one of "
                    "them, or give one shadow=True"
                )
            inner = getattr(inner, "env", None)


def naming(agents: list[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Return `sk.wrap`'s options, with the agents listed in the log's start record."""
    return {**options, "metadata": {"agents": agents, **(options.get("metadata") or {})}}


def reported(results: Results, reports: ByAgent, penalty: float) -> Results:
    """Return a step's results with each report in its agent's info, and the penalties charged."""
    observations, rewards, terminated, truncated, infos = results
    rewards, infos = dict(rewards), dict(infos)
    for agent, report in reports.items():
        infos[agent] = {**infos.get(agent, {}), "shield": report}
        if penalty and report["status"]:
            rewards[agent] = rewards.get(agent, 0.0) - penalty
    return observations, rewards, terminated, truncated, infos
