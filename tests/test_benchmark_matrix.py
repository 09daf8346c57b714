"""The benchmark matrix keeps up with the built-ins. No time is asserted."""

import shutil

from benchmarks.matrix import cases, page


def test_every_built_in_has_a_case():
    assert cases.without_a_case() == []
    others = [case for case in cases.CASES if case.scorer != "margin"]
    assert cases.without_a_case(others) == [("scorer", "margin")]


def test_a_table_is_replaced_in_place(tmp_path):
    path = shutil.copy(page.PAGE, tmp_path / "page.md")
    row = {"job": "A job", "figure": "3x", "target": "≥ 4", "beside": "", "met": False}
    page.write(page.tables({"targets": [row]}), path)
    before, after = (each.read_text().split("<!-- /targets -->") for each in (page.PAGE, path))
    assert after[0].endswith("| A job | 3x | ≥ 4 |  | **missed** |\n")
    assert after[1] == before[1]
