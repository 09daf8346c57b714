"""Giving a constraint that joins a running shield the state that it would have had all along."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from shieldkit.errors import ConfigError
from shieldkit.kernel.blueprint import Blueprint, BoundConstraint
from shieldkit.kernel.gate import Gate
from shieldkit.kernel.inputs import Batch
from shieldkit.kernel.monitors import Monitors
from shieldkit.kernel.standing import Standing
from shieldkit.spaces import DiscreteActions, trees
from shieldkit.spaces.layout import Layout, from_leaves
from shieldkit.spaces.trees import Array


class Recall:
    """Takes the `joining` constraints through the latest steps, on a standing of their own.

    Call `catch_up` while the shield goes on deciding, and once more under its lock. So a long
    window holds up no decision.
    """

    def __init__(
        self, gate: Gate, blueprint: Blueprint, joining: Sequence[BoundConstraint]
    ) -> None:
        self._gate, self._spaces = gate, blueprint.spaces
        self.standing = Standing(blueprint, 0)
        self._monitors = Monitors(replace(blueprint, constraints=tuple(joining)))
        self._longest = max(joining, key=_steps_back)
        # The history holds no outcomes.
        self._blind = next((c for c in joining if c.observe and c.source.looks_back is None), None)
        self._episodes, self._steps = np.zeros((2, 0), np.int64)

    def catch_up(self) -> None:
        """Follow the steps since the last call, or raise if the shield has not kept them."""
        with self._gate.lock:
            history = self._gate.standing.history
            episodes, steps = self._gate.standing.clock.positions()
            known = len(self._steps)
            goes_on = np.flatnonzero(episodes[:known] == self._episodes)
            needed = np.minimum(steps, min(_steps_back(self._longest), 2**62))
            needed[goes_on] = steps[goes_on] - self._steps[goes_on]
            entries = history.entries() if history and needed.any() else np.zeros((0, 1))
        self.standing.grow(len(steps))
        self.standing.reset(np.setdiff1d(np.arange(known), goes_on), None)
        self._episodes, self._steps = episodes, steps
        if self._blind is not None and steps.any():
            raise _refusal(
                self._blind, "its state follows outcomes, which the shield does not keep"
            )
        owners = entries[:, 0].astype(np.int64)
        counts = np.bincount(owners, minlength=len(steps))
        if (lacking := needed > counts).any():
            row = int(lacking.argmax())
            raise _refusal(
                self._longest,
                f"it needs the last {needed[row]:,} steps of environment {row}, and the shield has "
                f"kept {counts[row]:,} (history= sets how many)",
            )
        order, ends = np.argsort(owners, kind="stable"), counts.cumsum()
        for back in range(int(needed.max()), 0, -1):
            rows = np.flatnonzero(needed >= back)
            assert history is not None
            self._follow(rows, entries[order[ends[rows] - back]], history.observed)

    def _follow(self, rows: Array, entries: Array, layout: Layout) -> None:
        space, split = self._spaces.actions, 1 + layout.size
        actions = entries[:, split:].reshape(len(rows), *space.shape)
        if isinstance(space, DiscreteActions) and trees.is_finite(actions):
            actions = actions.astype(space.dtype)
        batch = Batch(self._spaces, _observations(layout, entries[:, 1:split]), actions, rows)
        self.standing.locate(batch)
        states, failures = self._monitors.after_commit(batch, actions)
        for failure in failures.values():
            raise _refusal(self._longest, f"a past step cannot be followed ({failure})")
        self.standing.slide(rows, states)
        self.standing.update(rows, states, {})


def _observations(layout: Layout, flat: Array) -> Any:
    if layout.flat or not np.isnan(flat).any():
        return layout.unflatten(flat)
    # No integer can stand for a failed sensor.
    shapes = [(len(flat), *(leaf.shape or ())) for leaf in layout.leaves.values()]
    parts = [
        flat[:, at].reshape(to) for at, to in zip(layout.columns.values(), shapes, strict=True)
    ]
    return from_leaves(layout.space, iter(parts))


def _steps_back(constraint: BoundConstraint) -> float:
    return inf if constraint.source.looks_back is None else constraint.source.looks_back


def _refusal(constraint: BoundConstraint, why: str) -> ConfigError:
    if constraint.source.composes:  # which a parameter changes too
        return ConfigError(
            f"update: {constraint.form.label} is new or changed, or so are the rules that it plans "
            "around, and it could not keep its promise for an episode that has begun. Update just "
            "after a reset"
        )
    return ConfigError(
        f"update: {constraint.form.label} is new or changed, and cannot join in the middle of an "
        f"episode: {why}. Update just after a reset, or make the limit that changes a parameter"
    )
