"""What `shieldkit train` is to do: a TOML file, with the command line's options over it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from shieldkit import ConfigError
from shieldkit.config import read_toml
from shieldkit.errors import suggest
from shieldkit.options import Config, ConfigPath, validate
from shieldkit_policies.catalogue import LEARNERS
from shieldkit_policies.settings import Count

_TABLES = ("env_args", "settings")


def _known(name: str) -> str:
    if name.lower() not in LEARNERS:
        raise ValueError(f"there is no learner {name!r}; {suggest(name, LEARNERS)}")
    return name.lower()


_Seeds = Annotated[
    list[Annotated[int, Field(ge=0, lt=2**63)]],
    BeforeValidator(lambda seeds: [seeds] if isinstance(seeds, int) else seeds),
    AfterValidator(lambda seeds: list(dict.fromkeys(seeds))),
    Field(min_length=1),
]


class TrainingConfig(Config):
    """One learner in one environment, trained once for each seed. Limits are totals."""

    format: Literal[1] = 1
    learner: Annotated[str, AfterValidator(_known)]
    env: str
    out: ConfigPath
    shield: ConfigPath | None = None
    log: ConfigPath | None = None
    steps: Count | None = None
    episodes: Count | None = None
    seeds: _Seeds = Field(default_factory=lambda: [0])
    num_envs: int = Field(1, ge=1, le=2**20)
    device: str = "auto"
    checkpoint_every: Count | None = None
    env_args: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps is None and self.episodes is None:
            raise ValueError("give steps or episodes, to say how long to train")
        for table in _TABLES:
            # An environment may well take a `seed` or a `device` of its own.
            own = {"seed", "seeds", "device"} if table == "settings" else set()
            misplaced = own | type(self).model_fields.keys() - {"seeds", "device"}
            for key in getattr(self, table).keys() & misplaced:
                raise ValueError(f"{key!r} belongs above the first [table], not in [{table}]")
        return self


def training_config(path: Path | None, **options: Any) -> TrainingConfig:
    """Read a config file, if there is one. Options that are not None win, and tables are merged."""
    data = {} if path is None else read_toml(path)
    for key, value in options.items():
        if isinstance(value, Mapping) and isinstance(data.get(key), dict):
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
