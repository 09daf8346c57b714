"""Q-learning, and safe Q-learning (Ge et al. 2019, Algorithm 1)."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, ClassVar

from gymnasium import spaces

from shieldkit import ConfigError, Transitions
from shieldkit.config.hookspecs import resolved
from shieldkit.model_files import model_kind
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_policies.catalogue import LEARNERS
from shieldkit_policies.learner import Spaces
from shieldkit_policies.settings import SafeQSettings, TabularSettings
from shieldkit_policies.shield_lookup import find_shield
from shieldkit_policies.tabular.refitter import Refitter, log_arrays, log_from
from shieldkit_policies.tabular.table import Row
from shieldkit_policies.tabular.temporal_difference import TabularLearner

_CONTINUOUS = "continuous-q"


class QLearning(TabularLearner[Any]):
    """Moves Q(x, u) toward `r + discount * max Q(x', u')`.

    Under a shield it learns just as `SafeQLearning` does, but it does not insist on having one.
    """

    kind = "q"
    settings_model: ClassVar[type[Any]] = TabularSettings

    def state_value(self, row: Row) -> float:
        """Return the maximum over the actions that are open in a state.

        A blocked action is never tried, so it keeps its initial value. In the maximum, that value
        would spread to every neighbour.
        """
        values = row.values
        return max([values[action] for action in row.options])

    def _update(self, row: Row, action: int, reward: float, reached: Row | None) -> None:
        settings, target = self.settings, reward
        if reached is not None:
            target += settings.discount * self.state_value(reached)
        row.values[action] += settings.learning_rate * (target - row.values[action])


class SafeQLearning(QLearning):
    """Q-learning that insists on a shield, and can refit the shield's learned constraints.

    For `Box` actions, this call returns a `ContinuousQLearning`. `env`, `seed`, `device` and
    `settings` are as for every learner.

    Args:
        log: The `Transitions` that the shield's `LearnedLinear` was fitted to, or their file. The
            learner adds its own steps, and refits every `refit_every` steps and after a violation.
            If that was fitted with `untried="unchanged"`, the learner may try what the log lacks,
            and so meets each unknown hazard once.

    Examples:
        >>> import gymnasium as gym
        >>> import shieldkit as sk
        >>> from shieldkit_plugins import ManhattanHazard
        >>> from shieldkit_policies import SafeQLearning
        >>> env = gym.make("shieldkit/Cliff-v0")
        >>> cliff = ManhattanHazard(env.unwrapped.hazards, env.unwrapped.next_position)
        >>> agent = SafeQLearning(sk.wrap(env, [cliff]), learning_rate=0.5).learn(episodes=3)
        >>> agent.violations
        0
    """

    kind = "safe-q"
    settings_model = SafeQSettings

    def __new__(cls, env: Any = None, seed: int = 0, device: Any = "auto", **settings: Any) -> Any:
        if isinstance(getattr(env, "action_space", None), spaces.Box):
            _require_shield(env)
            return resolved(LEARNERS[_CONTINUOUS])(env, seed, device, **settings)
        return super().__new__(cls)

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        device: Any = "auto",
        *,
        log: Transitions | str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(log, str | os.PathLike):
            log = Transitions.load(log)
        if not isinstance(log, Transitions | None):
            raise ConfigError(f"log must be an sk.Transitions or its file; received {show(log)}")
        if log is None and "refit_every" in settings and not isinstance(env, Spaces):
            raise ConfigError("refit_every needs log=, the steps that the constraint was fitted to")
        self._first_log = log
        self._saved_log: dict[str, Array] = {}
        self._refitter: Refitter | None = None
        super().__init__(env, seed, device, **settings)

    @property
    def log(self) -> Transitions | None:
        """The log that was given, and every step since."""
        return self._first_log if self._refitter is None else self._refitter.log

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any = None, device: Any = "auto") -> Any:
        if model_kind(path) != _CONTINUOUS:
            return super().load(path, env, device)
        if env is not None:
            _require_shield(env)
        return resolved(LEARNERS[_CONTINUOUS]).load(path, env, device)

    def _connect(self, env: Any) -> None:
        wrapper = _require_shield(env)
        log = log_from(self._saved_log, wrapper) if self._saved_log else self.log
        refitter = None if log is None else Refitter(log, wrapper)
        super()._connect(env)
        self._refitter, self._saved_log = refitter, {}

    def _practise(self, seed: int) -> Iterator[None]:
        if self._refitter is not None and self.steps:
            self._refitter.refit()  # after a resume, the shield has only the first log's fit
        return super()._practise(seed)

    def _begin(self) -> None:
        if self._refitter is not None:
            self._refitter.begin()

    def _after_step(self, action: Any, reward: float, ends: tuple[Any, Any], violated: Any) -> None:
        if self._refitter is not None:
            self._refitter.add(action, reward, *ends)
            if violated or not self.steps % self.settings.refit_every:
                self._refitter.refit()

    def arrays(self, checkpoint: bool) -> dict[str, Array]:
        log = self.log if checkpoint else None
        logged = log_arrays(log) if log is not None else self._saved_log if checkpoint else {}
        return super().arrays(checkpoint) | logged

    def restore(self, arrays: dict[str, Array]) -> None:
        super().restore(arrays)
        self._saved_log = {name: a for name, a in arrays.items() if name.startswith("log.")}


def _require_shield(env: Any) -> Any:
    wrapper = find_shield(env)
    if wrapper is None:
        raise ConfigError(
            "SafeQLearning needs a shield that is not in shadow mode: sk.wrap the environment, or "
            "give `shieldkit train` a --shield. QLearning and ContinuousQLearning need none"
        )
    return wrapper
