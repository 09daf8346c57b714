"""How much of the driving the agent may do."""

from __future__ import annotations

from dataclasses import dataclass

_INCREMENT = 0.25


@dataclass
class Handover:
    """Raises the agent's share of the steps after each clean trial, and halves it after a bad one.

    Attributes:
        control: The chance that a step is the agent's, and not the expert's.
        steps, failures: Those of the trial under way.
    """

    control: float = 0.0
    steps: int = 0
    failures: int = 0

    def begin(self) -> None:
        """Start with a new agent, or go back some way with one that has dreamt again."""
        self.control, self.steps, self.failures = max(_INCREMENT, self.control / 2), 0, 0

    def count(self, failed: bool, trial_steps: int, max_failure_rate: float) -> None:
        self.steps, self.failures = self.steps + 1, self.failures + failed
        if self.failures > max_failure_rate * trial_steps:
            self.control, self.steps, self.failures = self.control / 2, 0, 0
        elif self.steps >= trial_steps:
            self.control, self.steps, self.failures = min(1.0, self.control + _INCREMENT), 0, 0
