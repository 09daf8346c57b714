"""What `shieldkit train` is to do: a TOML file, with the command line's options over it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from shieldkit import ConfigError
from shieldkit.config.imports import import_callable
from shieldkit.config.options import Config, ConfigPath, Function, validate
from shieldkit.config.shield_config import read_toml
from shieldkit.errors import suggest
from shieldkit_policies.catalogue import LEARNERS
from shieldkit_policies.settings import SETTING_NAMES, Count

_TABLES = ("env_args", "settings")
_FUNCTIONS = ("expert", "cost", "backup")


def _known(name: str) -> str:
    if name.lower() not in LEARNERS:
        raise ValueError(f"there is no learner {name!r}; {suggest(name, LEARNERS)}")
    return name.lower()


_Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]],
    AfterValidator(lambda seeds: list(dict.fromkeys(seeds))),
    Field(min_length=1),
]


class TrainingConfig(Config):
    """The keys of a training config: one learner in one environment, trained once for each seed."""

    format: Literal[1] = 1
    """The version of this format."""
    learner: Annotated[str, AfterValidator(_known)]
    """One of the names in the table of learners."""
    env: str
    """A Gymnasium id, or `module:Class`."""
    out: ConfigPath
    """The folder for the results."""
    shield: ConfigPath | None = None
    """A shield's config file. Without it, training is unshielded."""
    log: ConfigPath | None = None
    """Earlier steps, for `safe-q` to refit on or `dvae` to fit."""
    expert: Function | None = None
    """For `dvae`, as `module:attribute`. A class is called with the environment."""
    cost: Function | None = None
    """For `dvae`, as `module:attribute`."""
    backup: Function | None = None
    """For `dvae`, as `module:attribute`."""
    steps: Count | None = None
    """Train up to this many steps, resumed ones included."""
    episodes: Count | None = None
    """Train up to this many episodes. Whichever limit comes first ends the run."""
    seeds: _Seeds = Field(default_factory=lambda: [0])
    """One run is made for each, in turn. The default is `[0]`."""
    num_envs: int = Field(1, ge=1, le=2**20)
    """How many environments to step at once."""
    device: str = "auto"
    """The torch device."""
    checkpoint_every: Count | None = None
    """The steps between checkpoints. By default there is one each minute."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keywords for `gym.make`."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The learner's settings."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.episodes is None:
            raise ValueError("give steps or episodes, to say how long to train")
        if self.log is not None and self.learner not in ("safe-q", "dvae"):
            raise ValueError(f"only safe-q and dvae learn from a log, and not {self.learner}")
        if self.learner == "dvae" and self.expert is None:
            raise ValueError("dvae needs the controller that it is to watch; give --expert")
        for key in _FUNCTIONS:
            if self.learner != "dvae" and getattr(self, key) is not None:
                raise ValueError(f"{key} is for dvae, and not for {self.learner}")
        for key in self.settings.keys() & {"seed", *type(self).model_fields}:
            raise ValueError(_misplaced(key, "settings"))
        return self


def training_config(path: Path | None, **options: Any) -> TrainingConfig:
    """Read a config file, if there is one. Options that are not None win, and tables are merged."""
    data = {} if path is None else _read(path)
    for key, value in options.items():
        if key in _FUNCTIONS and isinstance(value, str):
            data[key] = import_callable(value, Path.cwd())
        elif isinstance(value, Mapping) and isinstance(data.get(key), dict):
            data[key] |= value
        elif value is not None and not (key in _TABLES and key in data):
            data[key] = value.expanduser().absolute() if isinstance(value, Path) else value
    where = "" if path is None else f"{path}: "
    known = data.keys() <= TrainingConfig.model_fields.keys()  # else a typo explains what is absent
    for key, remedy in (("learner", "LEARNER"), ("env", "--env"), ("out", "--out")):
        if known and key not in data:
            raise ConfigError(f"{where}{key} is missing; give {remedy}, or set it in the config")
    folder = Path.cwd() if path is None else path.absolute().parent
    return validate(TrainingConfig, data, folder, where)


def _read(path: Path) -> dict[str, Any]:
    data = read_toml(path)
    if "constraints" in data:
        raise ConfigError(f"{path}: constraints belong in a shield's own file; give it as --shield")
    for key in data.keys() & SETTING_NAMES:
        raise ConfigError(f"{path}: {key!r} is a hyperparameter, so it belongs in [settings]")
    if isinstance(arguments := data.get("env_args"), dict):
        # An environment may well take a `device` of its own.
        for key in arguments.keys() & TrainingConfig.model_fields.keys() - {"device"}:
            raise ConfigError(
                f"{path}: {_misplaced(key, 'env_args')}; if it is the environment's, use --env-arg"
            )
    return data


def _misplaced(key: str, table: str) -> str:
    name = "seeds" if key == "seed" else key
    return f"{name!r} belongs above the first [table], or in its own option, and not in [{table}]"
