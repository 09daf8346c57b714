"""The projector that `Clearance` brings. Its work grows with the taxis, not the joint actions."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from shieldkit import Context, Problem, Projection, Projector, SingleProblem, time_is_up
from shieldkit.envs.warehouse import motion
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import DiscreteActions
from shieldkit.spaces.discrete import MAX_JOINT_ACTIONS
from shieldkit.spaces.trees import Array
from shieldkit_plugins.projectors.masking import Masking
from shieldkit_plugins.warehouse.referee import Referee

# Where other constraints object, each axis of a thruster's thrust is tried at these levels.
_LEVELS = np.linspace(-1, 1, 9, dtype=np.float32)
# Observations are repeated once for each trial; this bounds the copy.
_REPEATED_BYTES = 2**24
_MAX_SWEEPS = 16


class RightOfWay(Projector, ReadOnly):
    """Lets taxis keep their proposals in order of priority, and has the rest make way or slow.

    If another constraint rejects the result, it searches taxi by taxi, asking the shield about each
    trial: first for any action that is accepted, and from there back toward the proposal.

    Args:
        exact: Whether the constraint that brings it asks no more than the referee does.
    """

    name = "right_of_way"

    def __init__(self, referee: Referee, exact: bool) -> None:
        self._exact = exact
        self._referee, self._site = referee, referee.site
        order = self._site.driven if referee.priority is None else referee.priority.tolist()
        self._agents = [taxi - self._site.driven.start for taxi in order]
        self._masking: Projector | None = None
        self._alone = False
        if self._site.control == "discrete":
            self._options = np.arange(len(motion.ACTIONS))[:, None]
        else:
            thrusts = np.stack(np.meshgrid(_LEVELS, _LEVELS), axis=-1).reshape(-1, 1, 2)
            fleet = thrusts.repeat(len(self._agents), axis=1)
            self._options = self._by_taxi(self._site.actions(fleet))[:, 0]

    def bind(self, context: Context) -> RightOfWay:
        bound = copy.copy(self)
        actions = context.actions
        if isinstance(actions, DiscreteActions) and actions.count <= MAX_JOINT_ACTIONS:
            bound._masking = Masking().bind(context)
        # Where the referee's word is the only one, there is no need to ask the shield.
        bound._alone = self._exact and len(context.constraints) == 1
        return bound

    def project(self, problem: Problem) -> Projection:
        if self._masking is not None and (
            problem.values is not None or (len(self._agents) == 1 and problem.risks() is not None)
        ):
            return self._masking.project(problem)
        wanted, actions, found = self._settle(problem.observations, problem.proposals)
        if problem.masked or not self._alone:
            found = problem.is_safe(self._joint(actions))
            rejected = np.flatnonzero(~found)
            row_bytes = problem.observations[0].nbytes * len(self._options)
            stride = max(1, _REPEATED_BYTES // row_bytes)
            for start in range(0, len(rejected), stride):
                rows = rejected[start : start + stride]
                part = problem.take(rows)
                actions[rows], found[rows] = self._search(part, actions[rows], wanted[rows])
        return Projection(self._joint(actions), found)

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        if problem.masked or not (self._alone and problem.plain):
            return super().project_one(problem)
        _, actions, found = self._settle(problem.observation[None], np.array([problem.proposal]))
        return self._joint(actions)[0] if found[0] else None, None

    def _settle(self, observations: Array, proposals: Array) -> tuple[Array, Array, Array]:
        """Return the proposals within bounds, the referee's actions, and which rows are clear."""
        site, wanted = self._site, self._by_taxi(proposals)
        if site.control == "continuous":
            wanted = wanted.clip(0, 1).astype(np.float32)
        asked = site.thrusts(wanted)
        thrusts, clear = self._referee.settle(site.fleet(observations), asked)
        actions = self._by_taxi(site.actions(thrusts))
        if site.control == "continuous":  # an axis that is not changed keeps its two thrusters
            actions = np.where((thrusts != asked).repeat(2, axis=2), actions, wanted)
        return wanted, actions, clear

    def _by_taxi(self, actions: Array) -> Array:
        """Return actions as [B, driven, 1 or 4]."""
        return actions.reshape(len(actions), len(self._agents), -1)

    def _joint(self, actions: Array) -> Array:
        return actions.reshape(len(actions), *self._site.action_shape)

    def _search(self, problem: Problem, settled: Array, wanted: Array) -> tuple[Array, Array]:
        """Return accepted actions near those wanted, and which rows have one."""
        offered = [
            self._by_taxi(actions).astype(wanted.dtype) for actions in problem.safe_actions()
        ]
        starts = [*offered, np.zeros_like(wanted), settled]
        actions, found = settled.copy(), np.zeros(len(settled), bool)
        for attempt, start in enumerate(starts * 2):
            if not len(rest := np.flatnonzero(~found)):
                break
            part, start = problem.take(rest), start[rest]
            if attempt >= len(starts):
                start = self._repair(part, start, wanted[rest])
            actions[rest], found[rest] = start, part.is_safe(self._joint(start))
        if len(rows := np.flatnonzero(found)):
            actions[rows] = self._approach(problem.take(rows), actions[rows], wanted[rows])
        return actions, found

    def _repair(self, problem: Problem, actions: Array, wanted: Array) -> Array:
        """Give each taxi in turn the option with the least total cost."""
        for agent in self._agents:
            if time_is_up():
                break
            trials = self._trials(actions, wanted, agent, self._options)
            best = self._excess(problem, trials).argmin(axis=1)
            actions = trials[np.arange(len(best)), best]
        return actions

    def _approach(self, problem: Problem, actions: Array, wanted: Array) -> Array:
        """Move accepted actions toward those wanted, until no single taxi can come nearer."""
        actions = self._sweep(problem, actions, wanted, self._options[:0])
        for _ in range(_MAX_SWEEPS):
            before, actions = actions, self._sweep(problem, actions, wanted, self._options)
            if np.array_equal(before, actions):
                break
        return actions

    def _sweep(self, problem: Problem, actions: Array, wanted: Array, options: Array) -> Array:
        for agent in self._unhappy(actions, wanted):
            if time_is_up():  # what it has so far is accepted, only further from the proposal
                break
            trials = self._trials(actions, wanted, agent, options)
            distances = self._distances(trials[:, :, agent], wanted[:, None, agent])
            best = np.where(self._excess(problem, trials) == 0, distances, np.inf).argmin(axis=1)
            actions = trials[np.arange(len(best)), best]
        return actions

    def _unhappy(self, actions: Array, wanted: Array) -> Iterable[int]:
        differs = (actions != wanted).any(axis=(0, 2))
        return [agent for agent in self._agents if differs[agent]]

    def _trials(self, actions: Array, wanted: Array, agent: int, options: Array) -> Array:
        """Return [B, trials, driven, 1 or 4]: one taxi as it is, as wanted, and in each option."""
        trials = actions[:, None].repeat(len(options) + 2, axis=1)
        trials[:, 1, agent], trials[:, 2:, agent] = wanted[:, agent], options
        return trials

    def _excess(self, problem: Problem, trials: Array) -> Array:
        """Return by how much each trial breaks all the constraints together, [B, trials]."""
        size, count = trials.shape[:2]
        each = problem.take(np.arange(size).repeat(count))
        costs = each.costs(self._joint(trials.reshape(size * count, -1))).values()
        excess: Array = np.sum([np.maximum(cost, 0) for cost in costs], axis=0)
        return np.where(np.isnan(excess), np.inf, excess).reshape(size, count)

    def _distances(self, trials: Array, wanted: Array) -> Array:
        if self._site.control == "discrete":
            trials, wanted = motion.THRUSTS[trials[..., 0]], motion.THRUSTS[wanted[..., 0]]
        distances: Array = np.square(trials - wanted, dtype=np.float64).sum(axis=-1)
        return distances
