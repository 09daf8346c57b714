"""Shields described in TOML files. A config can name Python code, so trust it like code."""

from __future__ import annotations

import copy
import inspect
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool, ValidationInfo

from shieldkit.audit.redaction import redacted
from shieldkit.config import registry
from shieldkit.config.audit_table import AuditConfig
from shieldkit.config.hookspecs import Factory
from shieldkit.config.imports import edited_modules, import_object
from shieldkit.config.options import (
    Config,
    import_option,
    keys_of,
    options_of,
    secrets_in,
    validate,
)
from shieldkit.errors import ConfigError, suggest
from shieldkit.files import MAX_DEPTH, TOO_DEEP, read_text, reading, shallow
from shieldkit.softness import soft
from shieldkit.spaces import names
from shieldkit.spaces.labels import name_and_unit
from shieldkit.spaces.numbers import show
from shieldkit.spaces.parameters import Parameters

FORMAT = 1
#: The largest config file that is read.
MAX_BYTES = 8 * 2**20
#: The most keys that it may have. Each part of a dotted key counts.
MAX_KEYS = 100_000

# Keys of the file that a plugin's option or a parameter may well have as its name too.
_AMBIGUOUS = {"deadline", "history"}

# Every pattern here takes linear time: none backtracks, and a string may be left unclosed.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'
    r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|(#[^\n]*+)",
    re.DOTALL,
)
_KEY_START = r"(?<![\w \t.-])"
_LONG_KEY = re.compile(rf"{_KEY_START}(?:[\w \t-]++\.){{{MAX_DEPTH}}}")
_KEY = re.compile(rf"{_KEY_START}[\w \t.-]++(?==|\]\]?[ \t]*+$)", re.MULTILINE)


