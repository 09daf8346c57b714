"""One shield around all the sub-environments of a vector environment."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from shieldkit.decision import Decisions, Status
from shieldkit.errors import InvalidInput
from shieldkit.spaces import DiscreteActions, MixedActions, tensors, trees
from shieldkit.spaces.numbers import numbers, show
from shieldkit.spaces.trees import Array
from shieldkit.wrappers.judge import Step
from shieldkit.wrappers.own_mask import VectorMasks
from shieldkit.wrappers.recipe import Recipe
from shieldkit.wrappers.shielded import CLEAN_REFUSALS, ResetNeeded, Shielded
from shieldkit.wrappers.step_watch import same, watched_step
from shieldkit.wrappers.vector_results import (
    Infos,
    autoreset_mode,
    before_reset,
    column,
    resets_again,
    step_info,
)

VectorEnv = gym.vector.VectorEnv

_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
_STATUSES = {status.value: status for status in Status}


class VectorShieldWrapper(Shielded, gym.vector.VectorWrapper):
    """Made by `wrap`. `info["shield"]` holds arrays of `status` and executed `action`.

    Under next-step autoreset, the environment discards the action that follows an episode's end.
    That row is not judged, counted or logged, and `info["_shield"]` is False for it. If the
    environment gives a list of infos, each judged row's holds its own report.

    Attributes:
        shield: The shield that serves all rows.
        decisions: The latest decisions, of the rows that were judged.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], recipe: Recipe) -> None:
        self._mode = autoreset_mode(env)
        self._attach(env, recipe)
        self.decisions: Decisions | None = None
        self._actions = actions = self.shield.actions
        self._device: Any = None
        self._masks = None
        if self._masked:
            self._masks = VectorMasks(env, actions, self._nested and not self.shield.shadow)
        self._ended = np.zeros(env.num_envs, bool)  # and not yet reset
        self._in_doubt = np.ones(env.num_envs, bool)  # the shield's state may not fit the row
        super().__init__(env)  # last, or Gymnasium 1.2 would close an environment that was refused

    @property
    def spec(self) -> None:  # type: ignore[override]
        """None: a vector spec cannot list wrappers, so it would rebuild the environment bare."""
        return None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = None if options is None else dict(options)  # the environment pops from it
        chosen = (options or {}).get("reset_mask")
        everything = np.ones(self.num_envs, bool)
        fresh = everything
        if chosen is not None:
            fresh = numbers(chosen, (self.num_envs,), "reset_mask") != 0
        before, self._in_doubt = self._observation, self._in_doubt | fresh
        self._observation = self._advice = self._proposal = None
        observations, infos = self.env.reset(seed=seed, options=options)
        self._beneath.finish_trials()
        if self._mode is AutoresetMode.NEXT_STEP and "reset_mask" in (options or {}):
            # Gymnasium's vector environments pop the mask, so this one may have ignored it and
            # reset all rows. Judging a discarded action is harmless; skipping a real one is not.
            seen = self.shield.observations.many_in_place(observations, self.num_envs)
            kept = np.flatnonzero(~fresh)
            ignored = before is not None and not same(*trees.take((before, seen), kept))
            fresh = everything if ignored else fresh | self._ended
        if np.ndim(seed) == 0:
            self.shield.reset(fresh, seed=seed)
        else:
            for row in np.flatnonzero(fresh).tolist():
                self.shield.reset([row], seed=seed[row])
        if self._mode is not AutoresetMode.NEXT_STEP or not resets_again(self.env):
            self._ended = self._ended & ~fresh
        self._see(observations, infos, None if chosen is None else fresh)
        self._in_doubt = self._in_doubt & ~fresh
        masks = self._masks is not None and self._masks.has_any()
        self.shield._env_masks = self.shield._env_masks or masks
        return observations, infos

    def step(
        self, actions: Any, *, values: ArrayLike | None = None, metric: ArrayLike | None = None
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Filter the actions and execute the results. `values` and `metric` go to the shield."""
        before, executed = self._current(), None
        if self._mode is _DISABLED and self._ended.any():
            rows = np.flatnonzero(self._ended).tolist()
            raise ResetNeeded(f"rows {rows} have ended; reset them first")
        own = self._own_masks()
        try:
            executed, status = self._filter(before, actions, own, *self._advised(values, metric))
            return self._execute(before, executed, status)
        except BaseException as error:
            if executed is not None or not isinstance(error, CLEAN_REFUSALS):
                # Nobody knows which rows took their step, and the shield's state counts on all.
                self._in_doubt = np.ones(self.num_envs, bool)
            raise

    def _execute(self, before: Any, executed: Any, status: Any) -> tuple[Any, Any, Any, Any, Any]:
        if self._device is not None or type(executed) is not np.ndarray:
            # An environment takes actions where it keeps its observations.
            executed, status = trees.moved((executed, status), self._device)
        results = watched_step(self.env, self._watches, trees.copy(executed))
        observations, rewards, terminated, truncated, infos = results
        self._see(observations, infos, None)
        done = np.logical_or(tensors.moved(terminated, None), tensors.moved(truncated, None))
        same_step, idle, judged = self._mode is _SAME_STEP, self._ended, ~self._ended
        self._ended = np.zeros(len(done), bool) if same_step else done
        if self._nested:
            executed = trees.copy(executed)
            for row in np.flatnonzero(judged).tolist():
                inner = self._executed_beneath(trees.row(executed, row), step_info(infos, row))
                for leaf, part in zip(trees.leaves(executed), trees.leaves(inner), strict=True):
                    leaf[row] = tensors.beside(part, leaf)

        report = {"status": status, "action": executed}
        if self.shield.soft:
            assert self.decisions is not None
            turned_down = judged.copy()
            turned_down[judged] = tensors.moved(self.decisions.replaced, None)
            report["replaced"] = tensors.moved(turned_down, self._device)
        restarted = done if same_step else idle
        if self._recipe.violation is not None or self.shield.observes:
            after, unseen = trees.moved(self._observation, None), np.zeros(len(done), bool)
            if same_step and np.count_nonzero(done):
                if (final := column(infos, "final_obs")[0]) is None:
                    unseen = done
                else:
                    after = before_reset(self.shield.observations, after, final, done)
            if self._recipe.violation is not None:
                steps = trees.moved((before, executed, after, rewards, terminated, truncated), None)
                flagged = self._violations(judged, steps, infos, unseen)
                report["violation"] = tensors.moved(flagged, self._device)
            if unseen is done:
                self.shield.reset(unseen)  # now, so that no outcome is awaited there
                restarted = idle
            if self.shield.observes:
                self._observe(judged, after, rewards, done)
        if np.count_nonzero(restarted):
            self.shield.reset(restarted)
        if self.penalty:
            replaced = tensors.moved(
                report.get("replaced", status != 0), tensors.device_of(rewards)
            )
            lowered = rewards - self.penalty
            rewards = tensors.namespace(rewards).where(replaced, lowered, rewards)
        return observations, rewards, terminated, truncated, self._reported(infos, report, judged)

    def _reported(self, infos: Infos, report: dict[str, Any], judged: Array) -> Infos:
        if isinstance(infos, Mapping):
            judged = tensors.moved(judged, self._device)
            present = {f"_{key}": judged for key in report}
            return {**infos, "shield": report | present, "_shield": judged}
        report = trees.moved(report, None)
        columns = infos, judged.tolist(), report["status"].tolist(), trees.rows(report["action"])
        listed = [
            {**info, "shield": {"status": _STATUSES[status], "action": action}} if live else info
            for info, live, status, action in zip(*columns, strict=True)
        ]
        for key in report.keys() - {"status", "action"}:
            for row in np.flatnonzero(judged).tolist():
                listed[row]["shield"][key] = report[key].item(row)
        return listed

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

    def joint_mask(self, ended: ArrayLike = False, *, best: bool = False) -> Array:
        """Return `Shield.mask` for each row. All is allowed where the action will be discarded.

        `ended` picks rows whose episode has ended to be judged all the same, as a learner needs
        for bootstrapping after a truncation.
        """
        observations = self._current()
        own = self._own_masks()
        skipped = self._ended & ~np.asarray(tensors.moved(ended, None), bool)
        if not skipped.any():
            return self.shield.mask(observations, mask=own, batched=True, best=best)
        rows = np.flatnonzero(~skipped)
        live = self.shield.mask(
            trees.take(observations, rows),
            mask=None if own is None else own[rows],
            best=best,
            rows=rows,
            batched=True,
        )
        return self._spread(live, rows, np.ones(live.shape[1:], bool))

    def _current(self) -> Any:
        observations = super()._current()
        if np.count_nonzero(self._in_doubt):
            raise ResetNeeded(
                f"reset rows {show(np.flatnonzero(self._in_doubt).tolist())} first: a step or a "
                "reset was cut short, and the shield cannot tell what they did"
            )
        return observations

    def _own_masks(self) -> Array | None:
        return None if self._masks is None else self._masks.current(self._observation)

    def _see(self, observations: Any, infos: Infos, fresh: Array | None) -> None:
        self._observation = self.shield.observations.many_in_place(observations, self.num_envs)
        self._device = trees.device_of(observations)
        if self._masks is not None:
            self._masks.update(infos, fresh)

    def _filter(
        self, before: Any, actions: Any, own: Array | None, values: Any, metric: Any
    ) -> tuple[Any, Array]:
        """Return every row's action and status."""
        if isinstance(space := self._actions, MixedActions):
            self._proposal = actions = space.map_parts(self._per_row, actions, "the actions")
        else:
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
        executed = trees.map_pairs(
            lambda some, filler: self._spread(some, rows, filler[0, ...]),
            decisions.action,
            space.value(space.neutral()[None]),
        )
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
        xp, extra = tensors.namespace(some), tensors.moved(filler[None], tensors.device_of(some))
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

    def _violations(
        self, judged: Array, steps: tuple[Any, ...], infos: Infos, unseen: Array
    ) -> Array:
        assert self._judge is not None
        flagged = np.zeros(self.num_envs, bool)
        for row in np.flatnonzero(judged).tolist():
            fields = *trees.row(steps[:3], row), *trees.figures(steps[3:], row)
            step = Step._make((*fields, step_info(infos, row)))
            if unseen[row]:
                # The row holds the next episode's start, which would pass for no harm.
                step = step._replace(next_observation=None)
            flagged[row] = self._judge(step, row)[0]
        return flagged
