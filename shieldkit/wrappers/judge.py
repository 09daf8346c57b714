"""Asking `violation` whether a step really did harm, and which."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shieldkit.errors import ComponentError, ConfigError, blame
from shieldkit.rules.words.harms import HarmRule
from shieldkit.rules.words.rule import Rule
from shieldkit.shield import Shield
from shieldkit.spaces import trees
from shieldkit.spaces.numbers import show


class Step(NamedTuple):
    """What one environment really did, for a `violation` function to judge.

    Attributes:
        observation: What the action was decided on.
        action: The action that was executed.
        next_observation: What followed.
        reward: The environment's own reward, with no penalty in it.
        terminated: As `step` returned it.
        truncated: As `step` returned it.
        info: As `step` returned it.
    """

    observation: Any
    action: Any
    next_observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


#: A function of a `Step`, or rules that must hold of each.
Violation = Callable[[Step], Any] | list[Rule]


def as_violation(given: Any) -> Violation | None:
    """Validate the `violation` option. A config gives a rule as the keywords of `sk.rule`."""
    if given is None or callable(given):
        return given  # type: ignore[no-any-return]
    listed = list(given) if isinstance(given, list | tuple) else [given]
    rules = [Rule(**r) if isinstance(r, Mapping) and "holds" in r else r for r in listed]
    if not rules or not all(isinstance(rule, Rule) for rule in rules):
        raise ConfigError(
            "violation must be a function of a Step, or one or more of sk.rule('what must hold'): "
            f"{show(given)}"
        )
    return rules


class Judge:
    """One wrapper's `violation`.

    Attributes:
        harms: The names of the harms in the step that was judged last.
    """

    def __init__(self, violation: Violation, shield: Shield) -> None:
        self._shield, self.harms = shield, list[str]()
        self._episodes: dict[int, int] = {}
        self._function = violation if callable(violation) else None
        listed = [] if callable(violation) else violation
        self._rules = [HarmRule(rule, shield._spaces) for rule in listed]
        shield.stats.by_harm.update((rule.name, 0) for rule in self._rules)

    def __call__(self, step: Step, row: int) -> tuple[bool, ComponentError | None]:
        """Judge a step, and have the shield record all but a no.

        Returns the verdict, and the error if nobody could tell, which counts as a yes.
        """
        self.harms, failure = [], None
        try:
            harmed = self._ask_rules(step, row) if self._function is None else self._ask(step)
        except Exception as error:
            harmed, failure = True, blame("the violation function", error)
        if harmed:
            names = "observation", "executed", "next_observation", "reward"
            fields = dict(zip(names, step, strict=False))
            if self.harms:
                fields["harms"] = self.harms = list(dict.fromkeys(self.harms))
            self._shield.report_violation(fields, row, failure)
        return harmed, failure

    def _ask(self, step: Step) -> bool:
        assert self._function is not None
        copies = trees.copy(step[0]), trees.copy(step[1]), trees.copy(step[2])
        verdict = self._function(Step._make(copies + step[3:]))
        if type(verdict) is bool or type(verdict) is np.bool_:
            return bool(verdict)
        names = [verdict] if isinstance(verdict, str) else verdict
        if isinstance(names, list | tuple | set) and all(isinstance(name, str) for name in names):
            self.harms = sorted(str(name) for name in names if name)
            return bool(self.harms)
        # None is no answer, since that is also what a forgotten `return` gives.
        if np.shape(verdict) != () or np.asarray(verdict).dtype != bool:
            raise ComponentError(
                f"the violation function returned {show(verdict)}, not a bool or the harm's name "
                f"(False is no harm); it is given an sk.Step, with {', '.join(Step._fields)}"
            )
        return bool(verdict)

    def _ask_rules(self, step: Step, row: int) -> bool:
        # The shield's clock hears of every reset, so the rules need not.
        episode, steps = self._shield._gate.standing.clock.position(row)
        first, errors = steps <= 1 or self._episodes.get(row) != episode, []
        self._episodes[row] = episode  # an override may have taken its first step
        for rule in self._rules:
            try:
                if rule.is_broken(step, row, first):
                    self.harms.append(rule.name)
            except Exception as error:  # the other rules must still follow the step
                errors.append(blame(f"violation rule {rule.name!r}", error))
        if errors:
            raise errors[0]
        return bool(self.harms)
