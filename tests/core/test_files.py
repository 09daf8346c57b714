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


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(tmp_path, mode):
    path = tmp_path / "log.npz"
    path.touch()
    path.chmod(mode)
    with atomic_write(path):
        assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {mode}
    assert path.stat().st_mode & 0o777 == mode
