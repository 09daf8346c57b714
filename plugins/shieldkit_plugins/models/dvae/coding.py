"""Between a log's observations and actions, and the standardised rows that the network reads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from shieldkit import InvalidInput, Transitions
from shieldkit.spaces import (
    Actions,
    DiscreteActions,
    MixedActions,
    action_set,
    observation_set,
    trees,
)
from shieldkit.spaces.layout import Layout, Space
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.fitting.features import action_features, discrete_axes, standardised
from shieldkit_plugins.models.fitting.split import shows_dynamics

# A value that lies this many of its element's usual ranges outside that range is refused.
_WILD = 20


@dataclass(frozen=True)
class Coding:
    """A *state* is an observation as a row of n numbers, with `Discrete` parts one-hot.

    Attributes:
        mean, factor: Standardise a state, [n]. The factor is 0 where the log never varies.
        least, most: The range that the log covers, [n].
        whole: Where the log holds only whole numbers, [n]. Predictions are rounded there.
        action_mean, action_factor: Standardise an action's features, which makes them *controls*.
        tried: The least and the most of each control in the log, [2, m].
    """

    observation_space: Space
    action_space: Space
    mean: Array
    factor: Array
    least: Array
    most: Array
    whole: Array
    action_mean: Array
    action_factor: Array
    tried: Array

    @classmethod
    def of(cls, log: Transitions, rows: Array) -> Coding:
        """Measure a log. Only `rows` set the range, so that the others can test it."""
        space = log.observation_space
        layout, regular = Layout(space, one_hot=True), shows_dynamics(log)
        before, after = layout.flatten(log.observations), layout.flatten(log.next_observations)
        last = np.append(np.diff(log.episodes) > 0, True)
        states = np.concatenate([before, after[last & regular]])
        steps = np.append(np.arange(len(log)), np.flatnonzero(last & regular))
        _require_no_glitch(states, steps, layout.bounds)
        _, mean, factor = standardised(states)
        covered = np.concatenate([before[rows], after[rows[regular[rows]]]])
        taken = action_features(action_set(log.action_space), log.actions, skip=0)
        _, action_mean, action_factor = standardised(taken)
        action_factor[action_factor == 0] = 1  # so that a choice never taken still shows
        tried = (taken[rows] - action_mean) * action_factor
        return cls(
            space,
            log.action_space,
            mean,
            factor,
            covered.min(axis=0),
            covered.max(axis=0),
            (states == np.rint(states)).all(axis=0),
            action_mean,
            action_factor,
            np.stack([tried.min(axis=0), tried.max(axis=0)]),
        )

    @cached_property
    def actions(self) -> Actions:
        return action_set(self.action_space)

    @cached_property
    def deviation(self) -> Array:
        """Each element's standard deviation in the log, [n]."""
        return np.divide(1.0, self.factor, out=np.zeros_like(self.factor), where=self.factor > 0)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.observation_space, one_hot=True)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Those of the space's bounds that the log rests against, and infinity for the others.

        To hold a prediction inside any other would hide the very crash that the bound stands for.
        """
        low, high = self.layout.bounds
        return np.where(self.least == low, low, -np.inf), np.where(self.most == high, high, np.inf)

    def states(self, observations: Any) -> Array:
        """Check a batch of observations, and return [B, n]."""
        layout = self.layout
        rows = type(observations) is np.ndarray and observations.shape[1:] == (layout.size,)
        if not (layout.flat and rows):
            valid = self._observations
            observations = valid.many(observations, valid.batch_size(observations, True) or 0)
        return layout.flatten(observations)

    def standard(self, states: Array) -> Array:
        scaled: Array = (states - self.mean) * self.factor
        return scaled

    def controls(self, actions: Any, size: int) -> Array:
        """Check a batch of actions, and return their standardised features."""
        nested = isinstance(actions, dict | tuple) or np.shape(actions)[1:] != self.actions.shape
        actions = (self.actions.flatten if nested else self.actions.parse)(
            actions, size, "the actions"
        )
        if self._table is not None and actions.dtype.kind != "f":
            rows: Array = self._table[actions - self.actions.low]
            return rows
        return self.features(actions)

    def features(self, actions: Any) -> Array:
        """As `controls`, for actions that are known to be valid."""
        features = action_features(self.actions, actions, skip=0)
        scaled: Array = (features - self.action_mean) * self.action_factor
        return scaled

    def beyond(self, states: Array) -> Array:
        """Return by how many deviations each element is outside the range that the log covers."""
        outside = np.maximum(self.least - states, states - self.most)
        beyond: Array = np.maximum(outside, 0.0) / self.reach
        return beyond

    @cached_property
    def reach(self) -> Array:
        """Each element's deviation. One that never varied is far off once it has changed at all."""
        return np.where(self.factor > 0, self.deviation, 1e-5 * (np.abs(self.mean) + 1e-3))

    def beyond_tried(self, controls: Array) -> Array:
        """Return by how many deviations each action is outside the log's; inf for a new choice."""
        outside = np.maximum(self.tried[0] - controls, controls - self.tried[1])
        beyond: Array = np.where(outside > 1e-9, np.where(self.choices, np.inf, outside), 0.0).max(
            1
        )
        return beyond

    def untried(self, actions: Any) -> Array:
        """Return which actions hold a choice that the model was never trained on, [B]."""
        return np.isinf(self.beyond_tried(self.controls(actions, trees.size(actions))))

    @cached_property
    def choices(self) -> Array:
        """Which controls stand for a discrete choice, and not for an amount, [m]."""
        return np.arange(len(self.action_mean)) < sum(self.actions.sizes)

    @property
    def lacks_a_choice(self) -> bool:
        return bool((self.choices & (self.tried[0] == self.tried[1])).any())

    @property
    def action_range(self) -> Array:
        """The range of each amount in the log, and of each choice in the space, [2, size]."""
        ends: Array = np.array([self.actions.low.ravel(), self.actions.high.ravel()], np.float64)
        tried = self.action_mean + self.tried / self.action_factor
        ends[:, ~discrete_axes(self.actions)] = tried[:, ~self.choices]
        return ends

    def actions_of(self, controls: Array) -> Array:
        """Return the nearest actions to standardised features. Mixed ones are flat."""
        space = self.actions
        features = self.action_mean + controls / self.action_factor
        if isinstance(space, DiscreteActions):
            return choices(space, features)
        if isinstance(space, MixedActions):
            flat, axes = np.empty((len(controls), space.size)), discrete_axes(space)
            *scores, flat[:, ~axes] = np.hsplit(features, np.cumsum(space.sizes, dtype=int))
            for axis, each in zip(np.flatnonzero(axes), scores, strict=True):
                flat[:, axis] = space.low[axis] + each.argmax(axis=1)
            return space.settle(flat, None)[0]
        actions: Array = features.clip(space.low, space.high).reshape(len(controls), *space.shape)
        return actions

    def moved(self, states: Array, change: Array) -> Array:
        """Return the states after a standardised change, within the bounds."""
        low, high = self.bounds
        within: Array = np.minimum(np.maximum(states + change * self.deviation, low), high)
        return within

    def observations(self, states: Array) -> Any:
        """Return observations in float64 and int64."""
        if self._rounded is not None:
            states = np.where(self._rounded, np.rint(states), states)
        return states if self.layout.flat else self.layout.unflatten(states)

    @cached_property
    def _observations(self) -> Any:
        return observation_set(self.observation_space)

    @cached_property
    def _rounded(self) -> Array | None:
        """Which floats were always whole in the log, or None if none was."""
        rounded: Array = self.whole & self.layout.real
        return rounded if rounded.any() else None

    @cached_property
    def _table(self) -> Array | None:
        """The features of every `Discrete` action. A rollout asks for them at each step."""
        if not isinstance(self.action_space, spaces.Discrete):
            return None
        table: Array = (np.eye(self.action_space.n) - self.action_mean) * self.action_factor
        return table


