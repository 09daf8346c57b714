"""One step of a rollout: the plant, its pending actions, the other rules and the recovery.

A rollout's state is one flat vector, and everything here works on a batch of them, whether they
hold numbers or symbols. With no delay, errors, other rules or plan, it is the observation alone.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.lookahead.known import Known
from shieldkit_plugins.constraints.lookahead.model import Model
from shieldkit_plugins.constraints.lookahead.pace import Pace, too_fast
from shieldkit_plugins.constraints.lookahead.rules import Rules, obeyed

# A move that a rule cuts short leaves this share unused. A rollout that must have room leaves more,
# so that the recovery can later do a little better than was counted on.
_SLACK, _SLACK_WITH_ROOM = 1e-9, 1e-3


class Recovery(Protocol):
    """What acts after a rollout's first step.

    Attributes:
        plan_size: How many numbers its plan has.
        dwell: How many steps it must stay in its terminal set, after its plan. 0 if it has none.
        latest: The last step at which a rollout that must have room may arrive there.
        sure: The last step at which harm counts in a rollout that needs no room.
        pace: How fast a rollout that must have room may move, if there is a limit.
    """

    plan_size: int
    dwell: int
    latest: float
    sure: float
    pace: Pace | None

    def wanted(self, model: Model, states: Array, plans: Array, turns: Array) -> Array:
        """Return executable actions, given the plant's states once the pending actions are done."""

    def distance(self, model: Model, states: Array) -> Array:
        """Return [B]; `<= 0` is inside the terminal set."""

    def busy(self, plans: Array) -> Any:
        """Return how many steps the plans take, [B, 1]."""


