"""A damaged or oversized file gives a `ShieldError` that names it, and is never misread."""

import json
import tomllib
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from gymnasium import spaces

import shieldkit as sk
from shieldkit import audit
from shieldkit.checking import Counterexample
from shieldkit.cli.arguments import keywords
from shieldkit.config.shield_config import read_toml
from shieldkit.model_files import load_model, save_model

STEPS = {
    "observations": np.arange(3.0),
    "actions": np.array([0, 1, 0]),
    "next_observations": np.arange(3.0) + 1,
    "terminated": np.array([False, True, False]),
}


def flips(path):
    """Flip one bit of every fifth byte of a file in turn."""
    content, random = path.read_bytes(), np.random.default_rng(0)
    for at in range(0, len(content), 5):
        flipped = content[at] ^ 1 << int(random.integers(8))
        path.write_bytes(content[:at] + bytes([flipped]) + content[at + 1 :])
        yield


def require_refused_or_unchanged(path, load):
    expected, messages = load(), []
    for _ in flips(path):
        try:
            np.testing.assert_equal(load(), expected)
        except sk.ShieldError as error:
            messages.append(str(error))
    assert messages and all(message.count(path.name) == 1 for message in messages)


@pytest.mark.parametrize(
    "save", [np.savez, lambda path, **steps: sk.Transitions(**steps).save(path)]
)
def test_no_flipped_bit_changes_a_transition_log(tmp_path, save):
    save(path := tmp_path / "steps.npz", **STEPS)
    require_refused_or_unchanged(
        path, lambda: [getattr(log, key) for log in [sk.Transitions.load(path)] for key in STEPS]
    )


def test_no_flipped_bit_changes_a_model(tmp_path):
    save_model(path := tmp_path / "weights", "toy", 1, {"w": np.ones((2, 3))}, {"margin": 0.125})
    require_refused_or_unchanged(path, lambda: tuple(load_model(path, "toy", 1)))


def test_a_large_array_with_a_smaller_shape_in_its_header_is_refused(tmp_path):
    wide = {"observations": np.ones((3, 900)), "next_observations": np.ones((3, 900))}
    np.savez(path := tmp_path / "steps.npz", **STEPS | wide)
    path.write_bytes(path.read_bytes().replace(b"(3, 900)", b"(3, 100)"))
    with pytest.raises(sk.InvalidInput, match="steps.npz: .*size that its header gives"):
        sk.Transitions.load(path)


def box(size, dtype="float64"):
    return {"type": "Box", "shape": [size], "dtype": dtype, "low": 0, "high": 1}


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (box(10**8), "a space of more than"),
        (box(10**7), "a space of more than"),
        ({"spaces": [box(10**8), box(-(10**8))]}, "a space of more than"),
        (box(1, "S100000000"), "not a number"),
        ({"n": 0, "start": 0}, "damaged"),
        (json.loads('{"spaces":[' * 40 + "]}" * 40), "nest too deeply"),
    ],
)
def test_a_log_cannot_claim_a_space_that_fills_the_memory(tmp_path, space, message):
    described = json.dumps({"observation_space": space, "action_space": {"n": 2, "start": 0}})
    np.savez(tmp_path / "steps.npz", **STEPS, spaces=described)
    tracemalloc.start()
    try:
        with pytest.raises(sk.InvalidInput, match=f"steps.npz: .*{message}"):
            sk.Transitions.load(tmp_path / "steps.npz")
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**7
    finally:
        tracemalloc.stop()


