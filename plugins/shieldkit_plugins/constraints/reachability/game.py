"""A table, its unsafe transitions and the rules in force: what is surely safe, and why not."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.reachability import graph
from shieldkit_plugins.constraints.reachability.table import TransitionTable

_LISTED = 3  # lost rewards that a finding names


class Game:
    """The policy picks actions and bad luck picks among their outcomes. Arrays are over pairs.

    Attributes:
        known: The table has transitions for the pair.
        usable: It is known, and every rule allows it.
        steps: How many steps, this one included, bad luck needs to force harm after it, however
            well the policy then acts; or 0 if it never can.
        cause: The last of those transitions: an unsafe one, or one into a dead end.
        sure: After it, usable actions can keep clear of danger and dead ends for ever.
        winning: The states that have a pair which is both usable and sure.
    """

    def __init__(self, table: TransitionTable, unsafe: Array, rules: Mapping[str, Array]) -> None:
        self.table, self.unsafe, self.rules = table, unsafe, rules
        self.known: Array = np.diff(table.offsets) > 0
        self.usable: Array = np.logical_and.reduce([self.known, *rules.values()])
        self.steps, self.cause = graph.losses(
            table.owners(), table.successor, unsafe, self.onward(), self.usable, table.action_count
        )
        self.sure: Array = self.known & (self.steps == 0)
        self.winning: Array = np.asarray(self.by_state(self.sure & self.usable).any(axis=1))

    def by_state(self, values: Array) -> Array:
        return values.reshape(self.table.state_count, self.table.action_count)

    def onward(self) -> Array:
        """Return which transitions are safe and leave the episode running."""
        onward: Array = ~(self.unsafe | self.table.terminated)
        return onward

    def costs(self) -> Array:
        """Return 0 for a sure pair. Another costs more the sooner and likelier its harm is."""
        costs: Array = self.table.expected(self.unsafe)
        costs += np.where(self.sure, 0.0, 1.0 / np.maximum(self.steps, 1))
        costs[~self.known] = 2.0  # as much as certain harm
        return costs

    def threat(self, pair: int) -> str:
        """Say what a pair that is not sure may lead to."""
        table = self.table
        if not self.known[pair]:
            return f"the table has no transitions for {table.place(pair)}"
        steps, cause = self.steps.item(pair), self.cause.item(pair)
        outcome = f"state {table.next_states(cause)} with reward {table.reward[cause]:g}"
        if not self.unsafe[cause]:
            when = "on this step" if steps == 1 else f"{steps} steps away, whatever is done next"
            return f"it may reach a dead end {when}: {self.dead_end(table.successor.item(cause))}"
        if steps == 1:
            own = slice(*table.offsets[pair : pair + 2])
            chance = table.probability[own] @ self.unsafe[own]
            return f"this step is unsafe with probability {chance:.3g}: it may reach {outcome}"
        return (
            f"bad luck can force an unsafe outcome {steps} steps away, whatever is done next: "
            f"{table.place(table.owner(cause))} may reach {outcome}"
        )

    def plight(self, state: int) -> str:
        """Say why a state, by index, is not winning."""
        usable = self.by_state(self.usable)[state]
        if not usable.any():
            return self.dead_end(state)
        best = int((self.by_state(self.steps)[state] * usable).argmax())
        pair = state * self.table.action_count + best
        return f"after action {best + self.table.first_action}, {self.threat(pair)}"

    def dead_end(self, state: int) -> str:
        known = self.by_state(self.known)[state]
        names = [n for n, mask in self.rules.items() if (known & ~self.by_state(mask)[state]).any()]
        place = f"state {self.table.state_at(state)}"
        if not names:
            return f"the table has no transitions from {place}"
        return f"no action in {place} gets past {' and '.join(map(repr, names))}"

    def reachable(self, allowed: Array, starts: Array) -> Array:
        """Return which transitions the `allowed` pairs can lead to, from states by index."""
        table = self.table
        return graph.reachable(
            table.offsets, table.successor, self.onward(), allowed, starts, table.action_count
        )

    def lost_rewards(self, allowed: Array, starts: Array) -> str | None:
        """Name the prizes that can be reached safely, but not by `allowed` pairs alone.

        A prize is a positive reward; or, where no reward is, an ending that pays the most.
        """
        table = self.table
        possible = self.reachable(self.known, starts) & ~self.unsafe
        best = table.reward[possible].max(initial=-np.inf)
        prize = possible & ((table.reward > 0) | (table.terminated & (table.reward == best)))

        def prizes(among: Array) -> set[tuple[float, int]]:
            return set(
                zip(table.reward[among].tolist(), table.next_states(among).tolist(), strict=True)
            )

        every = prizes(prize)
        kept = prizes(prize & self.reachable(allowed & self.usable, starts))
        lost = sorted(every - kept, key=lambda item: (-item[0], item[1]))
        if not lost:
            return None
        named = ", ".join(f"reward {reward:g} at state {state}" for reward, state in lost[:_LISTED])
        if len(lost) > _LISTED:
            named += f" and {len(lost) - _LISTED:,} more"
        return f"the shield makes {named} unreachable ({len(lost):,} of {len(every):,} rewards)"
