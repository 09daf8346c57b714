"""Pydantic building blocks for the options of plugins."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Secret,
    SecretBytes,
    SecretStr,
    ValidationError,
    ValidationInfo,
    create_model,
)

from shieldkit.audit.redaction import redacted
from shieldkit.config.hookspecs import Factory, resolved
from shieldkit.config.imports import import_callable
from shieldkit.errors import ConfigError, suggest
from shieldkit.spaces.numbers import show

Model = TypeVar("Model", bound=BaseModel)


class Config(BaseModel):
    """The base class for a plugin's options: a frozen pydantic model that refuses unknown keys.

    Give each option as a field. `shieldkit plugins` shows the first line of your docstring.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


def _folder(info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", Path.cwd()))


def import_option(value: Any, info: ValidationInfo) -> Any:
    """A pydantic validator that imports a `module:attribute` string and leaves other values."""
    return import_callable(value, _folder(info)) if isinstance(value, str) else value


Function = Annotated[Callable[..., Any], BeforeValidator(import_option)]
"""The type of an option that is a function. A config writes it as `"module:attribute"`."""
#: Any value, which the component checks. Text names a function, as in `Function`.
Imported = Annotated[Any, BeforeValidator(import_option)]
ConfigPath = Annotated[Path, AfterValidator(lambda path, info: _folder(info) / path.expanduser())]
"""The type of an option that is a path. A relative one starts from the config file's folder."""


class Spelling(Config):
    """The options that a config writes otherwise than Python does, such as functions and files.

    The rest are the parameters of `component`, a `"module:attribute"`, and reach it as they are.
    """

    component: ClassVar[str]

    @classmethod
    def build(cls, **options: Any) -> Any:
        return resolved(cls.component)(**options)


def options_of(factory: Factory) -> type[BaseModel]:
    """Return the model of a factory's options: its own, or else one made from its parameters."""
    own: type[BaseModel] | None = resolved(factory.config)
    if own is None:
        build = resolved(factory.build)
        # By alias, since a parameter may have a name that pydantic keeps for itself.
        fields: dict[str, Any] = {f"option_{k}": field for k, field in _parameters(build).items()}
        open_ended = any(
            p.kind is p.VAR_KEYWORD for p in inspect.signature(build).parameters.values()
        )
        settings = ConfigDict(extra="allow" if open_ended else "forbid")
        return create_model("Options", __config__=settings, __doc__=build.__doc__, **fields)
    if not issubclass(own, Spelling):
        return own
    component = resolved(own.component)
    fields = {k: field for k, field in _parameters(component).items() if k not in own.model_fields}
    return create_model("Options", __base__=own, __doc__=own.__doc__ or component.__doc__, **fields)


def _parameters(build: Callable[..., Any]) -> dict[str, Any]:
    """Return a field of any type for each parameter that a config may give."""
    return {
        p.name: (Any, Field(... if p.default is p.empty else p.default, alias=p.name))
        for p in inspect.signature(build).parameters.values()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name != "env"
    }


def keys_of(model: type[BaseModel]) -> dict[str, Any]:
    """Return a model's fields by the keys that a config writes."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def secrets_in(value: Any) -> Iterator[str]:
    """Yield the texts that validated options hold as pydantic's secrets, for a log to leave out."""
    if isinstance(value, Secret | SecretStr | SecretBytes):
        secret = value.get_secret_value()
        yield (
            secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
        ).strip()
    elif isinstance(value, BaseModel | Mapping):
        yield from secrets_in(list(dict(value).values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from secrets_in(item)


def validate(model: type[Model], data: Mapping[str, Any], folder: Path, where: str = "") -> Model:
    """Validate options, or raise a one-line `ConfigError` that begins with `where`."""
    # Checked here, since a plugin's model may ignore unknown keys, and a typo would then be silent.
    valid = keys_of(model)
    if model.model_config.get("extra") != "allow":
        for key in data:
            if key not in valid:
                raise ConfigError(f"{where}unknown key {key!r}; {suggest(key, valid)}")
    try:
        return model.model_validate(data, context={"folder": folder})
    except ValidationError as error:
        problems = error.errors()
        # Of the ways that a value might have been meant, the deepest is likeliest; and a
        # misspelt key explains the missing one.
        problem = max(problems, key=lambda p: (p["type"] == "extra_forbidden", len(p["loc"])))
        raise ConfigError(where + _worded(model, data, problem)) from None


def _worded(model: type[BaseModel], data: Any, problem: Any) -> str:
    path = ""
    for part in problem["loc"]:  # pydantic mixes the names of union members in with the keys
        if isinstance(data, dict) and part in data:
            path, data = f"{path}.{part}", data[part]
        elif isinstance(data, list) and isinstance(part, int) and part < len(data):
            path, data = f"{path}[{part}]", data[part]
    path = path.lstrip(".")
    prefix = f"{path}: " if path else ""
    if problem["type"] == "missing":
        return f"{prefix}{problem['loc'][-1]!r} is missing"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {path!r}; {suggest(problem['loc'][-1], _nested_keys(model))}"
    if problem["type"] == "value_error":
        return f"{prefix}{problem['ctx']['error']}"
    keys = [part for part in problem["loc"] if isinstance(part, str)]
    field = keys_of(model).get(keys[0]) if keys else None
    if field is not None and _holds_secret(field.annotation):
        return f"{prefix}{problem['msg']}"
    received = problem["input"]
    for key in reversed(keys):
        received = redacted(received, name=key)
    return f"{prefix}{problem['msg']}; received {show(received)}"


def _holds_secret(annotation: Any) -> bool:
    return any(
        kind in (Secret, SecretStr, SecretBytes)
        for part in _annotations(annotation)
        for kind in (part, get_origin(part))
    )


def _annotations(annotation: Any) -> Iterator[Any]:
    """Yield a type, its arguments, and the types of the fields of any model among them."""
    pending, seen = [annotation], set()
    while pending:
        yield (kind := pending.pop())
        if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
            pending.extend(get_args(kind))
        elif kind not in seen:
            seen.add(kind)
            pending.extend(field.annotation for field in kind.model_fields.values())


def _nested_keys(model: type[BaseModel]) -> set[str]:
    keys: set[str] = set()
    for kind in _annotations(model):
        if kind is not model and isinstance(kind, type) and issubclass(kind, BaseModel):
            keys |= set(kind.model_fields)
        elif hasattr(kind, "__dataclass_fields__"):
            keys |= set(kind.__dataclass_fields__)
    return keys
