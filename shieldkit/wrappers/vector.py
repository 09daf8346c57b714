"""One shield around all the sub-environments of a vector environment."""

from __future__ import annotations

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
from shieldkit.wrappers.step_watch import same, watched
from shieldkit.wrappers.vector_results import (
    Infos,
    autoreset_mode,
    before_reset,
    column,
    is_columns,
    resets_again,
    step_infos,
)

VectorEnv = gym.vector.VectorEnv

_SAME_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
_STATUSES = {status.value: status for status in Status}


class VectorShieldWrapper(Shielded, gym.vector.VectorWrapper):
    """Made by `wrap`. `info["shield"]` holds arrays of `status` and executed `action`.

    Under next-step autoreset, the environment discards the action that follows an episode's end.
    That row is not judged, counted or logged, and `info["_shield"]` is False for it. If the
    environment gives a list of infos, each judged row's holds its own report.

    Its `spec` is None, because a vector spec would rebuild the environment without its shield.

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
        self._size: int = env.num_envs
        self._ended = self._nobody = np.zeros(self._size, bool)  # and not yet reset; never edited
        self._in_doubt = set(range(self._size))  # the shield's state may not fit these rows
        # Some environments validate even the actions that they discard.
        self._idle = actions.value(actions.neutral()[None]), np.zeros(1, np.int8)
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
        before = self._observation
        self._in_doubt.update(fresh.nonzero()[0].tolist())
        observations, infos = self._reset_beneath(seed, options)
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
            self._set_ended(self._ended & ~fresh)
        self._see(observations, infos, None if chosen is None else fresh)
        self._in_doubt.difference_update(fresh.nonzero()[0].tolist())
        self._note_masks(self._masks is not None and self._masks.has_any())
        return observations, infos

    def step(
        self, actions: Any, *, values: ArrayLike | None = None, metric: ArrayLike | None = None
    ) -> tuple[Any, Any, Any, Any, Any]:
        """Filter the actions and execute the results. `values` and `metric` go to the shield."""
        before, executed = self._current(), None
        if self._mode is _DISABLED and self._ended is not self._nobody:
            rows = np.flatnonzero(self._ended).tolist()
            raise ResetNeeded(f"rows {rows} have ended; reset them first")
        own = self._own_masks()
        try:
            values, metric = self._advised(values, metric)
            executed, status = self._filter(before, actions, own, values, metric)
            return self._execute(before, executed, status)
        except BaseException as error:
            if executed is not None or not isinstance(error, CLEAN_REFUSALS):
                # Nobody knows which rows took their step, and the shield's state counts on all.
                self._in_doubt = set(range(self._size))
            raise

    def _execute(self, before: Any, executed: Any, status: Any) -> tuple[Any, Any, Any, Any, Any]:
        if self._device is not None or type(executed) is not np.ndarray:
            # An environment takes actions where it keeps its observations.
            executed, status = trees.moved((executed, status), self._device)
        sent = trees.copy(executed)
        results = (
            watched(self._hooks, self.env, "step", sent) if self._hooks else self.env.step(sent)
        )
        observations, rewards, terminated, truncated, infos = results
        self._see(observations, infos, None)
        done = np.logical_or(tensors.moved(terminated, None), tensors.moved(truncated, None))
        same_step, idle, judged = self._mode is _SAME_STEP, self._ended, ~self._ended
        any_done = np.count_nonzero(done) > 0
        self._ended = done if any_done and not same_step else self._nobody
        if self._nested:
            executed, each = trees.copy(executed), step_infos(infos, self._size)
            for row in np.flatnonzero(judged).tolist():
                inner = self._executed_beneath(trees.row(executed, row), each[row])
                for leaf, part in zip(trees.leaves(executed), trees.leaves(inner), strict=True):
                    leaf[row] = tensors.beside(part, leaf)

        report = {"status": status, "action": executed}
        if self.shield.soft:
            assert self.decisions is not None
            turned_down = judged.copy()
            turned_down[judged] = tensors.moved(self.decisions.replaced, None)
            report["replaced"] = tensors.moved(turned_down, self._device)
        restarted = done if same_step and any_done else idle
        if self._recipe.violation is not None or self.shield.observes:
            after, unseen = trees.moved(self._observation, None), self._nobody
            if same_step and any_done:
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
                self._observe(None if idle is self._nobody else judged, after, rewards, done)
        if restarted is not self._nobody:
            self.shield.reset(restarted)
        if self._penalty:
            replaced = tensors.moved(
                report.get("replaced", status != 0), tensors.device_of(rewards)
            )
            lowered = rewards - self._penalty
            rewards = tensors.namespace(rewards).where(replaced, lowered, rewards)
        return observations, rewards, terminated, truncated, self._reported(infos, report, judged)

    def _reported(self, infos: Infos, report: dict[str, Any], judged: Array) -> Infos:
        if is_columns(infos):
            judged = tensors.moved(judged, self._device)
            for key in list(report):
                report["_" + key] = judged
            return {**infos, "shield": report, "_shield": judged}
        report = report if self._device is None else trees.moved(report, None)
        columns: Any = (
            infos,
            judged.tolist(),
            report["status"].tolist(),
            trees.rows(report["action"]),
        )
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
        self._set_ended(self._ended | (numbers(rows, (self.num_envs,), "rows") != 0))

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
        if not np.count_nonzero(skipped):
            return self.shield.mask(observations, mask=own, batched=True, best=best)
        rows = (~skipped).nonzero()[0]
        live = self.shield.mask(
            trees.take(observations, rows),
            mask=None if own is None else own[rows],
            best=best,
            rows=rows,
            batched=True,
        )
        masks: Array = self._spread(live, rows, np.ones((1, *live.shape[1:]), bool))
        return masks

    def _current(self) -> Any:
        observations = Shielded._current(self)
        if self._in_doubt:
            raise ResetNeeded(
                f"reset rows {show(sorted(self._in_doubt))} first: a step or a reset was cut "
                "short, and the shield cannot tell what they did"
            )
        return observations

    def _set_ended(self, ended: Array) -> None:
        """Most steps end no episode, which they can then tell without counting."""
        self._ended = ended if np.count_nonzero(ended) else self._nobody

    def _own_masks(self) -> Array | None:
        return None if self._masks is None else self._masks.current(self._observation)

    def _see(self, observations: Any, infos: Infos, fresh: Array | None) -> None:
        self._observation = self.shield.observations.many_in_place(observations, self._size)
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
        if self._ended is self._nobody:
            self.decisions = decisions = self.shield.filter_batch(
                before, actions, values=values, metric=metric, mask=own
            )
            return decisions.action, decisions.status
        rows = (~self._ended).nonzero()[0]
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
        executed, status = self._spread((decisions.action, decisions.status), rows, self._idle)
        return executed, status

    def _per_row(self, value: Any, what: str) -> Array:
        """Return a copy of something that has a row for each sub-environment."""
        in_numpy = type(value) is np.ndarray or not tensors.is_tensor(value)
        array: Array = numbers(value, None, what) if in_numpy else trees.copy(value)
        if array.shape[:1] != (self._size,):
            raise InvalidInput(
                f"{what} must have {self.num_envs} rows; received shape {tuple(array.shape)}"
            )
        return array

    def _spread(self, some: Any, rows: Array, filler: Any) -> Any:
        """Return a batch of all rows: `some` in these, and the one row of `filler` in the rest."""
        index = np.zeros(self._size, int)
        index[rows] = np.arange(1, len(rows) + 1)

        def spread(first: Array, rest: Array) -> Any:
            joined = tensors.namespace(rest).concat([tensors.beside(first, rest), rest])
            return trees.take(joined, index)

        return trees.map_pairs(spread, filler, some)

    def _observe(self, judged: Array | None, after: Any, rewards: Any, done: Array) -> None:
        """Deliver the outcomes of the judged rows, or for None of all."""
        outcomes = after, numbers(rewards, (self._size,), "the rewards"), done
        if judged is not None:
            outcomes = trees.take(outcomes, judged.nonzero()[0])
        self.shield.observe(*outcomes)

    def _violations(
        self, judged: Array, steps: tuple[Any, ...], infos: Infos, unseen: Array
    ) -> Array:
        assert self._judge is not None
        before, actions, after = map(trees.rows, steps[:3])
        for row in unseen.nonzero()[0].tolist():
            after[row] = None  # it holds the next episode's start, which would pass for no harm
        results = [trees.plain_rows(np.asarray(each)) for each in steps[3:]]
        listed = list(map(Step, before, actions, after, *results, step_infos(infos, self._size)))
        flagged = np.zeros(self._size, bool)
        for row in judged.nonzero()[0].tolist():
            flagged[row] = self._judge(listed[row], row)[0]
        return flagged
