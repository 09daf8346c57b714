"""Measure the figures in docs/results again, and write them into their pages.

    make peers
    .venv-peers/bin/python -m benchmarks [PAGE ...] [--only WORD]

A page names a command in `<!-- figures: python -m benchmarks.NAME ... -->`. What that command
prints replaces everything up to `<!-- /figures -->`.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import machine
from shieldkit.files import atomic_write

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs" / "results").glob("*.md"))
BLOCK = re.compile(r"(?s)<!-- figures: (python -m benchmarks\.[^\n]+) -->\n.*?<!-- /figures -->")


def commands(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def measure(command):
    """Run a command in this interpreter, and return what it prints."""
    _, *arguments = shlex.split(command)
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, encoding="utf-8")


def publish(page, command, figures, hardware):
    """Put a command's figures in its block, and leave the rest of the page as it is now."""
    source = f"From `{command}`, on {hardware}."
    block = f"<!-- figures: {command} -->\n\n{figures.strip()}\n\n{source}\n\n<!-- /figures -->"
    text = page.read_text(encoding="utf-8")
    text = BLOCK.sub(lambda found: block if found[1] == command else found[0], text)
    with atomic_write(page) as file:
        file.write(text.encode())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--only", default="", help="only the commands that hold this word")
    given = parser.parse_args()
    jobs = [(page, each) for page in given.pages for each in commands(page) if given.only in each]
    if not jobs:
        parser.error("no command on these pages matches")
    failed = []
    for page, command in jobs:
        print(f"{page.name}: {command}", file=sys.stderr)
        try:
            publish(page, command, measure(command), machine())
        except subprocess.CalledProcessError:
            failed.append(command)
    if failed:
        raise SystemExit("\n".join(["These failed, and their figures are as before:", *failed]))


if __name__ == "__main__":
    main()
