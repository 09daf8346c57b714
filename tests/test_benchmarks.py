"""The benchmarks keep up with the built-ins and with docs/results. No time is asserted."""

import re

from benchmarks import __main__ as figures
from benchmarks.matrix import __main__ as matrix
from benchmarks.matrix import cases, page


def test_every_built_in_has_a_case():
    assert cases.without_a_case() == []
    others = [case for case in cases.CASES if case.scorer != "margin"]
    assert cases.without_a_case(others) == [("scorer", "margin")]


def test_only_a_commands_own_figures_are_replaced(tmp_path):
    first, second = "python -m benchmarks.one", "python -m benchmarks.one --more"
    old = "<!-- figures: {} -->\nstale\n<!-- /figures -->\n"
    path = tmp_path / "page.md"
    path.write_text(f"Before\n{old.format(first)}Between\n{old.format(second)}")
    row = {"job": "A job", "figure": "3x", "target": "≥ 4", "beside": "", "met": False}

    figures.publish(path, first, page.markdown({"targets": [row]}), "two cores")

    replaced, rest = path.read_text(encoding="utf-8").split("Between\n")
    assert "| A job | 3x | ≥ 4 |  | **missed** |\n" in replaced and "stale" not in replaced
    assert f"From `{first}`, on two cores." in replaced and rest == old.format(second)
    assert figures.commands(path) == [first, second]


def test_every_benchmark_is_cited_or_imported():
    folder = figures.ROOT / "benchmarks"
    pages = "".join(path.read_text(encoding="utf-8") for path in figures.PAGES)
    code = "".join(path.read_text(encoding="utf-8") for path in folder.rglob("*.py"))
    imports = " ".join(re.findall(r"(?m)^ *from benchmarks\b.*", code))
    cited = re.findall(r"python -m benchmarks\.(\w+)", pages)
    used = {*cited, *re.findall(r"\w+", imports), *matrix.SCRIPTS, "__main__"}
    assert {path.stem for path in folder.glob("*.py")} - used == set()
    assert [name for name in cited if not any(folder.glob(f"{name}*"))] == []
