import copy
import hashlib
import json
import subprocess
import sys

import gymnasium as gym
import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import shieldkit as sk
from shieldkit import audit
from shieldkit.audit.encoding import plain
from shieldkit.audit.observations import ObservationWriter, restored
from shieldkit_plugins import ManhattanHazard

BOX = spaces.Box(-1, 1, (2,))
NOT_ONE = sk.allow(lambda observation, action: action != 1, name="no_one")


def test_an_intervention_is_one_line_with_what_happened(log, records):
    rule = sk.allow(lambda cell, action: not (cell == 36 and action == 1), name="edge")
    with sk.wrap(gym.make("CliffWalking-v1"), [rule], audit=log, seed=7) as env:
        env.reset(seed=0)
        env.step(3)
        executed = env.step(1)[-1]["shield"]["action"]
        start, blocked = records(log)  # written already, with no flush and no close
    assert (start["event"], start["format"], start["seed"]) == ("start", 2, 7)
    assert (start["env_id"], start["grid"]) == ("CliffWalking-v1", [4, 12])
    expected = {"event": "intervention", "env": 0, "episode": 0, "step": 1, "decision": 1}
    expected |= {"observation": 36, "proposed": 1, "executed": executed, "status": "corrected"}
    assert blocked.items() >= expected.items()
    assert blocked["reasons"] == [{"constraint": "edge", "cost": 1.0}]
    assert records(log)[-1]["decisions"] == [2]


@pytest.mark.parametrize("shadow", [False, True])
def test_a_batch_is_logged_as_its_rows_would_be(tmp_path, records, shadow):
    space = spaces.Dict(at=BOX, more=spaces.Tuple([spaces.Discrete(3), spaces.Text(4)]))
    at = np.array([[0.1, np.inf], [0.2, 0.0], [np.nan, 0.0], [0.4, 0.0]])
    more = np.array([0, 1, 2, 0]), ["a", "null", "c", "é"]
    inputs = {"values": np.tile([0.0, 1.0, -np.inf], (4, 1)), "mask": np.ones((4, 3), bool)}
    logged = []
    for name in ("single", "batch"):
        to = sk.Audit(tmp_path / name, every_step=True)
        options = {"audit": to, "fallback": 0, "shadow": shadow, "scorers": ["margin"]}
        shield = sk.Shield(space, spaces.Discrete(3), [NOT_ONE], **options)
        if name == "batch":
            shield.filter_batch({"at": at, "more": more}, [1, 0, 1, 1], **inputs)
        for row, action in enumerate([1, 0, 1, 1] * (name == "single")):
            observation = {"at": at[row], "more": (more[0][row], more[1][row])}
            shield.filter(observation, action, row=row, **{k: v[row] for k, v in inputs.items()})
        blank = {"time": 0, "run": 0, "hash": 0, "draw": 0}
        logged.append([record | blank for record in records(tmp_path / name)[1:]])
    assert logged[0] == logged[1]
    assert [r["status"] for r in logged[0]] == ["corrected", "passed", "fallback", "corrected"]
    assert logged[0][0]["observation"] == {"at": [0.1, "Infinity"], "more": [0, "a"]}
    assert logged[0][0]["dtype"] == {"at": "float64"}
    assert logged[0][0]["values"] == [0.0, 1.0, "-Infinity"]
    assert logged[0][2]["observation"]["at"] == ["NaN", 0.0]


def test_refusals_are_logged_and_counted(log, records):
    never = sk.limit(lambda o, a: np.nan if o == 1 else -1.0, at_most=0, name="odd")
    with sk.Shield(spaces.Discrete(2), spaces.Discrete(2), [never], audit=log) as shield:
        for _ in range(2):
            with pytest.raises(sk.NotANumber):
                shield.filter(1, 0)
        shield.filter(0, 0)
    refused = records(log, "intervention")
    assert [(r["decision"], r["step"], r["executed"]) for r in refused] == [
        (0, 0, None),
        (1, 0, None),
    ]
    assert refused[0]["reasons"] == [{"constraint": "odd", "cost": "NaN"}]
    assert "NaN" in refused[0]["error"]
    assert records(log, "end")[0]["decisions"] == [shield.stats.decisions] == [3]


def test_the_log_holds_the_true_values_when_a_rule_edits_its_arguments(log, records):
    def vandal(observation, action):
        value = action[0]
        observation[:], action[:] = 9, 9
        return value

    shield = sk.Shield(BOX, BOX, [sk.limit(vandal, at_most=0.25, name="x")], audit=log)
    shield.filter(np.float32([0.5, -0.5]), np.float32([0.75, 0]))
    (record,) = records(log, "intervention")
    assert (record["observation"], record["proposed"]) == ([0.5, -0.5], [0.75, 0])
    assert record["executed"][0] <= 0.25
    assert record["multipliers"]


@pytest.mark.parametrize(
    ("nanoseconds", "text"),
    [
        (1_772_375_400_000_000_999, "2026-03-01T14:30:00.000000"),
        (1_772_375_401_001_234_567, "2026-03-01T14:30:01.001234"),
        (5_000, "1970-01-01T00:00:00.000005"),  # a board whose clock has not been set
    ],
)
def test_times_have_one_format(log, records, shield_for, monkeypatch, nanoseconds, text):
    monkeypatch.setattr("shieldkit.audit.write.run.time_ns", lambda: nanoseconds)
    shield_for(log).filter(0, 1)
    assert {record["time"] for record in records(log)} == {f"{text}+00:00"}


