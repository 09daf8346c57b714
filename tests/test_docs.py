"""Runs each page's code blocks in order, in an empty folder.

A `python` or `toml` block whose first line is a comment with a file name is saved under that name.
Other `python` blocks run in one namespace. In `bash` blocks, the `shieldkit` commands run, and must
succeed unless they end with a comment such as `# exits 1`.
"""

import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from shieldkit.cli.main import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|toml|bash)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w/.-]+\.(?:py|toml))\n")
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(page.read_text())
]


@pytest.fixture
def program(tmp_path, monkeypatch):
    """The namespace of a script in its own folder. What it imports from there is forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield vars(types.ModuleType("__main__"))
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, program):
    for language, code in BLOCK.findall(page.read_text()):
        if named := FILE_NAME.match(code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), program)
        elif language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("shieldkit "):
                    expected = re.search(r"# exits (\d+)", line)
                    status = main(shlex.split(line, comments=True)[1:])
                    assert status == (int(expected[1]) if expected else 0), line
        else:
            pytest.fail(f"a toml block needs its file name in a first-line comment:\n{code}")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
