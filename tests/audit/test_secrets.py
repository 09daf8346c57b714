import base64
import random
import uuid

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
        {"key": "robot0_gripper_qpos"},
        {"position_key": "observation.state/PLC1_lidar2d"},
        {"low_pass": 2000},
        {"highPass": "5 Hz"},
        {"secretion_rate": 5000},
        {"cookies": 2000},
    ],
)
def test_ordinary_settings_are_kept(setting):
    assert redacted(setting) == setting


def test_random_keys_are_left_out():
    for seed in range(300):
        raw = random.Random(seed).randbytes(32)
        coded = base64.urlsafe_b64encode(raw).decode().rstrip("=")
        for key in (raw.hex(), str(uuid.UUID(bytes=raw[:16])), f"sk-v1.{coded}"):
            assert redacted({"service_key": key}) == {"service_key": "<left out>"}


@pytest.mark.parametrize(
    "wrong",
    [
        {"api_key": ["hunter"]},
        {"magic_word": ["hunter"]},
        {"headers": {"Authorization": ["hunter"]}},
        {"server": {"password": "hunter"}},
    ],
)
def test_an_error_about_an_option_holds_no_secret(wrong):
    table = dict.fromkeys(Options.model_fields, "text") | {"type": "remote", "headers": {}}
    with pytest.raises(sk.ConfigError, match=next(iter(wrong))) as raised:
        sk.ShieldConfig({"constraints": [table | wrong]}, plugins=[Plugin])
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize(
    ("noted", "kept"),
    [
        ("host=db user=me password=hunter port=1", "port=1"),
        ("Server=db;Pwd=a hunter;Timeout=3", "Timeout=3"),
        ("args=--x api_key = 'a hunter' fast", "fast"),
        ('{"user": "me", "token":"a \\" hunter", "n": 2}', '"n": 2'),
        ("Accept: text/plain\nAuthorization: Bearer hunter\nHost: h", "Host: h"),
        ("plc --password hunter --slot 2", "--slot 2"),
        ([["Accept", "text/plain"], ("X-Api-Key", "hunter"), (b"cookie", b"hunter")], "text/plain"),
        ([{"Name": "Authorization", "Value": "hunter"}, {"name": "a", "value": "kept"}], "kept"),
        (["plc", "--token", "hunter", "--slot", "kept"], "kept"),
    ],
)
def test_secrets_in_text_and_in_pairs_are_left_out(noted, kept, log, shield_for, records):
    shield_for(log, metadata={"note": noted}).close()
    assert "hunter" not in log.read_text()
    assert kept in str(records(log)[0]["metadata"]["note"])


@pytest.mark.parametrize(
    "text", ["token == 3 and secret <= 2", "auth:allowed", "key=position", ["soc", "token"]]
)
def test_rules_references_and_names_are_kept(text):
    assert redacted(text) == text


@pytest.mark.filterwarnings("ignore::shieldkit.ShieldWarning")
def test_an_error_that_quotes_a_secret_is_logged_without_it(log):
    def remote(observation, action):
        raise OSError("cannot reach host=db password=hunter")

    cells = gym.spaces.Discrete(2)
    shield = sk.Shield(cells, cells, sk.allow(remote), fallback=0, audit=log)
    shield.report_violation({}, error=shield.filter(0, 1).error)
    assert log.read_text().count("host=db password=<left out>") == 2


@pytest.mark.parametrize("raises", [False, True])
def test_an_explanation_keeps_no_secret(log, records, raises):
    class Remote(sk.Constraint):
        name = "remote"

        def cost(self, observations, actions):
            return actions * 1.0

        def explain(self, observation, action):
            words = "https://me:hunter1@example.org/check?token=hunter2 said no"
            if raises:
                raise OSError(words)
            return words

    cells = gym.spaces.Discrete(2)
    with sk.Shield(cells, cells, [Remote()], audit=log) as shield:
        shield.filter(0, 1)
        shield.filter_batch([0, 1], [1, 1])
    assert "hunter" not in log.read_text()
    assert ["said no" in r["details"]["remote"] for r in records(log, "intervention")] == [True] * 3