def _table(key: str) -> BeforeValidator:
    """Let a bare string stand for a table with this one key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _fallback(value: Any, info: ValidationInfo) -> Any:
    return import_option(value, info) if isinstance(value, str) and ":" in value else value


class _Harm(Config):
    holds: str
    when: str | None = None
    name: str | None = None


def _violation(value: Any, info: ValidationInfo) -> Any:
    """Return a function, or the keywords of `sk.rule` for each table."""
    if isinstance(value, str) and re.search(r"[<>=(\[]|^[^:]*$", value):
        # Bare text could be what must hold, or its opposite.
        raise ConfigError(
            f"{show(value)} is not of the form 'module:attribute'; for a rule, write a "
            "[[violation]] table with holds = 'what must be true after each step'"
        )
    if value is None or callable(value := import_option(value, info)):
        return value
    tables = value if isinstance(value, list) else [value]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(
            f"give 'module:attribute', or tables with `holds`; received {show(value)}"
        )
    for table in tables:
        _require_above(table.keys(), "")
    rules = [{k: v for k, v in table.items() if (k, v) != ("type", "rule")} for table in tables]
    return [dict(validate(_Harm, rule, Path())) for rule in rules]


def _require_above(keys: Iterable[str], where: str) -> None:
    """TOML puts a key into the table above it, where an option would be lost."""
    for key in keys:
        if key in _File.model_fields:
            raise ConfigError(f"{where}{key!r} belongs above the first [table] of the file")


def _words(tables: Any) -> set[str]:
    return set(re.findall(r"\w+", repr(tables)))


_Table = Annotated[dict[str, Any], _table("type")]
# `[constraints]` where `[[constraints]]` was meant can only mean one thing.
_Tables = Annotated[list[_Table], BeforeValidator(lambda v: [v] if isinstance(v, dict) else v)]


class _File(Config):
    format: int = FORMAT
    constraints: _Tables
    projector: _Table | None = None
    scorers: _Tables = Field(default_factory=list)
    fallback: Annotated[Any, BeforeValidator(_fallback)] = None
    audit: Annotated[AuditConfig, _table("path")] | None = None
    shadow: StrictBool = False
    seed: int = Field(0, ge=0)
    deadline: float | None = Field(None, gt=0, allow_inf_nan=False)
    history: int | None = Field(None, ge=0)
    penalty: float = Field(0.0, ge=0, allow_inf_nan=False)
    violation: Annotated[Any, BeforeValidator(_violation)] = None
    env_mask: bool = True
    allow_wrappers: list[str] = Field(default_factory=list)
    # `Names` checks these, since most of that takes the spaces.
    observation_names: Any = None
    action_names: Any = None
    parameters: Any = None
    step_seconds: Any = None
    initial: Any = None


@dataclass(frozen=True)
class _Choice:
    """A component that a config selects, with its options validated."""

    where: str
    factory: Factory
    options: dict[str, Any]
    name: str | None
    soft: bool = False

    def build(self, env: Any) -> Any:
        try:
            component = self.factory.create(self.options, env)
        except ConfigError as error:
            raise type(error)(f"{self.where}{error}") from error.__cause__
        if self.name is not None:
            component.name = self.name
        return soft(component) if self.soft else component


class ShieldConfig:
    """A validated config. Give it wherever a config's path is taken.

    It builds new components for each shield, so one config can serve many.

    Args:
        data: The config's tables, as `tomllib` gives them.
        path: The file that they came from. Paths and modules are sought beside it.
        plugins: Modules or objects with hooks, to ask besides the installed plugins.
    """

    def __init__(
        self, data: Mapping[str, Any], path: Path | None = None, plugins: Iterable[object] = ()
    ) -> None:
        self.data = dict(data)
        self.path = path
        self._folder = Path.cwd() if path is None else path.absolute().parent
        self._where = "" if path is None else f"{path}: "
        if isinstance(version := data.get("format", FORMAT), int) and version != FORMAT:
            raise ConfigError(
                f"{self._where}config format {version} is unknown; this shieldkit reads {FORMAT}"
            )
        file = self._file = validate(_File, data, self._folder, self._where)
        if isinstance(file.parameters, dict):
            tables = [*file.constraints, data.get("violation")]
            # A plugin may read a parameter without naming it here.
            unseen = any(not registry.is_built_in(table.get("type")) for table in file.constraints)
            read = _AMBIGUOUS if unseen else _AMBIGUOUS & _words(tables)
            _require_above(file.parameters.keys() - read, f"{self._where}parameters: ")
        self.audit = None if file.audit is None else file.audit.build()
        extra = tuple(plugins)
        self._secrets: set[str] = set()
        self._constraints = [
            self._choose("constraint", table, f"constraint {number}", extra)
            for number, table in enumerate(file.constraints, 1)
        ]
        self._scorers = [
            self._choose("scorer", table, f"scorer {number}", extra)
            for number, table in enumerate(file.scorers, 1)
        ]
        self._projector = None
        if file.projector is not None:
            self._projector = self._choose("projector", file.projector, "projector", extra)

    def options(self, env: Any, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return `Shield`'s keyword arguments for this environment. `overrides` win."""
        file = self._file
        tables = redacted(self.data, self._secrets)
        source = {"config_file": None if self.path is None else str(self.path), "config": tables}
        if isinstance(given := overrides.get("parameters"), Mapping):
            overrides = {**overrides, "parameters": self._merged(given)}
        return {
            "constraints": [choice.build(env) for choice in self._constraints],
            "projector": self._projector and self._projector.build(env),
            "scorers": [choice.build(env) for choice in self._scorers],
            "fallback": file.fallback,
            "audit": self.audit,
            "shadow": file.shadow,
            "seed": file.seed,
            "deadline": file.deadline,
            "history": file.history,
            **{key: getattr(file, key) for key in names.OPTIONS},
            **overrides,
            "metadata": source | dict(overrides.get("metadata") or {}),
        }

    def wrapper_options(self) -> dict[str, Any]:
        """Return the options that only `wrap` has."""
        keys = "penalty", "violation", "env_mask", "allow_wrappers"
        return {key: getattr(self._file, key) for key in keys}

    def require_current_code(self) -> None:
        """Raise if it names a module whose file has changed, as Python imports each only once."""
        for module in edited_modules(self._folder):
            if re.search(rf"'\s*{re.escape(module.__name__)}\s*:", repr(self.data)):
                raise ConfigError(
                    f"{self._where}{module.__file__} has changed since it was imported, so its old "
                    "code would stay in force; restart, or put the new code in a new module"
                )

    def _merged(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config's parameters with some values changed or added. Units are kept."""
        known = Parameters(self._file.parameters)
        texts = {name: f"{name} [{unit}]" for name, unit in known.units.items()}
        values, words = dict(known), _words(self.data)
        for text, value in changes.items():
            name, unit = name_and_unit(text, "parameters")
            # A misspelt name would leave the old value in force.
            if name not in words and (hint := suggest(name, known)).endswith("?"):
                raise ConfigError(f"{self._where}it has no parameter {name!r}; {hint}")
            texts[name], values[name] = text if unit else texts.get(name, name), value
        return {texts[name]: value for name, value in values.items()}

    def _choose(
        self, kind: str, table: dict[str, Any], label: str, extra: tuple[object, ...]
    ) -> _Choice:
        where = f"{self._where}{label}: "
        options = dict(table)
        chosen, name = options.pop("type", None), options.pop("name", None)
        marked = options.pop("soft", False) if kind == "constraint" else False
        if not isinstance(marked, bool):
            raise ConfigError(f"{where}soft must be true or false; received {show(marked)}")
        if not isinstance(chosen, str):
            near = [key for key in options if suggest(key, ["type"]).startswith("did")]
            hint = f"is {near[0]!r} a misspelling?" if near else "`shieldkit plugins` lists them"
            raise ConfigError(f"{where}it needs a 'type', the name of a {kind}; {hint}")
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise ConfigError(f"{where}name must be text, and not empty; received {show(name)}")
        try:
            if ":" in chosen:
                factory = self._imported(chosen.strip(), options, renamed=name is not None)
            else:
                factory = registry.find(kind, chosen.strip(), extra)
            model = options_of(factory)
        except ConfigError as error:
            raise ConfigError(f"{where}{error}") from None
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"{where}cannot load {chosen!r}: {error}") from error
        # A class that takes any keyword may well have `parameters` of its own.
        own = {*names.OPTIONS, *_AMBIGUOUS} if model.model_config.get("extra") == "allow" else ()
        _require_above(options.keys() - {*keys_of(model), *own}, where)
        if name is not None and "name" in keys_of(model):
            options["name"] = name
        valid = validate(model, options, self._folder, where)
        self._secrets.update(secrets_in(valid))
        keywords = copy.deepcopy(options) if factory.config is None else dict(valid)
        return _Choice(where, factory, keywords, name and name.strip(), marked)

    def _imported(self, reference: str, options: dict[str, Any], renamed: bool) -> Factory:
        """Return a factory for a class, a function that makes a component, or a ready one."""
        value = import_object(reference, self._folder)
        if not callable(value):
            return Factory(reference, lambda: copy.copy(value) if renamed else value)
        if inspect.isfunction(value) and not options:
            parameters = inspect.signature(value).parameters.values()
            if sum(p.default is p.empty and p.name != "env" for p in parameters) == 2:
                raise ConfigError(
                    f"{reference!r} looks like a rule; write type = 'allow' or 'limit', and "
                    f"function = {reference!r}"
                )
        return Factory(reference, value)


