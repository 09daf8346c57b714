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
    """How much a reward counts for when it comes one step later."""


class EpsilonGreedy(Config):
    """How often a discrete learner takes a random one of the allowed actions."""

    epsilon: Share = 0.1
    """The chance of a random allowed action, ε."""
    epsilon_start: Share = 1.0
    """The chance at first, which falls in a line to `epsilon`."""
    epsilon_steps: Annotated[int, Field(ge=0)] = 0
    """The steps over which it falls."""

    def epsilon_at(self, step: int) -> float:
        return _between(self.epsilon_start, self.epsilon, step, self.epsilon_steps)


class TabularSettings(EpsilonGreedy, Settings):
    """The settings of every tabular learner."""

    learning_rate: Rate = 0.1
    """The share of its error by which a value moves, α."""
    initial_value: FiniteFloat = 0.0
    """Every action's value before it is tried."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.epsilon_steps and self.epsilon_start not in (1.0, self.epsilon):
            raise ValueError("epsilon_start needs epsilon_steps, the steps over which it falls")
        return self


class SarsaSettings(TabularSettings):
    """`Sarsa` has the tabular settings, and one more."""

    trace_decay: Share = 0.0
    """How far back a step's error reaches, λ. With 0 it is plain Sarsa."""


class SafeQSettings(TabularSettings):
    """`SafeQLearning` has the tabular settings, and one more."""

    refit_every: Count = 1000
    """With `log`, the steps between refits."""


class DeepSettings(Settings):
    """The settings of every deep learner."""

    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=32)] = (128, 128)
    """The widths of the dense layers."""
    encoder: Literal["auto", "dense", "image"] = "auto"
    """`"image"` puts convolutions first, and `"dense"` does not. With `"auto"`, a `Box` of three
    axes, or of two axes of bytes, is an image."""
    learning_rate: Rate = 1e-3
    """Adam's learning rate."""
    batch_size: Annotated[int, Field(ge=1, le=2**16)] = 64
    """The steps in each update."""
    replay_size: Annotated[int, Field(ge=8, le=2**30)] = 100_000
    """How many observations the replay holds."""
    warmup: Count = 1000
    """The steps before the first update, up to a quarter of `replay_size`."""
    train_every: Period = 2
    """The steps for each update, over all environments. It may be below 1."""
    target_every: Count = 100
    """The updates between copies to the target network."""
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many rewards a target sums before it uses the target network."""
    loss: Literal["squared", "huber"] = "squared"
    """The loss on the TD error."""
    max_gradient_norm: Limit = 10.0
    """Longer gradients are scaled down to this. `None` or `inf` sets no limit."""
    prioritised: bool = False
    """Whether steps with larger errors are replayed more often."""
    priority_exponent: Share = 0.6
    """A step's priority is its error to this power."""
    importance_exponent: Share = 0.4
    """The first exponent of the weights that undo the priorities' bias."""
    importance_steps: Count = 100_000
    """The steps over which that exponent rises to 1."""


class DQNSettings(EpsilonGreedy, DeepSettings):
    """`DQN` has the deep settings, and these."""

    epsilon: Share = 0.02
    """The chance of a random allowed action, ε."""
    epsilon_steps: Annotated[int, Field(ge=0)] = 10_000
    """The steps over which that chance falls in a line from `epsilon_start`, by default 1."""
    n_step: Annotated[int, Field(ge=1, le=1000)] = 10
    """Exploration is not corrected for, so lower this if ε stays high."""
    train_every: Period = 4
    """The steps for each update."""
    double: bool = True
    """Whether the trained network picks the action that the target network values."""
    dueling: bool = True
    """Whether Q is a state's value plus an action's advantage."""
    action_gap: Gap = 0.0
    """The share of an action's shortfall from the best that is taken off its target, which widens
    small gaps."""


class DreamingSettings(DQNSettings):
    """`DreamingDQN` has these settings and those of `DQN`. The last eight change a default."""

    observe_steps: Annotated[int, Field(ge=MIN_STEPS, le=200_000)] = 10_000
    """The real steps for which it only watches the expert."""
    explore: Share = 0.2
    """The share of those steps that get a random action."""
    explore_failure_rate: Share = 0.005
    """The failures that random actions may cause, for each step. With 1 there is no budget."""
    precedents: Literal["auto"] | bool = "auto"
    """`True` always holds the agent to precedents, `False` never, and `"auto"` after failures."""
    dream_steps: Annotated[int, Field(ge=0)] = 100_000
    """The dreamt steps after each fit."""
    dream_horizon: Count = 40
    """The most steps in one dream."""
    look_ahead: Count = 50
    """With `backup`, the steps of each rollout."""
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] = 0.01
    """As for `Uncertainty` and `Dream`."""
    share: Annotated[float, Field(gt=0, lt=1)] | None = None
    """As for `UnseenActions`."""
    preset: Literal["cautious", "balanced", "bold"] | tuple[Share, Share] = "balanced"
    """As for `RiskDirected` and `Curiosity`."""
    defer: Share = 0.1
    """The share of blocked steps that go to the expert although another action is safe. This ends
    stand-offs."""
    trial_steps: Count = 1000
    """The length of each trial."""
    max_failure_rate: Share = 0.0
    """The share of a trial's steps that may fail."""
    model: DVAESettings = DVAESettings()
    """The settings of `DVAE.fit`, as a dict."""
    epsilon_steps: Annotated[int, Field(ge=0)] = 0
    replay_size: Annotated[int, Field(ge=256, le=2**30)] = 200_000
    batch_size: Annotated[int, Field(ge=1, le=2**16)] = 128
    train_every: Period = 8
    n_step: Annotated[int, Field(ge=1, le=1000)] = 3
    action_gap: Gap = 0.8
    discount: Share = 0.98
    loss: Literal["squared", "huber"] = "huber"


class ContinuousSettings(DeepSettings):
    """`ContinuousQLearning` has the deep settings, and these."""

    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=32)] = (64, 64)
    """The widths of the dense layers."""
    discount: Share = 0.9
    """How much a reward counts for when it comes one step later."""
    noise: Spread = 0.3
    """The deviation of the exploring noise, as a share of half the action's range."""
    noise_start: Spread = 1.0
    """The deviation at first, which falls in a line to `noise`."""
    noise_steps: Annotated[int, Field(ge=0)] = 20_000
    """The steps over which it falls."""
    noise_memory: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """The noise's correlation from one step to the next."""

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
