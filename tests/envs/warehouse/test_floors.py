import numpy as np
import pytest
from scipy.ndimage import label

import shieldkit as sk
from shieldkit.envs.warehouse import WarehouseEnv
from shieldkit.envs.warehouse.floors import LAYOUTS, from_map, preset


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [5, 6, 11, 12, 21, (7, 13)])
def test_a_layout_is_a_valid_map_with_a_way_round_every_cell(layout, size):
    floor = preset(size, layout)
    assert from_map(floor.rows) == floor
    for cell in np.argwhere(~floor.racks):
        rest = ~floor.racks
        rest[tuple(cell)] = False
        assert label(rest)[1] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("P..\n.x.\n..D\n", "line 2, column 2: 'x' is not one of"),
        ("\n  P..\n  ..\n  ..D\n", "line 3, column 5: this row has 2 cells"),
        ("P.#\n.#D\n", "line 2, column 3: racks cut this delivery point off"),
        ("P..\n...\n", "no delivery point; mark one with 'D'"),
        ("D..\n...\n", "no pickup point"),
        ("PD" + "." * 999 + "\n", "at most 1,000"),
    ],
)
def test_a_bad_map_is_explained(text, message, tmp_path):
    (tmp_path / "floor.txt").write_text(text)
    with pytest.raises(sk.ConfigError, match=f"floor.txt.*{message}"):
        WarehouseEnv(map=tmp_path / "floor.txt")


def test_a_map_reads_the_same_as_windows_saves_it(tmp_path):
    (tmp_path / "floor.txt").write_bytes(b"\xef\xbb\xbfP.# \r\n..D\r\n\r\n")
    assert from_map(tmp_path / "floor.txt") == from_map(["P.#", "..D"])


def test_taxis_never_start_in_a_walled_in_cell():
    env = WarehouseEnv(map=["P.D#."], taxis=3)
    assert sorted(env.reset(seed=0)[0][1::7]) == [0, 1, 2]
