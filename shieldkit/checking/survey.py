"""Gathering the episodes that constraints measure their models against."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from shieldkit.checking.adversaries import Persistent
from shieldkit.checking.episodes import Episode, play
from shieldkit.checking.report import Finding, Report
from shieldkit.constraint import Constraint
from shieldkit.errors import ShieldError, blame
from shieldkit.rollout import random_policy
from shieldkit.shield import Shield
from shieldkit.spaces import trees
from shieldkit.spaces.layout import Layout, from_leaves
from shieldkit.wrappers import ShieldWrapper, Step

#: The most steps that are kept of each policy's run, the survey's own four included.
MAX_STEPS = 5_000


class Survey:
    """Keeps the check's episodes, and adds some of its own.

    A shield whose model is wrong stops at the first step, so the check's own episodes may show
    little. The survey's are never stopped for that.
    """

    def __init__(self, shield: Shield) -> None:
        self._shield = shield
        self.constraints = [c for c in shield.constraints if _measures(c)]
        self._episodes: list[tuple[Any, Any]] = []
        self._kept: dict[str | int, int] = {}

    def keep(self, policy: str | int, episode: Episode) -> None:
        # The observation that ends an episode may show a wreck, and not the dynamics.
        steps = [step for step in episode.steps if not step.terminated]
        steps = steps[: MAX_STEPS - self._kept.get(policy, 0)]
        if self.constraints and steps:
            self._kept[policy] = self._kept.get(policy, 0) + len(steps)
            seen = [steps[0].observation, *(step.next_observation for step in steps)]
            acted = [step.action for step in steps]
            spaces = self._shield.observation_space, self._shield.action_space
            self._episodes.append((_batch(spaces[0], seen), _batch(spaces[1], acted)))

    def explore(
        self, bare: ShieldWrapper, steps: int, limit: int, seeds: Iterator[int]
    ) -> Iterator[float]:
        """Drive an environment with no constraints, for about `steps` steps. Yield the share done.

        Free actions show the delay best. Steered ones go where the shield would let a policy go.
        """
        space, share = bare.action_space, min(-(-steps // 4), MAX_STEPS)
        free: list[Any] = [random_policy(space, next(seeds)), Persistent(space, next(seeds))]
        for number, policy in enumerate([*free, *(_Steered(self._shield, p) for p in free)]):
            left = share
            while left > 0:
                episode = play(bare, policy, next(seeds), min(limit, left), self._has_left)
                self.keep(number, episode)
                left -= max(len(episode.steps), 1)
                yield (number + 1 - left / share) / 4

    def measure(self, report: Report) -> None:
        """Put what each constraint makes of the episodes into the report."""
        for constraint in self.constraints:
            label = f"constraint {constraint.name!r}"
            try:
                found = constraint.measure(copy.deepcopy(self._episodes)) or {}
                options = {key: np.asarray(value).tolist() for key, value in found.items()}
            except Exception as error:
                report.findings.append(Finding("fault", str(blame(label, error))))
                continue
            if options:
                report.measured[constraint.name] = options
            else:
                report.notes.append(f"{label} had too few steps to measure its model; raise steps")

    def _has_left(self, step: Step) -> bool:
        """Return whether a step left a safe set, beyond which a model need not be right."""
        seen = map(self._shield.observations.one, (step.next_observation, step.observation))
        with suppress(Exception):  # the check's own runs report a constraint that fails
            return self._is_unsafe(next(seen)) and not self._is_unsafe(next(seen))
        return False

    def _is_unsafe(self, observation: Any) -> bool:
        return any(c.unsafe_start(trees.copy(observation)) for c in self.constraints)


class _Steered:
    """A policy behind a shield that hears no outcomes, and is overruled where it refuses."""

    def __init__(self, shield: Shield, policy: Callable[[Any], Any]) -> None:
        self._shield, self._policy = shield, policy

    def reset(self) -> None:
        self._shield.reset()

    def __call__(self, observation: Any) -> Any:
        proposal = self._policy(observation)
        with suppress(ShieldError):
            return self._shield.filter(observation, proposal).action
        return proposal


def _measures(constraint: Constraint) -> bool:
    try:
        return constraint.measure([]) is not None
    except Exception:  # it is asked again, and then a failure is a finding
        return True


def _batch(space: Any, values: list[Any]) -> Any:
    leaves = zip(*map(Layout(space, "measuring").split, values), strict=True)
    return from_leaves(space, (np.array(leaf) for leaf in leaves))