def test_an_agent_cannot_claim_such_a_space(tmp_path):
    from shieldkit_policies import SafeQLearning

    metadata = {"observation_space": box(10**8)}
    save_model(tmp_path / "agent", SafeQLearning.kind, 1, {}, metadata)
    with pytest.raises(sk.InvalidInput, match="agent: .*more than 67,108,864 elements"):
        SafeQLearning.load(tmp_path / "agent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a." * 20_000 + "a = 1", "nest too deeply"),
        ("[" + '"a" . ' * 20_000 + "a]", "nest too deeply"),
        ("x = {" + "'#'." * 20_000 + "a = 1}", "nest too deeply"),
        ("a." * 20_000, "nest too deeply"),
        ("a = " + "[" * 64 + "]" * 64, "nest too deeply"),
        ("".join(f"k{n}{'.a' * 50} = 1\n" for n in range(2000)), "100,000 keys"),
        ("".join(f"[k{n}{'.a' * 50}] # note\n" for n in range(2000)), "100,000 keys"),
        ("a = " + "1" * 5000, "not valid TOML"),
        ('a = "' + '\\"' * 100_000, "not valid TOML"),
    ],
    ids=lambda value: value[:16],
)
def test_toml_past_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "shield.toml").write_text(text)
    with pytest.raises(sk.ConfigError, match=f"shield.toml: .*{message}"):
        read_toml(tmp_path / "shield.toml")


def test_dots_in_strings_comments_and_numbers_are_not_keys(tmp_path):
    dots = "a." * 100
    text = (
        f'# {dots}\na = "\\"{dots}"\nb = \'{dots}\'\nc = """"\n{dots}""""\n'
        f"d = '''it's\n{dots}'''\ne = [{'0.5, ' * 110_000}]\nf = {'[' * 63}{']' * 63}"
    )
    (tmp_path / "shield.toml").write_text(text)
    assert read_toml(tmp_path / "shield.toml") == tomllib.loads(text)


def test_a_value_on_the_command_line_has_the_same_limits():
    with pytest.raises(sk.ConfigError, match="--env-arg size: .*nest too deeply"):
        keywords(["size=" + "[" * 5000], "--env-arg")


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_json_is_refused(tmp_path, depth):
    path, text = tmp_path / "deep", "[" * depth + "]" * depth
    path.write_text(text)
    with pytest.raises(sk.InvalidInput, match="deep: .*nest too deeply"):
        Counterexample.load(path)
    safetensors.numpy.save_file({}, path, {"shieldkit": text})
    with pytest.raises(sk.InvalidInput, match="deep: .*nest too deeply"):
        load_model(path, "toy", 1)


@pytest.mark.parametrize(("line", "key"), [(1, '"n":'), (2, '"observation":')])
def test_a_deep_audit_record_is_damage(tmp_path, line, key):
    path, two = tmp_path / "audit.jsonl", spaces.Discrete(2)
    with sk.Shield(two, two, [sk.allow(lambda state, action: action == 0)], audit=path) as shield:
        shield.filter(0, 1)
    deep = key + "[" * 300 + "]" * 300 + ',"was":'
    path.write_text(path.read_text().replace(key, deep, 1))
    audit.report(path, tmp_path / "report.html")
    (message,) = audit.summary(path).damage.messages()
    assert f"audit.jsonl line {line}: its lists or tables nest too deeply" in message


def test_a_changed_number_in_a_models_header_is_noticed(tmp_path):
    save_model(path := tmp_path / "weights", "toy", 1, {}, {"margin": 0.125})
    path.write_bytes(path.read_bytes().replace(b"0.125", b"0.025"))
    with pytest.raises(sk.InvalidInput, match="header does not match its checksum"):
        load_model(path, "toy", 1)


@pytest.mark.parametrize("distance", [0, -14], ids=["its name", "the length of its comment"])
def test_an_optional_array_cannot_go_missing(tmp_path, distance):
    np.savez(path := tmp_path / "steps.npz", **STEPS)
    content = bytearray(path.read_bytes())
    content[content.rindex(b"next_observations" if distance else b"terminated") + distance] ^= 64
    path.write_bytes(content)
    assert "terminated" not in np.load(path)
    with pytest.raises(sk.InvalidInput, match="steps.npz: it is damaged"):
        sk.Transitions.load(path)
