"""Constraints that judge each agent's action by that agent's own observation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from pettingzoo.utils.wrappers import BaseParallelWrapper

import shieldkit as sk
from shieldkit.pickling import CloudPickled
from shieldkit.spaces import action_set, trees
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.own_mask import KEY
from shieldkit_adapters.pettingzoo import agents
from shieldkit_adapters.pettingzoo.agents import ByAgent, Parallel, Results

#: Each group's step calls the next group's, so Python's stack limits their number.
MAX_GROUPS = 128


class PerAgentShield(CloudPickled, BaseParallelWrapper[Any, Any, Any]):
    """Shields each agent by itself. Agents with the same spaces and constraints form one batch.

    Each agent that acted finds its `status` and executed `action` in `info["shield"]`.

    Args:
        constraints: As for `sk.wrap`, for every agent; or a dict of those by agent.
        publish_masks: Put the safe actions of each `Discrete` agent, as int8, in its
            `info["action_mask"]`, and in its observation if that has an `action_mask`.
        **options: Those of `sk.wrap`.

    Attributes:
        shields: Each agent's shield. The agents of a batch share one.
    """

    def __init__(
        self, env: Parallel, constraints: Any, *, publish_masks: bool = False, **options: Any
    ) -> None:
        self._known = agents.possible_agents(env)
        super().__init__(env)
        self._publish = publish_masks
        self._groups: list[_Group] = []
        inner: Any = env
        for members, source in _grouped(env, self._known, constraints):
            inner = _Group(env, inner, members, source, options)
            self._groups.append(inner)
        self.shields = {a: group.wrapper.shield for group in self._groups for a in group.members}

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
            if not isinstance(group.rows.single_action_space, spaces.Box):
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


class _Group:
    """Shields some agents, and hands all the actions on to the next group or the environment."""

    def __init__(
        self, env: Parallel, inner: Any, members: list[Any], source: Any, options: dict[str, Any]
    ) -> None:
        self.members = members
        self.rows = _AgentRows(env, inner, members)
        metadata = {"agents": members, **(options.get("metadata") or {})}
        self.wrapper = sk.wrap(self.rows, source, **{**options, "metadata": metadata})
        self._filler = action_set(self.rows.single_action_space).neutral()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self.rows.options = options
        self.wrapper.reset(seed=seed)
        self.wrapper.discard_next(self.rows.absent())
        return self.rows.results[0], self.rows.results[-1]

    def step(self, actions: ByAgent) -> Results:
        self.rows.actions = actions
        proposals = [actions.get(agent, self._filler) for agent in self.members]
        report = self.wrapper.step(proposals)[-1]["shield"]
        observations, rewards, terminated, truncated, infos = self.rows.results
        rewards, infos = dict(rewards), dict(infos)
        for row, agent in enumerate(self.members):
            if agent in actions:
                own = {key: trees.row(report[key], row) for key in report if key[0] != "_"}
                own["status"] = sk.Status(own["status"])
                infos[agent] = {**infos.get(agent, {}), "shield": own}
                if own["status"] and self.wrapper.penalty:
                    rewards[agent] = rewards.get(agent, 0.0) - self.wrapper.penalty
        return observations, rewards, terminated, truncated, infos


class _AgentRows(gym.vector.VectorEnv[Any, Any, Any]):
    """Agents as the rows of a next-step vector environment. An absent agent's row stays ended."""

    def __init__(self, env: Parallel, inner: Any, members: list[Any]) -> None:
        self._env, self._inner, self._members = env, inner, members
        self.num_envs = len(members)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = env.observation_space(members[0])
        self.single_action_space = env.action_space(members[0])
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._placeholder = agents.placeholder(self.single_observation_space)
        # What the group passes in and reads back, beside the vector interface.
        self.options: Any = None
        self.actions: ByAgent = {}
        self.results: Any = None

    def absent(self) -> Array:
        live = set(self._env.agents)
        return np.array([agent not in live for agent in self._members])

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.results = self._inner.reset(seed=seed, options=self.options)
        return self._as_rows(*self.results)

    def step(self, actions: Array) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        executed = {
            agent: trees.row(actions, row)
            for row, agent in enumerate(self._members)
            if agent in self.actions
        }
        self.results = self._inner.step(self.actions | executed)
        observations, rewards, terminated, truncated, infos = self.results
        batch, batch_infos = self._as_rows(observations, infos)
        # An agent that is live will act, whatever its flags say, so its row must be judged.
        gone = self.absent()
        cut = gone & self._column(truncated, False, bool)
        ended = gone & (self._column(terminated, False, bool) | ~cut)
        return batch, self._column(rewards, 0.0, float), ended, cut, batch_infos

    def _as_rows(self, observations: ByAgent, infos: ByAgent) -> tuple[Any, dict[str, Any]]:
        live = set(self._env.agents)
        if unseen := [a for a in self._members if a in live and a not in observations]:
            raise sk.InvalidInput(f"the environment gave no observation for the live {unseen}")
        seen = [observations.get(agent, self._placeholder) for agent in self._members]
        own = self._column(infos, {}, object)
        masks = list(map(agents.own_mask, seen, own))
        batch_infos = {"final_info": own}
        if any(present := [mask is not None for mask in masks]):
            batch_infos |= {KEY: np.fromiter(masks, object), f"_{KEY}": np.array(present)}
        return _stacked(self.single_observation_space, seen), batch_infos

    def _column(self, values: ByAgent, default: Any, dtype: type) -> Array:
        column: Array = np.fromiter((values.get(a, default) for a in self._members), dtype)
        return column


def _stacked(space: gym.Space[Any], values: list[Any]) -> Any:
    """Return a batch for the shield to validate. Gymnasium's `concatenate` would cast it."""
    if isinstance(space, spaces.Dict):
        return {key: _stacked(part, [one[key] for one in values]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stacked(part, [one[i] for one in values]) for i, part in enumerate(space))
    return values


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
        kind = env.observation_space(agent), env.action_space(agent), source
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
