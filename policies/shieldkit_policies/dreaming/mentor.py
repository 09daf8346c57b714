"""What the user knows beforehand, and the shield that a model makes of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shieldkit import ConfigError, Constraint, Context, Problem, Projection, Projector, Shield
from shieldkit.errors import blame
from shieldkit.spaces import observation_set, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins import DVAE, BackupRollout, Barrier, Masking, Uncertainty, UnseenActions
from shieldkit_policies.dreaming.headroom import Headroom
from shieldkit_policies.learner import Spaces
from shieldkit_policies.settings import DreamingSettings

Function = Callable[[Any], Any]


class Deferring(Masking):
    """Leaves a share of the blocked steps to the fallback, which is the expert within the limits.

    A safe replacement may only be to wait, in front of something that is waiting too. The expert
    knows the way out.
    """

    name = "deferring"
    project_one = Projector.project_one

    def __init__(self, share: float) -> None:
        self.share = share

    def project(self, problem: Problem) -> Projection:
        actions, found, _ = super().project(problem)
        # The leading digits of a draw pick the replacement, so this takes later ones.
        return Projection(actions, np.asarray(found) & (problem.draws * 1024 % 1 >= self.share))


class WithinLimits(BackupRollout):
    """A rollout that is held to the limits alone.

    Habits and doubts only choose between the agent and the fallback, which need not obey them. So
    they cannot strand the backup, and asking them at every step of a rollout is ten times as slow.
    """

    def bind(self, context: Context) -> Self:
        return super().bind(replace(context, others=()))


@dataclass(frozen=True)
class Mentor:
    """Code of the user's, which no file stores. The fields are as in `DreamingDQN`."""

    expert: Function
    cost: Function | None
    backup: Function | None
    audit: Any

    def __post_init__(self) -> None:
        if self.expert is None:
            raise ConfigError("DreamingDQN needs expert=, the controller that it is to watch")
        for name in ("expert", "cost", "backup"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ConfigError(f"DreamingDQN: {name} must be a function; got {show(value)}")
        if self.backup is not None and self.cost is None:
            raise ConfigError("DreamingDQN: backup= looks ahead to limits, so it needs cost= too")

    @property
    def knows(self) -> list[bool]:
        return [self.cost is not None, self.backup is not None]

    def advice(self, observation: Any) -> Any:
        try:
            return self.expert(trees.copy(observation))
        except Exception as error:
            raise blame("the expert", error)  # noqa: B904 (`blame` sets the cause)

    def look_ahead(self, model: DVAE | None, settings: DreamingSettings) -> list[Constraint]:
        """Return the constraint on the known limits, if any. A model's bounds cover rounding."""
        if self.cost is None:
            return []
        if model is None:
            return [Headroom(self.cost)]
        if self.backup is None:
            return [Barrier(model, self.cost, rate=1.0, rounding=0.0)]
        return [WithinLimits(model, self.cost, self.backup, settings.look_ahead, rounding=0.0)]

    def shield(
        self, model: DVAE, settings: DreamingSettings, adviser: Adviser, further: list[Constraint]
    ) -> Shield:
        constraints: list[Constraint] = [
            Uncertainty(model, settings.false_alarm_rate),
            UnseenActions(model, settings.share),
            *further,
            *adviser.limits.constraints,
        ]
        spaces = model.coding.observation_space, model.coding.action_space
        projector = Deferring(settings.defer)
        return Shield(*spaces, constraints, projector, fallback=adviser.checked, audit=self.audit)


class Adviser:
    """The expert's advice for the current step, and that advice held to the known limits.

    The agent may have led to a state that the expert has never had to deal with.

    Args:
        learnt: The error bounds that real steps have taught an earlier adviser with this model.
        audit: Where `limits` logs.

    Attributes:
        limits: A shield of the limits alone. Its owner must tell it of every step.
        advice: The latest.
    """

    def __init__(
        self,
        mentor: Mentor,
        spaces: Spaces,
        limits: list[Constraint],
        learnt: dict[str, Array],
        audit: Any = None,
    ) -> None:
        self._mentor = mentor
        self.advice: Any = None
        self._lift = observation_set(spaces.observation_space).lift
        audit = audit if limits else None
        self.limits = Shield(*spaces, limits, fallback=self._last_resort, audit=audit)
        for limit in self.limits.constraints if learnt else ():
            limit.relearn(learnt)

    def learnt(self) -> dict[str, Array]:
        """Return the model's error bounds, as the steps so far have widened them."""
        return {name: a for limit in self.limits.constraints for name, a in limit.learnt().items()}

    def reset(self) -> None:
        """Begin an episode, in the expert too if it has a `reset`."""
        self.limits.reset()
        if callable(reset := getattr(self._mentor.expert, "reset", None)):
            reset()

    def ask(self, observation: Any) -> Any:
        """Call this at every step, as the expert may have a state to keep up."""
        self.advice = self._mentor.advice(observation)
        return self.advice

    def checked(self, observation: Any) -> Any:
        return self.limits.filter(observation, self.advice, commit=False).action

    def _last_resort(self, observation: Any) -> Any:
        backup = self._mentor.backup
        return self.advice if backup is None else backup(self._lift(observation))[0]