class Course:
    """The slices name the parts of a rollout's state, in their order. Any may be empty.

    Args:
        erring: Whether the state has room for a `push` and a `misreading`.
        parameters: How many parameters the shield has.
        known: What is known of a fitted model. The course must then be `erring`.

    Attributes:
        plant: The plant's true state.
        breach: The worst cost that the other rules gave the step which led here. The shield itself
            judges the first action, so that counts only in a rollout that starts with 0 here.
        stray: How far the step which led here was outside what is known of a fitted model.
        haste: The sum of `Pace.haste` so far. It starts at -inf where the pace does not count.
        dwell: For how many steps it has been in the terminal set. It is below 0 during the plan.
        turn: How many steps have been taken.
        room: 1 if the rollout must have room to spare, and 0 if it is the recovery's own.
        recent: The last `delay + 1` actions that were released, oldest first.
        memory: That of the other rules.
        push: The error that each step adds to the plant's state.
        misreading: The error with which that state is observed.
        sway, knowledge: The share of a fitted model's own bound that each step adds, with its sign,
            and `Known.constants`.
        input_limits: How far that may take the outside inputs.
        fenced: Whether there is a cost for going beyond what is known or tested.
        further_costs: How many costs follow those of the harm.
        judged, moving, noted: How much of the state `costs` and `away` read; how much the first
            action moves smoothly; and how much `advance` reads, where it has numbers.
    """

    def __init__(
        self,
        model: Model,
        recovery: Recovery,
        rules: Rules,
        delay: int,
        erring: bool,
        parameters: int,
        known: Known | None = None,
    ) -> None:
        self.model, self.recovery, self.rules, self.delay = model, recovery, rules, delay
        self.erring, self.size = erring, 0
        self.known, self.fenced = known, bool(known or recovery.pace)
        self.further_costs, self._pace = self.fenced + bool(rules), recovery.pace
        self._kept = 2 * model.memory + (known.size if known else 0)
        self.plain = not (rules or delay or erring or recovery.plan_size or model.memory)
        self.remembers = bool(delay or rules.borrowed or recovery.plan_size or self._kept)
        n, m = model.size, model.executable.size
        self.plant = self._part(n)
        self.breach, self.dwell, self.turn, self.room = (self._part(not self.plain) for _ in "1234")
        self.stray, self.haste = self._part(bool(known)), self._part(bool(recovery.pace))
        self.judged = self.size
        self.recent = self._part(self.remembers * (delay + 1) * m)
        self.push, self.misreading = self._part(erring * n), self._part(erring * n)
        self.sway = self._part(known.size if known else 0)
        self.knowledge = self._part(len(known.constants) if known else 0)
        self._inputs = inputs = known.inputs if known else None
        self.input_limits = self._part(2 * len(inputs.columns) if inputs else 0)
        self.moving = self.size + rules.state_size
        self.memory = self._part(len(rules.order))
        self.noted, self.follows_rules = self.size, bool(rules)
        self._parameters = self._part(bool(rules) * parameters)
        self.plan = self._part(recovery.plan_size)

    def with_parts(self, model: Any, rules: Sequence[Any]) -> Course:
        """Return the same course through twins of the model and the rules, as on symbols."""
        other = copy.copy(self)
        other.model, other.rules = model, copy.copy(self.rules)
        other.rules.rules = list(rules)
        return other

    def to_confirm(self, rules: bool) -> Course:
        """Return the course whose `advance` leaves out what needs no confirming.

        That is the haste, and without `rules` also the breach and the rules' memory.
        """
        other = copy.copy(self)
        other._pace = None
        if not rules:
            other.noted, other.follows_rules = self.memory.start, False
        return other

    def begin(self, states: Array, lent: Array, room: Any) -> Array:
        """Return where rollouts start, with no errors.

        Args:
            lent: The recent actions, the model's memory and drift, the plan, whatever else the
                constraint stores, what it borrows, and the parameters.
        """
        if self.plain:
            return states
        size, recent = len(states), self.recent.stop - self.recent.start
        end = lent.shape[1] - (self._parameters.stop - self._parameters.start)
        plans = lent[:, recent + self._kept :][:, : self.recovery.plan_size]
        zero = np.zeros((size, 1))
        parts = [states, lent[:, recent : recent + self.model.memory], zero - np.inf]
        parts += [
            zero - self.recovery.busy(plans),
            zero,
            zero + room,
            *[zero - 1] * bool(self.known),
            *[zero] * bool(self.recovery.pace),
        ]
        parts += [lent[:, :recent], np.zeros((size, self.sway.stop - self.push.start))]
        parts += [zero + self.known.constants] if self.known else []
        parts += [self._inputs.limits(states)] if self._inputs else []
        parts += [lent[:, self.rules.order + (end - len(self.rules.order))], lent[:, end:], plans]
        return np.concatenate(parts, axis=1)

    def advance(self, states: Array, actions: Array) -> Array:
        if self.plain:
            return self.model.advance(states, actions)
        after, acting, m = states.copy(), actions, actions.shape[1]
        if self.remembers:
            after[:, self.recent] = np.concatenate([states[:, self.recent][:, m:], actions], axis=1)
            acting = after[:, self.recent][:, :m]
        plant = self.model.advance(states[:, self.plant], acting)
        if self.known:
            doubts = self.model.doubts(states[:, self.plant], acting)
            learnt = doubts, states[:, self.knowledge]
            stray = self.known.stray(*learnt, states[:, self.room] != 0)
            # Pending actions cannot be taken back. Their steps count by their wider bounds alone.
            after[:, self.stray] = np.where(states[:, self.turn] < self.delay, -1.0, stray)
            bound = self.known.bound(*learnt, states[:, self.turn] == 0)
            errors = states[:, self.sway] * bound
            if inputs := self._inputs:
                errors[:, inputs.columns] = inputs.held(errors, plant, states[:, self.input_limits])
            plant[:, : self.known.size] += errors
        after[:, self.plant] = plant = plant + states[:, self.push] if self.erring else plant
        after[:, self.turn] = states[:, self.turn] + 1
        if pace := self._pace:
            after[:, self.haste] = states[:, self.haste] + pace.haste(states[:, self.plant], plant)
        if self.follows_rules:
            seen = self.model.observed(self._seen(states))
            given = seen, states[:, self.memory], actions, states[:, self._parameters]
            breach = self.rules.costs(*given).max(axis=1, keepdims=True)
            counts = (states[:, self.turn] > 0) | (states[:, self.breach] == 0)
            after[:, self.breach] = np.where(counts, breach, -np.inf)
            after[:, self.memory] = self.rules.following(*given)
        if self.recovery.dwell:
            dwell, inside = states[:, self.dwell], self.recovery.distance(self.model, plant) <= 0
            after[:, self.dwell] = np.where(inside[:, None] | (dwell < 0), dwell + 1, 0.0)
        return after

    def asked(self, states: Array) -> Array:
        """Return the recovery's actions."""
        if self.plain:
            return self.recovery.wanted(self.model, states, states, states)
        m, foreseen = self.model.executable.size, self._seen(states)
        for start in range(self.recent.start + m, self.recent.stop, m):
            foreseen = self.model.advance(foreseen, states[:, start : start + m])
        plans, turns = states[:, self.plan], states[:, self.turn]
        return self.allowed(states, self.recovery.wanted(self.model, foreseen, plans, turns))

    def allowed(self, states: Array, wanted: Array) -> Array:
        """Return actions as near to those wanted as the other rules are found to allow."""
        if not self.rules:
            return wanted
        seen, memory = self.model.observed(self._seen(states)), states[:, self.memory]
        space = self.model.executable
        last = states[:, self.recent][:, -space.size :] if self.rules.borrowed else None
        sparing = (states[:, self.room] != 0) & (states[:, self.turn] > 0)
        return obeyed(
            lambda actions: self.rules.costs(seen, memory, actions, states[:, self._parameters]),
            last,
            wanted,
            np.where(sparing, _SLACK_WITH_ROOM, _SLACK),
            space,
        )

    def costs(self, states: Array) -> Array:
        """Return the harm's costs, and then any for the fence and for the other rules."""
        costs = self.model.costs(states[:, self.plant])
        if self.fenced:
            costs = np.concatenate([costs, self._beyond(states)], axis=1)
        if self.rules:
            # A rule that is just met must not look like a limit that a correction is up against.
            breach = states[:, self.breach]
            costs = np.concatenate([costs, np.where(breach <= 0, -np.inf, breach)], axis=1)
        if self.recovery.sure == np.inf:
            return costs
        far_off = (states[:, self.room] == 0) & (states[:, self.turn] > self.recovery.sure)
        return np.where(far_off, -np.inf, costs)

    def away(self, states: Array) -> Array:
        """Return [B]; `<= 0` means that the rollout has arrived."""
        recovery = self.recovery
        distance = recovery.distance(self.model, states[:, self.plant])
        if self.plain:
            return distance
        left = np.maximum(recovery.dwell - states[:, self.dwell.start], distance)
        late = (states[:, self.room.start] != 0) & (states[:, self.turn.start] > recovery.latest)
        return np.where(distance <= 0, np.where(late, 1.0, left), distance)

    def probes(self, states: Array) -> Array:
        """As `Model.probes`, for the part of the states that is `judged`."""
        probes = self.model.probes(states[:, self.plant])
        if self.plain:
            return probes
        rest = states[None, :, self.plant.stop : self.judged]
        return np.concatenate([probes, np.repeat(rest, len(probes), axis=0)], axis=2)

    def _beyond(self, states: Array) -> Array:
        """Return the cost of going beyond what is known or tested, [B, 1]."""
        if not self.recovery.pace:
            return states[:, self.stray]
        # The recovery's own action may be hasty, or it could not slow a plant that is too fast.
        haste = too_fast(np.where(states[:, self.room] != 0, states[:, self.haste], 0.0))
        return np.maximum(states[:, self.stray], haste) if self.known else haste

    def _seen(self, states: Array) -> Array:
        plant = states[:, self.plant]
        return plant + states[:, self.misreading] if self.erring else plant

    def _part(self, width: int) -> slice:
        self.size += width
        return slice(self.size - width, self.size)
