"""All that a constraint may ask of a dynamics model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from shieldkit.option_checks import OptionChecks
from shieldkit.spaces.trees import Array

UNTRIED = "the log never has this action, so the model cannot say what it does"
UNKNOWN = "this step is too far from what the model's log and the outcomes so far have shown"


def _no_margin(cost: Any, horizon: int, backup: Any) -> float:
    return 0.0


def _none_untried(actions: Array) -> Array:
    return np.zeros(len(actions), bool)


def _is_count(value: Array) -> bool:
    return bool(0 <= value < np.inf and value == int(value))


def _remembering(step: Any, remember: Any, pair: tuple[Any, Array], actions: Any) -> Any:
    # `step` is free to edit its arguments.
    memory = remember(pair[0], actions, pair[1].copy())
    return step(pair[0], actions, pair[1]), memory


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A `step` function, with what is known of its error. The defaults are an exact model's.

    Pass one as `step`. Any callable object with some of these members will do as well. They are
    read once, when the constraint is made, and all the functions take batches.

    Attributes:
        step: `step(observations, actions)` predicts a batch of next observations.
        error_margin: `error_margin(cost, horizon, backup)` gives how far errors may raise each cost
            over a rollout, which is the default `margin`. `backup` is None for a single step.
        error_tolerance: How far an observation may be from its prediction: a number, or one for
            each element. It is the default `tolerance`.
        untried: `untried(actions)` gives bools [B], True for actions that the model knows nothing
            of. They are blocked.
        traceable: The same function as `step`, without the checks that would stop a trace of it.
        delay: The steps before an action acts. The functions here are given the action that acts.
        memory: For a model that reads history, the size of a vector that starts each episode as
            zeros. `step`, `traceable` and `error_bound` then take it as a third argument.
        remember: `remember(observations, actions, memory)` gives that vector's next value.
        error_bound: `error_bound(observations, actions)` bounds each element's error in one step,
            [B, n], with the observation flattened.
        lasting_share: The share of that bound which may persist from step to step. A rollout
            allows for the whole bound in its first step, and for this share in each later one.
        coverage: `coverage(observations, actions)` gives [B, d] coordinates, in each of which the
            model's data spans -1 to 1. Rollouts may go only a small step beyond that.
        error_growth: What is added to the bound for each unit of the furthest coordinate beyond 1.
        starts: A batch of typical observations, from which `Avoid` learns by default.
        observation_range: A batch of two observations, with the least and the most of each element
            in its data. With `starts`, it limits the errors of elements that no action moves.
        action_range: The least and the most of each element of the actions in its data, [2, m].
            `Avoid` seeks its ways out there.
        observation_space: The space that the model serves. A shield with other shapes is refused.
        action_space: Likewise for the actions.

    Examples:
        >>> import numpy as np
        >>> from shieldkit_plugins import Barrier, Dynamics
        >>> rough = Dynamics(np.add, error_margin=lambda cost, horizon, backup: 0.01 * horizon)
        >>> float(Barrier(rough, lambda place: place - 1, rate=0.5).margin)
        0.01
    """

    step: Callable[..., Any]
    _: KW_ONLY
    error_margin: Callable[[Any, int, Any], ArrayLike] = _no_margin
    error_tolerance: ArrayLike | None = None
    untried: Callable[[Array], Any] = _none_untried
    traceable: Callable[..., Any] | None = None
    delay: int = 0
    memory: int = 0
    remember: Callable[[Any, Any, Array], Any] | None = None
    error_bound: Callable[..., Any] | None = None
    lasting_share: ArrayLike = 1.0
    coverage: Callable[[Any, Any], Any] | None = None
    error_growth: ArrayLike = 0.0
    starts: Any = None
    observation_range: Any = None
    action_range: ArrayLike | None = None
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None

    def __post_init__(self) -> None:
        check = OptionChecks("dynamics", getattr(self.step, "__name__", type(self.step).__name__))
        check.function("step", self.step, "(observations, actions)")
        check.function("error_margin", self.error_margin, "(cost, horizon, backup)")
        check.function("untried", self.untried, "a batch of actions")
        for name in ("error_bound", "coverage"):
            if (function := getattr(self, name)) is not None:
                check.function(name, function, "(observations, actions)")
        for name in ("delay", "memory"):
            check.number(name, getattr(self, name), "a whole number, 0 or more", _is_count)
        if self.memory:
            check.function("remember", self.remember, "(observations, actions, memory)")
        check.numbers(
            "lasting_share", self.lasting_share, "from 0 to 1", lambda x: (x >= 0) & (x <= 1)
        )
        check.numbers(
            "error_growth",
            self.error_growth,
            "0 or more and finite",
            lambda x: (x >= 0) & (x < np.inf),
        )

    @property
    def knows_every_action(self) -> bool:
        return self.untried is _none_untried

    @property
    def has_doubts(self) -> bool:
        return self.error_bound is not None or self.coverage is not None

    def stepping(self, step: Callable[..., Any]) -> Callable[[Any, Any], Any]:
        """Return `step` over (observations, memory) pairs, if the model has a memory."""
        return partial(_remembering, step, self.remember) if self.memory else step

    def doubts(self, given: Any, actions: Any) -> tuple[Any, Any]:
        """Return `error_bound` and `coverage`, or None for either, at what `stepping` takes."""
        observations, *memory = given if self.memory else (given,)
        return (
            self.error_bound and self.error_bound(observations, actions, *memory),
            self.coverage and self.coverage(observations, actions),
        )

    def __call__(self, observations: Any, actions: Array) -> Any:
        return self.step(observations, actions)

    @classmethod
    def of(cls, step: Callable[[Any, Array], Any]) -> Dynamics:
        """Return the record of a function, or of an object with it or some of its members."""
        if type(record := getattr(step, "dynamics", step)) is cls:
            return record
        members = {field.name: getattr(step, field.name, None) for field in fields(cls)[1:]}
        return cls(step, **{name: value for name, value in members.items() if value is not None})
