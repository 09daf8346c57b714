"""`sk.rule`: a constraint that is written as text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from shieldkit.constraint import Constraint, Context, StepGraphs
from shieldkit.errors import ComponentError, ConfigError
from shieldkit.read_only import ReadOnly
from shieldkit.rules.words.syntax import Source
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.graphs import Graph
    from shieldkit.rules.words.compiler import Compiled


class Rule(ReadOnly, Constraint):
    """A rule's text, whose syntax is checked. Its names have a meaning only in a shield."""

    logged_text = ("holds", "when")

    def __init__(self, holds: str, when: str | None = None, name: str | None = None) -> None:
        self.holds, self.when = holds, when
        words = holds if when is None else f"{holds} when {when}"
        self.name = " ".join(str(words).split()) if name is None else name
        self._sources()
        if not isinstance(self.name, str) or not self.name.strip():
            raise ConfigError(f"a rule's name must be text, and not empty; received {show(name)}")

    def bind(self, context: Context) -> Constraint:
        compiled = self.compiled(context)
        kind = ParameterisedRule if len(compiled.parameters) else BoundRule
        return kind(self, compiled, context)

    def compiled(self, context: Context, outcome: bool = False) -> Compiled:
        from shieldkit.rules.words.compiler import compile_rule  # loads CasADi and numba

        return compile_rule(*self._sources(), context, outcome)

    def cost(self, observations: Any, actions: Array) -> Array:
        raise ComponentError(
            f"rule {self.name!r} has no costs until it is bound; a constraint that holds it must "
            "use what the rule's `bind` returns"
        )

    def __repr__(self) -> str:
        when = "" if self.when is None else f", when={self.when!r}"
        return f"sk.rule({self.holds!r}{when}, name={self.name!r})"

    def _sources(self) -> tuple[Source, Source | None]:
        # A rule that is named by its own text is quoted once, at the place of the problem.
        unnamed = str(self.name).startswith(" ".join(str(self.holds).split()))
        label = "a rule" if unnamed else f"rule {self.name!r}"
        when = None if self.when is None else Source(self.when, f"the `when` of {label}")
        return Source(self.holds, label), when


class BoundRule(Rule):
    """A rule in one shield. Its graphs define it; `cost` and `commit` run the same graphs."""

    graph_defines = flat_actions = True

    def __init__(self, rule: Rule, compiled: Compiled, context: Context) -> None:
        self.holds, self.when, self.name = rule.holds, rule.when, rule.name
        self.graded, self.static = compiled.graded, not compiled.costs.sizes[1]
        self._compiled, self._parameters = compiled, context.names.parameters

    @property
    def looks_back(self) -> int:  # type: ignore[override]
        return self._compiled.looks_back

    def cost(self, observations: Any, actions: Array) -> Array:
        return self._compiled.costs.costs(*self._inputs(observations, actions))

    def graph(self) -> Graph:
        return self._compiled.costs

    def alternatives(self) -> tuple[Graph, ...]:
        return self._compiled.alternatives

    def initial_state(self) -> Array | None:
        following = self._compiled.following
        return None if following is None else np.zeros(following.count)

    def commit(self, observations: Any, actions: Array) -> Array | None:
        following = self._compiled.following
        return None if following is None else following.costs(*self._inputs(observations, actions))

    def commit_graph(self) -> Graph | None:
        return self._compiled.following

    def step_graphs(self) -> StepGraphs:
        compiled = self._compiled
        read = tuple(compiled.parameters.tolist())
        return StepGraphs(compiled.costs, compiled.following, parameters=read)

    def window_sums(self) -> dict[int, int]:
        return self._compiled.windows

    def explain(self, observation: Any, action: Any) -> str:
        observations = self._compiled.observations.flatten_one(observation)[None]
        actions = np.concatenate(trees.leaves(action), axis=None, dtype=np.float64)[None]
        return self._compiled.wording.explain(observations, self._extras(), actions)

    def findings(self) -> list[str]:
        if self._compiled.acts:
            return []
        return [
            "it does not depend on the action, so it cannot prevent anything, and once it is "
            "broken no action is allowed; state what the action would lead to, as in "
            "'level + 0.1 * inflow <= 90'"
        ]

    def _extras(self) -> Array:
        return np.zeros((1, 0)) if self._compiled.following is None else self.state

    def _inputs(self, observations: Any, actions: Any) -> tuple[Array, Array, Array]:
        flat = np.ascontiguousarray(trees.flat_rows(actions), np.float64)
        extras = np.ascontiguousarray(self._extras(), np.float64)
        return self._compiled.observations.flatten(observations), extras, flat


class ParameterisedRule(BoundRule):
    """One that reads parameters. Their values are looked up for each call, as they may change."""

    def extra(self) -> Array:
        values = self._parameters.flat.take(self._compiled.parameters)[None]
        if self._compiled.following is None:
            return values
        state = self.state
        values = values if len(state) == 1 else values.repeat(len(state), axis=0)
        return np.concatenate((state, values), axis=1)

    _extras = extra


def rule(holds: str, *, when: str | None = None, name: str | None = None) -> Constraint:
    """Make a constraint from a condition in words, such as `"abs(power - prev(power)) <= 20"`.

    The syntax is Python's for expressions, but the text is never run as code. It may have line
    breaks and comments. A mistake raises `ConfigError`, at the latest when the shield is built.

    Args:
        holds: What must be true of the observation and the candidate action.
        when: The rule applies only where this is true. It too may read the candidate action.
        name: Its name in decisions and logs. The default is its text.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Box
        >>> shield = sk.Shield(
        ...     Box(0, 150, (1,)),
        ...     Box(-50, 50, (1,)),
        ...     [sk.rule("load + power <= cap", name="import")],
        ...     observation_names=["load [kW]"],
        ...     action_names=["power [kW]"],
        ...     parameters={"cap [kW]": 80},
        ... )
        >>> decision = shield.filter([60.0], [35.0])
        >>> decision.action.tolist()
        [20.0]
        >>> decision.details
        {'import': 'load + power would be 95 kW, and cap is 80 kW'}
    """
    return Rule(holds, when, name)
