"""The learners' hyperparameters: keywords in Python, and the `[settings]` table of a config."""

from __future__ import annotations

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from shieldkit.config.options import Config
from shieldkit_plugins.models.dvae.settings import MIN_STEPS, DVAESettings

Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, le=2**40)]
Spread = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Period = Annotated[float, Field(ge=1e-3, allow_inf_nan=False)]
Gap = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[int, Field(ge=1, le=2**14)]
#: TOML has no None, so `inf` also means no limit.
Limit = Annotated[Positive | None, BeforeValidator(lambda v: None if v == math.inf else v)]


class Settings(Config):
    discount: Share = 0.99


class EpsilonGreedy(Config):
    """The chance of a random safe action falls in a line from `epsilon_start` to `epsilon`."""

    epsilon: Share = 0.1
    epsilon_start: Share = 1.0
    epsilon_steps: Annotated[int, Field(ge=0)] = 0

    def epsilon_at(self, step: int) -> float:
        return _between(self.epsilon_start, self.epsilon, step, self.epsilon_steps)


class TabularSettings(EpsilonGreedy, Settings):
    learning_rate: Rate = 0.1
    initial_value: FiniteFloat = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.epsilon_steps and self.epsilon_start not in (1.0, self.epsilon):
            raise ValueError("epsilon_start needs epsilon_steps, the steps over which it falls")
        return self


class SarsaSettings(TabularSettings):
    trace_decay: Share = 0.0


class SafeQSettings(TabularSettings):
    refit_every: Count = 1000


class DeepSettings(Settings):
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=32)] = (128, 128)
    encoder: Literal["auto", "dense", "image"] = "auto"
    learning_rate: Rate = 1e-3
    batch_size: Annotated[int, Field(ge=1, le=2**16)] = 64
    replay_size: Annotated[int, Field(ge=8, le=2**30)] = 100_000
    warmup: Count = 1000
    train_every: Period = 2
    target_every: Count = 100
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    loss: Literal["squared", "huber"] = "squared"
    max_gradient_norm: Limit = 10.0
    prioritised: bool = False
    priority_exponent: Share = 0.6
    importance_exponent: Share = 0.4
    importance_steps: Count = 100_000


class DQNSettings(EpsilonGreedy, DeepSettings):
    epsilon: Share = 0.02
    epsilon_steps: Annotated[int, Field(ge=0)] = 10_000
    n_step: Annotated[int, Field(ge=1, le=1000)] = 10
    train_every: Period = 4
    double: bool = True
    dueling: bool = True
    action_gap: Gap = 0.0


class DreamingSettings(DQNSettings):
    observe_steps: Annotated[int, Field(ge=MIN_STEPS, le=200_000)] = 10_000
    explore: Share = 0.2
    explore_failure_rate: Share = 0.005
    precedents: Literal["auto"] | bool = "auto"
    dream_steps: Annotated[int, Field(ge=0)] = 100_000
    dream_horizon: Count = 40
    look_ahead: Count = 50
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] = 0.01
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    preset: Literal["cautious", "balanced", "bold"] | tuple[Share, Share] = "balanced"
    defer: Share = 0.1
    trial_steps: Count = 1000
    max_failure_rate: Share = 0.0
    model: DVAESettings = DVAESettings()
    epsilon_steps: Annotated[int, Field(ge=0)] = 0
    replay_size: Annotated[int, Field(ge=256, le=2**30)] = 200_000
    batch_size: Annotated[int, Field(ge=1, le=2**16)] = 128
    train_every: Period = 8
    n_step: Annotated[int, Field(ge=1, le=1000)] = 3
    action_gap: Gap = 0.8
    discount: Share = 0.98
    loss: Literal["squared", "huber"] = "huber"


class ContinuousSettings(DeepSettings):
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=32)] = (64, 64)
    discount: Share = 0.9
    noise: Spread = 0.3
    noise_start: Spread = 1.0
    noise_steps: Annotated[int, Field(ge=0)] = 20_000
    noise_memory: Annotated[float, Field(ge=0, lt=1)] = 0.7

    def noise_at(self, step: int) -> float:
        return _between(self.noise_start, self.noise, step, self.noise_steps)


#: Every hyperparameter of any learner.
SETTING_NAMES = frozenset(
    name
    for model in (SarsaSettings, SafeQSettings, DreamingSettings, ContinuousSettings)
    for name in model.model_fields
)


def _between(first: float, last: float, step: int, steps: int) -> float:
    return last if step >= steps else first + (last - first) * step / steps
