"""A table and the rules that remember, as one larger table.

Its states are *situations*: a state of the table, with what the rules remember there. They are
found by a search, which follows only the actions that the rules allow. With S states:

- Situations 0 to S - 1 are the states themselves, with no rule that remembers. An action that a
  rule forbids leads there, so it is judged as if those rules were absent, and only they are blamed.
- The next S are the states as an episode starts.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability.memory import Memory
from shieldkit_plugins.constraints.reachability.rules import PAIRS_AT_ONCE, in_parts
from shieldkit_plugins.constraints.reachability.table import TransitionTable

#: The most pairs of a situation and an action, and the most transitions between situations.
MAX_PAIRS = 2**21
MAX_TRANSITIONS = 2**24
#: The most steps that it may take to reach a situation. A counter that never stops meets this.
MAX_STEPS = 2**12
#: The most numbers in all the different memories together.
MAX_NUMBERS = 2**23

_NUMBERS_AT_ONCE = 2**21


class Product(TransitionTable):
    """It never changes once it is built. In messages, a situation goes by the name of its state.

    Args:
        fixed: Which of the table's pairs each rule without state allows.

    Attributes:
        origin: Each situation's state, by index.
        source: Each transition's number in the table.
    """

    def __init__(self, table: TransitionTable, memory: Memory, fixed: Mapping[str, Array]) -> None:
        self.table, self.memory, self._fixed = table, memory, fixed
        self.first_state, self.first_action = 0, table.first_action
        self.action_count, count = table.action_count, table.state_count
        self._open: Array = np.logical_and.reduce([np.diff(table.offsets) > 0, *fixed.values()])
        self._require_room(2 * count, 2 * len(table))
        self._keys: list[bytes] = []
        self._memories: dict[bytes, int] = {}
        #: Situations by their code, which is `memory * S + state`. The first S have no code.
        self._situations: dict[int, int] = {}
        self.origin: Array = np.arange(count)
        self.successor = table.successor
        self._allowed = np.ones((count * self.action_count, len(memory.borrowed)), bool)
        self._search(np.arange(count), np.repeat(self._numbered(memory.initial[None]), count))

    @property
    def openings(self) -> Array:
        return self.table.openings + self.table.state_count

    def state_at(self, index: Any) -> Any:
        return self.table.state_at(self.origin[index])

    def masks(self) -> dict[str, Array]:
        """Return which pairs each rule is sure to allow."""
        pairs = self.table.pairs_of(self.origin)
        fixed = {name: mask[pairs] for name, mask in self._fixed.items()}
        return fixed | dict(zip(self.memory.borrowed, self._allowed.T, strict=True))

    def find(self, states: Array, rows: Array) -> Array | None:
        """Return the situations of states, by index, and rows of memory. None if one is unknown."""
        count = self.table.state_count
        found = zip(self.memory.keys(rows), states.tolist(), strict=True)
        try:
            situations = [self._situations[self._memories[key] * count + at] for key, at in found]
        except KeyError:
            return None
        return np.array(situations, np.int64)

    def listing(self) -> tuple[Array, Array, Array]:
        """Return every row of memory, and then the codes and numbers of all the situations."""
        codes, situations = np.array(list(self._situations.items())).T
        return self.memory.rows(self._keys), codes, situations

    def including(self, states: Array, rows: Array) -> Product:
        """Return a product that has these situations too. The others keep their numbers."""
        wider = copy.copy(self)
        wider._keys, wider._memories = self._keys.copy(), self._memories.copy()
        wider._situations = self._situations.copy()
        wider._search(states, wider._numbered(rows))
        return wider

    def _search(self, states: Array, memories: Array) -> None:
        """Add these situations and all that can follow them, and lay the transitions out."""
        table, count = self.table, self.table.state_count
        origin, successor, allowed = [self.origin], [self.successor], [self._allowed]
        codes, size = self._placed(memories * count + states)[1], len(self.successor)
        while len(codes):
            if len(origin) > MAX_STEPS:
                raise self.memory.too_much(
                    f"there is still something new after {MAX_STEPS:,} steps"
                )
            memories, states = np.divmod(codes, count)
            pairs = table.pairs_of(states)
            size += int((table.offsets[pairs + 1] - table.offsets[pairs]).sum())
            self._require_room(count + len(self._situations), size)
            surely, following = self._step(states, memories, len(self._situations) == count)
            which, transitions = table.transitions_of(pairs)
            reached, following = table.successor[transitions], following[which]
            onward = (following >= 0) & ~table.terminated[transitions]
            reached[onward], codes = self._placed(following[onward] * count + reached[onward])
            origin.append(states)
            successor.append(reached)
            allowed.append(surely)
        self.origin, self.successor, self._allowed = map(
            np.concatenate, (origin, successor, allowed)
        )
        self.state_count, pairs = len(self.origin), table.pairs_of(self.origin)
        self.offsets = np.append(0, np.diff(table.offsets)[pairs].cumsum())
        self.source: Array = table.transitions_of(pairs)[1]
        self.probability, self.reward = table.probability[self.source], table.reward[self.source]
        self.terminated = table.terminated[self.source]

    def _step(self, states: Array, memories: Array, opening: bool) -> tuple[Array, Array]:
        """Return for each pair the rules' verdicts, and the next memory; -1 if forbidden."""
        table, memory, width = self.table, self.memory, self.action_count
        surely = np.zeros((len(states) * width, len(memory.borrowed)), bool)
        following = np.full(len(surely), -1)

        def fill(at: Array) -> None:
            pairs, places = table.pairs_of(states[at]), table.pairs_of(at)
            observations, actions = table.unpair(pairs)
            rows = memory.rows([self._keys[one] for one in memories[at].tolist()]).repeat(width, 0)
            verdicts, taken = memory.verdicts(observations, rows, actions)
            if (taken := taken & self._open[pairs]).any():
                after = memory.following(observations[taken], rows[taken], actions[taken])
                following[places[taken]] = self._numbered(after)
            surely[places] = verdicts

        stride = min(PAIRS_AT_ONCE, _NUMBERS_AT_ONCE // len(memory.initial)) // width
        with np.errstate(all="ignore"):
            in_parts(fill, len(states), stride, opening)
        if self._is_full():  # raised in `fill`, this would pass for the failure of a rule
            raise memory.too_much(f"over {len(self._keys) - 1:,} different memories")
        return surely, following

    def _is_full(self) -> bool:
        return len(self._keys) * len(self.memory.initial) > MAX_NUMBERS

    def _numbered(self, rows: Array) -> Array:
        """Return the number of each row of memory. New ones are stored while there is room."""
        keys = self.memory.keys(rows)
        for key in dict.fromkeys(keys):
            if key not in self._memories and not self._is_full():
                self._memories[key] = len(self._keys)
                self._keys.append(key)
        return np.array([self._memories.get(key, -1) for key in keys], np.int64)

    def _placed(self, codes: Array) -> tuple[Array, Array]:
        """Return the situation of each code, and the codes that are new, in their new order."""
        known, count = self._situations, self.table.state_count
        distinct, which = np.unique(codes, return_inverse=True)
        before = count + len(known)
        numbers = np.array(
            [known.setdefault(c, count + len(known)) for c in distinct.tolist()], int
        )
        return numbers[which], distinct[numbers >= before]

    def _require_room(self, situations: int, transitions: int) -> None:
        if situations * self.action_count > MAX_PAIRS or transitions > MAX_TRANSITIONS:
            raise self.memory.too_much(
                f"with the table's states, over {MAX_PAIRS:,} pairs of a situation and an action, "
                f"or over {MAX_TRANSITIONS:,} transitions"
            )
