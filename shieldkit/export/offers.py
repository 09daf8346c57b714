"""What a constraint with a model hands to an export, through `Constraint.exported`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from shieldkit.constraint import StepGraphs
from shieldkit.spaces.trees import Array
from shieldkit.tracing.upkeep import Stop, Untraceable

if TYPE_CHECKING:
    from shieldkit.graphs import Graph, Tape

#: The most entries in a table.
MAX_PAIRS = 2**20

NOT_STATIC = Stop(
    "it may read values that change, which C would freeze; if it reads only its arguments, say so "
    "with static=True"
)


def too_large(pairs: int) -> Untraceable:
    reason = f"it would have {pairs:,} entries, and the limit is {MAX_PAIRS:,}"
    return Untraceable({"table": Stop(reason)})


class Table(NamedTuple):
    """The costs of `Discrete` observations and discrete actions.

    Attributes:
        costs: [pairs, k], where a pair is `observation index * action count + action index`. With
            `keys` there is one such block for each key, and a last for when none matches.
        lasting: Its `lasting_cost`, likewise, if that is needed.
        columns: The places, in its state and what it borrows, that are looked up.
        keys: [count, len(columns)].
    """

    costs: Array
    lasting: Array | None = None
    columns: Array | None = None
    keys: Array | None = None


class Successors(NamedTuple):
    """The `Discrete` observations with which an episode may go on, after each state and action.

    Those of the pair `state index * action count + action index` are
    `observations[offsets[pair] : offsets[pair + 1]]`, as indices from 0.
    """

    offsets: Array
    observations: Array


class Prediction(NamedTuple):
    """A model of one step. Both tapes first read the observation, the action and the flat state.

    Attributes:
        expected: Gives the next observation.
        contradicts: Its last input is the observation that came. It gives one number, which is not
            zero if the model is wrong.
    """

    expected: Tape
    contradicts: Tape


class Offer(NamedTuple):
    """A constraint as C can have it.

    Attributes:
        definition: A graph's extra is the state, what it `borrows`, and then its parameters.
            With None, it is read as any other constraint's is.
        model: What each observation is held against, in place of `observe`.
        refuge: A graph of the same inputs that gives the flat `safe_action`.
    """

    definition: StepGraphs | Table | None = None
    model: Successors | Prediction | None = None
    refuge: Graph | None = None