def test_an_uncommitted_decision_is_not_logged(log, records, shield_for):
    shield_for(log).filter(0, 1, commit=False)
    assert records(log, "intervention") == []


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("details", [True, False])
def test_each_record_has_its_own_words_unless_they_are_turned_off(log, records, static, details):
    hazard = ManhattanHazard([[2], [4]], lambda cell, action: [cell + action], static=static)
    to = sk.Audit(log, details=details)
    shield = sk.Shield(spaces.Discrete(6), spaces.Discrete(2), [hazard], audit=to)
    said = [shield.filter(cell, 1).details for cell in (1, 3, 1)]
    shield.filter_batch([1, 3, 1], [1, 1, 1])
    assert said[0] != said[1]
    logged = [record.get("details") for record in records(log, "intervention")]
    assert logged == (said * 2 if details else [None] * 6)


@pytest.mark.parametrize("large", ["pack", "digest", "list"])
def test_large_arrays_get_the_chosen_treatment(log, records, large):
    space = spaces.Dict(image=spaces.Box(0, 255, (20, 20, 3), np.uint8), at=BOX)
    image = np.zeros((20, 20, 3), np.uint8)
    image[3, 4] = 200
    shield = sk.Shield(space, spaces.Discrete(2), [NOT_ONE], audit=sk.Audit(log, large=large))
    shield.filter({"image": image, "at": np.float32([0.5, 0])}, 1)
    shield.filter_batch({"image": image[None], "at": np.float32([[0.5, 0]])}, [1])
    single, batched = (r["observation"] for r in records(log, "intervention", large != "list"))
    assert single == batched
    assert single["at"] == [0.5, 0]
    assert (len(json.dumps(single)) < 300) == (large != "list")
    if large == "digest":
        assert single["image"]["data"] == hashlib.sha256(image.tobytes()).hexdigest()
    else:
        np.testing.assert_array_equal(restored(single, space)["image"], image, strict=True)


NUMERIC = arrays.floating_dtypes(sizes=(16, 32, 64)) | arrays.integer_dtypes()
NUMERIC |= arrays.unsigned_integer_dtypes() | arrays.boolean_dtypes()


@settings(max_examples=80, deadline=None, derandomize=True)
@given(arrays.arrays(NUMERIC, arrays.array_shapes(min_dims=0, max_side=3)))
def test_any_array_comes_back_as_it_was(array):
    space = spaces.Box(-1, 1, array.shape)
    record = {"observation": array}
    ObservationWriter(space, sk.Audit("unused", max_elements=6)).enter(record)
    record = json.loads(json.dumps(plain(record), allow_nan=False))
    back = restored(record["observation"], space, record.get("dtype"))
    np.testing.assert_array_equal(back, array)
    assert (back.dtype.name, back.shape) == (array.dtype.name, array.shape)


def test_odd_metadata_and_names_do_not_stop_the_log(log, records, shield_for):
    metadata = {"big": 2**80, 3: b"bytes", "wide": np.longdouble(0.5), "z": np.array([1j])}
    shield_for(log, name="caf\udce9\n", metadata=metadata).filter(0, 1)
    start, blocked = records(log)[:2]
    assert start["metadata"] == {"big": str(2**80), "3": "b'bytes'", "wide": 0.5, "z": "[0.+1.j]"}
    assert blocked["reasons"][0]["constraint"] == "caf\\udce9\n"


def test_the_schema_rejects_what_is_not_a_record(log, records, shield_for):
    schema = audit.schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    shield_for(log).filter(0, 1)
    good = records(log, "intervention")[0]
    wrongs = [{"status": "passed"}, {"reasons": [{"constraint": "x"}]}, {"proposed": "one"}]
    wrongs += [{"time": "today"}, {"event": "other"}, {"observation": {"$array": "zlib"}}]
    validator = jsonschema.Draft202012Validator(schema)
    assert [wrong for wrong in wrongs if validator.is_valid(good | wrong)] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_step": "no"}, "every_step must be True or False"),
        ({"max_bytes": 0}, "max_bytes must be"),
        ({"max_elements": 1.5}, "max_elements must be"),
        ({"large": "digests"}, "did you mean 'digest'"),
        ({"to": 3}, "must be a path, a logging or structlog logger"),
        ({"to": object(), "fsync": True}, "must be a path"),
        ({"to": "audit.jsonl.gz"}, "compress later"),
    ],
)
def test_bad_options_are_named(log, shield_for, options, message):
    with pytest.raises(sk.ConfigError, match=message):
        shield_for(sk.Audit(**{"to": log} | options))


def test_a_config_gives_every_option(tmp_path):
    table = {"path": "logs/a.jsonl", "max_bytes": "2 MB", "fsync": True, "large": "digest"}
    config = sk.ShieldConfig({"constraints": [], "audit": table}, tmp_path / "shield.toml")
    expected = sk.Audit(tmp_path / "logs/a.jsonl", False, True, 2_000_000, "digest")
    assert copy.deepcopy(config.audit) == expected


def test_importing_shieldkit_loads_no_writer_and_no_reader():
    code = "import sys, shieldkit; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"structlog", "pydantic", "orjson", "jinja2", "shieldkit.audit.read.log"}