def choices(space: DiscreteActions, scores: Array) -> Array:
    """Return the actions that take the best choice on each axis, by scores [B, sum(sizes)]."""
    axes = np.hsplit(scores, np.cumsum(space.sizes[:-1]))
    best = np.column_stack([axis.argmax(axis=1) for axis in axes])
    actions: Array = best.reshape(len(scores), *space.shape) + space.low
    return actions


def state_size(space: Space) -> int:
    return Layout(space, one_hot=True).size


def _require_no_glitch(states: Array, rows: Array, bounds: Array) -> None:
    """One wild reading would stretch every scale, and nothing would look unfamiliar any more."""
    low, high = np.quantile(states[:: 1 + states.size // 2**22], [0.005, 0.995], axis=0)
    reach = np.where(high > low, _WILD * (high - low), np.inf)
    wild = (states < low - reach) | (states > high + reach)
    # Close bounds vouch for whatever lies within them, such as a byte's rare flag.
    close = bounds[1] / 2 - bounds[0] / 2 <= _WILD * reach
    wild &= ~(close & (bounds[0] <= states) & (states <= bounds[1]))
    for index, element in np.argwhere(wild)[:1]:
        raise InvalidInput(
            f"element {element} of the observation is {states[index, element]:g} at step "
            f"{rows[index]} of the log, and nearly always {low[element]:.4g} to {high[element]:.4g}"
            "; drop such steps if they are glitches, or rescale the element if they are real"
        )
