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
from shieldkit.config.shield_config import ShieldConfig, load_config
from shieldkit.errors import ConfigError
from shieldkit.shield import Shield
from shieldkit.wrappers import wrap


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
        for path in exporting.export(_shield(loaded, bare), out, name=name):
            print(printable(str(path)))


def _shield(config: ShieldConfig, bare: gym.Env[Any, Any]) -> Shield:
    if type(bare.unwrapped).reset is gym.Env.reset:  # it only states the spaces, and never runs
        return Shield.from_config(config, bare, audit=None)
    env = wrap(bare, config, audit=None)  # which checks the wrappers beneath
    if env.shield._env_masks is None:
        env.reset()  # with no seed, which would replace the shield's own
    return env.shield
