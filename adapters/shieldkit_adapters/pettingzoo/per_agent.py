"""Constraints that judge each agent's action by that agent's own observation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from gymnasium import spaces

import shieldkit as sk
from shieldkit.spaces import DiscreteActions, action_set
from shieldkit.wrappers.own_mask import KEY
from shieldkit_adapters.pettingzoo import agents
from shieldkit_adapters.pettingzoo.agents import ByAgent, Parallel, Results
from shieldkit_adapters.pettingzoo.groups import Group
from shieldkit_adapters.pettingzoo.wrapper import ParallelShield

#: Each group's step calls the next group's, so Python's stack limits their number.
MAX_GROUPS = 128


class PerAgentShield(ParallelShield):
    """Shields each agent by itself. Agents with the same spaces and constraints form one batch.

    There may be up to 128 such batches. If one refuses, the environment is not stepped, and it
    must be reset, because other batches may already have committed and logged their actions.

    Args:
        env: A `ParallelEnv`. With a `violation` function or a constraint that learns from outcomes,
            it must return a last observation for an agent that leaves.
        constraints: As for `sk.wrap`, for every agent. A dict gives each agent its own.
        publish_masks: Put the safe actions of each `Discrete` agent, as int8, in its
            `info["action_mask"]`, and in its observation if that has an `action_mask`.
        **options: Those of `sk.wrap`.

    Attributes:
        shields: Each agent's shield. The agents of a batch share one.

    Examples:
        >>> import shieldkit as sk
        >>> from shieldkit_adapters.pettingzoo import PerAgentShield, WarehouseParallelEnv
        >>> straight = sk.allow(lambda view, action: action in (0, 1, 3, 5, 7))
        >>> fleet = PerAgentShield(WarehouseParallelEnv(taxis=2), [straight], publish_masks=True)
        >>> observations, infos = fleet.reset(seed=0)
        >>> int(infos["taxi_1"]["action_mask"].sum())
        5
    """

    def __init__(
        self, env: Parallel, constraints: Any, *, publish_masks: bool = False, **options: Any
    ) -> None:
        self._known = agents.possible_agents(env)
        super().__init__(env)
        self._publish = publish_masks
        self._groups: list[Group] = []
        inner: Any = env
        for members, source in _grouped(env, self._known, constraints):
            inner = Group(env, inner, members, source, options)
            self._groups.append(inner)
        self.shields = {a: group.wrapper.shield for group in self._groups for a in group.members}
        self._require_last_word(self.shields.values())

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        return self._published(*self._groups[-1].reset(seed, options))

    def step(self, actions: ByAgent) -> Results:
        proposals = agents.live_proposals(self.env, self._known, actions)
        observations, rewards, terminated, truncated, infos = self._groups[-1].step(proposals)
        observations, infos = self._published(observations, infos)
        return observations, rewards, terminated, truncated, infos

    def action_masks(self) -> ByAgent:
        """Return the safe choices of each live agent with discrete actions, as int8."""
        live = set(self.env.agents)
        masks: ByAgent = {}
        for group in self._groups:
            if isinstance(group.wrapper.shield.actions, DiscreteActions):
                rows = zip(group.members, group.wrapper.action_masks().astype(np.int8), strict=True)
                masks |= {agent: mask for agent, mask in rows if agent in live}
        return masks

    def close(self) -> None:
        with ExitStack() as closing:
            for group in self._groups:
                closing.callback(group.wrapper.close)
            self.env.close()

    def _published(self, observations: ByAgent, infos: ByAgent) -> tuple[ByAgent, ByAgent]:
        if not self._publish:
            return observations, infos
        observations, infos = dict(observations), dict(infos)
        for agent, mask in self.action_masks().items():
            if isinstance(self.action_space(agent), spaces.Discrete):
                infos[agent] = {**infos.get(agent, {}), KEY: mask}
                if isinstance(seen := observations[agent], Mapping) and KEY in seen:
                    observations[agent] = {**seen, KEY: mask.astype(np.asarray(seen[KEY]).dtype)}
        return observations, infos


def _grouped(env: Parallel, known: list[Any], constraints: Any) -> list[tuple[list[Any], Any]]:
    """Return the agents that can share a batch, with their constraints."""
    if not isinstance(constraints, Mapping):
        shared = list(constraints) if isinstance(constraints, Iterator) else constraints
        constraints = dict.fromkeys(known, shared)
    if wrong := sorted(constraints.keys() ^ set(known), key=str):
        raise sk.ConfigError(
            f"the constraints must name each of {known} and no other; check {wrong}, and give [] "
            "to an agent that has none"
        )
    kinds: list[Any] = []
    groups: list[tuple[list[Any], Any]] = []
    for agent in known:
        source = constraints[agent]
        actions = action_set(env.action_space(agent))
        bounds = actions.low.tolist(), actions.high.tolist()  # `Box` calls close bounds equal
        kind = env.observation_space(agent), actions.space, bounds, source
        if kind not in kinds:
            if len(kinds) == MAX_GROUPS:
                raise sk.ConfigError(
                    f"the agents have over {MAX_GROUPS} different spaces or constraints; give "
                    "similar agents the same constraint objects"
                )
            kinds.append(kind)
            groups.append(([], source))
        groups[kinds.index(kind)][0].append(agent)
    return groups
