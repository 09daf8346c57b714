"""Finding plugins through the entry point group `shieldkit`.

Each plugin loads by itself, so a broken one fails only the shields that need it. Those of this
distribution are asked first, so installing a plugin cannot change what a built-in name means.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

import pluggy

from shieldkit.config import hookspecs
from shieldkit.config.hookspecs import Factory, resolved
from shieldkit.errors import ConfigError, suggest

GROUP = "shieldkit"
HOOKS = {
    "constraint": "shieldkit_constraints",
    "projector": "shieldkit_projectors",
    "scorer": "shieldkit_risk_scorers",
}
_GIVEN = "this program"


@dataclass
class Plugin:
    """What one plugin offers: factories by kind and name, and commands. Or why it is broken."""

    name: str
    origin: str
    factories: dict[str, dict[str, Factory]] = field(default_factory=dict)
    commands: dict[str, Any] = field(default_factory=dict)
    policy_loaders: list[Any] = field(default_factory=list)
    error: str | None = None


def plugins(extra: Iterable[object] = ()) -> Iterator[Plugin]:
    """Yield the built-in plugins, then the objects in `extra`, then those that are installed."""
    yield from _built_in()
    yield from map(_load_given, extra)
    for point in sorted(metadata.entry_points(group=GROUP), key=lambda point: point.name):
        if point.dist is None or point.dist.name != GROUP:
            yield _load_point(point)


def find(kind: str, name: str, extra: Iterable[object] = ()) -> Factory:
    """Return the factory called `name`, or `plugin.name`, or raise with the nearest valid name."""
    for plugin in _built_in():
        if factory := plugin.factories.get(kind, {}).get(name):
            return factory
    loaded = list(plugins(extra))
    offered = [(p, f) for p in loaded for f in p.factories.get(kind, {}).values()]
    matches = [(p, f) for p, f in offered if name in (f.name, f"{p.name}.{f.name}")]
    # What the program hands over still means the same once a plugin is installed, be it that one.
    matches = [(p, f) for p, f in matches if p.origin == _GIVEN] or matches
    if len(matches) == 1:
        return matches[0][1]
    if matches:
        choices = " or ".join(f"'{plugin.name}.{factory.name}'" for plugin, factory in matches)
        raise ConfigError(f"several plugins offer the {kind} {name!r}; write {choices}")
    hint = suggest(name, {factory.name for _, factory in offered})
    if not hint.endswith("?"):
        hint += "; or install its plugin, or name a class as 'module:Class'"
    broken = "".join(f"plugin {p.name!r} did not load: {p.error}; " for p in loaded if p.error)
    raise ConfigError(f"unknown {kind} {name!r}; {broken}{hint}")


def is_built_in(constraint: object) -> bool:
    return any(constraint in [*p.factories.get("constraint", ())] for p in _built_in())


@cache
def _built_in() -> tuple[Plugin, ...]:
    try:
        points = metadata.distribution(GROUP).entry_points.select(group=GROUP)
    except metadata.PackageNotFoundError:
        raise ConfigError(
            "shieldkit finds its plugins only once installed: pip install ."
        ) from None
    return tuple(_load_point(point) for point in points)


def _load_given(source: object) -> Plugin:
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    return _load(name, _GIVEN, source)


def _load_point(point: metadata.EntryPoint) -> Plugin:
    origin = "unknown" if point.dist is None else f"{point.dist.name} {point.dist.version}"
    return _load(point.name, origin, point)


def _load(name: str, origin: str, source: object) -> Plugin:
    plugin = Plugin(name, origin)
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(hookspecs)
    try:
        module = source.load() if isinstance(source, metadata.EntryPoint) else resolved(source)
        manager.register(module, name)
        _check_hooks(manager, module)
        for kind, hook in HOOKS.items():
            results = getattr(manager.hook, hook)()
            factories = [f for r in results for f in (r if isinstance(r, Iterable) else [r])]
            if not all(isinstance(factory, Factory) for factory in factories):
                raise ConfigError(f"{hook} must return a list of sk.Factory")
            plugin.factories[kind] = {factory.name: factory for factory in factories}
        for commands in manager.hook.shieldkit_commands():
            plugin.commands.update(commands)
        for loaders in manager.hook.shieldkit_policy_loaders():
            plugin.policy_loaders.extend(loaders)
    except Exception as error:
        kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
        return Plugin(name, origin, error=f"{kind}{error}")
    return plugin


def _check_hooks(manager: pluggy.PluginManager, module: object) -> None:
    callers = manager.get_hookcallers(module) or []
    if not callers:
        raise ConfigError("it has no function marked with @sk.hookimpl")
    try:
        manager.check_pending()
    except pluggy.PluginValidationError:
        unknown = next(caller.name for caller in callers if not caller.has_spec())
        valid = [name for name in vars(hookspecs) if name.startswith("shieldkit_")]
        raise ConfigError(f"unknown hook {unknown!r}; {suggest(unknown, valid)}") from None
