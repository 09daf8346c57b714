"""The agents' actions as one action, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shieldkit.spaces import DiscreteActions, MixedActions, action_set, trees
from shieldkit.spaces.trees import Array


def joint_actions(by_agent: Mapping[Any, gym.Space[Any]]) -> JointActions:
    """Return how these agents' actions are joined: in one array if they can be, else a tuple."""
    parts = [action_set(space) for space in by_agent.values()]
    kinds = {None if isinstance(part, DiscreteActions) else part.dtype.name for part in parts}
    stacked = len(kinds) == 1 and not any(part.mixed for part in parts)
    return (JointActions if stacked else TupledActions)(by_agent)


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
        self._alike = len({part.shape for part in parts}) == 1
        self._numbers = all(isinstance(space, spaces.Discrete) for space in by_agent.values())
        own = list(by_agent.values())
        self.space = own[0] if len(own) == 1 else self._joint_space(own)
        self.whole = action_set(self.space)

    def joined(self, actions: Mapping[Any, Any]) -> Any:
        each = [
            part.parse_one(actions[agent], f"the action of {agent!r}")
            if agent in actions
            else self._fillers[agent]
            for agent, part in self._parts.items()
        ]
        if len(each) == 1:
            return each[0]
        return np.array(each) if self._alike else np.concatenate(each, axis=None)

    def split(self, action: Any) -> dict[Any, Any]:
        flat, actions = np.asarray(action).ravel(), {}
        if self._numbers:
            return dict(zip(self._parts, flat.tolist(), strict=True))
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
        return self._owners(changed.ravel())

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

    def _joint_space(self, own: list[gym.Space[Any]]) -> gym.Space[Any]:
        parts = list(self._parts.values())
        shape = (len(parts), *parts[0].shape) if self._alike else (-1,)
        low = np.concatenate([part.low.ravel() for part in parts]).reshape(shape)
        high = np.concatenate([part.high.ravel() for part in parts]).reshape(shape)
        if all(isinstance(part, DiscreteActions) for part in parts):
            return spaces.MultiDiscrete(high - low + 1, start=low)
        dtype = np.dtype(parts[0].dtype).type
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)

    def _owners(self, flags: Array) -> set[Any]:
        listed = flags.tolist()
        return {agent for agent, where in self._slices.items() if any(listed[where])}

    def _discrete(self) -> dict[Any, DiscreteActions]:
        return {a: part for a, part in self._parts.items() if isinstance(part, DiscreteActions)}


class TupledActions(JointActions):
    """Actions that no one array can hold, as a `Tuple` by agent. A lone agent keeps its space."""

    whole: MixedActions

    def _joint_space(self, own: list[gym.Space[Any]]) -> gym.Space[Any]:
        return spaces.Tuple(own)

    def joined(self, actions: Mapping[Any, Any]) -> Any:
        flat = [
            part.flatten(actions[agent], None, f"the action of {agent!r}")
            if agent in actions
            else self._fillers[agent]
            for agent, part in self._parts.items()
        ]
        return self.whole.value_one(np.concatenate(flat, axis=None, dtype=np.float64))

    def split(self, action: Any) -> dict[Any, Any]:
        each = [action] if len(self._parts) == 1 else action
        return dict(zip(self._parts, trees.copy(tuple(each)), strict=True))

    def differing(self, first: Any, second: Any) -> set[Any]:
        pair = self.whole.flatten_each((first, second), "the action")
        with np.errstate(over="ignore"):
            pair = np.where(self.whole.single, pair.astype(np.float32), pair)
        return self._owners(pair[0] != pair[1])

    def joined_mask(self, masks: Mapping[Any, Any]) -> Array:
        found = [
            np.ones(sum(part.sizes), bool)
            if masks.get(agent) is None
            else part.parse_mask(masks[agent], None)
            for agent, part in self._parts.items()
            if part.sizes
        ]
        return np.concatenate(found)
