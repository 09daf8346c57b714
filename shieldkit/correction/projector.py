"""What a projector and a risk scorer must offer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.spaces import trees
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.constraint import Context
    from shieldkit.correction.problem import Problem, SingleProblem


class Projection(NamedTuple):
    """A projector's answer. The shield verifies it.

    Attributes:
        actions: One replacement for each row, [B, ...].
        found: Bools [B], False where there is none. None means that all were found.
        multipliers: Lagrange multipliers by constraint name, each [B] or [B, k].
    """

    actions: ArrayLike
    found: ArrayLike | None = None
    multipliers: Mapping[str, ArrayLike] | None = None

    def only_row(self) -> tuple[Any, dict[str, Any] | None]:
        """Return the answer for a batch of one, as `Projector.project_one` gives it."""
        actions, found, multipliers = self
        if found is not None and not np.asarray(found).item():
            return None, None
        (action,) = np.asarray(actions)
        return action, {n: trees.figures(np.asarray(m), 0) for n, m in (multipliers or {}).items()}


class Projector(ABC):
    """Picks the replacement for proposals that were blocked. It needs a `name` and `project`.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> class Lowest(sk.Projector):
        ...     name = "lowest"
        ...
        ...     def project(self, problem):
        ...         return sk.Projection(problem.safe.argmax(1), found=problem.safe.any(1))
        >>> rules = [sk.allow(lambda obs, action: action > obs)]
        >>> sk.Shield(Discrete(3), Discrete(4), rules, projector=Lowest()).filter(1, 0).action
        2
    """

    name: str

    @abstractmethod
    def project(self, problem: Problem) -> Projection:
        """Return the best safe action for each row of the problem."""

    def project_one(self, problem: SingleProblem) -> tuple[Any, dict[str, Any] | None]:
        """Return one row's action, or None, and its multipliers. Override it only for speed."""
        return Projection(*self.project(problem.batch())).only_row()

    def bind(self, context: Context) -> Projector:
        """Return the projector to use in this shield, as `Constraint.bind` does."""
        return self


class RiskScorer(ABC):
    """Ranks actions that are all safe. It cannot make an unsafe action acceptable.

    Attributes:
        static: Promises that `score` depends on its arguments alone, so it may be exported.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> class Effort(sk.RiskScorer):
        ...     name = "effort"
        ...
        ...     def score(self, observations, actions, costs):
        ...         return actions**2
        >>> rules = [sk.allow(lambda obs, action: action > obs)]
        >>> sk.Shield(Discrete(3), Discrete(4), rules, scorers=[Effort()]).filter(1, 0).scores
        {'effort': 4.0}
    """

    name: str
    static: bool = False

    @abstractmethod
    def score(self, observations: Any, actions: Array, costs: Mapping[str, Array]) -> ArrayLike:
        """Return a risk for each row, [B]; lower is better.

        `costs` holds each constraint's worst cost for these actions, [B]. All are `<= 0`, but
        for soft constraints that gave way.
        """

    def bind(self, context: Context) -> RiskScorer:
        """Return the scorer to use in this shield, as `Constraint.bind` does."""
        return self
