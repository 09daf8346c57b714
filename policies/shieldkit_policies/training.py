"""A training run on disk: agents, checkpoints and metrics for each seed, and one plot of them."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import gymnasium as gym
import numpy as np

from shieldkit import ConfigError, wrap
from shieldkit.audit.encoding import plain
from shieldkit.files import atomic_write
from shieldkit.hookspecs import resolved
from shieldkit_policies.catalogue import LEARNERS
from shieldkit_policies.learner import Learner
from shieldkit_policies.shielding import find_shield
from shieldkit_policies.training_config import TrainingConfig

AGENT, CHECKPOINT, METRICS = "agent.safetensors", "checkpoint.safetensors", "metrics.jsonl"
CURVE = "curve.png"
METRICS_FORMAT = 1
#: The longest time between checkpoints, unless the config counts steps.
CHECKPOINT_SECONDS = 60.0
#: A summary's mean return is over this many last episodes.
RECENT = 100
_REPORT_SECONDS = 0.2


def train(
    config: TrainingConfig,
    resume: bool = False,
    progress: Callable[[float], bool | None] = lambda share: None,
) -> dict[str, Any]:
    """Train each seed in turn, and return the figures.

    Args:
        resume: Go on from the checkpoints in `config.out`. Without it, they are never overwritten.
        progress: Called now and then with the share of the work done. If it returns True, the run
            is checkpointed and stopped.
    """
    from shieldkit_policies.curves import draw_curves  # loads matplotlib

    folders = {seed: config.out / f"seed-{seed}" for seed in config.seeds}
    for folder in folders.values():
        found = [name for name in (CHECKPOINT, AGENT, METRICS) if (folder / name).exists()]
        if found and not (resume and CHECKPOINT in found):
            remedy = "add --resume to go on with it, or " if CHECKPOINT in found else ""
            raise ConfigError(f"{folder} holds a run already; {remedy}choose another --out")

    runs, histories, stopped = [], {}, False
    for done, (seed, folder) in enumerate(folders.items()):

        def report(share: float, done: int = done) -> bool | None:
            return progress((done + share) / len(folders))

        with closing(_environment(config)) as bare:
            env = bare if config.shield is None else wrap(bare, config.shield)
            with closing(env):
                agent = _agent(config, env, seed, folder / CHECKPOINT)
                stopped = _Run(config, agent, folder, report).run()
        runs.append(_summary(agent) | {"agent": str(folder / AGENT)})
        histories[f"seed {seed}"] = agent.episodes
        if stopped:
            break
    counted = any(run["violations"] is not None for run in runs)
    draw_curves(config.out / CURVE, f"{config.learner} on {config.env}", histories, counted)
    return {"runs": runs, "curve": str(config.out / CURVE), "finished": not stopped}


def _environment(config: TrainingConfig) -> Any:
    try:
        if config.num_envs > 1:
            return gym.make_vec(config.env, config.num_envs, **config.env_args)
        return gym.make(config.env, **config.env_args)
    except Exception as error:
        raise ConfigError(f"cannot make the environment {config.env!r}: {error}") from error


def _agent(config: TrainingConfig, env: Any, seed: int, checkpoint: Path) -> Learner[Any]:
    """Return a new agent, or the checkpoint's if that was trained on the same task."""
    learner: type[Learner[Any]] = resolved(LEARNERS[config.learner])
    task = plain(config.model_dump(include={"learner", "env", "env_args", "settings"}))
    task |= {"shielded": find_shield(env) is not None, "refitted": config.log is not None}
    if not checkpoint.exists():
        extra = {} if config.log is None else {"log": config.log}
        agent = learner(env, seed, config.device, **config.settings, **extra)
        agent.metadata["task"] = task
        return agent
    agent = learner.load(checkpoint, device=config.device)
    earlier = agent.metadata.get("task", task)
    for key, value in task.items():
        if earlier.get(key) != value:
            raise ConfigError(
                f"{checkpoint} was trained with {key} = {earlier.get(key)}, and this run has "
                f"{value}; repeat the first command, or choose another --out"
            )
    return agent.attach(env)


class _Run:
    """Trains one agent up to the config's limits, and writes as it goes."""

    def __init__(
        self,
        config: TrainingConfig,
        agent: Learner[Any],
        folder: Path,
        report: Callable[[float], bool | None],
    ) -> None:
        self._config, self._agent, self._folder, self._report = config, agent, folder, report
        self._written = 0
        self._stopped = False
        self._next_report = 0.0

    def run(self) -> bool:
        """Return whether it was stopped early."""
        config, agent = self._config, self._agent
        self._checkpoint()
        # Episodes after the last checkpoint were lost with the process that played them.
        with atomic_write(self._folder / METRICS) as file:
            self._write_metrics(file)
        with (self._folder / METRICS).open("ab") as self._metrics:
            try:
                agent.learn(
                    config.steps and max(0, config.steps - agent.steps),
                    episodes=config.episodes and max(0, config.episodes - len(agent.episodes)),
                    callback=self._after_step,
                )
            finally:
                self._write_metrics(self._metrics)
        self._checkpoint()
        return self._stopped

    def _after_step(self, agent: Learner[Any]) -> bool:
        now, config = time.monotonic(), self._config
        if agent.steps >= self._due_step or now >= self._due_time:
            self._checkpoint()
        if now >= self._next_report:
            self._next_report = now + _REPORT_SECONDS
            self._write_metrics(self._metrics)
            by_steps = agent.steps / (config.steps or math.inf)
            by_episodes = len(agent.episodes) / (config.episodes or math.inf)
            self._stopped = bool(self._report(min(1.0, max(by_steps, by_episodes))))
        return self._stopped

    def _checkpoint(self) -> None:
        agent, every = self._agent, self._config.checkpoint_every
        agent.save(self._folder / CHECKPOINT, checkpoint=True)
        agent.save(self._folder / AGENT)
        self._due_step = agent.steps + (every or math.inf)
        self._due_time = math.inf if every else time.monotonic() + CHECKPOINT_SECONDS

    def _write_metrics(self, file: BinaryIO) -> None:
        agent = self._agent
        for number, episode in enumerate(agent.episodes[self._written :], self._written):
            record = {"format": METRICS_FORMAT, "seed": agent.seed, "episode": number}
            unknown = {"violations": None} if agent.violations is None else {}
            file.write(json.dumps(record | episode._asdict() | unknown).encode() + b"\n")
        file.flush()
        self._written = len(agent.episodes)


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
