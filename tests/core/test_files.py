import pytest

import shieldkit as sk
from shieldkit.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "data"
    with atomic_write(path) as file:
        file.write(b"old")

    def fail_halfway():
        with atomic_write(path) as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    with pytest.raises(sk.ShieldError, match="cannot write .*data: No space left"):
        fail_halfway()
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("data", b"old")]
