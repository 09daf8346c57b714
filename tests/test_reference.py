"""docs/reference.md lists every public name and command, and only those that exist."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import gymnasium as gym
import pytest
import typer

from shieldkit.config import registry
from shieldkit.config.hookspecs import resolved

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/reference.md").read_text()
#: By heading, the code in the first column of each table.
ENTRIES = {
    heading.strip("`"): re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\| (`[^|]+)", body)))
    for heading, body in re.findall(r"(?ms)^## (.+?)$(.*?)(?=^## |\Z)", PAGE)
}
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "shieldkit", *ROOT.glob("*/shieldkit_*"))
    for path in package.rglob("*.py")
    if "__all__" in path.read_text()
}


def exported(module):
    """Read from the source where that will do, since a framework may not be installed."""
    (value,) = re.findall(r"(?s)__all__ = (\[.*?\]|\w)", SOURCES[module].read_text())
    return ast.literal_eval(value) if value[0] == "[" else importlib.import_module(module).__all__


def listed(module):
    return {re.match(r"\w+", entry)[0] for entry in ENTRIES.get(module, [])}


@pytest.mark.parametrize("module", sorted(SOURCES))
def test_every_public_name_is_listed(module):
    assert set(exported(module)) - listed(module) - listed(module.partition(".")[0]) == set()
    assert listed(module) - set(exported(module)) == set()


@pytest.mark.parametrize("module", [name for name in ENTRIES if name.startswith("shieldkit")])
def test_the_arguments_that_are_shown_exist(module):
    if module.endswith("rllib"):
        pytest.importorskip("ray")
    for name, shown in re.findall(r"([\w.]+)\((.*?)\)", " ".join(ENTRIES[module])):
        real = list(inspect.signature(resolved(f"{module}:{name}")).parameters)
        given = re.findall(r"(\w+)(=?)", shown)
        positional = [argument for argument, keyword in given if not keyword]
        assert positional == real[: len(positional)], name
        assert {argument for argument, _ in given} <= set(real), name


def test_every_command_is_listed():
    commands = set()
    for plugin in registry.plugins():
        for name, reference in plugin.commands.items() if plugin.name in SOURCES else ():
            if isinstance(group := resolved(reference), typer.Typer):
                commands |= {f"{name} {each}" for each in typer.main.get_group(group).commands}
            else:
                commands.add(name)
    shown = {re.match(r"shieldkit ([a-z]+( [a-z]+)?)", entry)[1] for entry in ENTRIES["Commands"]}
    assert shown == commands


def test_every_environment_is_listed():
    assert set(ENTRIES["Environments"]) == {e for e in gym.registry if e.startswith("shieldkit/")}


def test_every_type_of_a_config_is_listed():
    page = (ROOT / "docs/config.md").read_text()
    built_in = next(plugin for plugin in registry.plugins() if plugin.name == "shieldkit_plugins")
    names = [name for factories in built_in.factories.values() for name in factories]
    assert [name for name in names if f"`{name}`" not in page] == []
