"""A training run: each seed in turn, with checkpoints and progress, and one plot of them all."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from shieldkit import wrap
from shieldkit.audit.encoding import plain
from shieldkit.config.hookspecs import resolved
from shieldkit.envs.factory import make_env
from shieldkit.rollout import instantiated
from shieldkit_policies.catalogue import LEARNERS
from shieldkit_policies.learner import Learner
from shieldkit_policies.run_folder import RunFolder, folders_in
from shieldkit_policies.shield_lookup import find_shield
from shieldkit_policies.training_config import TrainingConfig

#: The longest time between checkpoints, unless the config counts steps.
CHECKPOINT_SECONDS = 60.0
#: A summary's mean return is over this many last episodes.
RECENT = 100
_REPORT_SECONDS = 0.2

Progress = Callable[[float], bool | None]


def train(
    config: TrainingConfig, resume: bool = False, progress: Progress = lambda share: None
) -> dict[str, Any]:
    """Do what `shieldkit train` does, and return the figures that `--json` prints.

    Args:
        config: What to train.
        resume: Go on from the checkpoints in `config.out`. Without it, they are never overwritten.
        progress: Called now and then with the share of the work done. If it returns True, the run
            is checkpointed and stopped.
    """
    from shieldkit_policies.curves import draw_curves  # loads matplotlib

    folders = [RunFolder(config.out, seed) for seed in config.seeds]
    for folder in folders:
        folder.require_free(resume)

    runs, stopped = [], False
    for done, folder in enumerate(folders):

        def report(share: float, done: int = done) -> bool | None:
            return progress((done + share) / len(folders))

        with _environment(config) as env:
            task = _task(config, env)
            if not done:
                for earlier in folders_in(config.out):
                    earlier.require_task(task)
            agent = _agent(config, env, folder)
            agent.metadata["task"] = task
            stopped = _learn(config, agent, folder, report)
        runs.append(_summary(agent) | {"agent": str(folder.agent)})
        if stopped:
            break

    curve = config.out / "curve.png"
    histories = {
        f"seed {folder.seed}": folder.episodes()
        for folder in folders_in(config.out)
        if folder.metrics.exists()
    }
    counted = any(run["violations"] is not None for run in runs)
    draw_curves(curve, f"{config.learner} on {config.env}", histories, counted)
    return {"runs": runs, "curve": str(curve), "finished": not stopped}


@contextmanager
def _environment(config: TrainingConfig) -> Iterator[Any]:
    with closing(make_env(config.env, config.env_args, config.num_envs)) as bare:
        if config.shield is None:
            yield bare
            return
        # A penalty is for learners that are taught their proposals, and these never are.
        env = wrap(bare, config.shield, penalty=0.0)
        with env.shield:
            yield env


def _task(config: TrainingConfig, env: Any) -> dict[str, Any]:
    """Return what all the runs in one folder must have in common."""
    given = {key: getattr(config, key) for key in ("learner", "env", "env_args", "settings")}
    found = {"shielded": find_shield(env) is not None, "refitted": config.log is not None}
    return dict(plain(given | found))


def _agent(config: TrainingConfig, env: Any, folder: RunFolder) -> Learner[Any]:
    learner: type[Learner[Any]] = resolved(LEARNERS[config.learner])
    mentor: dict[str, Any] = {}
    if config.expert is not None:
        expert = instantiated(config.expert, env)
        mentor = {"expert": expert, "cost": config.cost, "backup": config.backup}
    if folder.checkpoint.exists():
        agent: Any = learner.load(folder.checkpoint, env, config.device)
        return agent.consult(**mentor) if mentor else agent  # type: ignore[no-any-return]
    extra = {} if config.log is None else {"log": config.log}
    return learner(env, folder.seed, config.device, **config.settings, **extra, **mentor)


def _learn(
    config: TrainingConfig, agent: Learner[Any], folder: RunFolder, report: Progress
) -> bool:
    """Train up to the config's limits, writing as it goes. Return whether it was stopped early."""
    # The first checkpoint follows the first step, so a run that cannot start leaves no files.
    save_step = save_time = report_time = 0.0
    stopped = False

    def after_step(_: object) -> bool:
        nonlocal save_step, save_time, report_time, stopped
        now = time.monotonic()
        if agent.steps >= save_step or now >= save_time:
            folder.save(agent)
            every = config.checkpoint_every
            save_step = (agent.steps // every + 1) * every if every else math.inf
            save_time = math.inf if every else time.monotonic() + CHECKPOINT_SECONDS
        if now >= report_time:
            report_time = now + _REPORT_SECONDS
            folder.append_metrics(agent)
            by_steps = agent.steps / (config.steps or math.inf)
            by_episodes = len(agent.episodes) / (config.episodes or math.inf)
            stopped = bool(report(min(1.0, max(by_steps, by_episodes))))
        return stopped

    try:
        agent.learn(
            config.steps and max(0, config.steps - agent.steps),
            episodes=config.episodes and max(0, config.episodes - len(agent.episodes)),
            callback=after_step,
        )
    finally:
        folder.append_metrics(agent)
    folder.save(agent)
    return stopped


def _summary(agent: Learner[Any]) -> dict[str, Any]:
    returns = [episode.total_reward for episode in agent.episodes[-RECENT:]]
    return {
        "seed": agent.seed,
        "steps": agent.steps,
        "episodes": len(agent.episodes),
        "mean_return": float(np.mean(returns)) if returns else None,
        "violations": agent.violations,
        "intervention_rate": agent.interventions / max(agent.steps, 1),
        "restricted_rate": agent.restricted / max(agent.steps, 1),
    }
