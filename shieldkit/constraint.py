"""What a constraint must offer, and what it may."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import ArrayLike

from shieldkit.lent_state import loan_to, noted
from shieldkit.spaces import Actions, Observations, tensors, trees
from shieldkit.spaces.names import Names
from shieldkit.spaces.numbers import returned_numbers, stacked
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    import gymnasium as gym

    from shieldkit.correction.projector import Projector
    from shieldkit.export.offers import Offer
    from shieldkit.foresight import Other
    from shieldkit.graphs import Graph
    from shieldkit.tracing.reports import Compilation


@dataclass(frozen=True)
class Context:
    """What a component may know about the shield that it joins.

    Attributes:
        observations: The observation space's validator; `.space` is the Gymnasium space.
        actions: A `DiscreteActions`, `BoxActions` or `MixedActions`; `.space` is the space.
        constraints: All the shield's constraints. Constraints see them before they are bound,
            projectors and scorers after.
        env: The environment or vector environment, if the shield was given one.
        names: The names and units, the parameters, `step_seconds` and `initial`.
        soft: The names of the constraints that may give way. A plan must obey only the others.
        others: For a constraint that looks ahead, the hard constraints that were bound before it.
            Those are all that do not look ahead, and for one that `rolls_out` all that do not.
    """

    observations: Observations
    actions: Actions
    constraints: tuple[Constraint, ...] = ()
    env: gym.Env[Any, Any] | gym.vector.VectorEnv[Any, Any, Any] | None = None
    names: Names = field(default=None, kw_only=True)  # type: ignore[assignment]
    soft: frozenset[str] = field(default=frozenset(), kw_only=True)
    others: tuple[Other, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if self.names is None:
            object.__setattr__(self, "names", Names(self.observations.space, self.actions.space))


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


class StepGraphs(NamedTuple):
    """What a constraint does in one step, as graphs of (observation, extra, action).

    Attributes:
        costs: What `cost` gives.
        following: The flat state that `commit` gives, or None if there is no state.
        defines: False if they were traced from a function that may read values that change.
        parameters: The extra is the flat state, and then these elements of `Parameters.flat`.
        rounded: For a `static` function that computes in the observation's float32, builds costs
            that take its place in an export: a trace that is `nearly` narrow.
    """

    costs: Graph
    following: Graph | None = None
    defines: bool = True
    parameters: tuple[int, ...] = ()
    rounded: Callable[[], Graph] | None = None


@dataclass(slots=True)
class Outcome:
    """What followed a batch of decisions. `Constraint.observe` receives it.

    Attributes:
        observation: What the actions were decided on, [B, ...].
        action: The executed actions, [B, ...].
        next_observation: What followed, [B, ...].
        reward: The rewards, [B]. They are NaN where unknown, as under a guard.
        done: Whether each episode ended, [B].
    """

    observation: Any
    action: Any
    next_observation: Any
    reward: Any
    done: Any
    reports: list[tuple[int, str, bool]] = field(default_factory=list)

    def report(self, message: str, row: int = 0, *, covered: bool = False) -> None:
        """Say that this row contradicts the constraint's model. The shield counts and logs it.

        The constraint then verifies nothing in that environment until it is reset. With `covered`,
        it says that it has allowed for the error, and so it goes on.
        """
        self.reports.append((range(len(self.done))[row], str(message), bool(covered)))


class Constraint(ABC):
    """Knows one thing about danger. A `name` and `cost` make a whole constraint.

    Every other method is optional. Arguments are private copies, and actions always lie inside the
    action space, as int64 or float64. A single `Discrete` value is a Python int. A batch of `Dict`
    or `Tuple` actions is a dict or tuple of batches.

    Only `cost` can verify an action. `cost_all`, `linearize`, `graph` and `safe_action` are hints,
    which guide the search for a replacement. A subclass that overrides `cost` inherits none of the
    first three. Public attributes that are numbers are logged as the constraint's settings.

    Attributes:
        name: Identifies the constraint in decisions and logs. Unique within a shield.
        static: Promises that the cost depends on its arguments alone, so it may be precomputed.
        graph_defines: True if what `graph` returns as the shield is built is the definition, in
            place of `cost`. If that is None, `cost` is the definition as usual.
        graded: False if the cost only tells safe from unsafe, with no margin and no slope.
        learns: False promises that `observe` only checks: an outcome that it has let pass, with no
            report and no state, it always would. On `Discrete` spaces that one is not sent again.
        looks_ahead: True if it judges a whole future, and so counts on the actions that it allows
            later being available. It is bound after the rest, and gets them as `Context.others`.
        rolls_out: True if it looks ahead by rollouts that obey every other hard constraint. It is
            bound last.
        composes: True if it looks ahead in another way, and keeps a way out that all the other hard
            constraints allow. `shieldkit check` then does not warn of dead ends.
        watches: True if `observe` changes the costs only after a surprise. A rollout expects none,
            so it can obey this constraint. Otherwise state that follows outcomes is refused there.
        reads_environment: True if it reads the real environments, and not only their observations.
            Its state must be a vector, and is lent with two more elements: a number that is new in
            each call of the shield, and the row's number.
            A log does not hold what it read, so its decisions cannot be replayed.
        certificate_size: How many numbers at the end of its state `certificate` may replace.
        looks_back: Promises that so many of the latest steps, without their outcomes, give it its
            state. It can then join a running shield, which takes it through those steps.
        on_device: True if `cost`, `cost_all`, `linearize`, `halfspaces` and `safe_action` take
            torch tensors when the shield is given tensors. Otherwise they get NumPy arrays, at one
            transfer a batch. `state` is always in NumPy.
        flat_actions: True if it would rather have a `Dict`, `Tuple` or integer `Box` action as one
            vector of float64, part after part. `trees.flat_rows` reads a batch in either form.

    Examples:
        >>> import shieldkit as sk
        >>> from gymnasium.spaces import Discrete
        >>> class Headroom(sk.Constraint):
        ...     name = "headroom"
        ...
        ...     def cost(self, observations, actions):
        ...         return observations + actions - 9
        >>> sk.Shield(Discrete(10), Discrete(4), [Headroom()]).mask(8).tolist()
        [True, True, False, False]
    """

    name: str
    static: bool = False
    graph_defines: bool = False
    graded: bool = True
    learns: bool = True
    looks_ahead: bool = False
    rolls_out: bool = False
    composes: bool = False
    watches: bool = False
    reads_environment: bool = False
    certificate_size: int = 0
    looks_back: int | None = None
    on_device: bool = False
    flat_actions: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(method := vars(cls).get("initial_state"), FunctionType):
            cls.initial_state = noted(method)  # type: ignore[method-assign, assignment]

    @property
    def state(self) -> Array:
        """While the shield calls a method, a copy of the state that `initial_state` began.

        `state[i]` belongs to row i of the arguments. For a single row, it has one row.
        """
        if (loan := loan_to(self)) is None and "state" not in vars(self):
            raise AttributeError(
                f"{type(self).__name__} has no state here. A shield lends it only during its own "
                "calls, to a constraint with an `initial_state`; one that holds another must pass "
                "on its `initial_state`, `commit` and `observe`"
            )
        state: Array = vars(self)["state"] if loan is None else loan.state
        return state

    @state.setter
    def state(self, state: Any) -> None:
        if (loan := loan_to(self)) is None:
            vars(self)["state"] = state
        else:
            loan.state = state

    @abstractmethod
    def cost(self, observations: Any, actions: Array) -> ArrayLike:
        """Return [B] or [B, k] costs. A row is safe if all of its costs are `<= 0`."""

    def cost_all(self, observations: Any) -> ArrayLike:
        """Return the costs of all discrete actions by index, [B, count] or [B, count, k]."""
        raise NotImplementedError

    def linearize(self, observations: Any, actions: Array) -> Linearization:
        """Return costs and gradients at `Box` actions. The default is finite differences."""
        raise NotImplementedError

    def graph(self) -> Graph | None:
        """Return the costs as a `shieldkit.graphs.Graph`, or None if there is none just now.

        It is asked at each correction, so keep the object. It gives solvers exact gradients.
        """
        return None

    def alternatives(self) -> Sequence[Graph]:
        """With `graph_defines`, return graphs of the same inputs for each way of being safe.

        An action must be safe exactly if some one of them allows it. A correction tries each.
        """
        return ()

    def extra(self) -> ArrayLike:
        """Return what else the graph reads, as [B, e] or [e]. The default is the state."""
        return self.state

    def retrace(self) -> None:
        """Hear that the graph has disagreed with `cost`. Offer a new one from now on, or None."""
        return

    def safe_action(self, observations: Any) -> ArrayLike | None:
        """Return actions [B, ...] believed safe, to search toward. They are verified too."""
        return None

    def certificate(self, observations: Any, proposals: Array) -> ArrayLike:
        """Search for evidence that blocked proposals are safe, as plans, [B, certificate_size].

        It replaces the end of the state for this decision, and `cost` must verify it. The result
        must depend on the arguments and the state alone.
        """
        raise NotImplementedError

    def lasting_cost(self, observations: Any, actions: Array) -> ArrayLike:
        """Return costs that tell apart actions with the same violation, where none can be safe."""
        raise NotImplementedError

    def explain(self, observation: Any, action: Any) -> str | None:
        """Say in words why this action is rejected. Called only when someone asks."""
        return None

    def findings(self) -> list[str]:
        """Return what `shieldkit check` should tell the user of this constraint, once bound."""
        return []

    def compilations(self) -> list[Compilation]:
        """Say which of the user's functions it has compiled, and what stopped the others."""
        return []

    def unsafe_start(self, observation: Any) -> str | None:
        """Say why no guarantee holds from this first observation. `shieldkit check` asks."""
        return None

    def measure(self, episodes: Sequence[tuple[Any, Any]]) -> Mapping[str, Any] | None:
        """Return the options that would cover its model's errors, for `shieldkit check` to print.

        Each episode, from its start, is a batch of T + 1 observations and one of the T executed
        actions. With too few steps, return no options. It is first asked with no episodes, and
        None then says that it has nothing to measure.
        """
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
        """Return the state [B, ...] after these actions are executed.

        With None, `self.state` is kept as the method leaves it. Under a fallback or in shadow
        mode the actions may be unsafe, or outside the bounds.
        """
        return None

    def commit_graph(self) -> Graph | None:
        """With `graph_defines`, return the next state as a graph of the same inputs, or None.

        It has one result for each element of `initial_state`. It then stands in for `commit`, as
        `graph` does for `cost`.
        """
        return None

    def step_graphs(self) -> StepGraphs:
        """Return `cost` and `commit` as graphs, where `graph` and `commit_graph` do not.

        Only rollouts and export ask, so build them here. Raise `Untraceable` to say why not.
        """
        raise NotImplementedError

    def exported(self) -> Offer:
        """Return what an export to C needs beyond `step_graphs`, above all in place of `observe`.

        Raise `Untraceable` to say why it cannot be exported.
        """
        raise NotImplementedError

    def window_sums(self) -> Mapping[int, int]:
        """Ask the shield to keep sums over many steps, which would be slow to copy as state.

        For each `place: length`, every commit is followed by setting `state[place + 1]` to the sum
        of the episode's last `length` values of `state[place]`.
        """
        return {}

    def borrows(self) -> Mapping[str, int]:
        """Ask to be lent the states of `Context.others`, after its own, which must be a vector.

        Each `name: steps` appends that constraint's flat state. For each of its `window_sums` there
        follow the values that leave the window in the next `steps` steps, or all if it is shorter.
        Whatever `commit` and `observe` return for these places is dropped.
        """
        return {}

    def learnt(self) -> dict[str, Array]:
        """Return copies of what `observe` has taught it for all episodes, such as error bounds."""
        return {}

    def relearn(self, learnt: Mapping[str, Array]) -> None:
        """Adopt what `learnt` returned, as when a saved shield is restored."""
        return

    def basis(self) -> Any:
        """Return the numbers and functions that its state and `learnt` rest on, such as a model.

        An update passes what was learnt to any new constraint with the same basis. No state is
        kept, or loaded, under another basis.
        """
        return None

    def observe(self, outcome: Outcome) -> ArrayLike | None:
        """Learn what followed. Return the new state [B, ...], or None, as `commit` does."""
        return None


