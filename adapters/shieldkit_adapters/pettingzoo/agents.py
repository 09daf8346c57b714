"""Reading a parallel environment's agents: who is there, what each proposes and may do."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from pettingzoo import ParallelEnv

import shieldkit as sk
from shieldkit.spaces.numbers import show
from shieldkit.wrappers.own_mask import KEY

ByAgent = dict[Any, Any]
Parallel = ParallelEnv[Any, Any, Any]
Results = tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]


def possible_agents(env: Any) -> list[Any]:
    """Return every agent that may ever act, or raise if the shield cannot serve `env`."""
    if not isinstance(env, ParallelEnv):
        raise sk.ConfigError(
            f"expected a PettingZoo ParallelEnv; received {show(env)}. Convert an AEC environment "
            "with pettingzoo.utils.aec_to_parallel"
        )
    if not getattr(env, "possible_agents", None):
        raise sk.ConfigError("the shield must know every agent beforehand; set possible_agents")
    return list(env.possible_agents)


def live_proposals(env: Parallel, known: list[Any], actions: Any) -> ByAgent:
    """Return a proposal for each live agent. Those for absent agents are dropped, unjudged."""
    if not isinstance(actions, Mapping):
        raise sk.InvalidInput(f"the actions must be a dict by agent; received {show(actions)}")
    live = getattr(env, "agents", ())
    if not live:
        raise sk.InvalidInput("no agent is live; call reset() first")
    if strangers := {*actions, *live}.difference(known):
        raise sk.InvalidInput(f"{show(sorted(strangers, key=str))} are not among possible_agents")
    if missing := [agent for agent in live if agent not in actions]:
        raise sk.InvalidInput(f"every live agent needs an action; there is none for {missing}")
    return {agent: actions[agent] for agent in live}


def observed(observations: ByAgent, wanted: list[Any]) -> ByAgent:
    """Return these agents' observations. Nothing may stand in for one that will be judged."""
    if unseen := [agent for agent in wanted if observations.get(agent) is None]:
        raise sk.InvalidInput(
            f"the environment gave no observation for {unseen}; it must return one for each agent "
            "that is live or has just left"
        )
    return {agent: observations[agent] for agent in wanted}


def own_mask(observation: Any, info: Mapping[str, Any]) -> Any:
    """Return the mask in an agent's info, else that in its observation, else None."""
    if KEY in info:
        return info[KEY]
    keyed = hasattr(observation, "keys") and isinstance(observation, Mapping)  # the second is slow
    return observation.get(KEY) if keyed else None


def placeholder(space: gym.Space[Any]) -> Any:
    """Return a fixed member of the space, to stand for an agent that has not been seen."""
    space = copy.deepcopy(space)
    space.seed(0)
    return space.sample()
