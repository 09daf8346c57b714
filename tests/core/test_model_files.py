import numpy as np
import pytest
import safetensors.numpy

import shieldkit as sk
from shieldkit.model_files import load_model, model_kind, save_model


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(path, "toy", 2, {"w": np.arange(6.0).reshape(2, 3).T}, {"size": np.int64(3)})
    return path


def test_a_strided_array_and_its_metadata_come_back(path):
    model = load_model(path, "toy", 3)
    assert model.arrays["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (model.version, model.metadata, model_kind(path)) == (2, {"size": 3}, "toy")


def test_another_kind_or_a_newer_format_is_named(path):
    with pytest.raises(sk.InvalidInput, match="a 'toy' model, and not a 'dqn'"):
        load_model(path, "dqn", 2)
    with pytest.raises(sk.InvalidInput, match="format 2 .* upgrade"):
        load_model(path, "toy", 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-5], "cut short"),
        (lambda content: content[:-1] + b"\x01", "checksum"),
        (lambda content: b"", "not a model file"),
        (lambda content: content.replace(b"crc32", b"crc33"), "lacks 'crc32'"),
        (lambda content: safetensors.numpy.save({"w": np.ones(1)}), "did not write it"),
    ],
)
def test_damage_is_noticed(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sk.InvalidInput, match=message):
        load_model(path, "toy", 2)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(sk.InvalidInput, match="absent: cannot read it: No such file"):
        model_kind(tmp_path / "absent")


@pytest.mark.parametrize("value", [float("nan"), print])
def test_a_failed_save_keeps_the_old_file(path, value):
    with pytest.raises(sk.InvalidInput, match="cannot save"):
        save_model(path, "toy", 2, {}, {"size": value})
    assert load_model(path, "toy", 2).metadata == {"size": 3}
