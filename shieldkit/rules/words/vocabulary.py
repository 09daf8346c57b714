"""What the names in a rule stand for, and the graph's inputs that hold them."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Hashable
from typing import Any, NamedTuple

import casadi as ca
import numpy as np
from gymnasium.spaces import Discrete

from shieldkit.constraint import Context
from shieldkit.errors import ConfigError, suggest
from shieldkit.graphs import structure, symbols, where
from shieldkit.graphs.expressions import simplified, vector
from shieldkit.rules.words.functions import Terms, each, require_size, single
from shieldkit.rules.words.syntax import Unusable
from shieldkit.rules.words.terms import Term, number
from shieldkit.spaces import BoxActions
from shieldkit.spaces.labels import Label
from shieldkit.spaces.layout import Layout, Path
from shieldkit.spaces.names import locate
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

#: The most numbers in an observation or an action that a rule is bound to.
MAX_INPUTS = 2**20
#: The fields of a `Step` that a violation rule may read, beside the keys of `info`.
OUTCOMES = ("reward", "terminated", "truncated")

_CONSTANTS = {"pi": math.pi, "inf": math.inf, "true": 1.0, "false": 0.0}
# A bound beyond this may only stand for "none", so it says nothing of the action's size.
_TELLING_BOUND = 1e4


class Reference(NamedTuple):
    """Part of an input: a `Dict` or `Tuple` at `place`, or else these `columns` of numbers."""

    side: str
    place: Path = ()
    columns: Array | None = None


class Vocabulary:
    """The inputs of one rule. Build and use it inside `exact()`.

    Args:
        outcome: The rule judges a finished step. Its observation is then the one that followed.

    Attributes:
        parameters: The symbol of each parameter element in use, by its place in `Parameters.flat`.
        signals: For an outcome, the other symbols in use: by a name in `OUTCOMES`, by `("info",
            key)`, or by `("before", column)` for the observation that the step began with.
    """

    def __init__(self, context: Context, label: str, outcome: bool) -> None:
        self._names, self._outcome = context.names, outcome
        self.layouts = {
            "observation": Layout(context.observations.space, label),
            "action": Layout(context.actions.space, label),
        }
        for side, layout in self.layouts.items():
            if layout.size > MAX_INPUTS:
                raise ConfigError(
                    f"{label}: the {side} has {layout.size:,} numbers, and a rule in words takes "
                    f"at most {MAX_INPUTS:,}; use sk.allow or sk.limit"
                )
        observed, acted = self.layouts.values()
        self.observation, _, self.action = symbols(observed.size, 0, acted.size)
        self.parameters: dict[int, Any] = {}
        self.signals: dict[Hashable, Any] = {}
        self._first = self._names.action_before_first()
        #: Which of the action's elements are numbers to move, and not switches.
        self._moving = np.full(acted.size, isinstance(context.actions, BoxActions))
        self._moving &= ~getattr(context.actions, "switches", np.False_)
        self._digits = acted.per_column(
            np.finfo(leaf.dtype).nmant + 1 if np.dtype(leaf.dtype).kind == "f" else 0
            for leaf in acted.leaves.values()
        )
        # Only a `Discrete` observation is checked for being a whole number.
        self._whole = observed.per_column(isinstance(x, Discrete) for x in observed.leaves.values())
        self._meanings: dict[str, dict[str, Path]] = {}
        self._units = {side: np.full(lay.size, "", object) for side, lay in self.layouts.items()}
        self._learn("observation", self._names.observation)
        self._learn("action", self._names.action)

    def _learn(self, side: str, labels: tuple[Label, ...]) -> None:
        layout = self.layouts[side]
        for path in layout.leaves:
            if path and isinstance(path[0], str):
                self._meanings.setdefault(path[0], {})[side] = path[:1]
        for name, unit, place in labels:
            self._meanings.setdefault(name, {})[side] = place
            if unit and (found := locate(layout, place)):
                self._units[side][found[1]] = unit
        # Python reads a name in this form, so the key "µ" would otherwise be out of reach.
        for name, meanings in [*self._meanings.items()]:
            if side in meanings:
                read = unicodedata.normalize("NFKC", name)
                self._meanings.setdefault(read, {}).setdefault(side, meanings[side])

    def find(self, name: str) -> Reference | Terms:
        parameters = self._names.parameters
        if name in parameters.columns:
            return Reference("parameter", (name,), parameters.columns[name])
        if len(meanings := self._meanings.get(name, {})) > 1:
            raise Unusable(
                f"{name!r} is in both the observation and the action; write observation.{name} or "
                f"action.{name}"
            )
        for side, place in meanings.items():
            return self._at(side, place)
        if name in ("observation", "obs", "action"):
            return self._at("action" if name == "action" else "observation", ())
        if self._outcome and name in (*OUTCOMES, "info"):
            return Reference("info") if name == "info" else single(self._signal(name))
        if name in _CONSTANTS:
            return single(number(_CONSTANTS[name]))
        if name == "step_seconds" and self._names.step_seconds is not None:
            return single(number(self._names.step_seconds))
        known = [*self._meanings, *parameters, "observation", "action"]
        hint = suggest(name, [*known, *((*OUTCOMES, "info") if self._outcome else ())])
        if name == "step_seconds":
            hint = "give the shield its step_seconds"
        elif not hint.endswith("?"):
            hint += "; observation_names, action_names and parameters give more"
        raise Unusable(f"unknown name {name!r}; {hint}")

    def part(self, whole: Reference, key: Any) -> Reference | Terms:
        """Return what a key selects: a part of a `Dict`, `Tuple` or `info`, or a named element."""
        side, place = whole.side, whole.place
        if side == "info":
            return single(self._signal(("info", key)))
        keys = self._keys(whole)
        if type(key) is int and key < 0 and 0 in keys:
            key += len(keys)
        if key in keys:
            return self._at(side, (*place, key))
        named = {} if place else {n: m[side] for n, m in self._meanings.items() if side in m}
        if key in named:
            return self._at(side, named[key])
        raise Unusable(
            f"it has no part {show(key)}; {suggest(str(key), map(str, {*keys, *named}))}"
        )

    def terms(self, reference: Reference, before: bool) -> Terms:
        """Return the numbers. With `before`, they are those before an episode's first step."""
        if (columns := reference.columns) is None:
            example = [*self._keys(reference), "cost"][0]
            raise Unusable(f"this has parts; choose one, as with [{example!r}]")
        require_size(columns.size)
        return each(lambda column: self._term(reference, int(column), before), columns)

    def numbers(self) -> Any:
        """Return the symbols of the action's elements that are not switches."""
        return vector([self.action[at] for at in np.flatnonzero(self._moving).tolist()])

    def tolerance(self, gap: Any, left: Any, right: Any) -> Any:
        """Return how far a few roundings of the action could move the gap between two sides."""
        moving = np.flatnonzero(self._moving).tolist()
        low, high = abs(self.layouts["action"].bounds)
        with simplified():
            slopes = ca.jacobian(gap, self.action)
        others = [each for each in ca.symvar(gap) if not ca.depends_on(each, self.action)]
        inputs = vector(others), self.action
        linear = structure.degrees(gap, inputs, ~self._moving)[0] <= structure.LINEAR
        total = ca.SX(0.0)
        for at in moving:
            if not slopes[at].is_zero():
                # Where the bounds can stand in for the action's size, the costs stay linear.
                size = max(low[at], high[at])
                size = size if size <= _TELLING_BOUND else ca.fmax(ca.fabs(self.action[at]), 1.0)
                rounding = max(2.0 ** (2 - (int(self._digits[at]) or 53)), 1e-13)
                total += rounding * ca.fabs(slopes[at]) * size
        if linear:
            return where(total < math.inf, total, 0.0)
        # A slope may be infinite, as that of a square root at 0, and everything would be equal.
        most = 1e-4 * ca.fmax(ca.fmin(ca.fabs(left), ca.fabs(right)), 1.0)
        return where(total < most, total, most)

    def _keys(self, whole: Reference) -> list[Any]:
        paths = self.layouts[whole.side].leaves if whole.side in self.layouts else ()
        depth = len(whole.place)
        return [*{p[depth]: 0 for p in paths if len(p) > depth and p[:depth] == whole.place}]

    def _at(self, side: str, place: Path) -> Reference:
        found = locate(self.layouts[side], place)
        return Reference(side, place, None if found is None else found[1])

    def _signal(self, key: Hashable) -> Term:
        return Term(self.signals.setdefault(key, ca.SX.sym("signal")))

    def _term(self, reference: Reference, column: int, before: bool) -> Term:
        if reference.side == "parameter":
            symbol = self.parameters.setdefault(column, ca.SX.sym("parameter"))
            return Term(symbol, unit=self._names.parameters.units[reference.place[0]])
        unit = self._units[reference.side][column]
        if reference.side == "observation":
            if before and self._outcome:
                return self._signal(("before", column))
            return Term(self.observation[column], whole=bool(self._whole[column]), unit=unit)
        if before:
            return number(self._first[column])
        digits, moves = int(self._digits[column]), bool(self._moving[column])
        unsigned = moves and bool(self.layouts["action"].bounds[0, column] >= 0)
        symbol = self.action[column]
        return Term(symbol, not digits, True, moves, digits, unsigned=unsigned, unit=unit)
