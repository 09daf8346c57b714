"""Constraints that judge all the agents' actions together."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo.utils.wrappers import BaseParallelWrapper

import shieldkit as sk
from shieldkit.pickling import CloudPickled
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.wrappers.own_mask import KEY
from shieldkit_adapters.pettingzoo import agents
from shieldkit_adapters.pettingzoo.agents import ByAgent, Parallel, Results
from shieldkit_adapters.pettingzoo.joint_actions import JointActions


class JointShield(CloudPickled, BaseParallelWrapper[Any, Any, Any]):
    """Shields the joint action, in which `action[i]` belongs to `possible_agents[i]`.

    Each agent that acted finds its `status` and executed `action` in `info["shield"]`. The status
    is `CORRECTED`, and the penalty is charged, only where that agent's own action was replaced.

    Args:
        constraints: As for `sk.wrap`.
        use_state: Whether constraints see `env.state()`; by default, if there is a `state_space`.
            If not, they see a dict: `observations`, a tuple by agent, and `live`, a flag for each.
        **options: Those of `sk.wrap`.
    """

    def __init__(
        self, env: Parallel, constraints: Any, *, use_state: bool | None = None, **options: Any
    ) -> None:
        self._known = agents.possible_agents(env)
        super().__init__(env)
        if use_state and not hasattr(env, "state_space"):
            raise sk.ConfigError("use_state needs an environment with state() and a state_space")
        use_state = hasattr(env, "state_space") if use_state is None else use_state
        self._team = _Team(env, self._known, use_state)
        options["metadata"] = {"agents": self._known, **(options.get("metadata") or {})}
        self._wrapper = self._team.wrapper = sk.wrap(self._team, constraints, **options)
        self.shield = self._wrapper.shield

    @property
    def decision(self) -> sk.Decision | None:
        """The latest joint decision, with its reasons."""
        return self._wrapper.decision

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._wrapper.reset(seed=seed, options=options)
        return self._team.results[0], self._team.results[-1]

    def step(self, actions: ByAgent) -> Results:
        proposals, joint = agents.live_proposals(self.env, self._known, actions), self._team.actions
        report = self._wrapper.step(joint.joined(proposals))[-1]["shield"]
        observations, rewards, terminated, truncated, infos = self._team.results
        rewards, infos, decision = dict(rewards), dict(infos), self.decision
        assert decision is not None
        executed, replaced = joint.split(decision.action), set(proposals)
        if decision.status == sk.Status.CORRECTED:
            chosen = decision.would_execute if self.shield.shadow else decision.action
            replaced = joint.differing(decision.proposal, chosen)
        for agent in proposals:
            status = decision.status if agent in replaced else sk.Status.PASSED
            own = {**report, "status": status, "action": executed[agent]}
            infos[agent] = {**infos.get(agent, {}), "shield": own}
            if status and self._wrapper.penalty:
                rewards[agent] = rewards.get(agent, 0.0) - self._wrapper.penalty
        return observations, rewards, terminated, truncated, infos

    def action_masks(self) -> ByAgent:
        """Return each live agent's choices that occur in some safe joint action, as int8.

        It is advice: two agents may each follow theirs and be corrected all the same.
        """
        masks = self._team.actions.split_mask(self._wrapper.action_masks().astype(np.int8))
        return {agent: masks[agent] for agent in self.env.agents}

    def close(self) -> None:
        self._wrapper.close()


class _Team(gym.Env[Any, Any]):
    """All the agents as one. The reward is their sum, and `info["agents"]` holds their infos."""

    wrapper: sk.ShieldWrapper

    def __init__(self, env: Parallel, known: list[Any], use_state: bool) -> None:
        self._env, self._known, self._use_state = env, known, use_state
        self.actions = JointActions({agent: env.action_space(agent) for agent in known})
        self.action_space = self.actions.space
        if use_state:
            self.observation_space = env.state_space  # type: ignore[attr-defined]
        else:
            each = spaces.Tuple(map(env.observation_space, known))
            parts = {"live": spaces.MultiBinary(len(known)), "observations": each}
            self.observation_space = spaces.Dict(parts)
            self._placeholders = agents.placeholder(each)
        if hasattr(env.unwrapped, "site"):
            self.site = env.unwrapped.site  # for `Clearance`
        self.results: Any = None
        self._judged: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.results = self._env.reset(seed=seed, options=options)
        return self._joined(*self.results)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        each = self.actions.split(action)
        executed = {agent: each[agent] for agent in self._env.agents}
        if len(executed) < len(each):
            self._require_safe_without_absent(action, self.actions.joined(executed))
        self.results = observations, rewards, _, truncated, infos = self._env.step(executed)
        observation, info = self._joined(observations, infos)
        over = not self._env.agents
        cut = over and any(truncated.values())
        return observation, float(sum(rewards.values())), over and not cut, cut, info

    def close(self) -> None:
        self._env.close()

    def _require_safe_without_absent(self, verified: Any, real: Any) -> None:
        """Raise if a correction was safe only through the entry of an agent that will not act."""
        shield, decision = self.wrapper.shield, self.wrapper.decision
        assert decision is not None
        if shield.shadow or decision.status != sk.Status.CORRECTED:
            return
        absent = self.actions.differing(verified, real)
        if absent and shield.filter(self._judged, real, commit=False).status:
            raise sk.NoSafeAction(
                f"the correction counts on {sorted(absent, key=str)}, who will not act; have the "
                "constraints ignore the entries of agents that are not live"
            )

    def _joined(self, observations: ByAgent, infos: ByAgent) -> tuple[Any, dict[str, Any]]:
        live = self._env.agents
        if unseen := [agent for agent in live if agent not in observations]:
            raise sk.InvalidInput(f"the environment gave no observation for the live {unseen}")
        info: dict[str, Any] = {"agents": infos}
        if isinstance(self.actions.whole, DiscreteActions):
            masks = {a: agents.own_mask(observations[a], infos.get(a, {})) for a in live}
            if len(live) < len(self._known) or any(mask is not None for mask in masks.values()):
                info[KEY] = self.actions.joined_mask(masks)
        observation: Any
        if self._use_state:
            observation = self._env.state()
        else:
            each = tuple(map(observations.get, self._known, self._placeholders))
            flags = np.array([agent in live for agent in self._known], np.int8)
            observation = {"live": flags, "observations": each}
        self._judged = trees.copy(observation)
        return observation, info
