"""Constraints that judge all the agents' actions together."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shieldkit as sk
from shieldkit.layers import wrapped_by
from shieldkit.spaces import DiscreteActions
from shieldkit.wrappers.own_mask import KEY
from shieldkit_adapters.pettingzoo import agents
from shieldkit_adapters.pettingzoo.agents import ByAgent, Parallel, Results
from shieldkit_adapters.pettingzoo.joint_actions import joint_actions
from shieldkit_adapters.pettingzoo.wrapper import ParallelShield, naming, reported

_VERIFIED_REPLACEMENTS = sk.Status.CORRECTED, sk.Status.RELAXED


class JointShield(ParallelShield):
    """Shields the joint action, in which `action[i]` belongs to `possible_agents[i]`.

    Actions that are all discrete, or all `Box` of one float dtype, form one array. Those of
    different shapes are flattened and concatenated. Any others form a `Tuple` by agent, and a lone
    agent keeps its own space.

    An absent agent's entry is the action nearest to zero. It is never executed, so have your rules
    ignore it. A correction that is safe only through such an entry raises `UnsafeSetup`.

    An agent's status is `CORRECTED` only if its own action was replaced.

    Args:
        env: A `ParallelEnv`.
        constraints: As for `sk.wrap`.
        use_state: Whether constraints see `env.state()`. By default they do if there is a
            `state_space`. Otherwise they see a dict with `observations`, a tuple by agent, and
            `live`, a flag for each.
        **options: Those of `sk.wrap`.

    Attributes:
        shield: The team's shield.

    Examples:
        >>> from shieldkit_adapters.pettingzoo import JointShield, WarehouseParallelEnv
        >>> from shieldkit_plugins import Clearance
        >>> fleet = WarehouseParallelEnv(size=21, taxis=4)
        >>> fleet = JointShield(fleet, [Clearance(fleet)])
        >>> _ = fleet.reset(seed=0)
        >>> right = dict.fromkeys(fleet.agents, 3)
        >>> sum(fleet.step(right)[-1]["taxi_0"]["fleet_crashes"] for _ in range(30))
        0
    """

    def __init__(
        self, env: Parallel, constraints: Any, *, use_state: bool | None = None, **options: Any
    ) -> None:
        self._known = agents.possible_agents(env)
        super().__init__(env)
        if isinstance(constraints, Mapping):
            raise sk.ConfigError(
                "JointShield takes one list of constraints; for a dict by agent, use PerAgentShield"
            )
        if use_state and not hasattr(env, "state_space"):
            raise sk.ConfigError("use_state needs an environment with state() and a state_space")
        use_state = hasattr(env, "state_space") if use_state is None else use_state
        self._team = _Team(env, self._known, use_state)
        self._wrapper = sk.wrap(self._team, constraints, **naming(self._known, options))
        self._team.wrapper = self._wrapper
        self.shield = self._wrapper.shield
        self._require_last_word([self.shield])

    @property
    def decision(self) -> sk.Decision | None:
        """The latest joint decision, with its reasons."""
        return self._wrapper.decision

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._wrapper.reset(seed=seed, options=options)
        return self._team.results[0], self._team.results[-1]

    def step(self, actions: ByAgent) -> Results:
        proposals, joint = agents.live_proposals(self.env, self._known, actions), self._team.actions
        proposal = joint.joined(proposals)
        self._team.rehearse(proposal)
        report = self._wrapper.step(proposal)[-1]["shield"]
        decision = self.decision
        assert decision is not None
        executed, replaced = joint.split(decision.action), set(proposals)
        if decision.status in _VERIFIED_REPLACEMENTS:
            chosen = decision.would_execute if self.shield.shadow else decision.action
            replaced = joint.differing(decision.proposal, chosen)
        reports = {}
        for agent in proposals:
            # A broken soft constraint is the whole team's, whoever's action was changed.
            told = agent in replaced or decision.status == sk.Status.RELAXED
            status = decision.status if told else sk.Status.PASSED
            reports[agent] = {**report, "status": status, "action": executed[agent]}
            if "replaced" in report:
                reports[agent]["replaced"] = decision.replaced and agent in replaced
        return reported(self._team.results, reports, self._wrapper.penalty)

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
    action_masks = None  # a parallel environment's own would answer by agent

    def __init__(self, env: Parallel, known: list[Any], use_state: bool) -> None:
        self._env, self._known, self._use_state = env, known, use_state
        self.actions = joint_actions({agent: env.action_space(agent) for agent in known})
        self.action_space = self.actions.space
        if use_state:
            self.observation_space = env.state_space  # type: ignore[attr-defined]
        else:
            each = spaces.Tuple(map(env.observation_space, known))
            parts = {"live": spaces.MultiBinary(len(known)), "observations": each}
            self.observation_space = spaces.Dict(parts)
            self._placeholders = agents.placeholder(each)
        self.results: Any = None
        self._harmless: Any = None  # a correction that is safe without its absent entries

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.results = self._env.reset(seed=seed, options=options)
        return self._joined(*self.results)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        absent = self._absent_moved(self.wrapper.decision)
        if absent and (self._harmless is None or self.actions.differing(action, self._harmless)):
            raise _counting_on(absent)
        executed = self._live(action)
        self.results = observations, rewards, _, truncated, infos = self._env.step(executed)
        observation, info = self._joined(observations, infos)
        over = not self._env.agents
        cut = over and any(truncated.values())
        return observation, float(sum(rewards.values())), over and not cut, cut, info

    def close(self) -> None:
        self._env.close()

    def rehearse(self, proposal: Any) -> None:
        """Raise if the correction would be safe only through the entry of an absent agent.

        This comes before the decision, which moves constraints' state on and is logged as executed.
        A mask holds absent agents' discrete entries, so they need no rehearsal.
        """
        self._harmless = None
        if self._all_live() or isinstance(self.actions.whole, DiscreteActions):
            return
        trial = self._trial(proposal)
        if trial is not None and (absent := self._absent_moved(trial)):
            real = self._trial(self.actions.joined(self._live(trial.action)))
            if real is None or real.replaced:
                raise _counting_on(absent)
            self._harmless = trial.action

    def _trial(self, action: Any) -> sk.Decision | None:
        observation = self.wrapper.current_observation
        try:
            return self.wrapper.shield.filter(observation, action, commit=False)
        except sk.ShieldError:
            return None  # the step itself raises, and logs the refusal

    def _absent_moved(self, decision: sk.Decision | None) -> set[Any]:
        """Return the absent agents whose entries a correction has changed."""
        assert decision is not None
        corrected = decision.status in _VERIFIED_REPLACEMENTS
        if self._all_live() or not corrected or self.wrapper.shield.shadow:
            return set()
        real = self.actions.joined(self._live(decision.action))
        return self.actions.differing(decision.action, real)

    def _all_live(self) -> bool:
        return len(self._env.agents) == len(self._known)

    def _live(self, action: Any) -> ByAgent:
        each = self.actions.split(action)
        return {agent: each[agent] for agent in self._env.agents}

    def _joined(self, observations: ByAgent, infos: ByAgent) -> tuple[Any, dict[str, Any]]:
        live = agents.observed(observations, self._env.agents)
        info: dict[str, Any] = {"agents": infos}
        if self.actions.whole.sizes:
            masks = {a: agents.own_mask(seen, infos.get(a, {})) for a, seen in live.items()}
            if not self._all_live() or any(mask is not None for mask in masks.values()):
                info[KEY] = self.actions.joined_mask(masks)
        if self._use_state:
            return self._env.state(), info
        each = tuple(
            filler if (seen := observations.get(agent)) is None else seen
            for agent, filler in zip(self._known, self._placeholders, strict=True)
        )
        flags = np.array([agent in live for agent in self._known], np.int8)
        return {"live": flags, "observations": each}, info


wrapped_by.register(_Team, attrgetter("_env"))


def _counting_on(absent: set[Any]) -> sk.UnsafeSetup:
    return sk.UnsafeSetup(
        f"the correction counts on {sorted(absent, key=str)}, who will not act; have the "
        "constraints ignore the entries of agents that are not live"
    )
