"""What a shield is: its bound constraints, and who offers actions in place of blocked ones.

None of it changes after binding. Where the shield stands is in `standing.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from gymnasium.spaces import Discrete

from shieldkit.constraint import Constraint, Context, RowConstraint, is_linear, offered
from shieldkit.errors import ComponentError, ConfigError
from shieldkit.kernel.forms import Form, RowForm, TableForm
from shieldkit.kernel.inputs import Batch, Case
from shieldkit.lent_state import first_state
from shieldkit.spaces import BoxActions, DiscreteActions
from shieldkit.spaces.parameters import Pin, Values
from shieldkit.spaces.trees import Array

if TYPE_CHECKING:
    from shieldkit.kernel.graphs import GraphInputs

#: The most (observation, action) pairs for which a static constraint is precomputed.
MAX_TABLE_ENTRIES = 2**18

T = TypeVar("T")
Method = Callable[..., Any] | None


@dataclass(frozen=True)
class BoundConstraint:
    """One constraint inside one shield. A method that it does not offer is None."""

    name: str
    source: Constraint
    #: The one definition. Nothing else can verify an action.
    form: Form
    tabled: bool
    # The monitor, which follows an episode.
    initial: Array | None
    commit: Method
    observe: Method
    learns: bool
    # The hints, which only guide a search.
    graded: bool
    linear: bool
    cost_all: Method
    linearize: Method
    safe_action: Method
    #: `graph` is None too where the graph is the form. `graph_inputs` is None if there is no graph.
    graph: Method
    graph_inputs: GraphInputs | None
    retrace: Method
    # What it can tell.
    explain: Method
    #: Whether it may give way, and the hint that breaks ties where it does.
    soft: bool = False
    lasting_cost: Method = None
    #: A table's explanations cannot change, so they are kept here by observation and action.
    explained: dict[tuple[int, int], str | None] = field(default_factory=dict)
    #: The monitor's `window_sums`.
    windows: Mapping[int, int] = field(default_factory=dict)
    #: The others' states that it is lent, and the hint that searches for its certificate.
    borrows: Mapping[str, int] = field(default_factory=dict)
    certificate: Method = None
    #: Whether it is lent its row's number too.
    reads_environment: bool = False


class Corrector(Protocol):
    """Offers replacements, and is not trusted. Its offers are parsed members of the space."""

    name: str
    ranks: bool  #: whether there are scorers

    def offer_one(self, blueprint: Blueprint, case: Case) -> tuple[Any, dict[str, Any] | None]:
        """Return an action, or None, and its multipliers."""

    def offer(
        self, blueprint: Blueprint, batch: Batch, index: Array
    ) -> Iterable[tuple[Array, Array, dict[str, Array]]]:
        """Yield some of the rows `index`, with a finite action and multipliers for each."""

    def scores(
        self, inputs: Case | Batch, index: Array | None, actions: Any, costs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return each scorer's risk for verified actions."""


class Relaxer(Protocol):
    """Offers actions that break soft constraints as little as can be. It is not trusted either."""

    def offer_one(self, blueprint: Blueprint, case: Case, costs: Mapping[str, float]) -> Any:
        """Return an action, or None, for a proposal with these costs."""

    def offer(
        self, blueprint: Blueprint, batch: Batch, index: Array
    ) -> Iterable[tuple[Array, Array]]:
        """Yield some of the rows `index`, with a finite action for each."""

    def best_mask(self, blueprint: Blueprint, batch: Batch) -> Array:
        """Return which discrete actions it would leave as they are, [B, count]."""

    def conflict(self, blueprint: Blueprint, case: Case) -> tuple[str, ...]:
        """Return the names of the fewest hard constraints that leave no action."""


@dataclass(frozen=True)
class Blueprint:
    """`fallback(blueprint, batch)` returns an action in the space for each row, or raises."""

    spaces: Context
    constraints: tuple[BoundConstraint, ...]
    corrector: Corrector
    fallback: Callable[[Blueprint, Batch], Array] | None
    shadow: bool
    relaxer: Relaxer
    #: The constraints that are not soft, and the names of those that are.
    hard: tuple[BoundConstraint, ...]
    soft: frozenset[str]
    #: The values that it decides by, and the constraints that read some as they were bound.
    parameters: Values
    built_on_parameters: frozenset[str] = frozenset()

    def looking_back(self, question: Callable[..., T], *arguments: Any) -> T:
        """Ask about one of its decisions under its own parameters, whatever they are by now."""
        if not self.parameters.columns:
            return question(*arguments)
        with Pin(self.spaces.names.parameters, self.parameters):
            return question(*arguments)

    @cached_property
    def searching(self) -> tuple[BoundConstraint, ...]:
        """The constraints that search for a certificate."""
        return tuple(constraint for constraint in self.constraints if constraint.certificate)