def load_config(path: str | os.PathLike[str], plugins: Iterable[object] = ()) -> ShieldConfig:
    """Read and validate a TOML config, importing the functions that it names.

    Args:
        path: The file, in UTF-8.
        plugins: Modules or objects with hooks, to ask besides the installed plugins.

    Raises:
        ConfigError: The file cannot be read, or has a mistake. The message says where.
    """
    return ShieldConfig(read_toml(Path(path)), Path(path), plugins)


def as_config(config: str | os.PathLike[str] | ShieldConfig) -> ShieldConfig:
    return config if isinstance(config, ShieldConfig) else load_config(config)


def read_toml(path: Path) -> dict[str, Any]:
    """Return a UTF-8 TOML file's tables, or raise a `ConfigError` that says what is wrong."""
    with reading(path, ConfigError, "is not valid TOML"):
        text = read_text(path, MAX_BYTES)
        try:
            return parse_toml(text)
        except tomllib.TOMLDecodeError as error:
            problem = f"it is not valid TOML: {error}"
            if place := re.search(r"at line (\d+)", str(error)):
                # Escaped, since the cause is often a character that looks like another.
                problem += ": " + ascii(text.split("\n")[int(place[1]) - 1][:80])
            raise ConfigError(problem) from None


def parse_toml(text: str) -> dict[str, Any]:
    """As `tomllib.loads`, whose time and memory grow with the square of a dotted key's length."""
    outline = _STRING_OR_COMMENT.sub(lambda found: "" if found[1] else "text", text)
    if _LONG_KEY.search(outline):
        raise ConfigError(TOO_DEEP)
    if sum(key.count(".") + 1 for key in _KEY.findall(outline)) > MAX_KEYS:
        raise ConfigError(f"it has more than the limit of {MAX_KEYS:,} keys")
    tables: dict[str, Any] = shallow(tomllib.loads(text))
    return tables
