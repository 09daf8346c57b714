import json

import gymnasium as gym
import jsonschema
import pytest

import shieldkit as sk
from shieldkit import audit

VALIDATOR = jsonschema.Draft202012Validator(audit.schema())


def refuse(constant):
    raise ValueError(f"{constant} is not JSON")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


@pytest.fixture
def records():
    """Reads a log as strict JSON, apart from shieldkit's reader, and holds it to the schema."""

    def read(path, event=None, validate=True):
        lines = path.read_bytes().splitlines()
        parsed = [json.loads(line, parse_constant=refuse) for line in lines]
        for record in parsed if validate else ():
            VALIDATOR.validate(record)
        return [record for record in parsed if event in (None, record["event"])]

    return read


@pytest.fixture
def shield_for():
    """Builds a shield that blocks action 1, whatever the observation."""

    def build(to, name="no_one", **options):
        rule = sk.allow(lambda observation, action: action != 1, name=name)
        spaces = gym.spaces.Discrete(2**40), gym.spaces.Discrete(3)
        return sk.Shield(*spaces, [rule], audit=to, **options)

    return build
