"""Runs each page's code blocks in order, in an empty folder.

A `python` or `toml` block whose first line is a comment with a file name is saved under that name,
and a later block must use it. Other `python` blocks run in one namespace. In `bash` blocks, the
`shieldkit` commands run, and must succeed unless they end with a comment such as `# exits 1`.
A `text` block after either shows what it printed. A `py` block needs Ray, and tests/ray runs it.
A `c` block is compiled, where there is a compiler.
"""

import re
import shlex
import shutil
import subprocess
import sys
import types
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

import pytest

from shieldkit.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# ([\w/.-]+\.(?:py|toml))\n")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def program(tmp_path, monkeypatch):
    """The namespace of a script in its own folder. What it imports from there is forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield vars(types.ModuleType("__main__"))
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def run_command(line):
    """Run shieldkit. Of a command that builds or benchmarks, check what it names."""
    match shlex.split(line, comments=True):
        case ["shieldkit", *arguments, ">", file]:
            with Path(file).open("w") as output, redirect_stdout(output):
                assert main(arguments) == 0, line
        case ["shieldkit", *arguments]:
            expected = re.search(r"# exits (\d+)", line)
            assert main(arguments) == (int(expected[1]) if expected else 0), line
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(), line
        case ["python", "-m", module, *_]:
            assert find_spec(module), line
        case ["python", script, *_]:
            assert (ROOT / script).is_file(), line
        case ["pip", "install", "."] | []:
            pass  # tests/core/test_plugins.py installs the tutorial's files
        case _:
            pytest.fail(f"nothing runs this command: {line}")


def check_c(code):
    """Compile a block against the header that the page has exported."""
    if shutil.which("cc"):
        (header,) = Path().rglob("shield.h")
        flags = "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-I", header.parent
        subprocess.run(["cc", *flags, "-xc", "-"], input=code.encode(), check=True)


@each_page
def test_code_blocks_run(page, program, capsys):
    blocks = BLOCK.findall(page.read_text())
    for number, (language, code) in enumerate(blocks):
        if named := FILE_NAME.match(code):
            path = Path(named[1])
            word = path.stem if language == "python" else path.name
            others = "".join(text for at, (_, text) in enumerate(blocks) if at != number)
            assert word in others or word == "pyproject.toml", f"no block uses {path}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), program)
        elif language == "bash":
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
        elif language == "text" and number and blocks[number - 1][0] in ("bash", "python"):
            assert code in capsys.readouterr().out
        elif language == "c":
            check_c(code)
        elif language == "py":
            assert "rllib" in code, f"only Ray's blocks are run elsewhere:\n{code}"
        elif language != "text" or code.startswith("shieldkit "):
            pytest.fail(f"nothing runs this block; a toml block needs its file name:\n{code}")


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/index.md"
    pages = [page.relative_to(index.parent).as_posix() for page in PAGES[2:] if page != index]
    assert [page for page in pages if f"({page})" not in prose(index)] == []


def test_every_fixture_is_opened_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [f.name for f in (ROOT / "tests/fixtures").iterdir() if f'"{f.name}"' not in tests] == []
