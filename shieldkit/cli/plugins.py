"""`shieldkit plugins`."""

from __future__ import annotations

import inspect
from typing import Any

from shieldkit.cli.arguments import AsJson
from shieldkit.cli.output import print_json, printable
from shieldkit.config import registry
from shieldkit.config.hookspecs import Factory, resolved


def plugins(as_json: AsJson = False) -> None:
    """List the constraints, projectors and scorers that a config can name, with their options."""
    found = list(registry.plugins())
    listed = {
        f"{kind}s": [
            _described(factory, plugin)
            for plugin in found
            for factory in plugin.factories.get(kind, {}).values()
        ]
        for kind in registry.HOOKS
    }
    broken = [{"plugin": p.name, "from": p.origin, "error": p.error} for p in found if p.error]
    if as_json:
        print_json(listed | {"broken": broken})
        return
    for heading, components in listed.items():
        print(f"{heading.capitalize()}:")
        for component in components:
            print(printable(f"  {component['name']}  ({component['from']})"))
            print(printable(f"      {component['summary']}"))
            if options := component["options"]:
                names = (name + "*" * option["required"] for name, option in options.items())
                print(printable(f"      options: {', '.join(names)}"))
        print()
    print("* required")
    for plugin in broken:
        print(printable("Broken: {plugin} ({from}): {error}".format_map(plugin)))


def _described(factory: Factory, plugin: registry.Plugin) -> dict[str, Any]:
    from shieldkit.config.options import keys_of, options_of  # loads pydantic

    described = {"name": factory.name, "plugin": plugin.name, "from": plugin.origin}
    try:
        model = options_of(factory)
        summary = model.__doc__ or resolved(factory.build).__doc__ or ""
    except Exception as error:
        return described | {"summary": f"It does not load: {error}", "options": {}}
    options = {
        name: {"required": field.is_required()}
        | ({} if field.is_required() else {"default": field.get_default(call_default_factory=True)})
        for name, field in keys_of(model).items()
    }
    return described | {"summary": inspect.cleandoc(summary).partition("\n")[0], "options": options}
