"""Options that several commands share, and what they name."""

from __future__ import annotations

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import typer

from shieldkit.config import registry
from shieldkit.config.imports import import_callable
from shieldkit.envs import factory
from shieldkit.errors import ConfigError, ShieldError
from shieldkit.files import reading
from shieldkit.rollout import instantiated, random_policy

EnvId = Annotated[
    str, typer.Option("--env", help="A Gymnasium id, or your own module:Class or module:function.")
]
EnvArguments = Annotated[
    list[str] | None,
    typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument for gym.make; repeatable."),
]
ConfigFile = Annotated[Path, typer.Argument(help="The shield's TOML file.")]
Policy = Annotated[str, typer.Option(help="'random', a saved agent's file, or module:attribute.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds the environment and the policy.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def make_env(env_id: str, arguments: list[str] | None) -> gym.Env[Any, Any]:
    """Make an environment from `--env` and `--env-arg`."""
    env: gym.Env[Any, Any] = factory.make_env(env_id, keywords(arguments, "--env-arg"))
    return env


def keywords(arguments: list[str] | None, option: str) -> dict[str, Any]:
    """Return repeated KEY=VALUE arguments as a dict. `option` names them in an error."""
    return dict(_keyword(argument, option) for argument in arguments or [])


def load_policy(name: str, env: gym.Env[Any, Any], seed: int) -> Callable[[Any], Any]:
    """Return the policy that `--policy` names."""
    if name == "random":
        return random_policy(env.action_space, seed)
    if Path(name).is_file() or ":" not in name:
        saved = _saved_policy(Path(name))
        for key in ("observation_space", "action_space"):
            if (own := getattr(saved, key, None)) not in (None, getattr(env, key)):
                raise ConfigError(
                    f"the policy {name} has the {key.replace('_', ' ')} {own}, but the environment "
                    f"has {getattr(env, key)}; give the --env and --env-arg it was trained with"
                )
        return saved
    return instantiated(import_callable(name, Path.cwd()), env)


def _saved_policy(path: Path) -> Callable[[Any], Any]:
    if path.suffix == ".py":
        raise ConfigError(f"the policy {str(path)!r} is a module; write {path.stem}:FUNCTION")
    if not path.is_file():
        raise ConfigError(f"the policy {str(path)!r} is not 'random', a file or module:attribute")
    failure: ShieldError = ConfigError(f"no plugin can load the policy {path}")
    for plugin in registry.plugins():
        for load in plugin.policy_loaders:
            try:
                return load(path)  # type: ignore[no-any-return]
            except ShieldError as error:
                failure = error
    raise failure


def _keyword(argument: str, option: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not (key and equals):
        raise ConfigError(f"{option} must be KEY=VALUE; received {argument!r}")
    # As bare text, Python's `False` would be a true value.
    constants = {"true": True, "false": False, "none": None}
    if text.lower() in constants:
        return key, constants[text.lower()]
    from shieldkit.config.shield_config import parse_toml  # loads pydantic

    with reading(f"{option} {key}", ConfigError, "is not a valid value"):
        try:
            return key, parse_toml(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            return key, text
