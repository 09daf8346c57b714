"""Agents that one shield decides as a batch."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

import shieldkit as sk
from shieldkit.spaces import MixedActions, action_set, trees
from shieldkit.spaces.layout import from_parts, parts_of
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.own_mask import KEY
from shieldkit.wrappers.views import VectorView
from shieldkit_adapters.pettingzoo import agents
from shieldkit_adapters.pettingzoo.agents import ByAgent, Parallel, Results
from shieldkit_adapters.pettingzoo.wrapper import naming, reported


class Group:
    """Shields some agents, and hands all the actions on to `inner`: the next group, or `env`."""

    def __init__(
        self, env: Parallel, inner: Any, members: list[Any], source: Any, options: dict[str, Any]
    ) -> None:
        self.members = members
        self._rows = _AgentRows(env, inner, members)
        self.wrapper = sk.wrap(self._rows, source, **naming(members, options))
        self._actions = action_set(self._rows.single_action_space)
        self._filler = self._actions.value_one(self._actions.neutral())

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._rows.options = options
        self.wrapper.reset(seed=seed)
        self.wrapper.discard_next(self._rows.absent())
        return self._rows.results[0], self._rows.results[-1]

    def step(self, actions: ByAgent) -> Results:
        self._rows.pending = actions
        self._rows.watched = self.wrapper.violation is not None or self.wrapper.shield.observes
        proposals = [actions.get(agent, self._filler) for agent in self.members]
        try:
            if isinstance(space := self._actions, MixedActions):
                proposals = space.value(space.flatten_each(proposals, "the action"))
            infos = self.wrapper.step(proposals)[-1]
        except sk.ShieldError as error:
            if self._rows.pending:  # else it came from further in
                self._name_the_agent(error, actions)
            raise
        rows = zip(self.members, infos, strict=True)
        reports = {agent: info["shield"] for agent, info in rows if agent in actions}
        return reported(self._rows.results, reports, self.wrapper.penalty)

    def _name_the_agent(self, error: sk.ShieldError, actions: ByAgent) -> None:
        """The shield speaks of rows, which the caller has never seen."""
        acting = [agent for agent in self.members if agent in actions]
        if isinstance(error, sk.InvalidInput):
            for agent in acting:
                self._actions.flatten(actions[agent], None, f"the action of {agent!r}")
        elif isinstance(error.decision, sk.Decisions):
            statuses = zip(acting, error.decision.status, strict=True)
            if refused := [agent for agent, status in statuses if status == sk.Status.REFUSED]:
                error.args = (f"refused for {refused}; {error}",)


class _AgentRows(VectorView):
    """Agents as the rows of a next-step vector environment. An absent agent's row stays ended.

    Attributes:
        watched: Whether anything looks at the observation that follows an agent's last action.
        options: What the next `reset` passes on.
        pending: Every live agent's action, until `step` passes them on.
        results: What `inner` last returned.
    """

    action_masks = None  # a parallel environment's own would answer by agent, and not by row

    def __init__(self, env: Parallel, inner: Any, members: list[Any]) -> None:
        own = env.observation_space(members[0]), env.action_space(members[0])
        super().__init__(inner, len(members), *own, AutoresetMode.NEXT_STEP)
        self._parallel, self._members = env, members
        self._placeholder = agents.placeholder(self.single_observation_space)
        self.watched = False
        self.options: Any = None
        self.pending: ByAgent = {}
        self.results: Any = None

    def absent(self) -> Array:
        live = set(self._parallel.agents)
        return np.array([agent not in live for agent in self._members])

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.results = observations, infos = self.env.reset(seed=seed, options=self.options)
        return self._as_rows(observations, infos, {})

    def step(self, actions: Any) -> Any:
        everyone, self.pending = self.pending, {}
        rows = zip(self._members, trees.rows(actions), strict=True)
        executed = {agent: action for agent, action in rows if agent in everyone}
        self.results = self.env.step(everyone | executed)
        observations, rewards, terminated, truncated, infos = self.results
        batch, batch_infos = self._as_rows(observations, infos, executed if self.watched else {})
        # An agent that is live will act, whatever its flags say, so its row must be judged.
        live, (ended, cut) = set(self._parallel.agents), np.zeros((2, self.num_envs), bool)
        for row, agent in enumerate(self._members):
            if agent not in live:
                cut[row] = was_cut = bool(truncated.get(agent))
                ended[row] = terminated.get(agent) or not was_cut
        earned = np.fromiter([rewards.get(agent, 0.0) for agent in self._members], float)
        return batch, earned, ended, cut, batch_infos

    def _as_rows(
        self, observations: ByAgent, infos: ByAgent, acted: ByAgent
    ) -> tuple[Any, list[dict[str, Any]]]:
        needed = {*self._parallel.agents, *acted}
        observed = agents.observed(observations, [a for a in self._members if a in needed])
        seen, rows = [], []
        for agent in self._members:
            seen.append(observation := observed.get(agent, self._placeholder))
            rows.append(row := {"final_info": (info := infos.get(agent, {}))})
            if (mask := agents.own_mask(observation, info)) is not None:
                row[KEY] = mask
        return _stacked(self.single_observation_space, seen), rows


def _stacked(space: gym.Space[Any], values: list[Any]) -> Any:
    """Return a batch for the shield to validate. Gymnasium's `concatenate` would cast it."""
    if (parts := parts_of(space)) is None:
        return values
    each = {key: _stacked(part, [one[key] for one in values]) for key, part in parts.items()}
    return from_parts(space, each)
