import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest

import shieldkit as sk
from shieldkit.cli.main import main
from tests.worlds import CLIFF_TOML

ROOT = Path(__file__).parents[2]
OFFERS = """
import shieldkit as sk

@sk.hookimpl
def {hook}():
    return [sk.Factory("{name}", lambda: sk.allow(lambda obs, action: action == {action}))]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as an installer would, on this test's own path."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[shieldkit]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)  # which also drops the import system's caches

    yield install
    for name in names:
        sys.modules.pop(name, None)


def offering(name, action, hook="shieldkit_constraints"):
    return OFFERS.format(hook=hook, name=name, action=action)


def allowed(*types, **options):
    config = sk.ShieldConfig({"constraints": list(types)}, **options)
    return sk.Shield.from_config(config, gym.make("CliffWalking-v1")).mask(36).tolist()


def test_a_broken_plugin_fails_only_the_shield_that_needs_it(install, capsys):
    install("aaa_broken", "raise ImportError('no such driver')")
    install("sound", offering("only_up", 0))
    assert allowed("only_up") == [True, False, False, False]
    with pytest.raises(sk.ConfigError, match="'aaa_broken' did not load: .*no such driver"):
        allowed("from_the_broken_one")
    assert main(["plugins", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [plugin["plugin"] for plugin in listed["broken"]] == ["aaa_broken"]
    assert {"only_up", "manhattan_hazard"} <= {each["name"] for each in listed["constraints"]}


def test_a_misspelt_hook_is_named(install):
    install("typo", offering("only_up", 0, hook="shieldkit_constraint"))
    with pytest.raises(sk.ConfigError, match="did you mean 'shieldkit_constraints'"):
        allowed("only_up")


def test_a_plugin_cannot_take_over_a_built_in_name(install, tmp_path):
    install("usurper", offering("manhattan_hazard", 1))
    (tmp_path / "shield.toml").write_text(CLIFF_TOML)
    shield = sk.Shield.from_config(tmp_path / "shield.toml", gym.make("CliffWalking-v1"))
    assert shield.mask(36).tolist() == [True, False, True, True]


def test_a_name_that_two_plugins_offer_must_be_qualified(install):
    install("first", offering("only", 0))
    install("second", offering("only", 3))
    with pytest.raises(sk.ConfigError, match="write 'first.only' or 'second.only'"):
        allowed("only")
    assert allowed("second.only") == [False, False, False, True]


def test_a_plugin_need_not_be_installed_and_may_ask_for_the_env():
    class Local:
        @sk.hookimpl
        def shieldkit_constraints(self):
            def last_action(env):
                return sk.allow(lambda obs, action, n=env.action_space.n: action == n - 1)

            return [sk.Factory("last_action", last_action)]

    assert allowed("last_action", plugins=[Local()]) == [False, False, False, True]


def test_a_plugin_that_is_handed_over_means_the_same_once_it_is_installed(install):
    install("first", offering("only", 0))
    install("second", offering("only", 3))
    assert allowed("only", plugins=["second"]) == [False, False, False, True]
    assert allowed("only", plugins=[sys.modules["first"]]) == [True, False, False, False]


def only(action, other=None):
    return sk.allow(lambda obs, proposal: proposal in (action, other))


def giving(result):
    return [SimpleNamespace(shieldkit_constraints=sk.hookimpl(result))]


def test_a_factory_with_no_config_takes_its_parameters_and_needs_no_list():
    plugins = giving(lambda: sk.Factory("only", only))
    assert allowed({"type": "only", "action": 2}, plugins=plugins) == [False, False, True, False]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: [only], "must return a list of sk.Factory"),
        (lambda: [sk.Factory("only", only(0))], "needs the class.*instance of Allow"),
        (lambda: [sk.Factory("only", sk.Config, only)], "sk.Config class as its third argument"),
    ],
)
def test_a_mistaken_factory_is_named(result, message):
    with pytest.raises(sk.ConfigError, match=f"did not load: .*{message}"):
        allowed("only", plugins=giving(result))


def test_the_example_plugin_installs_and_works_from_a_config(tmp_path, monkeypatch, capsys):
    source = shutil.copytree(ROOT / "examples/tilt-plugin", tmp_path / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    pip = [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source]
    subprocess.run(pip, check=True, capture_output=True)
    (tmp_path / "shield.toml").write_text('[[constraints]]\ntype = "tilt"\nmax_lean = 0.02\n')
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site")

    def mean_return(*options):
        command = ["run", "shield.toml", "--env", "CartPole-v1", "--steps", "2000", "--json"]
        assert main([*command, *options]) == 0
        return json.loads(capsys.readouterr().out)["mean_return"]

    try:
        assert mean_return() > 8 * mean_return("--shadow")
    finally:
        sys.modules.pop("shieldkit_tilt", None)


@pytest.mark.parametrize("name", ["pyproject.toml", "shieldkit_tilt.py"])
def test_the_tutorial_shows_the_example_as_it_is(name):
    example = (ROOT / "examples/tilt-plugin" / name).read_text()
    assert example in (ROOT / "docs/guide/plugin.md").read_text()
