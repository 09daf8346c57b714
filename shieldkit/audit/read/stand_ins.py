"""The shields that stand in for logged runs in a replay, and how they follow a run's updates."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from shieldkit.audit.encoding import Record
from shieldkit.audit.read.naming import logged_parameters, logged_rule
from shieldkit.audit.read.phrases import changed_names, mapping
from shieldkit.constraint import Constraint, offered
from shieldkit.errors import ConfigError
from shieldkit.shield import Shield
from shieldkit.softness import soft, unmarked


class StandIn:
    """A shield in shadow mode, with what a replay has to know of its constraints.

    Attributes:
        stateful: The names of those that keep state.
        observes: Whether one of those follows outcomes.
        remembers: Whether every step has to be committed.
        follows: Whether each environment needs a row of its own.
    """

    def __init__(self, shield: Shield) -> None:
        self.shield = shield
        stateful = [c for c in shield.constraints if c.initial_state() is not None]
        self.stateful = frozenset(constraint.name for constraint in stateful)
        self.observes = any(offered(constraint, "observe") for constraint in stateful)
        # A timing rule may join, and will then ask for the steps before.
        self.remembers = bool(stateful) or shield.history > 0
        self.follows = self.remembers or shield.observes


class StandIns:
    """Runs share one stand-in, each environment in its own row, until an update parts them.

    Args:
        pinned: The parameters that keep the values they were given, whatever the log says.
        later: The constraints that updates may have brought, other than rules in words.
        as_logged: Whether each run has its logged parameters, and not those of a config.
    """

    def __init__(
        self,
        shield: Shield,
        env: Any,
        pinned: Collection[str],
        later: Iterable[Constraint],
        as_logged: bool,
    ) -> None:
        self.shared, self._env = StandIn(shield), env
        self._pinned, self._as_logged = pinned, as_logged
        self._later = {constraint.name: unmarked(constraint) for constraint in later}
        self._own: dict[str, StandIn] = {}

    def of(self, run: str) -> StandIn:
        return self._own.get(run, self.shared)

    def hand_over(self, run: str, successor: str) -> None:
        self._own.pop(successor, None)
        if run in self._own:
            self._own[successor] = self._own.pop(run)

    def update(self, record: Record, setup: Record, live: Collection[int], rows: int) -> None:
        """Follow a start or a change, or raise. Only the `live` rows have a known history."""
        shield, changes = self.of(record["run"]).shield, mapping(record.get("changes"))
        constraints = self._constraints(shield, changes, setup)
        values, current = {}, shield.names.parameters
        for text, value in logged_parameters(setup, self._pinned).items():
            if (name := text.partition(" [")[0]) not in current:
                wanted = constraints is not None
            elif self._as_logged:
                wanted = not np.array_equal(current[name], value)
            else:
                wanted = name in mapping(changes.get("parameters"))
            if wanted:
                values[text] = value
        if constraints is None and not values:
            return
        if record["run"] not in self._own:
            shield = copy.deepcopy(shield)
            constraints = self._constraints(shield, changes, setup)
        if constraints is not None:
            shield.reset([row for row in range(rows) if row not in live])
        shield.update(parameters=values, constraints=constraints, env=self._env)
        self._own[record["run"]] = StandIn(shield)

    def _constraints(self, shield: Shield, changes: Record, setup: Record) -> list[Any] | None:
        added, removed, changed = changed_names(changes)
        if not (added or removed or changed):
            return None
        logged = {entry["name"]: entry for entry in setup["config"]["constraints"]}
        ours = {c.name: c for c in shield.constraints if c.name not in removed}
        softened = set(shield.soft) - {*added, *changed}
        for name in (*added, *changed):
            known = self._later.get(name) or logged_rule(logged[name])
            if known is None and not (name in added and name in ours):
                raise ConfigError(f"{name!r} is no rule in words, so give it with later=")
            ours[name] = known or ours[name]
            softened.update([name] if logged[name].get("soft") else [])
        order = [*(name for name in logged if name in ours), *(n for n in ours if n not in logged)]
        return [soft(ours[name]) if name in softened else ours[name] for name in order]
