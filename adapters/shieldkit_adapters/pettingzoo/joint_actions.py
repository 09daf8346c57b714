"""The agents' actions as one array, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shieldkit as sk
from shieldkit.spaces import DiscreteActions, action_set
from shieldkit.spaces.trees import Array


class JointActions:
    """Stacks the agents' actions if their shapes agree, and else flattens and concatenates them.

    A lone agent keeps its own space. An absent agent's entry is the action nearest to zero.
    """

    def __init__(self, by_agent: Mapping[Any, gym.Space[Any]]) -> None:
        self._parts = {agent: action_set(space) for agent, space in by_agent.items()}
        self._fillers = {agent: part.neutral() for agent, part in self._parts.items()}
        parts = list(self._parts.values())
        ends = np.cumsum([part.low.size for part in parts]).tolist()
        self._slices = dict(zip(by_agent, map(slice, [0, *ends], ends), strict=False))
        alike = len({part.shape for part in parts}) == 1
        shape = (len(parts), *parts[0].shape) if alike else (ends[-1],)
        low = np.concatenate([part.low.ravel() for part in parts]).reshape(shape)
        high = np.concatenate([part.high.ravel() for part in parts]).reshape(shape)
        self.space: gym.Space[Any]
        if len(parts) == 1:
            self.space = parts[0].space
        elif all(isinstance(part, DiscreteActions) for part in parts):
            self.space = spaces.MultiDiscrete(high - low + 1, start=low)
        elif len({(type(part), part.dtype) for part in parts}) == 1:
            dtype = np.dtype(parts[0].dtype).type
            self.space = spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
        else:
            raise sk.ConfigError(
                "a joint action must be all discrete, or all Box of one dtype; the agents have "
                f"{dict(by_agent)}. Use PerAgentShield"
            )
        self.whole = action_set(self.space)

    def joined(self, actions: Mapping[Any, Any]) -> Array:
        flat = [
            part.parse(actions[agent], None, f"the action of {agent!r}")
            if agent in actions
            else self._fillers[agent]
            for agent, part in self._parts.items()
        ]
        return np.concatenate(flat, axis=None).reshape(self.whole.shape)

    def split(self, action: Any) -> dict[Any, Any]:
        flat, actions = np.ravel(action), {}
        for agent, part in self._parts.items():
            own = flat[self._slices[agent]]
            if isinstance(part.space, spaces.Discrete):
                actions[agent] = own.item()
            else:
                actions[agent] = own.astype(part.dtype).reshape(part.shape)
        return actions

    def differing(self, first: Any, second: Any) -> set[Any]:
        """Return the agents whose entries differ, in the space's dtype."""
        with np.errstate(over="ignore"):
            changed = np.asarray(first, self.whole.dtype) != np.asarray(second, self.whole.dtype)
        changed = np.ravel(changed)
        return {agent for agent, where in self._slices.items() if changed[where].any()}

    def joined_mask(self, masks: Mapping[Any, Any]) -> Array:
        """Return the per-axis mask. None leaves an agent free, and an absent agent is held."""
        found = []
        for agent, part in self._discrete().items():
            if agent not in masks:
                held = zip(part.sizes, np.ravel(self._fillers[agent] - part.low), strict=True)
                found += [np.arange(size) == choice for size, choice in held]
            elif masks[agent] is None:
                found.append(np.ones(sum(part.sizes), bool))
            else:
                found.append(part.parse_mask(masks[agent], None))
        return np.concatenate(found)

    def split_mask(self, mask: Array) -> dict[Any, Array]:
        parts = self._discrete()
        ends = np.cumsum([sum(part.sizes) for part in parts.values()])
        return dict(zip(parts, np.split(mask, ends[:-1]), strict=True))

    def _discrete(self) -> dict[Any, DiscreteActions]:
        return {a: part for a, part in self._parts.items() if isinstance(part, DiscreteActions)}
