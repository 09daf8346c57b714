"""Sarsa, and Sarsa(λ) with replacing traces."""

from __future__ import annotations

from shieldkit_policies.settings import SarsaSettings
from shieldkit_policies.tabular.table import Row
from shieldkit_policies.tabular.temporal_difference import TabularLearner

_FAINTEST_TRACE = 1e-4


class Sarsa(TabularLearner[SarsaSettings]):
    """Moves Q(x, u) toward `r + discount * Q(x', u')`, where u' is the action that it takes next.

    With `trace_decay` (λ) above 0, the episode's earlier steps move too, by a share that shrinks by
    `discount * trace_decay` for each step since they were last taken.
    """

    kind = "sarsa"
    settings_model = SarsaSettings

    def _begin(self) -> None:
        self._traces: dict[tuple[Row, int], float] = {}

    def _update(self, row: Row, action: int, reward: float, reached: Row | None) -> int | None:
        settings, choice, target = self.settings, None, reward
        if reached is not None:
            choice = self._choose(reached)
            target += settings.discount * reached.values[choice]
        change = settings.learning_rate * (target - row.values[action])
        traces, decay = self._traces, settings.discount * settings.trace_decay
        traces[row, action] = 1.0
        self._traces = kept = {}
        for pair, trace in traces.items():
            pair[0].values[pair[1]] += change * trace
            if (trace := trace * decay) > _FAINTEST_TRACE:
                kept[pair] = trace
        return choice
