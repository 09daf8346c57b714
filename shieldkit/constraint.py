"""What a constraint must offer, and what it may."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.spaces import Actions, Observations
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    import gymnasium as gym

    from shieldkit.correction.projector import Projector


@dataclass(frozen=True)
class Context:
    """What a component may know about the shield that it joins.

    Attributes:
        observations: The observation space's validator; `.space` is the Gymnasium space.
        actions: A `DiscreteActions` or a `BoxActions`; `.space` is the Gymnasium space.
        constraints: All the shield's constraints. Constraints see them before they are bound,
            projectors and scorers after.
        env: The environment or vector environment, if the shield was given one.
    """

    observations: Observations
    actions: Actions
    constraints: tuple[Constraint, ...] = ()
    env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any] | None = None


class Linearization(NamedTuple):
    """A constraint near given actions: `costs + gradients @ (a - actions) <= 0`.

    Attributes:
        costs: [B, k].
        gradients: [B, k, n], over the flattened action.
        equality: True if each row must be zero, not merely at most zero.
    """

    costs: Array
    gradients: Array
    equality: bool = False


@dataclass(slots=True)
class Outcome:
    """What followed a decision: batches in `observe`, single values in `observe_one`.

    `reward` is NaN where it is not known, as under `Shield.guard`.
    """

    observation: Any
    action: Any
    next_observation: Any
    reward: Any
    done: Any
    reports: list[tuple[int, str]] = field(default_factory=list)

    def report(self, message: str, row: int = 0, *, covered: bool = False) -> None:
        """Say that this row contradicts the constraint's model. The shield counts and logs it."""
        self.reports.append((row, message))


class Constraint(ABC):
    """Knows one thing about danger. A `name` and `cost` make a whole constraint.

    Every other method is optional. Arguments are private copies, and actions always lie inside the
    action space, as int64 or float64. A single `Discrete` value is a Python int.

    A shortcut (`cost_all`, `cost_each`, `linearize`, `foresees`, a `_one` method) must agree with
    the method that it stands in for; `shieldkit.testing.check_constraint` tests that. A subclass
    that overrides the method does not inherit the shortcut.

    Attributes:
        name: Identifies the constraint in decisions and logs. Unique within a shield.
        static: Promises that the cost depends on its arguments alone, so it may be precomputed.
        graded: False if the cost only tells safe from unsafe, with no margin and no slope.
        looks_ahead: True if it judges a whole future, and so counts on the actions that it allows
            later being available. Two such guarantees do not compose.
        on_device: True if `cost`, `cost_all`, `linearize`, `halfspaces` and `safe_action` take
            torch tensors when the shield is given tensors. Otherwise they get NumPy arrays, at one
            transfer a batch. `state` is always in NumPy.
        state: Set by the shield before each call, if `initial_state` gives one. `state[i]` belongs
            to row i of the call's arguments; in a `_one` method it has one row.
    """

    # In a slot, so that each shield can hold its own `state` over one shared `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "state")

    name: str
    static: bool = False
    graded: bool = True
    looks_ahead: bool = False
    on_device: bool = False
    state: Array

    @abstractmethod
    def cost(self, observations: Any, actions: Array) -> ArrayLike:
        """Return [B] or [B, k] costs. A row is safe if all of its costs are `<= 0`."""

    def cost_one(self, observation: Any, action: Any) -> float:
        """Return the worst cost of a single action."""
        raise NotImplementedError

    def cost_each(self, observation: Any) -> list[float]:
        """Return the worst cost of every discrete action by index, for a single observation."""
        raise NotImplementedError

    def cost_all(self, observations: Any) -> ArrayLike:
        """Return the costs of all discrete actions by index, [B, count] or [B, count, k]."""
        raise NotImplementedError

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        """Return costs and gradients at `Box` actions. The default is finite differences."""
        raise NotImplementedError

    def safe_action(self, observations: Any) -> ArrayLike | None:
        """Return actions [B, ...] believed safe, to search toward. They are verified too."""
        return None

    def explain(self, observation: Any, action: Any) -> str | None:
        """Say in words why this action is rejected. Called only when someone asks."""
        return None

    def findings(self) -> list[str]:
        """Return what `shieldkit check` should tell the user of this constraint, once bound."""
        return []

    def unsafe_start(self, observation: Any) -> str | None:
        """Say why no guarantee holds from this first observation. `shieldkit check` asks."""
        return None

    def projector(self) -> Projector | None:
        """Return the projector that suits this constraint, if the default one does not."""
        return None

    def bind(self, context: Context) -> Constraint:
        """Return the constraint to use in this shield: `self`, or a copy that is fitted to it.

        One object may serve many shields, so leave `self` unchanged. Raise `ConfigError` if the
        spaces do not suit, and compile or precompute here, so that no step has to.
        """
        return self

    def initial_state(self) -> ArrayLike | None:
        """Return one environment's state as an episode starts, or None to have no state.

        State is an array of float64, of any fixed shape. The shield keeps it, one row for each
        environment, and that is what lets many shields share one constraint.
        """
        return None

    def commit(self, observations: Any, actions: Array) -> ArrayLike | None:
        """Return the state [B, ...] after these actions are executed, or None to keep it.

        Under a fallback or in shadow mode the actions may be unsafe, or outside the bounds.
        """
        return None

    def commit_one(self, observation: Any, action: Any) -> ArrayLike | None:
        """As `commit`, for one row; the result has no batch axis."""
        raise NotImplementedError

    def observe(self, outcome: Outcome) -> ArrayLike | None:
        """Learn what followed. Return the new state [B, ...], or None to keep it."""
        return None

    def foresees(
        self, observation: Any, action: Any, next_observation: Any, reward: float, done: bool
    ) -> bool:
        """Return True if `observe` would neither report this outcome nor change the state.

        It spares a wrapped step that call, where both spaces are `Discrete`. `state` is not set.
        """
        return False

    def observe_one(self, outcome: Outcome) -> ArrayLike | None:
        """As `observe`, for one row; the result has no batch axis."""
        raise NotImplementedError


class LinearConstraint(Constraint):
    """A constraint `G @ action <= h` on a `Box`, where G and h depend on the observation.

    The shield asks for G and h once in a decision, and a projection onto them is exact.
    """

    @abstractmethod
    def halfspaces(self, observations: Any) -> tuple[ArrayLike, ArrayLike]:
        """Return G [B, m, n] and h [B, m]. Either may drop B, if it is the same for all rows."""

    def cost(self, observations: Any, actions: Array) -> Array:
        normals, offsets = self.halfspaces(observations)
        flat = actions.reshape(len(actions), -1).astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            costs: Array = np.einsum("...mn,...n->...m", np.asarray(normals), flat) - offsets
        return costs


def is_linear(constraint: Constraint) -> TypeGuard[LinearConstraint]:
    """Return whether the constraint's cost is exactly what its `halfspaces` say."""
    return type(constraint).cost is LinearConstraint.cost


def offers(constraint: Constraint, method: str, instead_of: str | None = None) -> bool:
    """Return whether the constraint defines `method`, and no earlier than `instead_of`."""
    for kind in type(constraint).__mro__:
        if method in vars(kind):
            return kind is not Constraint
        if instead_of in vars(kind):
            break
    return False
