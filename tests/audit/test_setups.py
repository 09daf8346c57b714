import json
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.encoding import plain

FIXTURE = Path(__file__).parents[1] / "fixtures" / "audit-format-1.jsonl"
SPACES = gym.spaces.Discrete(2), gym.spaces.Discrete(4)
TEXT = st.lists(st.sampled_from("a1 .=#'\"\\\n\t\x1b\x7f\xa0é\u2028😀"), max_size=4).map("".join)
VALUES = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


class Cap(sk.Constraint):
    name = "cap"

    def __init__(self, top):
        self.top, self.weights, self._scale = top, np.ones(2), 1
        self.token, self.table, self.on = "a secret", np.zeros(100), True

    def cost(self, observations, actions):
        return actions - self.top


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.dictionaries(TEXT, VALUES, max_size=3), max_size=2), VALUES)
def test_a_config_comes_back_as_it_was(tmp_path_factory, constraints, fallback):
    config = {"constraints": constraints, "fallback": fallback}
    start = json.loads(FIXTURE.read_text().partition("\n")[0])
    start["metadata"] = {"config_file": None, "config": plain(config)}
    (log := tmp_path_factory.getbasetemp() / "config.jsonl").write_text(json.dumps(start))
    text = audit.logged_config(log)
    assert tomllib.loads(text) == config
    assert text.replace("\n", "").isprintable()


def test_the_config_is_the_last_runs_unless_another_is_named(log):
    for seed in (1, 2):
        config = sk.ShieldConfig({"constraints": [], "seed": seed})
        sk.wrap(gym.make("CliffWalking-v1"), config, audit=log).close()
    first = next(iter(audit.Log(log)))["run"]
    assert "seed = 2" in audit.logged_config(log)
    assert "seed = 1" in audit.logged_config(log, run=first)


def test_a_limit_is_explained_with_its_threshold(log):
    sk.Shield(*SPACES, [sk.limit(lambda obs, a: a, at_most=2, name="load")], audit=log).filter(0, 3)
    assert str(audit.explain(log)).endswith("load: Limit, at_most = 2")


def test_a_shield_from_python_logs_its_constraints_numbers_and_nothing_else(log, records):
    sk.Shield(*SPACES, [Cap(1.00001)], audit=log).filter(0, 3)
    (cap,) = records(log, "start")[0]["config"]["constraints"]
    assert cap["settings"] == {"top": 1.00001, "weights": [1, 1]}
    assert "cap: Cap, top = 1.00001, weights = [1, 1]" in str(audit.explain(log))
    with pytest.raises(sk.AuditError, match="built in Python.*cap .Cap, top = 1.00001"):
        audit.logged_config(log)
