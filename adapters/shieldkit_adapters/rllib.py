"""Shielded environments in RLlib's env runners, with an audit file for each runner."""

from __future__ import annotations

import dataclasses
import os
import site
import socket
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

import shieldkit as sk
from shieldkit.config.shield_config import as_config
from shieldkit.spaces.numbers import show
from shieldkit.wrappers.recipe import Recipe
from shieldkit_adapters.extras import needs
from shieldkit_adapters.tally import Tally

with needs("rllib", "ray", "tree", "lz4", "pyarrow", "pandas"):
    import ray
    from ray._private import ray_constants
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from ray.rllib.callbacks.callbacks import RLlibCallback
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
    from ray.rllib.utils import force_list

__all__ = ["ShieldCallback", "local_ray", "runner_log", "shielded"]

Maker = Callable[[Mapping[str, Any]], gym.Env[Any, Any]]


def shielded(
    config: AlgorithmConfig, env: str | Maker, constraints: Any, **options: Any
) -> AlgorithmConfig:
    """Return a copy of an algorithm's config that trains on `env` behind a shield.

    Call it last. It keeps your callbacks and adds `ShieldCallback`, but a later `environment(...)`
    or `callbacks(...)` would replace its own. Evaluation runners are shielded too.

    It turns off restarts, which would hide a shield's error. RLlib then says only that a runner
    died, and the cause is in that runner's output. To get restarts back, call
    `fault_tolerance(...)` on the result.

    Args:
        config: The algorithm's config.
        env: A Gymnasium id, made with `env_config` as keywords, or `env_config -> Env`.
        constraints: As for `sk.wrap`. A config file is read here, so runners need no copy of it.
            Modules that it names must be importable on the runners.
        **options: Those of `sk.wrap`. The audit path names a folder, as in `runner_log`.
    """
    if not isinstance(env, str) and not callable(env):
        raise sk.ConfigError(f"env must be a Gymnasium id or `env_config -> Env`: {show(env)}")
    _require_shielded_evaluation(config)
    if isinstance(constraints, str | os.PathLike | sk.ShieldConfig):
        constraints = as_config(constraints)
        options.setdefault("audit", constraints.audit)
    elif isinstance(constraints, Iterator):
        constraints = list(constraints)
    Recipe(constraints, options)  # a bad option raises here, and not in a runner that then dies
    audit = _with_absolute_folder(options.pop("audit", None))
    make = _from_id(env) if isinstance(env, str) else env

    def create(context: Any) -> sk.ShieldWrapper:
        log = audit
        if log is not None and isinstance(log.to, Path):
            log = dataclasses.replace(log, to=runner_log(log.to, context))
        metadata = {"runner": context.worker_index, **(options.get("metadata") or {})}
        return sk.wrap(make(context), constraints, **options | {"audit": log, "metadata": metadata})

    # Unlike a registered name, a class travels in the config, and so in checkpoints.
    class ShieldedEnv(_Shielded):
        def __init__(self, context: Any) -> None:
            super().__init__(create(context))

    config = config.copy(copy_frozen=False).environment(ShieldedEnv)
    if ShieldCallback not in (callbacks := force_list(config.callbacks_class)):
        config = config.callbacks([*callbacks, ShieldCallback])
    return config.fault_tolerance(
        restart_failed_env_runners=False,
        ignore_env_runner_failures=False,
        restart_failed_sub_environments=False,
    )


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Run the block with a Ray on this machine that contacts nothing beyond loopback.

    Ray's defaults listen on the network, report usage, and ask cloud metadata addresses which
    provider they run on. This Ray does none of that, and has no dashboard and no TPUs. Its
    processes get an empty home folder, so give them paths without `~`.

    If Ray is running already, it is used as it is. So for a cluster, call `ray.init` first.

    Args:
        **options: For `ray.init`, such as `num_cpus`.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as undo:
        # Without clusters, Ray takes loopback as its address, and does not find one by opening a
        # socket toward a public DNS server. This process read the variable when it imported Ray.
        undo.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        # Even with usage reports off, Ray asks for metadata unless its home has a cluster config.
        home = undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # A detected TPU would be looked up in cloud metadata too.
        resources = {"TPU": 0} | (options.pop("resources", None) or {})
        undo.callback(ray.shutdown)
        with _environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_USAGE_STATS_ENABLED="0",
            HOME=home,
            USERPROFILE=home,  # the home on Windows
            PYTHONUSERBASE=site.getuserbase(),  # which would otherwise move with the home
        ):
            ray.init("local", resources=resources, **{"include_dashboard": False} | options)
        yield


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the block, and so for the processes that it starts."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def runner_log(folder: str | os.PathLike[str], context: Any) -> Path:
    """Return this runner's own audit file, `runner-<number>-<host>-<process>.jsonl`.

    Args:
        folder: Where the files go.
        context: The `env_config` that RLlib gives to the function that makes the environment.
    """
    # The number alone would not do, since evaluation runners reuse it.
    name = f"runner-{context.worker_index}-{socket.gethostname()}-{os.getpid()}.jsonl"
    return Path(folder, name)


class ShieldCallback(RLlibCallback):  # type: ignore[misc]
    """Adds up the runners' counts since training began, in `result["env_runners"]["shield"]`."""

    def __init__(self) -> None:
        super().__init__()
        self._counts = Tally()

    def on_episode_step(self, *, episode: Any, **unused: Any) -> None:
        last = episode.get_infos(-1)
        infos = last.values() if isinstance(episode, MultiAgentEpisode) else [last]
        reports = [info["shield"] for info in infos if "shield" in info]
        # An agent that has only just joined has no report.
        if not reports and not isinstance(episode, MultiAgentEpisode):
            raise sk.UnsafeSetup(
                "ShieldCallback found an environment with no shield; call shielded() after "
                "config.environment(...), which replaces the shielded one"
            )
        self._counts.add(reports)

    def on_sample_end(self, *, metrics_logger: Any, **unused: Any) -> None:
        for name, count in self._counts.items():
            metrics_logger.log_value(("shield", name), int(count), reduce="lifetime_sum")
        self._counts.clear()


class _Shielded(gym.Wrapper[Any, Any, Any, Any]):
    """Marks the environment classes that `shielded` makes."""


def _require_shielded_evaluation(config: AlgorithmConfig) -> None:
    env = (config.evaluation_config or {}).get("env")
    if env is not None and not (isinstance(env, type) and issubclass(env, _Shielded)):
        raise sk.UnsafeSetup(
            f"evaluation would run on {show(env)} with no shield; in evaluation_config, change "
            "only env_config, or take the env from another shielded(...).env"
        )


def _with_absolute_folder(audit: Any) -> sk.Audit | None:
    """Return the audit options for runners, which do not share the driver's working folder."""
    if audit is None:
        return None
    options = audit if isinstance(audit, sk.Audit) else sk.Audit(audit)
    if not isinstance(options.to, str | os.PathLike):
        return options
    folder = Path(options.to).expanduser().absolute()
    if folder.is_file():
        raise sk.ConfigError(
            f"audit: {folder} is a file; name a folder, since each runner writes a file of its own"
        )
    return dataclasses.replace(options, to=folder)


def _from_id(name: str) -> Maker:
    spec = gym.registry.get(name, name)  # a runner has not seen the driver's registrations
    return lambda context: gym.make(spec, **context)
