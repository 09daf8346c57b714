"""`shieldkit export`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import typer

from shieldkit import export as exporting
from shieldkit.cli.arguments import ConfigFile, EnvArguments, EnvId, make_env
from shieldkit.cli.output import printable
from shieldkit.config.shield_config import load_config
from shieldkit.errors import ConfigError
from shieldkit.wrappers import own_mask, wrap


def export(
    config: ConfigFile,
    env_id: EnvId,
    out: Annotated[Path, typer.Option(help="The folder to write to.")],
    env_arguments: EnvArguments = None,
    name: Annotated[str, typer.Option(help="Begins each file's and function's name.")] = "shield",
    no_log: Annotated[
        bool, typer.Option("--no-log", help="Accept that C keeps none of the config's audit log.")
    ] = False,
) -> None:
    """Write a shield as C99, for a machine with no Python."""
    loaded = load_config(config)
    if loaded.audit is not None and not no_log:
        raise ConfigError(f"cannot export {exporting.NO_LOG}.")
    with closing(make_env(env_id, env_arguments)) as bare:
        shield = wrap(bare, loaded, audit=None).shield  # which checks the wrappers beneath
        masked = shield.actions.sizes and loaded.wrapper_options()["env_mask"]
        if masked and _has_mask(bare):
            raise ConfigError(
                "cannot export the environment's own action mask: C is not given it; state it as "
                "a constraint, and set env_mask = false"
            )
        for path in exporting.export(shield, out, name=name):
            print(printable(str(path)))


def _has_mask(env: gym.Env[Any, Any]) -> bool:
    if own_mask.in_observation(env.observation_space) or own_mask.mask_method(env, own_mask.METHOD):
        return True
    return own_mask.KEY in env.reset(seed=0)[1]
