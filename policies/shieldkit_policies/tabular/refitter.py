"""Step 5 of Algorithm 1: the shield's `LearnedLinear` constraints are refitted as steps arrive."""

from __future__ import annotations

import warnings
from typing import Any

from shieldkit import ConfigError, InvalidInput, ShieldWarning, Step, Transitions
from shieldkit.spaces.layout import from_leaves, numbered
from shieldkit.spaces.trees import Array
from shieldkit.transitions.recorder import transitions_of
from shieldkit_policies.shield_lookup import Shielded

_FIELDS = ("observations", "actions", "next_observations", "rewards", "terminated", "truncated")


class Refitter:
    """Adds a learner's steps to a log, in the shield's own terms, and refits to the whole of it."""

    def __init__(self, log: Transitions, wrapper: Shielded) -> None:
        from shieldkit_plugins import LearnedLinear  # loaded only by those who refit

        sources = [getattr(bound, "source", None) for bound in wrapper.shield.constraints]
        self._constraints = [source for source in sources if isinstance(source, LearnedLinear)]
        if not self._constraints:
            raise ConfigError("log= is for refitting a LearnedLinear, and the shield has none")
        for constraint in self._constraints:
            if len(log) < constraint.report.steps:
                raise ConfigError(
                    f"constraint {constraint.name!r} was fitted to {constraint.report.steps:,} "
                    f"steps, but the log has {len(log):,}, so a refit would forget some; give the "
                    "log that it was last fitted to"
                )
            constraint.miss_share(log[:1])  # raises if the log has other spaces
        self._log, self._wrapper = log, wrapper
        self._pending: list[Step] = []
        self._before: Any = None

    @property
    def log(self) -> Transitions:
        """The first log, and every step since."""
        if self._pending:
            spaces = self._log.observation_space, self._log.action_space
            self._log += transitions_of(self._pending, *spaces)
            self._pending = []
        return self._log

    def begin(self) -> None:
        self._before = self._wrapper.current_observation

    def add(self, action: Any, reward: float, terminated: bool, truncated: bool) -> None:
        after = self._wrapper.current_observation
        self._pending.append(Step(self._before, action, after, reward, terminated, truncated, {}))
        self._before = after

    def refit(self) -> None:
        for constraint in self._constraints:
            try:
                constraint.refit(self.log)
            except InvalidInput as error:
                message = f"constraint {constraint.name!r} keeps its old fit: {error}"
                warnings.warn(message, ShieldWarning, stacklevel=2)


def log_arrays(log: Transitions) -> dict[str, Array]:
    """Return a log's arrays, for a checkpoint."""
    return numbered("log", tuple(getattr(log, field) for field in _FIELDS))


def log_from(arrays: dict[str, Array], wrapper: Shielded) -> Transitions:
    """Return the log that `log_arrays` took apart."""
    leaves = (arrays[f"log.{at}"] for at in range(len(arrays)))
    seen, acted = wrapper.shield.observation_space, wrapper.shield.action_space
    before, actions, after = from_leaves(seen, leaves), next(leaves), from_leaves(seen, leaves)
    return Transitions(before, actions, after, *leaves, observation_space=seen, action_space=acted)
