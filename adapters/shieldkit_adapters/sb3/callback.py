"""Shield statistics in Stable-Baselines3's log, and the executed action in its replay buffer."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

import shieldkit as sk
from shieldkit_adapters.sb3.vec_env import ShieldVecEnv
from shieldkit_adapters.tally import Tally


class ShieldCallback(BaseCallback):
    """Adds the shield's counts to the learner's log, under `shield/`.

    It logs the totals of `decisions`, `interventions`, `fallbacks` and `violations`, and the
    `intervention_rate` since the log was last written. With a `ShieldVecEnv` it also logs each
    constraint's rejections as `by/<constraint>`. Sub-environments made by `sk.wrap` work too.

    Args:
        teach_executed: Store the executed action in an off-policy learner's replay buffer, in place
            of the proposal. The learner then has no data on unsafe actions, and may keep proposing
            them. It cannot be combined with a penalty.

    Attributes:
        counts: The totals since the callback was made.
    """

    def __init__(self, teach_executed: bool = False) -> None:
        super().__init__()
        self.teach_executed = teach_executed
        self.counts = Tally()
        self._shared: ShieldVecEnv | None = None

    def _on_training_start(self) -> None:
        found = unwrap_vec_wrapper(self.training_env, ShieldVecEnv)
        self._shared = found if isinstance(found, ShieldVecEnv) else None
        if self.teach_executed:
            self._require_teachable()

    def _on_step(self) -> bool:
        try:
            reports = [info["shield"] for info in self.locals["infos"]]
        except KeyError:
            raise sk.ConfigError(
                "ShieldCallback found a training environment with no shield; use ShieldVecEnv, or "
                "sk.wrap on every sub-environment"
            ) from None
        replaced = self.counts.add(reports)
        logger = self.logger
        logger.record_mean("shield/intervention_rate", replaced / len(reports))
        for name, count in self.counts.items():
            logger.record(f"shield/{name}", count)
        if self._shared is not None:
            for name, count in self._shared.shield.stats.by_constraint.items():
                logger.record(f"shield/by/{name}", count)
        if self.teach_executed:
            self._teach(reports)
        return True

    def _teach(self, reports: list[dict[str, Any]]) -> None:
        proposed, stored = self.locals["actions"], self.locals["buffer_actions"]
        executed = np.reshape([report["action"] for report in reports], proposed.shape)
        if self._shared is not None:
            executed = executed - self._shared.first_action
        replaced = np.array([report["status"] for report in reports], bool)
        if np.abs(executed - proposed)[~replaced].max(initial=0) > 1e-5 * np.abs(proposed).max():
            raise sk.ConfigError(
                "teach_executed: a wrapper changes actions between the model and the shield, so "
                "the executed ones are in other units; put the shield outside that wrapper"
            )
        if isinstance(self.model.action_space, spaces.Box):
            executed = self.model.policy.scale_action(executed)
        stored[replaced] = executed[replaced]

    def _require_teachable(self) -> None:
        if not isinstance(self.model, OffPolicyAlgorithm):
            raise sk.ConfigError(
                f"teach_executed needs an off-policy learner; {type(self.model).__name__} must "
                "learn from the actions that it sampled"
            )
        env = self.training_env
        penalties = env.get_attr("penalty") if env.has_attr("penalty") else []
        if any(penalties) if self._shared is None else self._shared.penalty:
            raise sk.ConfigError(
                "teach_executed would charge the shield's penalty to the safe action that was "
                "executed; use one or the other"
            )