class RowConstraint(Constraint):
    """A constraint that is written for one observation and one action at a time.

    It is the quickest kind for single calls.
    """

    @abstractmethod
    def row_cost(self, observation: Any, action: Any) -> ArrayLike:
        """Return a cost or a vector of costs. The action is safe if all of them are `<= 0`."""

    def cost(self, observations: Any, actions: Array) -> Array:
        states: Any = None if self.initial_state() is None else self.state
        row_cost, costs = self.row_cost, list[Any]()
        for observation, action in zip(trees.rows(observations), trees.rows(actions), strict=True):
            if states is not None:
                self.state = states[len(costs), None]
            cost = row_cost(observation, action)
            # The method may fill the same array again, so anything but a float is copied at once.
            costs.append(cost if type(cost) is float else self._row(cost))
        if states is not None:
            self.state = states
        return stacked(costs)

    def _row(self, costs: Any) -> Array:
        label = f"constraint {self.name!r}"
        return returned_numbers(tensors.moved(costs, None), (), label).ravel()


class LinearConstraint(Constraint):
    """A constraint `G @ action <= h` on a `Box`, where G and h depend on the observation.

    The shield asks for G and h once in a decision, and a projection onto them is exact.
    """

    @abstractmethod
    def halfspaces(self, observations: Any) -> tuple[ArrayLike, ArrayLike]:
        """Return G [B, m, n] and h [B, m]. Either may drop B, if it is the same for all rows."""

    def cost(self, observations: Any, actions: Array) -> Array:
        normals, offsets = self.halfspaces(observations)
        flat = trees.flat_rows(actions).astype(np.float64, copy=False)
        with np.errstate(all="ignore"):
            costs: Array = np.einsum("...mn,...n->...m", np.asarray(normals), flat) - offsets
        return costs


def is_linear(constraint: Constraint) -> TypeGuard[LinearConstraint]:
    """Return whether the constraint's cost is exactly what its `halfspaces` say."""
    return getattr(constraint.cost, "__func__", None) is LinearConstraint.cost


def offered(
    constraint: Constraint, method: str, describing: str | None = None
) -> Callable[..., Any] | None:
    """Return an optional method if the constraint defines it, and after the one it describes."""
    for scope in (constraint, *type(constraint).__mro__):
        if method in vars(scope):
            return None if scope is Constraint else getattr(constraint, method)
        if describing in vars(scope):
            break
    return None
