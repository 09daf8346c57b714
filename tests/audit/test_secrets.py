import gymnasium as gym
import pytest
from pydantic import SecretStr

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.redaction import redacted


class Options(sk.Config):
    api_key: str
    magic_word: SecretStr
    server: str
    headers: dict[str, str]
    position_key: str


class Plugin:
    @staticmethod
    @sk.hookimpl
    def shieldkit_constraints():
        return [sk.Factory("remote", lambda **_: sk.allow(lambda o, a: a != 1), Options)]


def test_a_plugins_secrets_stay_out_of_the_log(log):
    table = {
        "type": "remote",
        "api_key": "hunter1",
        "magic_word": "hunter2",
        "server": "https://me:hunter3@example.org/check?fast=1&access_token=hunter4",
        "headers": {"Authorization": "Bearer hunter5", "Accept": "text/plain"},
        "position_key": "position",
    }
    config = sk.ShieldConfig({"constraints": [table]}, plugins=[Plugin])
    env, noted = (
        gym.make("CliffWalking-v1"),
        {"dbPassword": "hunter6", "apiKeys": ["hunter7"], "site": "north"},
    )
    sk.Shield.from_config(config, env, audit=log, metadata=noted).close()
    assert "hunter" not in log.read_text()
    assert table["api_key"] == "hunter1"
    for kept in ("example.org/check?fast=1", "text/plain", '"position"', 'api_key = "<left out>"'):
        assert kept in audit.logged_config(log)


@pytest.mark.parametrize(
    "setting",
    [
        {"key": "pos"},
        {"max_tokens": 5000},
        {"token": 3},
        {"token_budget": 5000},
        {"low_pass": [0.1, 0.2]},
        {"bypass": "on"},
        {"author": "A"},
    ],
)
def test_ordinary_settings_are_kept(setting):
    assert redacted(setting) == setting
