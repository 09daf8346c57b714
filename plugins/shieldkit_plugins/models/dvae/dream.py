"""The model as a Gymnasium vector environment, in which a failure costs nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, NotANumber, Transitions
from shieldkit.envs.native_vector import NativeVectorEnv
from shieldkit.errors import blame
from shieldkit.option_checks import require_whole
from shieldkit.spaces import BoxActions, trees
from shieldkit.spaces.layout import from_leaves
from shieldkit.spaces.numbers import show
from shieldkit.spaces.trees import Array
from shieldkit_plugins.models.dvae.error_sampler import ErrorSampler
from shieldkit_plugins.models.dvae.model import DVAE
from shieldkit_plugins.models.dvae.plugin import fitted
from shieldkit_plugins.models.dvae.predictor import History
from shieldkit_plugins.models.dvae.steps import Steps
from shieldkit_plugins.models.dvae.unseen import UnseenActions
from shieldkit_plugins.models.fitting.spaces import require_fitted_spaces

MAX_ENVS, MAX_HORIZON = 2**20, 10**6
# The default penalty makes up for this many steps of a negative mean reward.
_STEPS_ESCAPED = 100
_TRIAL_DREAMS, _TRIAL_STEPS = 128, 40
# However dreams drift, this many times the threshold for real steps is unsure.
_ALWAYS_UNSURE = 5.0


class Dream(NativeVectorEnv):
    """The model as a Gymnasium vector environment, in which a learner can fail for free.

    Episodes start from logged observations, and a row resets one step after it ends. Each step
    adds an error that the model made on a similar held-out step, so chance events still happen.

    A safe controller's log holds no failure to learn from. So an episode also terminates, with a
    penalty, where the model is unsure or a known limit is passed. The infos `unsure` and
    `violation` say which.

    Args:
        model: A fitted DVAE whose actions are discrete or a `Box` of floats.
        num_envs: How many dreams run side by side.
        horizon: The steps after which an episode is truncated.
        cost: The known limits. `cost(observations)` gives `[B]` or `[B, k]`, and `<= 0` is safe.
        reward: `reward(observations, actions, next_observations)` gives `[B]`. The default is the
            model's, so this is needed if the log has no rewards.
        penalty: By default the largest held-out reward's size, and enough more that ending early
            does not pay where rewards are negative.
        false_alarm_rate: As for `Uncertainty`. The threshold is raised, at most fivefold, to that
            of dreams which follow the log's habits. None lets dreams go on however unsure.
        starts: A log whose observations begin the episodes. The default is the held-out steps,
            which a model has only if it was just fitted, or was saved with them.
    """

    def __init__(
        self,
        model: DVAE,
        num_envs: int = 64,
        horizon: int = 40,
        *,
        cost: Callable[[Any], Any] | None = None,
        reward: Callable[[Any, Array, Any], Any] | None = None,
        penalty: float | None = None,
        false_alarm_rate: float | None = 0.01,
        starts: Transitions | None = None,
    ) -> None:
        self.model, coding = fitted(model, "Dream"), model.coding
        require_whole("Dream: num_envs", num_envs, 1, MAX_ENVS)
        require_whole("Dream: horizon", horizon, 1, MAX_HORIZON)
        if reward is None and model.reward_unit is None:
            raise ConfigError("Dream: the log had no rewards; name their column, or give reward=")
        if coding.actions.mixed:
            raise ConfigError(
                f"Dream takes discrete actions or a Box of floats, not {coding.action_space}"
            )
        super().__init__(num_envs, coding.observation_space, coding.action_space)
        self.horizon, self._cost, self._reward = horizon, cost, reward
        states, steps = self._examples(starts)
        self._starts, self._errors = self._safe_starts(states), ErrorSampler(model, steps)
        self._threshold = 1e300 if false_alarm_rate is None else self._calibrated(false_alarm_rate)
        self.penalty = self._default_penalty(steps) if penalty is None else penalty
        if not isinstance(self.penalty, int | float) or not 0 <= self.penalty < np.inf:
            raise ConfigError(f"Dream: penalty must be 0 or more; got {show(penalty)}")

        self._states = np.zeros((num_envs, len(coding.mean)))
        self._history = model.predictor.history(num_envs, model.settings.history)
        self._age = np.zeros(num_envs, np.int64)
        self._ended: Array | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin new episodes: in all rows, or where `options["reset_mask"]` is True."""
        chosen = self._begin_reset(seed, (options or {}).get("reset_mask"), self._ended is None)
        self._restart(chosen)
        self._ended = ~chosen if self._ended is None else self._ended & ~chosen
        return self._observed(self._states), {}

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        if self._ended is None:
            raise gym.error.ResetNeeded("call reset() before step()")
        coding, before, live = self.model.coding, self._states, ~self._ended
        actions = self._executable(trees.moved(actions, None))
        controls = coding.controls(actions, self.num_envs)
        after, doubts, rewards, termination = self._advance(
            before, controls, self._history, self.np_random
        )
        unsure = ~(doubts <= self._threshold) & live
        # Where the model is unsure, neither its next state nor its reward is to be believed.
        after[unsure] = before[unsure]
        unsafe = self._unsafe(after) & live & ~unsure
        rewards = self._rewards(before, actions, after) if self._reward else rewards
        rewards = np.where(unsure | unsafe, -self.penalty, rewards) * live
        terminated = ((termination > 0.5) | unsure | unsafe) & live

        self._states, self._age = self._inside(after), self._age + 1
        self._restart(self._ended)
        truncated = (self._age >= self.horizon) & ~terminated
        self._ended = terminated | truncated
        infos = {"unsure": unsure, "violation": unsafe, "_unsure": live, "_violation": live}
        return self._observed(self._states), rewards, terminated, truncated, infos

    def _advance(
        self, states: Array, controls: Array, history: History, random: np.random.Generator
    ) -> tuple[Array, Array, Array, Array]:
        """Return the next states, the model's uncertainty, the rewards and the termination."""
        model, coding = self.model, self.model.coding
        with np.errstate(all="ignore"):
            forecast = model.predictor.forecast(states, controls, history)
            rewards, termination, _ = model.outcomes(states, controls)
            after = (forecast.states + self._errors.draw(states, rewards, random)).clip(
                *coding.bounds
            )
            after = coding.states(coding.observations(after))
            return after, model.doubt(states, controls, forecast), rewards, termination

    def _calibrated(self, rate: float) -> float:
        """Return the uncertainty that is unusual both for a real step and for a dreamt one.

        A dream drifts from the log whatever is done in it, and a learner must not be blamed for
        that. So it is compared with dreams that follow the log's own habits.
        """
        model, random, habits = self.model, np.random.default_rng(0), UnseenActions(self.model)
        real = model.threshold(rate)
        states = self._starts[random.integers(len(self._starts), size=_TRIAL_DREAMS)]
        history = model.predictor.history(len(states), model.settings.history)
        alive, seen = np.ones(len(states), bool), []
        for _ in range(min(self.horizon, _TRIAL_STEPS)):
            actions = habits.safe_action(model.coding.observations(states))
            controls = model.coding.controls(actions, len(states))
            after, doubts, _, termination = self._advance(states, controls, history, random)
            seen.append(doubts[alive])
            alive &= (termination <= 0.5) & (doubts <= _ALWAYS_UNSURE * real)
            states = np.where(alive[:, None], self._inside(after), states)
        return max(
            real, min(float(np.nanquantile(np.concatenate(seen), 1 - rate)), _ALWAYS_UNSURE * real)
        )

    def _restart(self, rows: Array) -> None:
        picked = self.np_random.integers(len(self._starts), size=np.count_nonzero(rows))
        self._states[rows], self._age[rows] = self._starts[picked], 0
        self._history.known[rows] = False

    def _inside(self, states: Array) -> Array:
        coding = self.model.coding
        return coding.states(coding.observations(states.clip(*coding.layout.bounds)))

    def _observed(self, states: Array) -> Any:
        coding = self.model.coding
        layout = coding.layout
        pairs = zip(layout.split(coding.observations(states)), layout.leaves.values(), strict=True)
        return from_leaves(layout.space, (part.astype(leaf.dtype) for part, leaf in pairs))

    def _executable(self, actions: Any) -> Array:
        space = self.model.coding.actions
        parsed = space.parse(actions, self.num_envs, "the actions")
        if not np.isfinite(parsed).all():
            raise NotANumber(f"the actions must be finite; received {show(parsed)}")
        if isinstance(space, BoxActions):
            parsed = parsed.clip(space.low.reshape(space.shape), space.high.reshape(space.shape))
        return parsed

    def _unsafe(self, states: Array) -> Array:
        if self._cost is None:
            return np.zeros(len(states), bool)
        observations = self.model.coding.observations(states.copy())
        unsafe: Array = ~(asked_columns("cost", self._cost, len(states), observations).max(1) <= 0)
        return unsafe

    def _rewards(self, before: Array, actions: Array, after: Array) -> Array:
        assert self._reward is not None
        observed = self.model.coding.observations
        arguments = observed(before.copy()), actions.copy(), observed(after.copy())
        rewards: Array = asked_columns("reward", self._reward, len(before), *arguments).sum(axis=1)
        return rewards

    def _examples(self, log: Transitions | None) -> tuple[Array, Steps]:
        """Return the states to start from, and the steps that show the model's errors."""
        coding, held = self.model.coding, self.model.held_out
        if log is None:
            if held is None:
                raise ConfigError(
                    "Dream: a saved model holds no rows of its log to start from; give "
                    "starts=log, or save the model with held_out=True"
                )
            return held.states, held
        if not isinstance(log, Transitions):
            raise ConfigError(f"Dream: starts must be sk.Transitions; got {show(log)}")
        require_fitted_spaces(
            coding, log.observation_space, log.action_space, "the model", "starts"
        )
        states = coding.states(log.observations)
        latest = np.arange(len(log))[-self.model.report.held_out_steps :]
        return states, Steps.of(log, coding, latest) if held is None else held

    def _safe_starts(self, states: Array) -> Array:
        safe: Array = self._inside(states[~self._unsafe(states)])
        if not len(safe):
            raise ConfigError("Dream: cost is above 0 at every logged observation; <= 0 is safe")
        return safe

    def _default_penalty(self, held: Steps) -> float:
        coding, rewards = self.model.coding, held.rewards
        if self._reward is not None:
            rewards = self._rewards(held.states, coding.actions_of(held.controls), held.following)
        rewards = rewards[np.isfinite(rewards)]
        if not len(rewards):
            return 1.0
        return float(np.abs(rewards).max() + _STEPS_ESCAPED * max(0.0, -rewards.mean())) or 1.0


def asked_columns(name: str, function: Callable[..., Any], size: int, *arguments: Any) -> Array:
    """Call a user's function on a batch, and return its numbers as [B, k]."""
    try:
        values = np.asarray(function(*arguments))
    except Exception as error:
        raise blame(f"{name}, given a batch of observations,", error)  # noqa: B904
    if values.shape[:1] != (size,) or values.dtype.kind not in "fiu" or not values.size:
        raise ConfigError(
            f"{name} must return numbers of shape ({size},) or ({size}, k) for {size} "
            f"observations; it returned {values.dtype} of shape {values.shape}"
        )
    return values.reshape(size, -1).astype(np.float64)
