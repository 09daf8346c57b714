"""All that an export needs to know of one shield, read once. What C cannot have is refused here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from shieldkit.config import registry
from shieldkit.constraint import Context, offered
from shieldkit.errors import ComponentError, ConfigError
from shieldkit.export.offers import Prediction
from shieldkit.export.parts import Part, read_fallback, read_part, read_scorer
from shieldkit.kernel.blueprint import Blueprint
from shieldkit.kernel.windows import window_size
from shieldkit.spaces import BoxActions, DiscreteActions
from shieldkit.spaces.layout import Layout
from shieldkit.spaces.trees import Array
from shieldkit.tracing.traces import Trace
from shieldkit.tracing.upkeep import Untraceable

#: The most settings of an action's switches, and the most numbers in an action and an observation.
MAX_SETTINGS, MAX_NUMBERS, MAX_OBSERVED = 2**16, 64, 2**14
_BUDGET = 50_000


class Elements:
    """The elements of a flat action.

    Attributes:
        kinds: "REAL", "SINGLE", "WHOLE" or "SWITCH" for each.
        low, high: Finite bounds that each one's type can hold.
        numbers: The places of those that are no switches, the whole numbers first.
    """

    def __init__(self, space: Any) -> None:
        self.layout = layout = Layout(space.space)
        self.size = layout.size
        listed = np.full(self.size, isinstance(space, DiscreteActions))
        self.switches: Array = getattr(space, "switches", listed)
        single = layout.per_column(leaf.dtype == np.float32 for leaf in layout.leaves.values())
        self.whole: Array = ~layout.real & ~self.switches
        self.kinds: list[str] = np.select(
            [self.switches, self.whole, single], ["SWITCH", "WHOLE", "SINGLE"], "REAL"
        ).tolist()
        largest = np.where(single, float(np.finfo(np.float32).max), np.finfo(np.float64).max)
        self.low: Array = np.maximum(space.low.ravel(), -largest)
        self.high: Array = np.minimum(space.high.ravel(), largest)
        self.numbers: Array = np.append(np.flatnonzero(self.whole), np.flatnonzero(layout.real))
        self.typical: Array = getattr(space, "unit", np.ones(self.size))[self.numbers]

    def count(self, which: Array) -> int:
        """Return in how many ways these whole elements can be set."""
        return math.prod(int(n) for n in self.high[which] - self.low[which] + 1)


class Memory:
    """The one vector that graphs read: the states, then values that leave windows, then parameters.

    Attributes:
        reads: By constraint, the place of each of its graphs' extras.
        windows: For each, the place of its value, its length and its start in the windows' memory.
        leaving: For each borrowed run of values, its place, its length and which window it is of.
        settable: The place and size of each parameter, by name.
    """

    def __init__(self, parts: Sequence[Part], spaces: Context) -> None:
        own: dict[str, range] = {}
        self.windows: list[tuple[int, int, int]] = []
        self.leaving: list[tuple[int, int, int]] = []
        self.states = self.window_size = 0
        for part in parts:
            own[part.name] = range(self.states, self.states + len(part.initial))
            for place, length in part.windows.items():
                self.windows.append((self.states + place, length, self.window_size))
                self.window_size += window_size(length)
            self.states += len(part.initial)
        self.size = self.states
        self.reads = {part.name: [*own[part.name], *self._lent(part, own)] for part in parts}

        parameters, used = spaces.names.parameters, {at for p in parts for at in p.parameters}
        # A table that was solved around a rule is no longer sure once that rule changes.
        planned = any(part.planned for part in parts)
        frozen = {at for part in parts if planned and not part.soft for at in part.parameters}
        self.settable: dict[str, tuple[int, int]] = {}
        places: dict[int, int] = {}
        for name, columns in parameters.columns.items():
            if used.intersection(flat := columns.ravel().tolist()):
                if frozen.isdisjoint(flat):
                    self.settable[name] = self.size + len(places), len(flat)
                places |= {at: self.size + len(places) + i for i, at in enumerate(flat)}
        for part in parts:
            self.reads[part.name] += [places[at] for at in part.parameters]
        self.parameters = len(places)
        spare, values = np.zeros(self.size - self.states), parameters.flat[list(places)]
        self.initial: Array = np.concatenate([*(part.initial for part in parts), spare, values])
        self.size += self.parameters

    def _lent(self, part: Part, own: dict[str, range]) -> Iterator[int]:
        for name, steps in part.borrows.items():
            yield from own[name]
            for window, (place, length, _) in enumerate(self.windows):
                if place in own[name]:
                    self.leaving.append((self.size, count := min(steps, length), window))
                    self.size += count
                    yield from range(self.size - count, self.size)


class Plan:
    """A shield as parts, traces and arrays. Raises `ConfigError` with every reason against it.

    Attributes:
        ranked: The parts' positions, the hard ones first.
        fallback: None, "least_unsafe", a flat action or the trace of a function.
        metric: The projector's, over the action's numbers.
    """

    def __init__(self, blueprint: Blueprint, seed: int, refusals: Sequence[str] = ()) -> None:
        self.spaces, self.seed, self._refusals = blueprint.spaces, seed, list(refusals)
        self.observations = Layout(self.spaces.observations.space, "an export")
        self.actions = Elements(self.spaces.actions)
        if not self._fits(blueprint):
            self._raise()
        self.fallback = self._fallback(blueprint)
        self.parts: list[Part] = []
        for constraint in blueprint.constraints:
            with self._refusing(f"constraint {constraint.name!r}"):
                gives_way = constraint.soft or isinstance(self.fallback, str)
                self.parts.append(read_part(constraint, self.spaces, gives_way))
        corrector: Any = blueprint.corrector
        self.metric = self._metric(corrector.projector, blueprint)
        self.scorers: list[Trace] = []
        names = [constraint.name for constraint in blueprint.constraints]
        # On a plain `Box`, scorers only report, and choose nothing.
        for scorer in corrector.scorers if self.actions.switches.any() else ():
            with self._refusing(f"scorer {scorer.name!r}"):
                self.scorers.append(read_scorer(scorer, self.spaces, names))
        if blueprint.shadow:
            self._refusals.append("shadow mode: it only reports, and C has no log to report to")
        self._raise()

        self.ranked = sorted(range(len(self.parts)), key=lambda k: self.parts[k].soft)
        self.memory = Memory(self.parts, self.spaces)
        self.settings = self.actions.count(self.actions.switches)
        self.budget = _BUDGET + self.settings * (64 if len(self.actions.numbers) else 1)
        predicts = any(isinstance(part.model, Prediction) for part in self.parts)
        self.recalled_states = self.memory.states * predicts
        self.watched = any(part.model is not None for part in self.parts)
        both = self.observations.size + self.actions.size
        self.recalled = both + self.recalled_states if self.watched else 1

    def whole_bounds(self) -> Array:
        """Return the bounds of an observation's whole elements, and infinities for the others.

        Python holds only a `Discrete` to its space, but a trace counts on all of them being whole.
        """
        layout = self.observations
        leaves = layout.leaves.values()
        chosen = layout.per_column(isinstance(leaf, gym_spaces.Discrete) for leaf in leaves)
        reach = np.where(layout.real, np.inf, np.finfo(np.float64).max)
        return np.where(chosen, layout.bounds, [-reach, reach])

    def _fits(self, blueprint: Blueprint) -> bool:
        actions, before = self.actions, len(self._refusals)
        for what, count, limit in (
            ("settings of its switches", actions.count(actions.switches), MAX_SETTINGS),
            ("numbers", len(actions.numbers), MAX_NUMBERS),
        ):
            if count > limit:
                self._refusals.append(f"the action: it has more than the limit of {limit:,} {what}")
        if not 0 < self.observations.size <= MAX_OBSERVED:
            self._refusals.append(f"the observation: it must have 1 to {MAX_OBSERVED:,} numbers")
        if not blueprint.constraints:
            self._refusals.append("the constraints: there are none")
        return len(self._refusals) == before

    def _fallback(self, blueprint: Blueprint) -> Trace | Array | str | None:
        declared = getattr(blueprint.fallback, "declared", None)
        if isinstance(declared, np.ndarray):
            return declared.ravel().astype(np.float64)
        if not callable(declared):
            return declared
        with self._refusing("the fallback"):
            return read_fallback(declared, self.spaces)
        return None

    def _metric(self, projector: Any, blueprint: Blueprint) -> Array:
        space, numbers = self.spaces.actions, self.actions.numbers
        default = registry.find("projector", space.default_projector).create({}, None)
        # A constraint that offers itself for export does not count on the projector that it brings.
        brought = [
            c.source.projector() for c in blueprint.constraints if offered(c.source, "exported")
        ]
        if type(projector) not in map(type, [default, *brought]):
            self._refusals.append(
                f"projector {projector.name!r}: C corrects as {default.name!r} does; use that"
            )
        elif isinstance(space, BoxActions) and getattr(projector, "metric", None) is not None:
            metric: Array = space.parse_metric(projector.metric, None)[np.ix_(numbers, numbers)]
            return metric
        return np.eye(len(numbers))

    @contextmanager
    def _refusing(self, label: str) -> Iterator[None]:
        try:
            yield
        except Untraceable as error:
            for part, (reason, line) in error.stops.items():
                where = f" ({line})" if line else ""
                self._refusals.append(f"{label}, for its {part}: {reason}{where}")
        except ComponentError as error:
            self._refusals.append(f"{label}: it failed while it was read: {error}")

    def _raise(self) -> None:
        if self._refusals:
            raise ConfigError(" ".join(f"cannot export {each}." for each in self._refusals))
