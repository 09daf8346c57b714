"""One shield around all the sub-environments of a vector environment."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from shieldkit.decision import Decisions
from shieldkit.errors import InvalidInput
from shieldkit.spaces import DiscreteActions, tensors, trees
from shieldkit.spaces.numbers import numbers
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.autoreset import autoreset_mode, before_reset, row_info
from shieldkit.wrappers.own_mask import VectorMasks, require_last_word
from shieldkit.wrappers.recipe import Recipe, Step
from shieldkit.wrappers.watching import ResetNeeded, Watching

VectorEnv = gym.vector.VectorEnv

_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


class VectorShieldWrapper(Watching, gym.vector.VectorWrapper):
    """Made by `wrap`. `info["shield"]` holds arrays of `status` and executed `action`.

    Under next-step autoreset, the environment discards the action that follows an episode's end.
    That row is not judged, counted or logged, and `info["_shield"]` is False for it.

    Attributes:
        shield: The shield that serves all rows.
        decisions: The latest decisions, of the rows that were judged.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], recipe: Recipe) -> None:
        super().__init__(env)
        self._mode = autoreset_mode(env)
        self.shield = recipe.build(env)
        require_last_word(self.shield, env, recipe.env_mask)
        self.decisions: Decisions | None = None
        self._recipe = recipe
        self._actions = actions = self.shield.actions
        self._device: Any = None
        self._masks = None
        if recipe.env_mask and isinstance(actions, DiscreteActions):
            self._masks = VectorMasks(env, actions)
        self._ended = np.zeros(env.num_envs, bool)  # and not yet reset
        self._observes = self.shield.observes

    @property
    def spec(self) -> None:  # type: ignore[override]
        """None: a vector spec cannot list wrappers, so it would rebuild the environment bare."""
        return None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = None if options is None else dict(options)  # the environment pops from it
        chosen = (options or {}).get("reset_mask")
        self._observation = self._advice = self._proposal = None
        observations, infos = self.env.reset(seed=seed, options=options)
        fresh = (
            np.ones(self.num_envs, bool)
            if chosen is None
            else numbers(chosen, None, "reset_mask") != 0
        )
        if np.ndim(seed) == 0:
            self.shield.reset(fresh, seed=seed)
        else:
            for row in np.flatnonzero(fresh).tolist():
                self.shield.reset([row], seed=seed[row])
        self._ended = self._ended & ~fresh
        if self._mode is AutoresetMode.NEXT_STEP and "reset_mask" in (options or {}):
            # Gymnasium's vector environments pop the mask, so this one may have ignored it and
            # reset all rows. Judging a discarded action is harmless; skipping a real one is not.
            self.shield.reset(self._ended)
            self._ended[:] = False
        self._see(observations, infos, None if chosen is None else fresh)
        return observations, infos

    def step(
        self, actions: Any, *, values: ArrayLike | None = None, metric: ArrayLike | None = None
    ) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Filter the actions and execute the results. `values` and `metric` go to the shield."""
        before, idle = self._current(), self._ended
        if self._mode is _DISABLED and idle.any():
            raise ResetNeeded(f"rows {np.flatnonzero(idle).tolist()} have ended; reset them first")
        executed, status = self._filter(before, actions, *self._advised(values, metric))
        self._observation = None  # if the step raises, nobody knows where the environments are
        if self._device is not None or type(executed) is not np.ndarray:
            # An environment takes actions where it keeps its observations.
            executed, status = trees.moved((executed, status), self._device)
        observations, rewards, terminated, truncated, infos = self.env.step(trees.copy(executed))
        self._see(observations, infos, None)
        done = np.logical_or(tensors.moved(terminated, None), tensors.moved(truncated, None))
        same_step, judged = self._mode is _SAME_STEP, ~idle
        self._ended = np.zeros(len(done), bool) if same_step else done

        report = {"status": status, "action": executed}
        try:
            if self._recipe.violation is not None or self._observes:
                after = trees.moved(self._observation, None)
                if same_step and np.count_nonzero(done):
                    final = infos.get("final_obs")
                    after = before_reset(self.shield.observations, after, final, done)
                if self._recipe.violation is not None:
                    steps = before, executed, after, rewards, terminated, truncated
                    flagged = self._violations(judged, trees.moved(steps, None), infos)
                    report["violation"] = tensors.moved(flagged, self._device)
                if self._observes:
                    self._observe(judged, after, rewards, done)
        finally:
            if np.count_nonzero(restarted := done if same_step else idle):
                self.shield.reset(restarted)
        if self.penalty:
            replaced = tensors.beside(status != 0, rewards)
            lowered = rewards - self.penalty
            rewards = tensors.namespace(rewards).where(replaced, lowered, rewards)
        judged = tensors.moved(judged, self._device)
        for key in list(report):
            report[f"_{key}"] = judged
        infos = {**infos, "shield": report, "_shield": judged}
        return observations, rewards, terminated, truncated, infos

    def discard_next(self, rows: ArrayLike) -> None:
        """Say that the environment will discard these rows' next actions, so they go unjudged.

        `rows` has a bool for each. It serves next-step environments whose rows may start empty.
        """
        if self._mode is not AutoresetMode.NEXT_STEP:
            raise InvalidInput("only next-step autoreset discards actions")
        self._ended = self._ended | (numbers(rows, (self.num_envs,), "rows") != 0)

    def action_masks(self) -> Array:
        """Return each row's `ShieldWrapper.action_masks`, [B, choices]."""
        joint = self.joint_mask()
        assert isinstance(self._actions, DiscreteActions)
        return self._actions.per_axis(joint.reshape(self.num_envs, -1))

    def joint_mask(self, ended: ArrayLike = False) -> Array:
        """Return `Shield.mask` for each row. All is allowed where the action will be discarded.

        `ended` picks rows whose episode has ended to be judged all the same, as a learner needs
        for bootstrapping after a truncation.
        """
        observations = self._current()
        own = self._own_masks()
        skipped = self._ended & ~np.asarray(tensors.moved(ended, None), bool)
        if not skipped.any():
            return self.shield.mask(observations, mask=own, batched=True)
        rows = np.flatnonzero(~skipped)
        live = self.shield.mask(
            trees.take(observations, rows),
            mask=None if own is None else own[rows],
            rows=rows,
            batched=True,
        )
        return self._spread(live, rows, np.ones(live.shape[1:], bool))

    def close(self, **kwargs: Any) -> None:
        try:
            self.env.close(**kwargs)
        finally:
            self.shield.close()

    def _own_masks(self) -> Array | None:
        return None if self._masks is None else self._masks.current(self._observation)

    def _see(self, observations: Any, infos: dict[str, Any], fresh: Array | None) -> None:
        self._observation = self.shield.observations.many_in_place(observations, self.num_envs)
        self._device = trees.device_of(observations)
        if self._masks is not None:
            self._masks.update(infos, fresh)

    def _filter(self, before: Any, actions: Any, values: Any, metric: Any) -> tuple[Array, Array]:
        """Return every row's action and status."""
        own = self._own_masks()
        self._proposal = actions = self._per_row(actions, "the actions")
        if not np.count_nonzero(self._ended):
            self.decisions = decisions = self.shield.filter_batch(
                before, actions, values=values, metric=metric, mask=own
            )
            return decisions.action, decisions.status
        rows = np.flatnonzero(~self._ended)
        if metric is not None and tensors.as_array(metric).ndim == 3:
            metric = trees.take(self._per_row(metric, "metric"), rows)
        self.decisions = decisions = self.shield.filter_batch(
            trees.take(before, rows),
            trees.take(actions, rows),
            values=None if values is None else trees.take(self._per_row(values, "values"), rows),
            metric=metric,
            mask=None if own is None else own[rows],
            rows=rows,
        )
        # Some environments validate even the actions that they discard.
        executed = self._spread(decisions.action, rows, self._actions.neutral())
        return executed, self._spread(decisions.status, rows, np.zeros((), np.int8))

    def _per_row(self, value: Any, what: str) -> Array:
        """Return a copy of something that has a row for each sub-environment."""
        array: Array = trees.copy(value) if tensors.is_tensor(value) else numbers(value, None, what)
        if array.shape[:1] != (self.num_envs,):
            raise InvalidInput(
                f"{what} must have {self.num_envs} rows; received shape {tuple(array.shape)}"
            )
        return array

    def _spread(self, some: Array, rows: Array, filler: Array) -> Array:
        """Return an array over all sub-environments: `some` in these rows, `filler` in the rest."""
        xp, extra = tensors.namespace(some), tensors.beside(filler[None], some)
        index = np.full(self.num_envs, len(rows))
        index[rows] = np.arange(len(rows))
        whole: Array = trees.take(xp.concat([some, extra]), index)
        return whole

    def _observe(self, judged: Array, after: Any, rewards: Any, done: Array) -> None:
        """Deliver the judged rows' outcomes."""
        outcomes = after, numbers(rewards, (self.num_envs,), "the rewards"), done
        if np.count_nonzero(judged) < self.num_envs:
            outcomes = trees.take(outcomes, judged.nonzero()[0])
        self.shield.observe(*outcomes)

    def _violations(self, judged: Array, steps: tuple[Any, ...], infos: dict[str, Any]) -> Array:
        flagged = np.zeros(self.num_envs, bool)
        for row in np.flatnonzero(judged).tolist():
            info = row_info(infos, row)
            fields = *trees.row(steps[:3], row), *trees.figures(steps[3:], row)
            step = Step._make((*fields, info.get("final_info", info)))
            flagged[row] = self._recipe.judge(self.shield, step, row)
        return flagged
