"""The reference shows every public name and command, and the examples in their docstrings run."""

import ast
import doctest
import importlib
import inspect
import re
from collections import Counter
from pathlib import Path

import gymnasium as gym
import pytest
import typer

from shieldkit.config import registry
from shieldkit.config.hookspecs import resolved

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text() for path in sorted((ROOT / "docs/reference").glob("*.md"))}
SHOWN = [name for text in PAGES.values() for name in re.findall(r"(?m)^::: (\S+)", text)]
SOURCES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "shieldkit", *ROOT.glob("*/shieldkit_*"))
    for path in sorted(package.rglob("*.py"))
}
MAIN_NAMES = {
    "shieldkit": "wrap Shield rule allow limit soft Audit check record Transitions Constraint",
    "shieldkit_plugins": "Avoid BackupRollout Barrier Reachability Halfspaces DVAE LearnedLinear",
    "shieldkit_policies": "SafeQLearning DQN",
}


def exported(module):
    """Read from the source where that will do, since a framework may not be installed."""
    (value,) = re.findall(r"(?s)__all__ = (\[.*?\]|\w)", SOURCES[module].read_text())
    return ast.literal_eval(value) if value[0] == "[" else importlib.import_module(module).__all__


@pytest.mark.parametrize("module", [m for m in SOURCES if "__all__" in SOURCES[m].read_text()])
def test_every_public_name_is_shown(module):
    homes = module, module.partition(".")[0]
    shown = {name.rpartition(".")[2] for name in SHOWN if name.rpartition(".")[0] in homes}
    packages = {name for name in exported(module) if f"{module}.{name}" in SOURCES}
    assert set(exported(module)) - shown - packages == set()


def test_no_name_is_shown_twice():
    assert [name for name, count in Counter(SHOWN).items() if count > 1] == []


@pytest.mark.parametrize("module", MAIN_NAMES)
def test_the_main_names_have_an_example(module):
    def has_example(name):
        tests = doctest.DocTestFinder().find(resolved(f"{module}:{name}"), name)
        return any(test.examples for test in tests)

    assert [name for name in MAIN_NAMES[module].split() if not has_example(name)] == []


@pytest.mark.parametrize("module", [m for m in SOURCES if ">>> " in SOURCES[m].read_text()])
def test_the_examples_in_docstrings_run(module, tmp_path, monkeypatch):
    """Each runs with no names but its own, as it would for a reader who copies it."""
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(importlib.import_module(module), globs={}):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize("name", [name for name in SHOWN if "rllib" not in name])
def test_every_argument_is_described(name):
    module, _, attribute = name.rpartition(".")
    while module not in SOURCES:
        module, _, owner = module.rpartition(".")
        attribute = f"{owner}.{attribute}"
    shown = resolved(f"{module}:{attribute}")
    described = re.search(r"(?ms)^Args:\n(.*?)(?=^\S|\Z)", inspect.getdoc(shown) or "")
    if callable(shown) and described:
        words = set(re.findall(r"\w+", inspect.getdoc(shown)))
        arguments = set(inspect.signature(shown).parameters) - {"self"}
        assert {each for each in arguments if each[0] != "_"} - words == set()


def test_every_command_is_listed():
    commands = set()
    for plugin in registry.plugins():
        for name, reference in plugin.commands.items() if plugin.name in SOURCES else ():
            if isinstance(group := resolved(reference), typer.Typer):
                commands |= {f"{name} {each}" for each in typer.main.get_group(group).commands}
            else:
                commands.add(name)
    listed = re.findall(r"(?m)^\| `shieldkit ([a-z]+(?: [a-z]+)?)", PAGES["commands"])
    assert set(listed) == commands


def test_every_environment_is_listed():
    listed = set(re.findall(r"shieldkit/\w+-v\d+", PAGES["environments"]))
    assert listed == {name for name in gym.registry if name.startswith("shieldkit/")}


def test_every_type_of_a_config_is_listed():
    built_in = next(plugin for plugin in registry.plugins() if plugin.name == "shieldkit_plugins")
    names = [name for factories in built_in.factories.values() for name in factories]
    assert [name for name in names if f"`{name}`" not in PAGES["config"]] == []
