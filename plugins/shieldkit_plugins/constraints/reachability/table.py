"""A finite model of an environment, stored sparsely."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import ArrayLike

from shieldkit import ConfigError, InvalidInput
from shieldkit.spaces.numbers import numbers, outside, show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.nested import Listing

#: The most (state, action) pairs, and the most transitions, that a table may have.
MAX_PAIRS = 2**27
MAX_TRANSITIONS = 2**30
#: How far from 1 the probabilities of a pair may add up. They are then scaled to 1.
TOLERANCE = 1e-5

_WHOLE = np.array(-(2**53)), np.array(2**53)


class TransitionTable:
    """What can follow each action in each state. Each column has one value for each transition.

    Rows may come in any order, and those of probability 0 are dropped. An action with no rows is
    unknown, and never allowed. The table keeps copies of the columns. It may have up to 2²⁷ pairs
    of a state and an action, and 2³⁰ transitions.

    Args:
        state: Where each transition starts, as the environment's `Discrete` space numbers it.
        action: The action that is taken there.
        next_state: Where it leads.
        probability: Those of one state and action add up to 1 within 1e-5, and are scaled to 1.
        reward: Passed to the `unsafe` predicate.
        terminated: True where the transition ends the episode, so that nothing follows it.
        states: The observation space. The default is the least that holds the columns.
        actions: The action space, with the same default.

    Examples:
        A machine is fresh (0) or worn (1). Action 0 services it, and action 1 runs it.

        >>> import shieldkit as sk
        >>> from shieldkit_plugins import Reachability, TransitionTable
        >>> table = TransitionTable(
        ...     state=[0, 0, 0, 1, 1, 1],
        ...     action=[0, 1, 1, 0, 1, 1],
        ...     next_state=[0, 0, 1, 0, 1, 0],
        ...     probability=[1, 0.9, 0.1, 1, 0.95, 0.05],
        ...     reward=[0, 1, 1, 0, 1, -50],
        ... )
        >>> breakdown = Reachability(table, lambda s, a, after, reward: reward < 0, starts=[0])
        >>> sk.Shield(table.states, table.actions, [breakdown]).mask(1).tolist()
        [True, False]
    """

    # A *pair* is `state index * action count + action index`. Its transitions are those from
    # `offsets[pair]` up to `offsets[pair + 1]`, and `successor` has their next states, by index.

    def __init__(
        self,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike = 1.0,
        reward: ArrayLike = 0.0,
        terminated: ArrayLike = False,
        *,
        states: Discrete[Any] | None = None,
        actions: Discrete[Any] | None = None,
    ) -> None:
        source = _whole(state, "state", None)
        size = len(source)
        choice, target = _whole(action, "action", size), _whole(next_state, "next_state", size)
        self.first_state, self.state_count = _extent(states, "state", source, target)
        self.first_action, self.action_count = _extent(actions, "action", choice)
        pair_count = self.state_count * self.action_count
        if pair_count > MAX_PAIRS:
            raise ConfigError(
                f"the table spans {self.state_count:,} states and {self.action_count:,} actions; "
                f"the limit is {MAX_PAIRS:,} pairs. Number them without gaps"
            )
        pair = (source - self.first_state) * self.action_count + (choice - self.first_action)
        successor = (target - self.first_state).astype(np.int32)
        del source, choice, target  # a large table's peak memory is here

        chance = _column(probability, "probability", size).astype(np.float64)
        gain = _column(reward, "reward", size).astype(np.float64)
        ends = _column(terminated, "terminated", size)
        self._require(pair, chance, chance >= 0, "a probability must be 0 or more")
        self._require(pair, gain, np.isfinite(gain), "a reward must be finite")
        self._require(pair, ends, (ends == 0) | (ends == 1), "terminated must be True or False")
        total = np.bincount(pair, chance, pair_count)[pair]
        self._require(pair, total, abs(total - 1) <= TOLERANCE, "probabilities must add up to 1")
        chance /= total

        kept: Array | slice = slice(None)
        if not chance.all() or (pair[1:] < pair[:-1]).any():
            possible = np.flatnonzero(chance)
            kept = possible[np.argsort(pair[possible], kind="stable")]
        self.offsets: Array = np.append(0, np.bincount(pair[kept], minlength=pair_count).cumsum())
        self.successor: Array = successor[kept]
        self.probability: Array = chance[kept]
        self.reward: Array = gain[kept]
        self.terminated: Array = ends.astype(bool)[kept]

    @classmethod
    def from_nested(
        cls,
        P: Mapping[int, Any] | Sequence[Any],
        *,
        states: Discrete[Any] | None = None,
        actions: Discrete[Any] | None = None,
    ) -> Self:
        """Read Gymnasium's form: `P[state][action]` lists (probability, next, reward, ended)."""
        return cls(*Listing.of(P).columns(), states=states, actions=actions)

    @classmethod
    def from_matrices(cls, matrices: Sequence[Any], terminal: ArrayLike = ()) -> Self:
        """Read one matrix [state, next state] of probabilities for each action, sparse or dense.

        Entering a state that is listed in `terminal` ends the episode. Rewards are 0.
        """
        from scipy import sparse

        try:
            parts = [sparse.coo_array(matrix) for matrix in matrices]
            ((rows, columns),) = {part.shape for part in parts}
            if rows != columns:
                raise ValueError(f"they have shape {rows, columns}")
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"give one square matrix for each action, all alike: {error}"
            ) from None
        state, target, chance = np.hstack([(part.row, part.col, part.data) for part in parts])
        action = np.repeat(np.arange(len(parts)), [part.nnz for part in parts])
        listed = np.ravel(sorted(terminal) if isinstance(terminal, set) else terminal)
        last = _whole(listed, "terminal", len(listed))
        if listed.dtype == bool or ((last < 0) | (last >= rows)).any():
            # A mask would read as states 0 and 1, and all danger beyond those would be ignored.
            raise ConfigError(
                f"terminal must list states from 0 to {rows - 1}; received {show(terminal)}. For "
                "a mask, give np.flatnonzero(mask)"
            )
        ends = np.isin(target, last)
        states, actions = Discrete(rows), Discrete(len(parts))
        return cls(state, action, target, chance, 0.0, ends, states=states, actions=actions)

    def __len__(self) -> int:
        return len(self.successor)

    def __repr__(self) -> str:
        return f"TransitionTable({len(self):,} transitions, {self.states}, {self.actions})"

    @property
    def states(self) -> Discrete[Any]:
        return Discrete(self.state_count, start=self.first_state)

    @property
    def actions(self) -> Discrete[Any]:
        return Discrete(self.action_count, start=self.first_action)

    @property
    def openings(self) -> Array:
        """Each state's index as an episode starts."""
        return np.arange(self.state_count)

    def state_at(self, index: Any) -> Any:
        """Return the state, as the environment numbers it, of an index or an array of them."""
        return index + self.first_state

    def pairs_of(self, indices: Array) -> Array:
        """Return all the pairs of these states, by index, one state after another."""
        pairs: Array = indices[:, None] * self.action_count + np.arange(self.action_count)
        return pairs.ravel()

    def pair(self, state: Any, action: Any) -> Any:
        """Return the pair of a state and an action, or of arrays of them."""
        return (state - self.first_state) * self.action_count + (action - self.first_action)

    def unpair(self, pair: Any) -> tuple[Any, Any]:
        state, action = divmod(pair, self.action_count)
        return self.state_at(state), action + self.first_action

    def owners(self) -> Array:
        """Return each transition's pair."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))

    def owner(self, transition: int) -> int:
        return int(self.offsets.searchsorted(transition, side="right")) - 1

    def transitions_of(self, pairs: Array) -> tuple[Array, Array]:
        """List these pairs' transitions. Return each one's place in `pairs`, and its number."""
        ends = self.offsets[pairs + 1]
        counts = ends - self.offsets[pairs]
        which = np.arange(len(pairs)).repeat(counts)
        return which, np.arange(len(which)) + (ends - counts.cumsum())[which]

    def next_states(self, transitions: Any = slice(None)) -> Any:
        return self.state_at(self.successor[transitions].astype(np.int64))

    def expected(self, values: Array) -> Array:
        """Return each pair's mean of `values`, which has one number for each transition."""
        return np.bincount(self.owners(), self.probability * values, len(self.offsets) - 1)

    def within(self, states: Discrete[Any], actions: Discrete[Any]) -> TransitionTable:
        """Return the same transitions, in the same order, laid out for these spaces."""
        if (_span(states), _span(actions)) == (_span(self.states), _span(self.actions)):
            return self
        state, action = self.unpair(self.owners().astype(np.int64))
        rest = self.next_states(), self.probability, self.reward, self.terminated
        return TransitionTable(state, action, *rest, states=states, actions=actions)

    def difference(self, other: TransitionTable) -> str | None:
        """Say where another table first differs from this one, or return None if it does not."""
        if other is self:
            return None
        if (self.states, self.actions) != (other.states, other.actions):
            return f"in their spaces, {self.states} and {other.states}"
        # Up to the first pair with another number of transitions, the columns line up.
        pairs = np.flatnonzero(self.offsets[1:] != other.offsets[1:])[:1].tolist()
        shared = self.offsets[pairs[0]] if pairs else len(self)
        for column in ("successor", "probability", "reward", "terminated"):
            unequal = getattr(self, column)[:shared] != getattr(other, column)[:shared]
            if unequal.any():
                pairs.append(self.owner(unequal.argmax()))
        return f"at {self.place(min(pairs))}" if pairs else None

    def disagreement(self, other: TransitionTable) -> str | None:
        """Name a pair whose next states or endings differ in a table of the same spaces."""
        if self.difference(other) is None:
            return None
        ours, theirs = (
            2 * (t.owners().astype(np.int64) * t.state_count + t.successor) + t.terminated
            for t in (self, other)
        )
        odd = np.setxor1d(ours, theirs)
        return self.place(odd[0] // (2 * self.state_count)) if len(odd) else None

    def place(self, pair: int) -> str:
        return "state {}, action {}".format(*self.unpair(int(pair)))

    def _require(self, pair: Array, values: Array, holds: Array, rule: str) -> None:
        if not holds.all():
            row = holds.argmin()
            raise ConfigError(
                f"the table has {show(values[row])} at {self.place(pair[row])}, where {rule}"
            )


def _column(values: ArrayLike, name: str, size: int | None) -> Array:
    """Return a column of `size` numbers. One number stands for them all."""
    try:
        column = values if isinstance(values, np.ndarray) else numbers(values, None, name)
    except InvalidInput as error:
        raise ConfigError(f"the table's {error}") from None
    if column.dtype.kind not in "fiub" or column.ndim > 1 or (size is None and not column.ndim):
        raise ConfigError(f"the table's {name} must be a row of numbers; received {show(values)}")
    if size is None:
        if not 0 < len(column) <= MAX_TRANSITIONS:
            raise ConfigError(
                f"the table has {len(column):,} transitions; it needs 1 to {MAX_TRANSITIONS:,}"
            )
        return column
    if column.ndim and len(column) != size:
        raise ConfigError(f"the table's {name} has {len(column)} values, but its state has {size}")
    return np.broadcast_to(column, size)


def _whole(values: ArrayLike, name: str, size: int | None) -> Array:
    column = _column(values, name, size)
    if (wrong := outside(column, *_WHOLE)) is not None:
        raise ConfigError(
            f"the table's {name} must be whole numbers; received {show(column[wrong][0])}"
        )
    return column.astype(np.int64, copy=False)


def _extent(space: Discrete[Any] | None, name: str, *columns: Array) -> tuple[int, int]:
    """Return the first value and the number of values."""
    low, high = min(int(c.min()) for c in columns), max(int(c.max()) for c in columns)
    if space is None:
        return low, high - low + 1
    first, count = _span(space)
    if low < first or high >= first + count:
        raise ConfigError(f"the table has {name} {low if low < first else high}, outside {space}")
    return first, count


def _span(space: Any) -> tuple[int, int]:
    if not isinstance(space, Discrete):
        raise ConfigError(
            f"a transition table needs Discrete observations and actions, not {space}; put the "
            "shield inside any wrapper that encodes them"
        )
    return int(space.start), int(space.n)
