"""`LearnedLinear`: fitting, refitting, saving, and joining a shield."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from shieldkit import ConfigError, Constraint, Context, InvalidInput, Transitions
from shieldkit.config.options import validate
from shieldkit.read_only import ReadOnly
from shieldkit.spaces import BoxActions, action_set, observation_set, trees
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.constraints.learned_linear import bound, storage
from shieldkit_plugins.constraints.learned_linear.fit import Fit, Settings, fit_log
from shieldkit_plugins.constraints.learned_linear.report import Report
from shieldkit_plugins.constraints.learned_linear.signals import Cost, finite_signals
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces

#: How many batches the networks train on, unless told otherwise.
UPDATES = 1500


class LearnedLinear(Constraint, ReadOnly):
    """Learns how actions move a cost, and allows those after which it is predicted to be safe.

    Make one with `fit` or `load`. With c a column of the cost, x the observation and u the action,
    an action is allowed if `c(x) + b(x) + d(x) @ u + margin(x) <= 0` for every column. The drift b
    and the gain d are learnt. On a `Box` these are half-spaces, so the projection is exact.

    Attributes:
        signal: The cost function.

    Examples:
        >>> import gymnasium as gym
        >>> import numpy as np
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import LearnedLinear
        >>> def walls(observations):
        ...     return np.hstack([observations[:, :2] - 1, -1 - observations[:, :2]])
        >>> env = gym.make("shieldkit/Ball-v0")
        >>> log = sk.record(env, lambda seen: -seen[:2], steps=2000, explore=0.3)
        >>> learned = LearnedLinear.fit(log, walls)
        >>> shield = sk.Shield(env.observation_space, env.action_space, [learned])
        >>> shield.filter([0.97, 0, 0, 0], [1.0, 0.0]).status.name
        'CORRECTED'
    """

    def __init__(self, fitted: Fit, signal: Cost, name: str = "learned_linear") -> None:
        if not isinstance(fitted, Fit):
            raise ConfigError("make a LearnedLinear with LearnedLinear.fit(log, cost) or .load")
        self.name = name
        self.signal = signal
        self._fitted = fitted

    @classmethod
    def fit(
        cls,
        log: Transitions,
        cost: Cost,
        miss_rate: float = 0.001,
        seed: int = 0,
        *,
        device: Any = "cpu",
        hidden: int = 32,
        updates: int = UPDATES,
        untried: Literal["worst", "unchanged"] = "worst",
        name: str = "learned_linear",
        progress: Callable[[int], None] | None = None,
    ) -> Self:
        """Learn how actions move the signals.

        A linear drift and constant gains are solved for exactly, and four small networks learn
        what those leave. `Discrete` observations with discrete actions get a table of the largest
        change seen for each pair. Steps that end an episode without harm are left out.

        Args:
            log: Steps whose actions vary.
            cost: `cost(observations)` gives `[B]` or `[B, k]`, where `<= 0` is safe. Each column is
                a signal, and must depend on the observation alone. Give each limit a smooth signal
                of its own, since the kinks of `abs` and `max` make the margin grow. It gets NumPy
                arrays here, and tensors when a shield is given tensors.
            miss_rate: The share of steps like the log's on which some signal may rise by more than
                predicted, margin included. The log needs `2 / miss_rate` steps.
            seed: Seeds the split and the training.
            device: Where the networks train: `"cpu"`, `"cuda"` or `"auto"`.
            hidden: The width of the networks' two hidden layers.
            updates: How many batches they train on.
            untried: For `Discrete` observations with discrete actions, what a pair that the log
                lacks is taken to do: raise each signal by the largest change in the log
                (`"worst"`), or leave it `"unchanged"`, which lets a learner try it, at its risk.
            name: The constraint's name in decisions and in the audit log.
            progress: Called now and then with the number of updates done.

        Raises:
            InvalidInput: The log is too short for the rate, its actions have no variety, or they
                move a signal late, or not measurably within one step.
        """
        _require_log(log)
        _require_callable(cost)
        options = {
            "miss_rate": miss_rate,
            "seed": seed,
            "hidden": hidden,
            "updates": updates,
            "untried": untried,
        }
        settings = validate(Settings, options, Path(), "LearnedLinear.fit: ")
        return cls(fit_log(log, cost, settings, device, progress), cost, name)

    def refit(
        self, log: Transitions, *, miss_rate: float | None = None, device: Any = "cpu"
    ) -> Report:
        """Fit afresh to `log`, which should hold the old steps too: `refit(old + new)`.

        Every shield in this process that has this constraint uses the new fit from its next
        decision on. If the log is refused, the old fit stays. In a shield that a config built, the
        constraint to refit is `shield.constraints[i].source`.
        """
        self._require_like(log)
        settings = self.fitted.settings
        if miss_rate is not None:
            settings = settings.model_copy(update={"miss_rate": miss_rate})
        self._fitted = fit_log(log, self.signal, settings, device, None)
        return self.report

    @property
    def fitted(self) -> Fit:
        """The latest fit."""
        return self._fitted

    @property
    def report(self) -> Report:
        """The latest fit's quality on held-out episodes. Print it for a table."""
        return self.fitted.report

    @property
    def names(self) -> dict[str, Any]:
        """The log's names and step length, as `sk.Shield(..., **names)` takes them."""
        return self.fitted.names

    def miss_share(self, log: Transitions) -> float:
        """Return the share of a log's steps on which some signal came out above its bound."""
        self._require_like(log)
        bounds = self.cost(log.observations, log.actions)
        return float(
            (finite_signals(self.signal, log.next_observations) > bounds).any(axis=1).mean()
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as safetensors. It holds neither the cost function nor a logged row."""
        storage.save_fit(path, self.fitted)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], cost: Cost, *, name: str = "learned_linear"
    ) -> Self:
        """Read a model. `cost` must be that of the fit, give or take a constant in each signal.

        A limit can thus be moved without a new fit. The log behind a file of format 1 was not
        tested for a delay or a controller's habits, so fit such a model again if you can.
        """
        _require_callable(cost)
        return cls(storage.load_fit(path, cost), cost, name)

    def cost(self, observations: Any, actions: Array) -> Array:
        """Return the bound on each signal after these actions, `[B, k]`."""
        fit = self.fitted
        context = Context(observation_set(fit.observation_space), action_set(fit.action_space))
        batch = context.observations.many(observations, context.actions.batch_size(actions))
        actions = context.actions.flatten(actions, trees.size(batch), "the actions")
        return np.asarray(self.bind(context).cost(batch, actions))

    def bind(self, context: Context) -> Constraint:
        self._require_spaces(context.observations.space, context.actions.space, "the shield")
        if isinstance(self.fitted.model, np.ndarray):
            return bound.TableBound(self, context)
        if context.actions.mixed:
            return bound.MixedBound(self, context)
        if isinstance(context.actions, BoxActions):
            return bound.BoxBound(self, context)
        return bound.ChoiceBound(self, context)

    def _require_like(self, log: Transitions) -> None:
        _require_log(log)
        self._require_spaces(log.observation_space, log.action_space, "this log")

    def _require_spaces(self, observations: Any, actions: Any, other: str) -> None:
        who = f"constraint {self.name!r}"
        require_fitted_spaces(self.fitted, observations, actions, who, other)


def _require_log(log: Any) -> None:
    if not isinstance(log, Transitions):
        raise InvalidInput(
            "the log must be an sk.Transitions, from sk.record, Transitions.load or "
            f"Transitions.from_table; received {show(log)}"
        )


def _require_callable(cost: Any) -> None:
    if not callable(cost):
        raise InvalidInput(f"cost must be a function of observations; received {show(cost)}")