def read_constraint(constraint: Constraint, spaces: Context, soft: bool = False) -> BoundConstraint:
    """Read a constraint's documented members, after its own `bind`. Nothing else reads them."""
    initial, held = _initial_state(constraint)
    form = _form(constraint, spaces, initial, held)
    tabled = isinstance(form, TableForm)
    graph, graph_inputs = None, getattr(form, "inputs", None)
    if graph_inputs is None and not isinstance(spaces.actions, DiscreteActions):
        graph = offered(constraint, "graph", describing="cost")
        if graph is not None and form.call(None, graph) is not None:
            from shieldkit.kernel.graphs import GraphInputs  # loads CasADi and numba

            graph_inputs = GraphInputs(form, constraint, spaces)
    return BoundConstraint(
        constraint.name,
        constraint,
        form,
        tabled,
        initial,
        commit=None if initial is None else offered(constraint, "commit"),
        observe=offered(constraint, "observe"),
        learns=constraint.learns,
        graded=constraint.graded,
        linear=is_linear(constraint),
        cost_all=None if tabled else offered(constraint, "cost_all", describing="cost"),
        linearize=offered(constraint, "linearize", describing="cost"),
        safe_action=offered(constraint, "safe_action"),
        graph=graph if graph_inputs else None,
        graph_inputs=graph_inputs,
        retrace=offered(constraint, "retrace"),
        explain=offered(constraint, "explain"),
        windows={k: n for one in (*held, constraint) for k, n in one.window_sums().items()},
        soft=soft,
        lasting_cost=offered(constraint, "lasting_cost", describing="cost"),
        borrows=dict(constraint.borrows()),
        certificate=offered(constraint, "certificate"),
        reads_environment=constraint.reads_environment,
    )


def _form(
    constraint: Constraint, spaces: Context, initial: Array | None, held: tuple[Any, ...]
) -> Form:
    observations, actions = spaces.observations.space, spaces.actions
    if is_linear(constraint):
        if not isinstance(actions, BoxActions):
            raise ConfigError(
                f"constraint {constraint.name!r} is linear in a Box action, but the action space "
                f"is {actions.space}"
            )
        from shieldkit.kernel.halfspaces import HalfspaceForm  # loads numba

        return HalfspaceForm(constraint, spaces, held)
    if (
        constraint.static
        and initial is None
        and isinstance(observations, Discrete)
        and isinstance(actions, DiscreteActions)
        and int(observations.n) * actions.count <= MAX_TABLE_ENTRIES
    ):
        # It may fail only on observations that never occur. If one does, that step will say so.
        with suppress(ComponentError):
            return TableForm(constraint, spaces)
    graph = offered(constraint, "graph", describing="cost") if constraint.graph_defines else None
    if graph is not None and (found := Form(constraint, spaces).call(None, graph)) is not None:
        from shieldkit.kernel.graphs import GraphForm  # loads CasADi and numba

        return GraphForm(constraint, spaces, held, found, initial)
    by_row = getattr(constraint.cost, "__func__", None) is RowConstraint.cost
    return (RowForm if by_row else Form)(constraint, spaces, held)


def _initial_state(constraint: Constraint) -> tuple[Array | None, tuple[Any, ...]]:
    """As `first_state`. Raise if the state could never advance, as the rule would never bind."""
    label = f"constraint {constraint.name!r}"
    try:
        initial, held = first_state(constraint)
    except Exception as error:
        raise ConfigError(f"{label}: initial_state must give numbers: {error}") from error
    if offered(constraint, "commit") and not offered(constraint, "initial_state"):
        raise ConfigError(f"{label} has `commit` but no `initial_state`, so it is never called")
    borrows = constraint.borrows() or constraint.reads_environment
    if (borrows or offered(constraint, "certificate")) and not (
        initial is not None and initial.ndim == 1 and constraint.certificate_size <= len(initial)
    ):
        raise ConfigError(f"{label} needs a vector of state, to borrow or to hold a certificate")
    if initial is not None:
        if type(constraint).state is not Constraint.state:
            raise ConfigError(f"{label} gives its class a `state`, which hides the shield's")
        for method in ("commit", "observe"):
            if not offered(constraint, method) and any(offered(one, method) for one in held):
                raise ConfigError(f"{label} must pass on `{method}` to the constraint it holds")
        if not (offered(constraint, "commit") or offered(constraint, "observe")):
            raise ConfigError(f"{label} has an `initial_state`, but no `commit` to advance it")
    return initial, held
