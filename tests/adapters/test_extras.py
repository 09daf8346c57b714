import importlib
import sys
import tomllib
from pathlib import Path

import pytest

from shieldkit_adapters.extras import MissingExtra, needs

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("shieldkit_adapters.sb3", "stable_baselines3", "sb3"),
        ("shieldkit_adapters.pettingzoo", "pettingzoo", "pettingzoo"),
        ("shieldkit_adapters.rllib", "ray", "rllib"),
        ("examples.mujoco_reacher", "mujoco", "examples"),
        ("examples.highway", "highway_env", "examples"),
        ("examples.rware_robots", "rware", "examples"),
    ],
)
def test_a_missing_extra_gives_one_line_with_the_command(module, package, extra, monkeypatch):
    for name in list(sys.modules):
        if f"{name}.".startswith((f"{module}.", f"{package}.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError) as caught:
        importlib.import_module(module)
    assert str(caught.value) == f"{package} is not installed; run: pip install 'shieldkit[{extra}]'"
    assert package.replace("_", "-") in " ".join(PROJECT["optional-dependencies"][extra])


def test_another_failed_import_keeps_its_own_message():
    with pytest.raises(ModuleNotFoundError, match="not_a_module") as caught, needs("sb3", "ray"):
        importlib.import_module("not_a_module")
    assert not isinstance(caught.value, MissingExtra)
